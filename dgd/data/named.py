"""Find a dataset's column by name: a kept one, a feature, the target or the weight."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dgd.errors import DataError
from dgd.formats.files.stream import NamedColumns
from dgd.rows import Levels, Schema, Source, Step, Tile, View
from dgd.rows.schema import plain_name, positions
from dgd.rows.views import parts_of


def names_in(schema: Schema) -> list[str]:
    """Return the names of all columns, whatever their role."""
    targets = schema.target_names or (["y"] if schema.n_targets == 1 else [])
    weights = [schema.weight_name or "sample_weight"] if schema.weighted else []
    return list(dict.fromkeys([*schema.kept, *schema.feature_names, *targets, *weights]))


def offering(source: Source, names: Iterable[str]) -> tuple[Source, list[str]]:
    """Return a source that has these columns, and its spelling of them.

    Files are opened again for any other column that they hold.
    """
    found, names = [], list(names)
    source = _keeping_text(source, names)
    for name in names:
        try:
            known = names_in(source.schema)
            found += [known[j] for j in positions([name], known, "the data, or its kept columns")]
        except DataError:
            if not isinstance(parts_of(source)[0], NamedColumns):
                raise
            source = source.keeping([*source.schema.kept, name])
            found.append(name)
    return source, found


def _keeping_text(source: Source, names: list[str]) -> Source:
    """Turn the named text columns into kept ones, if they are features only by default."""
    (files, steps), wanted = parts_of(source), set(map(plain_name, names))
    if not isinstance(files, NamedColumns) or files.roles.features is not None:
        return source
    text = [name for name in files.text_columns if plain_name(name) in wanted]
    if not text or not all(step.any_columns for step in steps):
        return source
    return View.of(files.with_roles(replace(files.roles, keep=[*files.schema.kept, *text])), *steps)


def column_of(tile: Tile, name: str) -> Any:
    """Return a column as a polars series, for all stored rows. A category gives its labels."""
    import polars as pl

    schema = tile.schema
    levels: Levels | None = None
    if name in schema.kept:
        assert tile.kept is not None
        return tile.kept[name]
    if name in (features := schema.feature_names):
        j = features.index(name)
        S = tile.csr
        values = tile.X[:, j] if S is None else S.matrix(len(features))[:, [j]].toarray()[:, 0]
        levels = schema.levels.get(j)
    elif name in (targets := schema.target_names or ("y",)):
        values, levels = tile.y[:, targets.index(name)], schema.target_levels
    else:
        values = tile.weights
    column = pl.Series(name, np.ascontiguousarray(values), nan_to_null=True)
    if levels is None:
        return column
    return pl.Series(name, levels, pl.String).gather(column.cast(pl.UInt32))


@dataclass(frozen=True)
class Carry(Step):
    """Make these the kept columns, so that they outlast a change of features."""

    names: Sequence[str]
    costly = False

    def __call__(self, tile: Tile) -> Tile:
        import polars as pl

        return replace(tile, kept=pl.DataFrame([column_of(tile, name) for name in self.names]))

    def kept_needed(self) -> Iterable[str]:
        return self.names

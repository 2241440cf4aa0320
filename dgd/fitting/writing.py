"""Stream a model's predictions to a file, beside the columns that are kept."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from dgd.data import matching
from dgd.data.arguments import as_table
from dgd.data.census import PerTile, in_sequence
from dgd.data.dataset import listed
from dgd.data.named import Named
from dgd.engine.leases import one_call
from dgd.engine.reach import must_write_here
from dgd.engine.runner import Runner
from dgd.engine.tree import merge
from dgd.errors import DataError
from dgd.fitting.id_columns import IdColumns
from dgd.fitting.model import FittedModel
from dgd.fitting.predict import Counts, Output, Predictor, prediction
from dgd.formats.parts import new_folder
from dgd.formats.predictions import Columns, Types, write_columns, write_part
from dgd.rows import Grid, Read, Source, Tile
from dgd.storage.location import Location, PathLike, StorageOptions
from dgd.values.adoption import with_gaps
from dgd.values.column import Column


@one_call()
def write(
    model: FittedModel,
    X: Any,
    path: PathLike,
    storage_options: StorageOptions,
    keep: Sequence[str] | None,
    unknown: str,
    kind: Callable[..., Predictor] = Predictor,
) -> Counts:
    """Write a row for each row of X: to one file, or in parts to a path that ends in "/"."""
    location = Location.of(path, storage_options)
    in_parts = os.fspath(path).endswith("/") and not location.path.lower().endswith(".zarr")
    wanted = model.wanted(target=False)
    given = as_table(X, wanted)
    usual = (name for name in given.schema.kept if name != given.schema.offset)
    keep = list(dict.fromkeys(usual if keep is None else listed(keep) or ()))
    outputs = {"prediction": prediction(model)}
    if model.design.classes:
        outputs["probability"] = Output(model.family.mean)
    if taken := set(keep) & set(outputs):
        raise DataError(
            f"The output has a column {taken.pop()!r} of its own, so it cannot be kept."
        )
    kept = IdColumns(keep)
    data = model.prepare(given, target=False, before=kept.view)
    matching.require_other_place(data, location)
    predictor = kind(model, unknown, "nan")
    columns_of = partial(_columns, predictor, outputs, kept.named, model.margin_names)
    types = dict.fromkeys(keep, pa.string()) | dict.fromkeys(outputs, pa.float64())
    no_rows = {name: Column(pa.nulls(0, type)) for name, type in types.items()}
    source, total = data.unread.with_empty_rows(), Counts()
    if in_parts:
        return _in_parts(source, columns_of, location, no_rows)

    def pieces() -> Iterator[Columns]:
        yield from _counted(in_sequence(source, columns_of, "predicting"), total)
        if not total.n_rows:
            yield no_rows

    write_columns(location, pieces())
    return total


def _in_parts(source: Source, columns_of: PerTile, location: Location, no_rows: Columns) -> Counts:
    """Have each task write the predictions of its rows."""
    source = source.unindexed() or source.indexed()
    with new_folder(location) as folder:
        here = source.layout().in_process or must_write_here(location, folder.staging)
        with Runner(source, in_process=here, title="predicting") as runner:
            spans = runner.divide("predict", blocks) if len(blocks := runner.layout.blocks) else []
            function = runner.send(columns_of)

            def run(indices: Sequence[int], types: Types | None) -> list[Any]:
                write = partial(_write_part, function, types)
                works = [(partial(write, folder.draft(at), spans[at]), spans[at]) for at in indices]
                return runner.run("predict", works) if works else []

            results = run(range(len(spans)), None)
            written = {at: types for at, (types, _) in enumerate(results) if types}
            first = next(iter(written.values()), None)
            run([at for at, types in written.items() if types != first], first)
        if not written:
            write_part(folder.draft(0), [no_rows], None)
        folder.commit(list(written) or [0])
    return reduce(merge, (counts for _, counts in results), Counts())


def _write_part(
    columns_of: PerTile, types: Types | None, location: Location, blocks: Grid, read: Read
) -> tuple[Types | None, Counts]:
    total, tiles = Counts(), chain.from_iterable(map(read, blocks))
    return write_part(location, _counted(map(columns_of, tiles), total), types), total


def _counted(results: Iterable[tuple[Columns, Counts]], total: Counts) -> Iterator[Columns]:
    for columns, counts in results:
        total.merge(counts)
        yield columns


def _columns(
    predictor: Predictor,
    outputs: dict[str, Output],
    kept: dict[str, Named],
    margin_names: Sequence[str],
    tile: Tile,
) -> tuple[Columns, Counts]:
    values, counts = predictor(tile)
    gaps = np.isnan(values[:, 0])
    columns = {name: each.column(tile) for name, each in kept.items()}
    for name, output in outputs.items():
        converted = output.convert(np.where(gaps[:, None], 0.0, values)).reshape(len(values), -1)
        suffixes = [f"_{each}" for each in margin_names] if converted.shape[1] > 1 else [""]
        for suffix, own in zip(suffixes, converted.T, strict=True):
            columns[name + suffix] = Column(with_gaps(own, gaps))
    return columns, counts

"""Read the ids that name groups, clusters, folds and absorbed levels as their source has them.

A map or a scaler changes every feature, so a feature that also holds ids is read ahead of those.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from dgd.data.categories import Recode
from dgd.data.dataset import Dataset
from dgd.data.fold_groups import FoldGroups, with_fold_groups
from dgd.data.holding import having
from dgd.data.ids import with_ids
from dgd.data.named import Carried, Named
from dgd.data.steps import AsGiven, Map, Standardise
from dgd.errors import DataError
from dgd.fitting.arguments import selected
from dgd.formats.dask_plans import in_memory
from dgd.formats.libraries import column_names, is_a
from dgd.rows import Schema, Step, View
from dgd.rows.schema import plain_name, positions
from dgd.rows.views import parts_of
from dgd.values.column import Column
from dgd.values.fields import EXACT_FLOATS, Kind, Need


class IdColumns:
    """Columns that tiles are to carry. `view` finds them in a dataset, and `named` then has them.

    With `as_codes`, a categorical feature is carried as its codes, so it is not read again.
    """

    def __init__(self, names: Sequence[str], as_codes: bool = False) -> None:
        self._names, self._as_codes = names, as_codes
        self.named = dict[str, Named]()

    def view(self, data: Dataset) -> Dataset:
        data = reduce(having, self._names, data)
        for name in self._names:
            head, rest = _split(data, name)
            carried = Carried([name], as_codes=self._as_codes)
            data = _followed_by(carried.view(head), rest)
            self.named |= carried.named
        return data


def with_effect_ids(data: Dataset, names: Sequence[str]) -> Dataset:
    """Return the view whose tiles have the ids that a formula absorbs."""
    unchanged = []
    for name in names:
        require_labels(data, name)
        head, rest = _split(data, name)
        if rest:
            data = _followed_by(with_ids(head, [name]), rest)
        else:
            unchanged.append(name)
    return with_ids(data, unchanged)


def with_fold_ids(data: Dataset, groups: Any) -> Dataset:
    """Return the view that keeps each group in one fold. `groups` is a name or an array."""
    if not (isinstance(groups, str) and _split(data, groups)[1]):
        return with_fold_groups(data, groups)
    # A gap raises, so the groups are marked after any steps that leave rows out.
    data = (columns := IdColumns([groups])).view(data)
    return data.through(_CarriedFoldGroups(columns.named, groups, None))


def fold_ids_apart(frame: Any, name: str, has_formula: bool) -> tuple[Any, Any]:
    """Return a frame and its column of groups. Plain text is no feature, as in a table."""
    names = column_names(frame) or ()
    name = names[positions([name], names, "X")[0]]
    column = Column.of(groups := in_memory(frame[name]))
    if has_formula or column.kind is not Kind.TEXT or pa.types.is_dictionary(column.values.type):
        return frame, groups
    return selected(frame, [each for each in names if each != name]), groups


def require_labels(data: Dataset, name: str) -> None:
    """Raise if ids were stored only after a map or a scaler, so that their values are lost."""
    base, steps = parts_of(data.unread)
    stored, given = base.schema, any(isinstance(step, AsGiven) for step in steps)
    if stored.transforms.steps and not given and _is_number(stored, name):
        raise DataError(
            f"Column {name!r} holds ids, but it was stored after {stored.transforms}, which may "
            "have changed them. Store the rows again with it in keep. If the ids are right, say so "
            "with data.as_given(), which is --as-given on the command line."
        )


def column_of(given: Any) -> Column | None:
    """Return an entry for each row as a column, or None if they are not in one dimension."""
    given = in_memory(given)
    if isinstance(given, pa.Array | pa.ChunkedArray) or is_a(given, "polars", "Series"):
        return Column.of(given)  # numpy would drop a zone, and round integers beside a gap
    values = given if hasattr(given, "iloc") else np.asarray(given)
    is_list = isinstance(given, list | tuple)
    if is_list and values.dtype.kind == "f" and (np.abs(values) >= EXACT_FLOATS).any():
        values = np.array(given, object)  # numpy may have rounded integers
        with suppress(OverflowError, pa.ArrowException):  # Arrow by itself tries only int64
            return Column(pa.array(values, pa.uint64(), from_pandas=True))
    return Column.of(values) if values.ndim == 1 else None


class _CarriedFoldGroups(FoldGroups):
    """Reads a column that an earlier step has tiles carry, and that the source may not offer."""

    def needs(self) -> Iterable[Need]:
        return ()


def _split(data: Dataset, name: str) -> tuple[Dataset, Sequence[Step]]:
    """Return the view ahead of the maps and scalers that change a feature, and the other steps."""
    base, steps = parts_of(data.unread)
    if not any(isinstance(step, Map | Standardise) for step in steps):
        return data, ()
    schemas, start = [View.of(base, *steps[:at]).schema for at in range(len(steps) + 1)], None
    for at in reversed(range(len(steps))):
        before, after = schemas[at : at + 2]
        # Without names, a feature is known by its place.
        moved = not after.names and before.n_features != after.n_features
        if moved or not (_is_number(before, name) and _is_number(after, name)):
            break
        if isinstance(steps[at], Map | Standardise):
            start = at
    if start is None:
        return data, ()
    if start and isinstance(steps[start - 1], Recode):  # a map's codes are looked for beside it
        start -= 1
    return data.on(View.of(base, *steps[:start])), steps[start:]


def _followed_by(data: Dataset, steps: Sequence[Step]) -> Dataset:
    return data.on(View.of(data.unread, *steps))


def _is_number(schema: Schema, name: str) -> bool:
    """Tell whether a column is a feature that is neither a category nor kept as well."""
    own = plain_name(name)
    numbers = (each for j, each in enumerate(schema.feature_names) if j not in schema.levels)
    return own in map(plain_name, numbers) and own not in map(plain_name, schema.kept)

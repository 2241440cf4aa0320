"""Rows that are given as dicts, as a service gets them."""

import math
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np

from dgd.errors import DataError
from dgd.rows import Floats, Levels, Schema, Tile
from dgd.rows.schema import positions
from dgd.rows.tile import OFFSET, clock_of, every_row, id_of
from dgd.values.fields import MISSING_NUMBERS, Kind
from dgd.values.labels import label_of

Row = Mapping[str, Any]

_DAY, _EPOCH = timedelta(1), datetime(1970, 1, 1)


def dict_rows(X: Any) -> Sequence[Row] | None:
    """Return a dict as one row, and a list of dicts as it is. None for anything else."""
    if isinstance(X, Mapping):  # as xarray's Dataset and scipy's dok_array are too
        return None if hasattr(X, "data_vars") or hasattr(X, "tocsr") else [X]
    return X if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping) else None


def dict_labels(rows: Sequence[Row], name: str) -> list[str | None]:
    """Return each row's value of one key as a label, or None for a gap."""
    try:
        return [_label(_cell(row, name, at)) for at, row in enumerate(rows)]
    except TypeError as error:
        raise DataError(f"{name!r} must be one value in each row, but {error}.") from None


class DictReader:
    """Makes a tile of the features in `schema`. Its levels are those that its own rows have."""

    def __init__(
        self,
        schema: Schema,
        clocks: Collection[str] = (),
        zones: Mapping[str, str] | None = None,
        ids: Sequence[str] = (),
    ) -> None:
        """`clocks` get the extra `clock_of`. Times without a zone are read in `zones`."""
        self._schema = schema.changed(n_targets=0, target_names=None, target_levels=None)
        self._names, self._clocks, self._zones = schema.feature_names, clocks, zones or {}
        self._ids = ids

    def __call__(self, rows: Sequence[Row], offset: Any = None) -> Tile:
        """`offset` is a key or numbers. By default it is the schema's."""
        columns, levels, extras = [], dict[int, Levels](), dict[str, Floats]()
        for j, name in enumerate(self._names):
            try:
                cells = [row[name] for row in rows]
            except (KeyError, TypeError, IndexError):
                cells = [_cell(row, name, at) for at, row in enumerate(rows)]
            try:
                columns.append(self._values(j, cells, levels, extras))
            except (AttributeError, TypeError, ValueError, OverflowError) as error:
                raise DataError(
                    f"{name!r} cannot be read: {error}. A dict is one row of numbers, labels and "
                    "times such as '2024-01-31T12:00'. For columns of values, use a data frame."
                ) from None
        extras |= {id_of(name): _ids(rows, name) for name in self._ids}
        offset = self._schema.offset if offset is None else offset
        if isinstance(offset, str):
            offset = [_number(_cell(row, offset, at)) for at, row in enumerate(rows)]
        if offset is not None:
            extras[OFFSET] = np.broadcast_to(np.asarray(offset, np.float64), len(rows))
        n, X = len(rows), np.array(columns, np.float64).T.copy()
        schema = self._schema.changed(levels=levels) if levels else self._schema
        return Tile(schema, X, np.empty((n, 0)), None, range(n), every_row(n), None, {}, extras)

    def _values(
        self, j: int, cells: list[Any], levels: dict[int, Levels], extras: dict[str, Floats]
    ) -> Sequence[float]:
        """Return a feature's numbers or codes. Its levels and its clock go into the two dicts."""
        name, labelled = self._names[j], j in self._schema.levels
        if name in self._clocks or (self._is_time[j] and not labelled):
            days, seconds = zip(*(self._time(name, cell) for cell in cells), strict=True)
            extras |= {clock_of(name): np.array(seconds)} if name in self._clocks else {}
        if not labelled:
            return days if self._is_time[j] else list(map(_number, cells))
        code_of: dict[str, int] = {}
        codes = [code_of.setdefault(x, len(code_of)) if x else math.nan for x in map(_label, cells)]
        levels[j] = tuple(code_of)
        return codes

    @cached_property
    def _is_time(self) -> list[bool]:
        return [self._schema.type_of(j) == Kind.TIMESTAMP for j in range(len(self._names))]

    @cached_property
    def _tzinfos(self) -> dict[str, Any]:
        from dgd.values.zones import tzinfo_of

        return {name: tzinfo_of(zone) for name, zone in self._zones.items()}

    def _time(self, name: str, cell: Any) -> tuple[float, float]:
        """Return the days since 1970, and the whole seconds on the clock."""
        if _is_gap(cell):
            return math.nan, math.nan
        if isinstance(cell, np.datetime64):
            cell = cell.astype("M8[us]").item()
        if not isinstance(cell, datetime):
            cell = datetime.fromisoformat(
                cell.isoformat() if isinstance(cell, date) else cell.strip()
            )
        zone = self._tzinfos.get(name)
        if zone and cell.tzinfo:
            cell = cell.astimezone(zone)
        wall = datetime.combine(cell.date(), cell.time())  # which pandas' Timestamp is not
        zoned = cell if cell.tzinfo else wall.replace(tzinfo=zone or UTC)
        offset = zoned.utcoffset() or timedelta()
        return (wall - _EPOCH - offset) / _DAY, (wall - _EPOCH) // timedelta(seconds=1) * 1.0


def _cell(row: Any, name: str, at: int) -> Any:
    """Return a value whose key has another case, or an entry of a vector, such as `emb[3]`."""
    if not isinstance(row, Mapping):
        raise DataError(f"Row {at} is a {type(row).__name__}, but the first row is a dict.")
    vector, _, entry = name.removesuffix("]").rpartition("[")
    if name not in row and entry.isdecimal() and np.ndim(values := row.get(vector, 0)) == 1:
        if int(entry) >= len(values):
            raise DataError(f"{vector!r} has too few entries in row {at}: it lacks {name!r}.")
        return values[int(entry)]
    keys = list(row)
    return row[keys[positions([name], list(map(str, keys)), f"row {at}")[0]]]


def _ids(rows: Sequence[Row], name: str) -> Any:
    import pyarrow as pa

    from dgd.values.column import Column
    from dgd.values.ids import Ids

    return Ids(Column(pa.array(dict_labels(rows, name), pa.string())))


def _is_gap(cell: Any) -> bool:
    """Tell whether a value is None, empty text, or one of the values that are not themselves."""
    if isinstance(cell, str):
        return not cell
    if isinstance(cell, list | tuple | np.ndarray | dict):
        raise TypeError(f"it holds a {type(cell).__name__}")
    return cell is None or str(cell == cell) != "True"


def _label(cell: Any) -> str | None:
    return None if _is_gap(cell) else label_of(cell)


def _number(cell: Any) -> float:
    if type(cell) in (float, int):
        return float(cell)
    if _is_gap(cell) or (isinstance(cell, str) and cell.strip().lower() in MISSING_NUMBERS):
        return math.nan
    if isinstance(cell, np.timedelta64):
        return float(cell / np.timedelta64(1, "D"))
    return cell / _DAY if isinstance(cell, timedelta) else float(cell)

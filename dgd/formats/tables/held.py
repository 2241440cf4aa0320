"""Rows of data frames: `Dataset`'s arguments, or the columns of one frame in their roles."""

from collections.abc import Sequence
from typing import Any

from dgd.formats.libraries import is_dask_frame
from dgd.formats.side_by_side import SideBySide
from dgd.formats.tables.frames import Frame
from dgd.formats.tables.rows import TableRows
from dgd.rows import Source
from dgd.rows.schema import tile_dtype


def frame_of(value: Any, title: str = "the frame", names: Sequence[Any] | None = None) -> Frame:
    if not is_dask_frame(value):
        return Frame(value, title, names)

    from dgd.formats.tables.dask_frames import DaskFrame

    return DaskFrame(value if value.ndim == 2 else value.to_frame(), title, names)


class FrameRows(TableRows):
    """The rows of a data frame. Their index is its columns in use, side by side."""

    table: Frame

    def indexed(self) -> Source:
        names = tuple(dict.fromkeys(need.name for need in self.schema.carried))
        key = names if is_dask_frame(self.table.frame) else ()  # dask must plan them together
        if key not in self._memo:
            self._memo[key] = self._side_by_side(names)
        return self._memo[key].carrying(self.schema.carried)

    def _side_by_side(self, carried: Sequence[str]) -> SideBySide:
        table: Any = self.table
        selection, catalogue = self.selection.settled(table), table
        groups = selection.features, selection.targets, selection.weights
        positions = [table.find([use.name for use in uses]) for uses in groups]
        if is_dask_frame(table.frame):
            from dgd.formats.tables import dask_frames

            positions.append(table.find(carried))
            parts = [
                (table.selected(at), uses)
                for at, uses in zip(positions, (*groups, ()), strict=True)
                if at
            ]
            found = iter(dask_frames.adopt(parts))
            X, y, weight = (next(found) if uses else table.adopt((), ()) for uses in groups)
            catalogue = parts[-1][0]
        else:
            X, y, weight = map(table.adopt, groups, positions)
        first = X.columns[0]
        schema = self.schema.changed(
            carried=(),
            dtype=tile_dtype(*(each.dtype for each in X.columns)),
            levels=X.levels,
            target_levels=y.levels.get(0),
            n_sparse=self.schema.n_features if first.row_entries else 0,
            row_entries=first.row_entries,
        )
        return SideBySide(schema, X.columns, y.columns, weight.columns, catalogue=catalogue)

"""A source made of arrays side by side, each chunked in its own way."""

from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from dgd import thresholds
from dgd.errors import DataError
from dgd.formats.columns import Columns, ReadRows, Storage
from dgd.rows import Array, Grid, Layout, Read, Reading, Schema, Source, Tile
from dgd.rows.grid import cut
from dgd.rows.tile import tile_rows
from dgd.storage.location import Location

Stamps = tuple[tuple[Location, object], ...]


@dataclass(frozen=True)
class SideBySide(Source):
    schema: Schema
    features: tuple[Columns, ...]
    targets: tuple[Columns, ...]
    weights: tuple[Columns, ...]  # none or one
    stamps: Stamps = ()  # metadata files, as they were when the arrays were opened
    reopen: Callable[[], Source] | None = None
    kept: tuple[Columns, ...] = ()  # in the order of `schema.kept`

    def layout(self) -> Layout:
        return self._layout

    @cached_property
    def _layout(self) -> Layout:
        """Choose blocks that follow the chunks of the largest feature array."""
        arrays, row_bytes = self._arrays, self.schema.row_bytes
        n_rows = arrays[0].shape[0]
        storages = [array.storage() for array in arrays]
        chunk_bytes = list(map(_chunk_bytes, arrays, storages))
        of_features = storages[: len(self.features)]
        leader = max(range(len(self.features)), key=chunk_bytes.__getitem__)
        chunks = storages[leader].chunks
        # A block may have to decode all of another array's chunk, so it is no smaller than one.
        whole = [size for size, s in zip(chunk_bytes, storages, strict=True) if not s.seekable]
        tile = tile_rows(row_bytes)
        size = max(tile, max([thresholds.BLOCK_BYTES, *whole]) // row_bytes // tile * tile)
        if chunks is None or (storages[leader].seekable and chunks.longest > 4 * size):
            blocks = Grid.even(n_rows, size)
        else:
            blocks = chunks.coarsen(size)
        assembled = len(self.features) > 1 or arrays[0].dtype != self.schema.dtype
        return Layout(
            chunks=chunks or blocks,
            blocks=blocks,
            working_bytes=sum(storage.working_bytes for storage in storages),
            in_process=any(storage.in_process for storage in of_features) and not self.graph(),
            worth_caching=assembled or any(storage.costly for storage in of_features),
        )

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[Read]:
        with ExitStack() as stack:
            features, targets, weights, kept = (
                [stack.enter_context(array.reader(reading)) for array in group]
                for group in (self.features, self.targets, self.weights, self.kept)
            )

            def read(span: range) -> Iterator[Tile]:
                schema = self.schema
                for rows in cut(span, tile_rows(schema.row_bytes)):
                    if schema.n_sparse:
                        X = features[0](rows)
                    else:
                        X = _side_by_side(features, rows, schema.n_features, schema.dtype)
                    y = _side_by_side(targets, rows, schema.n_targets, np.float64)
                    weight = _side_by_side(weights, rows, 1, np.float64)[:, 0] if weights else None
                    frame = self._frame(kept, rows) if kept else None
                    yield Tile.whole(schema, X, y, weight, rows.start, frame)

            yield read

    def part(self, spans: Sequence[range] | Grid) -> Self:
        features, targets, weights = (
            tuple(array.part(spans) for array in group)
            for group in (self.features, self.targets, self.weights)
        )
        return replace(self, features=features, targets=targets, weights=weights, reopen=None)

    def keeping(self, names: Collection[str]) -> Self:
        kept = tuple(compress(self.kept, (name in names for name in self.schema.kept)))
        return replace(self, schema=self.schema.keeping(names), kept=kept) if self.kept else self

    def graph(self) -> Mapping[Hashable, Any]:
        graphs = [graph for array in self._arrays if (graph := array.graph())]
        return ChainMap(*graphs) if graphs else {}  # type: ignore[arg-type]

    def input_keys(self) -> list[Hashable]:
        return list(dict.fromkeys(key for array in self._arrays for key in array.input_keys()))

    def identity(self) -> Any:
        folders = [location.parent.digest() for location, _ in self.stamps]
        return [folders, [array.identity() for array in self._arrays], self.schema.target_names]

    def changed(self) -> bool:
        return any(location.stamp() != stamp for location, stamp in self.stamps)

    def refreshed(self) -> Source:
        return self.reopen() if self.reopen and self.changed() else self

    @property
    def _arrays(self) -> tuple[Columns, ...]:
        return self.features + self.targets + self.weights + self.kept

    def _frame(self, readers: list[ReadRows], rows: range) -> Any:
        """Read the kept columns as a polars frame."""
        import polars as pl

        from dgd.formats.kept_columns import from_stored

        columns = zip(self.schema.kept.items(), readers, strict=True)
        return pl.DataFrame({k: from_stored(read(rows)[:, 0], kind) for (k, kind), read in columns})


def require_equal_rows(arrays: Sequence[tuple[str, Columns]]) -> None:
    """Raise unless the named arrays have the same number of rows."""
    (first, reference), *others = arrays
    for name, array in others:
        if array.shape[0] != reference.shape[0]:
            raise DataError(
                f"{first} has {reference.shape[0]:,} rows but {name} has {array.shape[0]:,}: "
                "inconsistent numbers of samples. Give each of them one entry per row."
            )


def require_numbers(name: str, dtype: np.dtype[Any]) -> None:
    """Raise unless `dtype` holds real numbers."""
    if dtype.kind == "c":
        raise DataError(f"Complex data not supported: split {name} into real and imaginary parts.")
    if dtype.kind not in "biuf":
        raise DataError(
            f"{name} holds {dtype} values, not numbers. Name a column of text in categorical, "
            "or leave it out."
        )


def _chunk_bytes(array: Columns, storage: Storage) -> int:
    rows = storage.chunks.longest if storage.chunks else 0
    return rows * (array.row_entries or array.shape[1]) * array.dtype.itemsize


def _side_by_side(readers: list[ReadRows], rows: range, width: int, dtype: Any) -> Array:
    if len(readers) == 1:
        return np.ascontiguousarray(readers[0](rows), dtype)
    result = np.empty((len(rows), width), dtype)
    filled = 0
    for read in readers:
        values = read(rows)
        result[:, filled : filled + values.shape[1]] = values
        filled += values.shape[1]
    return result

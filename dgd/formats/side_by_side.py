"""A source made of arrays side by side, each chunked in its own way."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dgd import thresholds
from dgd.errors import DataError
from dgd.formats.columns import Columns, ReadRows, Storage
from dgd.rows import Array, Grid, Layout, Read, Reading, Schema, Source, Tile
from dgd.rows.grid import cut
from dgd.rows.roles import Roles
from dgd.rows.tile import tile_rows
from dgd.storage.location import Location
from dgd.values.fields import Field, Need

Stamps = tuple[tuple[Location, object], ...]


class FixedRows(ABC):
    """Takes the place of an array's stamp where only its first rows are read, so it may grow."""

    @abstractmethod
    def digest(self) -> str:
        """Return a value that changes when those rows do."""


class Catalogue(ABC):
    """The named columns of the same rows, with their own types."""

    roles: Roles | None = None  # if other columns can take them
    folder: Location | None = None  # if they are a zarr group

    @abstractmethod
    def fields(self) -> Mapping[str, Field]: ...

    @abstractmethod
    def open(self, need: Need) -> Columns:
        """Return a column whose reader gives a `Column`."""

    def with_roles(self, roles: Roles) -> "SideBySide":
        raise NotImplementedError

    def with_classes(self) -> "SideBySide | None":
        """Return the rows with their target as labels, if they have no `roles` to say so by."""
        return None


@dataclass(frozen=True)
class SideBySide(Source):
    schema: Schema
    features: tuple[Columns, ...]
    targets: tuple[Columns, ...]
    weights: tuple[Columns, ...]  # none or one
    stamps: Stamps = ()  # metadata files, as they were when the arrays were opened
    reopen: Callable[[], Source] | None = None
    catalogue: Catalogue | None = None
    carried: tuple[Columns, ...] = ()  # in the order of `schema.carried`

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
            features, targets, weights, carried = (
                [stack.enter_context(array.reader(reading)) for array in group]
                for group in (self.features, self.targets, self.weights, self.carried)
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
                    others = {
                        need: of(rows) for need, of in zip(schema.carried, carried, strict=True)
                    }
                    yield Tile.whole(schema, X, y, weight, rows.start, others)

            yield read

    def part(self, spans: Sequence[range] | Grid) -> Self:
        groups = "features", "targets", "weights", "carried"
        parts: Any = {
            name: tuple(each.part(spans) for each in getattr(self, name)) for name in groups
        }
        return replace(self, reopen=None, catalogue=None, **parts)

    @property
    def roles(self) -> Roles | None:
        return self.catalogue.roles if self.catalogue else None

    def with_roles(self, roles: Roles) -> Source:
        return self.catalogue.with_roles(roles) if self.catalogue else self

    def with_classes(self) -> Self:
        if not (other := self.catalogue and self.catalogue.with_classes()):
            return self
        labels = {name: getattr(other.schema, name) for name in ("target_levels", "label_type")}
        return replace(self, schema=self.schema.changed(**labels), targets=other.targets)

    def fields(self) -> Mapping[str, Field]:
        return self.catalogue.fields() if self.catalogue else {}

    def carrying(self, needs: Sequence[Need]) -> Self:
        if self.catalogue is None or tuple(needs) == self.schema.carried:
            return self
        carried = tuple(map(self.catalogue.open, needs))
        return replace(self, schema=self.schema.changed(carried=tuple(needs)), carried=carried)

    def pieces_of(self, name: str) -> Iterator[Any] | None:
        column = self.catalogue.open(Need(name)) if self.catalogue else None
        return None if column is None or column.graph() else pieces_of(column)

    def locations(self) -> list[Location]:
        return [metadata.parent for metadata, _ in self.stamps]

    def graph(self) -> Mapping[Hashable, Any]:
        graphs = [graph for array in self._arrays if (graph := array.graph())]
        return ChainMap(*graphs) if graphs else {}  # type: ignore[arg-type]

    def input_keys(self) -> list[Hashable]:
        return list(dict.fromkeys(key for array in self._arrays for key in array.input_keys()))

    def identity(self) -> Any:
        folders: list[Any] = [
            (stamp if isinstance(stamp, FixedRows) else location.parent).digest()
            for location, stamp in self.stamps
        ]
        if any(isinstance(stamp, FixedRows) for _, stamp in self.stamps):
            # Codes alone do not tell these rows from the same ones with other labels.
            folders.append([sorted(self.schema.levels.items()), self.schema.target_levels])
        arrays = [array.identity() for array in self.features + self.targets + self.weights]
        return [folders, arrays + [None] * len(self.schema.kept), self.schema.target_names]

    def changed(self) -> bool:
        return any(
            not isinstance(stamp, FixedRows) and location.stamp() != stamp
            for location, stamp in self.stamps
        )

    def refreshed(self) -> Source:
        if self.reopen and self.changed():
            return self.reopen().carrying(self.schema.carried)
        return self

    @property
    def _arrays(self) -> tuple[Columns, ...]:
        return self.features + self.targets + self.weights + self.carried


def pieces_of(array: Columns) -> Iterator[Any]:
    """Read an array from front to back, in this thread."""
    with array.reader(Reading()) as read:
        yield from map(read, cut(range(array.shape[0]), thresholds.TILE_ROWS))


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

"""A CSR matrix in a zarr group, as anndata lays it out: `data`, `indices` and `indptr`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dgd.errors import DataError
from dgd.formats.columns import Columns, ReadRows, Storage
from dgd.formats.zarr.array import zarr_columns
from dgd.formats.zarr.members import PARTS, Members
from dgd.rows import Reading, SparseRows
from dgd.rows.schema import tile_dtype


@dataclass(frozen=True)
class CompressedRows(Columns):
    indptr: Columns
    indices: Columns
    data: Columns

    @classmethod
    def of(cls, members: Members, name: str, place: object, fill_missing: bool) -> Self:
        """Open the named matrix of a group."""
        group = members.node(name)
        if (kind := group.attrs.get("encoding-type")) != "csr_matrix":
            raise DataError(
                f"{group.path} in {place} is a group of the type {kind!r}. dgd reads rows, so a "
                "sparse matrix must be a 'csr_matrix': convert it with tocsr(), and write it "
                "again."
            )
        n_rows, (_, width) = members.sparse_rows(name), group.attrs["shape"]
        arrays = (members.part(name, part) for part in PARTS)
        parts = [zarr_columns(array, fill_missing, one_of_many=False) for array in arrays]
        if parts[0].shape[0] <= n_rows or any(part.dtype.kind not in "iu" for part in parts[:2]):
            raise DataError(
                f"The indptr or indices of {group.path} in {place} do not fit it. Write it again."
            )
        entries = parts[2].shape[0] // max(n_rows, 1) + 1
        return cls((n_rows, width), parts[2].dtype, *parts, row_entries=entries)

    def storage(self) -> Storage:
        parts = [part.storage() for part in (self.indptr, self.indices, self.data)]
        working = sum(part.working_bytes for part in parts)
        return Storage(None, True, working, parts[0].in_process, costly=True)

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[ReadRows]:
        reading = replace(reading, spans=())  # those are rows, not entries
        n_entries = min(self.indices.shape[0], self.data.shape[0])
        with ExitStack() as stack:
            parts = self.indptr, self.indices, self.data
            indptr, indices, data = (stack.enter_context(part.reader(reading)) for part in parts)
            ends: dict[int, int] = {}  # reading the last one again would mean going backwards

            def read(span: range) -> SparseRows:
                first = ends.pop(span.start, None)
                starts = indptr(
                    range(span.start if first is None else span.start + 1, span.stop + 1)
                )
                starts = starts[:, 0].astype(np.int64)
                starts = starts if first is None else np.concatenate([[first], starts])
                ends.clear()
                ends[span.stop] = starts[-1]
                entries = range(max(int(starts[0]), 0), min(int(starts[-1]), n_entries))
                entries = entries or range(0)
                columns = indices(entries)[:, 0]
                columns = np.ascontiguousarray(columns, columns.dtype.newbyteorder("="))
                values = np.ascontiguousarray(data(entries)[:, 0], tile_dtype(self.dtype))
                return SparseRows.checked(starts, columns, values, self.shape[1])

            yield read

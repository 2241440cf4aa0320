"""A Parquet file, read a few megabytes at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from dgd import thresholds
from dgd.errors import DataError
from dgd.formats.files.cells import Batch
from dgd.formats.files.listing import File
from dgd.formats.kept_columns import kind_of


class ParquetFile:
    def __init__(self, file: File) -> None:
        self._file = file
        with self._opened() as parquet:
            schema = parquet.schema_arrow
        self._stored, self._types = schema.names, schema.types
        # pandas stores an index without a name under one like this.
        self.names = ["" if name.startswith("__index_level_") else name for name in schema.names]
        self.categories = [field.name for field in schema if pa.types.is_dictionary(field.type)]

    def holds_labels(self, column: int) -> bool:
        return self.holds_classes(column) or self._dtype(column).is_temporal()

    def holds_classes(self, column: int) -> bool:
        return self._dtype(column) in (pl.String, pl.Categorical)

    def kind(self, column: int) -> str:
        return kind_of(self._dtype(column))

    def batches(
        self, columns: Mapping[str, int], numbers: Sequence[str], text: Sequence[str]
    ) -> Iterator[Callable[[], Batch]]:
        for name, j in columns.items():
            if self._dtype(j).is_nested() or self._dtype(j) == pl.Binary:
                raise DataError(
                    f"Column {name!r} of {self._file} holds {self._types[j]} values, which are not "
                    "numbers or text. Leave it out."
                )
        stored = {name: self._stored[j] for name, j in columns.items()}
        size, first = max(256, thresholds.PARQUET_PIECE_BYTES // 8 // len(stored)), 0
        with self._opened() as parquet:
            for batch in parquet.iter_batches(size, columns=list(dict.fromkeys(stored.values()))):
                yield partial(_batch, batch, stored, partial(_place, self._file, first))
                first += len(batch)

    def _dtype(self, column: int) -> Any:
        return pl.Series(pa.array([], self._types[column])).dtype

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        location = self._file.location
        try:
            with pa.OSFile(location.path) if location.is_local else self._file.open() as stream:
                yield pq.ParquetFile(
                    stream, pre_buffer=False, buffer_size=2**18, page_checksum_verification=True
                )
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise DataError(
                f"{self._file} is not a Parquet file, or is damaged ({error}). Export it again."
            ) from None


def _batch(batch: Any, stored: Mapping[str, str], place: Callable[[int], str]) -> Batch:
    frame = pl.DataFrame({name: pl.Series(batch[own]) for name, own in stored.items()})
    return Batch(frame, place, place)


def _place(file: File, first: int, row: int) -> str:
    return f"row {first + row} of {file}"

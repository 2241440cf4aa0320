"""svmlight (libsvm) files, parsed piece by piece by scikit-learn."""

import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from dgd.errors import DataError
from dgd.formats.files.csv_options import ReadOptions
from dgd.formats.files.file import File, explaining_errors, whole_lines
from dgd.formats.files.file_table import identity_of, require_same_file, stamps_of
from dgd.formats.tables.decoding import Block
from dgd.formats.tables.parsed import Parsed, RowsOfFiles
from dgd.formats.tables.spill import Spilled, SpillFile
from dgd.formats.tables.table import Memo
from dgd.rows import Layout, Read, Reading, Schema, Source, SparseRows
from dgd.storage.location import Location

_PIECE_BYTES = 2**21


class Svmlight(Source):
    """Reads svmlight files in one process. Even the schema takes a parse, unless it is `known`.

    `fixed` has the version of each file, if any other is an error.
    """

    def __init__(
        self,
        files: list[File],
        options: ReadOptions,
        fixed: Sequence[Any] | None = None,
        known: Schema | None = None,
    ) -> None:
        self.files, self.options, self._memo = files, options, Memo()
        self._fixed, self._known = fixed, known

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        return self._known or self.indexed().schema

    def versions(self) -> Any:
        return stamps_of(self.files, self._fixed)

    def layout(self) -> Layout:
        return self.indexed().layout()

    def reader(self, reading: Reading) -> AbstractContextManager[Read]:
        return self.indexed().reader(reading)

    def locations(self) -> list[Location]:
        return [file.location for file in self.files]

    @property
    def is_parsed(self) -> bool:
        return bool(self._memo)

    def indexed(self) -> Parsed:
        stamps = self.versions()
        if stamps not in self._memo:
            self._memo.clear()
            self._memo[stamps] = self._parse(stamps)
        return self._memo[stamps]

    def _parse(self, stamps: Sequence[Any]) -> Parsed:
        spill, places, blocks, sizes, facts = SpillFile(), RowsOfFiles(), [], list[int](), []
        for file, stamp in zip(self.files, stamps, strict=True):
            places.files.append((file, sum(sizes)))
            for X, y in self.pieces(file):
                facts.append(self.extent(X))
                if len(y):
                    block = Block(list(SparseRows.of(X, np.float64)), y[:, None], None)
                    blocks.append(spill.put(list(block)))
                    sizes.append(len(y))
            require_same_file(file, stamp)
        schema = self.schema_of(facts, sum(sizes)).changed(place_of_row=places)
        identity = identity_of(stamps, self.options)
        return Parsed(schema, Spilled.of(spill, sizes, blocks), identity)

    @staticmethod
    def extent(X: Any) -> tuple[int, int, int]:
        """Return a piece's lowest and highest index, and its number of values."""
        return X.indices.min(initial=1), X.indices.max(initial=0), X.nnz

    def schema_of(self, facts: list[tuple[int, int, int]], n_rows: int) -> Schema:
        """Return the columns, from the `extent` of each piece."""
        lowest, highest, entries = np.array(facts or [(1, 1, 0)]).T
        zero_based, width = self.options.zero_based, self.options.n_features
        first = int(lowest.min() > 0 if zero_based is None else not zero_based)
        width = width or max(int(highest.max()) + 1 - first, 1)
        if lowest.min() < first or highest.max() - first >= width:
            raise DataError(
                f"The indices in {self.files[0]} go from {lowest.min()} to {highest.max()}, which "
                "the read options zero_based and n_features do not allow. Correct those."
            )
        per_row = int(entries.sum()) // max(n_rows, 1) + 1
        return Schema(width, n_targets=1, n_sparse=width, row_entries=per_row, first_index=first)

    @staticmethod
    def pieces(file: File) -> Iterator[Any]:
        """Yield (X, y) for each few megabytes, or raise an error that names the bad line."""
        from sklearn.datasets import load_svmlight_file

        load, line = partial(load_svmlight_file, zero_based=True), 0
        with explaining_errors(file), file.open() as stream:
            while piece := whole_lines(stream, _PIECE_BYTES, file):
                try:
                    yield load(io.BytesIO(piece))
                except (ValueError, OverflowError):
                    for at, text in enumerate(piece.split(b"\n"), line + 1):
                        try:
                            load(io.BytesIO(text))
                        except (ValueError, OverflowError) as error:
                            raise DataError(
                                f"Line {at} of {file} is not 'label index:value ...' with rising "
                                f"indices ({error}). Correct it."
                            ) from None
                    raise
                line += piece.count(b"\n")

"""svmlight (libsvm) files, parsed piece by piece by scikit-learn."""

import io
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dgd.errors import DataError
from dgd.formats.files.listing import File, explaining_errors, whole_lines
from dgd.formats.files.stream import Spilled, Stream
from dgd.rows import Schema, SparseRows, Tile

_PIECE_BYTES = 2**21


class Svmlight(Stream):
    """Reads svmlight files. Even the schema takes a parse, to find the number of columns."""

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        return self.refreshed().schema

    def tiles(self) -> Iterator[Tile]:
        spilled = self.refreshed()
        return spilled.read(range(spilled.layout().n_rows))

    def _parse(self) -> Spilled:
        blank, facts = Schema(1, n_targets=1, n_sparse=1), []

        def tiles() -> Iterator[Tile]:
            for file in self.files:
                for X, y in self._pieces(file):
                    facts.append((X.indices.min(initial=1), X.indices.max(initial=0), X.nnz))
                    yield Tile.whole(blank, SparseRows.of(X, np.float64), y[:, None], None, 0)

        spilled = Spilled.of(tiles(), blank, [self._stamps, repr(self._options)])
        lowest, highest, entries = np.array(facts or [(1, 1, 0)]).T
        zero_based, width = self._options.zero_based, self._options.n_features
        first = int(lowest.min() > 0 if zero_based is None else not zero_based)
        width = width or max(int(highest.max()) + 1 - first, 1)
        if lowest.min() < first or highest.max() - first >= width:
            raise DataError(
                f"The indices in {self.files[0]} go from {lowest.min()} to {highest.max()}, which "
                "the read options zero_based and n_features do not allow. Correct those."
            )
        per_row = int(entries.sum()) // max(spilled.layout().n_rows, 1) + 1
        schema = Schema(width, n_targets=1, n_sparse=width, row_entries=per_row, first_index=first)
        return replace(spilled, schema=schema)

    @staticmethod
    def _pieces(file: File) -> Iterator[Any]:
        """Yield (X, y) for each few megabytes, or raise an error that names the bad line."""
        from sklearn.datasets import load_svmlight_file

        load, line = partial(load_svmlight_file, zero_based=True), 0
        with explaining_errors(file), file.open() as raw:
            stream = io.BufferedReader(raw)  # type: ignore[type-var]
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

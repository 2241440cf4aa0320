"""A CSV file, cut into pieces of whole rows that polars parses side by side."""

import codecs
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from dgd import thresholds
from dgd.errors import DataError
from dgd.formats.files.cells import Batch
from dgd.formats.files.csv_options import ReadOptions, records, sniff
from dgd.formats.files.listing import File, explaining_errors, whole_lines

_START_BYTES = 2**18
_MOST_LINES_IN_A_CELL = 1000
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)
_EMPTY_LINE = re.compile(rb'(?:\A|\n)(?:[ \t\r",;|]*\n|[ \t\r",;|]+\Z)')


class CsvFile:
    def __init__(self, file: File, options: ReadOptions, wanted: Sequence[str]) -> None:
        self._file = file
        with explaining_errors(file, options.encoding), file.open() as stream:
            text = io.TextIOWrapper(stream, options.encoding)
            start = whole_lines(text, _START_BYTES, file).removeprefix("\ufeff")
            self._dialect = sniff(start, options, wanted, file)
        newlines = text.newlines if isinstance(text.newlines, tuple) else (text.newlines,)
        # What polars can take as it is need not be decoded here.
        self._as_bytes = codecs.lookup(options.encoding).name == "utf-8" and "\r" not in newlines
        self.names, self.categories = self._dialect.names, list[str]()

    def holds_labels(self, column: int) -> bool:
        return self._dialect.holds_labels(column)

    def holds_classes(self, column: int) -> bool:
        return self.holds_labels(column) and not self._dialect.holds_amounts(column)

    def kind(self, column: int) -> str:
        return "text"

    def batches(
        self, columns: Mapping[str, int], numbers: Sequence[str], text: Sequence[str]
    ) -> Iterator[Callable[[], Batch]]:
        options, gap = self._dialect.for_numbers([columns[name] for name in numbers], self._file)
        typed = {columns[name] for name in numbers} - {columns[name] for name in text}
        parser = _Parser(self._file, options, len(self.names), columns, frozenset(typed), gap)
        with explaining_errors(self._file, options.encoding), self._file.open() as raw:
            as_text = partial(io.TextIOWrapper, encoding=options.encoding)
            stream = io.BufferedReader(raw) if self._as_bytes else as_text(raw)  # type: ignore[type-var]
            line = self._dialect.first_line
            for _ in range(line):
                stream.readline()
            piece = self._next_piece(stream).removeprefix(codecs.BOM_UTF8)
            while piece:
                following, n_lines = self._next_piece(stream), _count(piece, "\n")
                if not following:
                    piece = self._without_total(piece)
                if piece:
                    yield partial(parser.parse, piece, line)
                piece, line = following, line + n_lines

    def _next_piece(self, stream: Any) -> bytes:
        """Read the next few megabytes, up to the end of a row."""

        def more(size: int) -> bytes:
            lines = whole_lines(stream, size, self._file)
            return lines if self._as_bytes else lines.encode()

        parts = [more(thresholds.CSV_PIECE_BYTES)]
        quotes = _count(parts[0], '"') if b'"' in parts[0] else 0
        while quotes % 2 and parts[-1] and len(parts) < _MOST_LINES_IN_A_CELL:
            parts.append(more(0))
            quotes += parts[-1].count(b'"')
        return b"".join(parts)

    def _without_total(self, piece: bytes) -> bytes:
        """Remove a last row of totals, or raise if there may be one and the options do not say."""
        options = self._dialect.options
        tail = piece[-_START_BYTES:].rstrip(f"{options.delimiter} \r\n".encode())
        last = tail.rpartition(b"\n")[2]
        start = len(piece) - len(piece[-_START_BYTES:]) + len(tail) - len(last)
        if options.total_row is not None:
            return piece[:start] if options.total_row else piece
        for cell in last.decode(errors="replace").split(options.delimiter):
            word = cell.strip(' "')
            if _TOTAL.fullmatch(word) and piece.count(word.encode()) == 1:
                raise DataError(
                    f"The last row of {self._file} says {word!r}, so it may be a total. The read "
                    "option total_row=True leaves it out, and total_row=False keeps it."
                )
        return piece


@dataclass(frozen=True)
class _Parser:
    file: File
    options: ReadOptions
    width: int
    columns: Mapping[str, int]
    numbers: frozenset[int]
    gap: str  # the usual spelling of a missing number

    @property
    def delimiter(self) -> str:
        return self.options.delimiter or ","

    def parse(self, piece: bytes, line: int) -> Batch:
        """Parse a piece with polars, or if it is irregular with `csv`, which locates the fault."""
        options = self.options
        # With a decimal comma polars takes a point too, and it has no thousands separator.
        typed = not (
            options.thousands or options.na_values or (options.decimal == "," and b"." in piece)
        )
        with explaining_errors(self.file, options.encoding):
            frame = self._by_polars(piece, self.numbers) if typed else None
            if frame is None:
                frame = self._by_polars(piece, frozenset())
            one_line_each = frame is not None and (
                b'"' not in piece or len(frame) == _count(piece, "\n") + (piece[-1:] != b"\n")
            )
            if frame is None:
                frame = self._by_python(piece, line)
        frame = pl.DataFrame({name: frame[str(j)] for name, j in self.columns.items()})
        lasting = partial(_lasting_place, self.file, line, one_line_each)
        return Batch(frame, partial(self._place, piece, line), lasting, options)

    def _by_polars(self, piece: bytes, numbers: frozenset[int]) -> pl.DataFrame | None:
        """Parse a piece, or return None if polars may have misread it."""
        if (
            b'"' in piece and f'{self.delimiter} "'.encode() in piece
        ):  # polars would keep these quotes
            return None
        # polars notices a row that is too long only if it reads every column.
        some = b'"' not in piece and len(set(self.columns.values())) < self.width
        types = {str(j): pl.Float64 if j in numbers else pl.String for j in range(self.width)}
        gaps = dict.fromkeys(map(str, numbers), self.gap) if self.gap and numbers else None
        with suppress(pl.exceptions.PolarsError):
            frame = pl.read_csv(
                piece,
                has_header=False,
                separator=self.delimiter,
                schema=types,
                columns=sorted(set(self.columns.values())) if some else None,
                null_values=gaps,
                decimal_comma=self.options.decimal == ",",
            )
            if some or frame[:, -1].null_count():  # a short or empty row leaves nulls at its end
                between_cells = _count(piece, self.delimiter) - self._quoted(frame, piece)
                if between_cells != len(frame) * (self.width - 1):
                    return None
            if not (_may_have_empty_row(frame) and _EMPTY_LINE.search(piece)):
                return frame
        return None

    def _quoted(self, frame: pl.DataFrame, piece: bytes) -> int:
        """Count the delimiters that are inside cells."""
        if b'"' not in piece:
            return 0
        text = (column.str for column in frame if column.dtype == pl.String)
        return sum(int(each.count_matches(self.delimiter, literal=True).sum()) for each in text)

    def _by_python(self, piece: bytes, line: int) -> pl.DataFrame:
        rows = []
        for first, _, row in records(piece.decode(), self.delimiter):
            if len(row) < self.width or any(map(str.strip, row[self.width :])):
                raise DataError(
                    f"Line {line + first + 1} of {self.file} has {len(row)} cells, but the header "
                    f"has {self.width}: {self.delimiter.join(row)!r:.200}. Correct the "
                    "line, or the read options delimiter and skip."
                )
            rows.append(row)
        cells = {str(j): [row[j] or None for row in rows] for j in set(self.columns.values())}
        return pl.DataFrame(cells, dict.fromkeys(cells, pl.String))

    def _place(self, piece: bytes, line: int, row: int) -> str:
        rows = records(piece.decode(errors="replace"), self.delimiter)
        return f"line {line + next(islice(rows, row, None))[0] + 1} of {self.file}"


def _may_have_empty_row(frame: pl.DataFrame) -> bool:
    numbers = [column for column in frame if column.dtype != pl.String]
    if numbers:
        return all(column.null_count() for column in numbers)
    return not (frame[:, 0].str.strip_chars().str.len_bytes().fill_null(0) > 0).all()


def _lasting_place(file: File, line: int, one_line_each: bool, row: int) -> str:
    return f"{'line' if one_line_each else 'or soon after line'} {line + row + 1} of {file}"


def _count(piece: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord(character)))

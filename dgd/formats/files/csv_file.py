"""A CSV file, read in blocks of whole rows that Arrow parses side by side."""

import codecs
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from dgd import thresholds
from dgd.errors import DataError
from dgd.formats.files.csv_cuts import MOST_LINES_IN_A_CELL, find_cut
from dgd.formats.files.csv_options import (
    BLANKS,
    ReadOptions,
    Unsettled,
    records,
    single_spaced,
    sniff,
)
from dgd.formats.files.file import File, explaining_errors, whole_lines
from dgd.formats.tables.table import Batch, Part, Request, Work
from dgd.rows.grid import cut
from dgd.values.column import Column
from dgd.values.fields import MISSING_NUMBERS, Field, Spelling
from dgd.values.numbers import reads_plainly

_START_BYTES, _COUNTED_BYTES = 2**18, 2**22
_BLOCK_BYTES = 2**18  # Arrow converts this much while it is in the processor's cache
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)
_GAPS = sorted({case(word) for word in MISSING_NUMBERS for case in (str, str.upper, str.title)})
_QUOTE = ord('"')


class CsvFile:
    def __init__(self, file: File, options: ReadOptions, wanted: Sequence[str]) -> None:
        self._file = file
        with explaining_errors(file, options.encoding), file.open(_START_BYTES * 9 // 8) as stream:
            text = io.TextIOWrapper(stream, options.encoding)
            start = whole_lines(text, _START_BYTES, file).removeprefix("\ufeff")
            self._dialect = sniff(start, options, wanted, file)
        newlines = text.newlines if isinstance(text.newlines, tuple) else (text.newlines,)
        # What Arrow can take as it is need not be decoded here.
        self._as_bytes = codecs.lookup(options.encoding).name == "utf-8" and "\r" not in newlines
        self._delimiter = self._dialect.options.delimiter or ","
        self.names, self.line_bytes = self._dialect.names, len(start) // (start.count("\n") + 1)
        self.nbytes = len(start)

    def field(self, position: int) -> Field:
        return self._dialect.field(position)

    def batches(self, columns: Mapping[str, int], request: Request, part: Part) -> Iterator[Work]:
        options, wanted = self._dialect.options, set(columns.values()) or {0}
        as_text = {j for name, j in columns.items() if name not in request.numbers}
        spellings = {j: self._dialect.spelling(j) for j in wanted}
        numbers = frozenset(columns.values()) - as_text
        shape = self._delimiter, len(self.names), request.empty_rows
        ahead = None if part.stop is None else _START_BYTES
        with explaining_errors(self._file, options.encoding), self._file.open(ahead) as raw:
            stream: Any = raw if self._as_bytes else io.TextIOWrapper(raw, options.encoding)
            for _ in range(self._dialect.first_line):
                stream.readline()
            if (found := self._seek(stream, part)) is None:
                return
            start, end = found
            lines, line = _Lines(self._file, start), 0 if start else self._dialect.first_line
            parser = _Parser(
                self._file, lines, options.encoding, *shape, columns, spellings, numbers
            )
            more = partial(self._next_rows, stream, end, lines)
            rows = more(line) if start else more(line).removeprefix(codecs.BOM_UTF8)
            while rows:
                n_lines = _count(rows, "\n")
                if not (following := more(line + n_lines)) and end is None:
                    rows = self._without_total(rows).rstrip(b"\r\n")
                if rows:
                    yield partial(parser.parse, rows, line)
                rows, line = following, line + n_lines

    def _seek(self, stream: Any, part: Part) -> tuple[int, int | None] | None:
        """Go from the first row to a part's. Return its start and end, or None if it has no rows.

        A file that cannot be cut belongs to its first part. The end of the last is None.
        """
        if part.stop is None or not self._as_bytes:
            return None if part.start else (0, None)
        first_row, step, size = stream.tell(), part.stop - part.start, stream.seek(0, io.SEEK_END)
        delimiters = b" \t" if self._delimiter == BLANKS else self._delimiter.encode()

        def cut_at(offset: int) -> int | None:
            span = range(offset, min(offset + step, size))
            return find_cut(stream, span, delimiters) if offset > first_row else None

        if (start := cut_at(part.start) if part.start else 0) is None:
            return None
        end = next(filter(None, map(cut_at, range(part.stop, size, step))), None)
        stream.seek(start or first_row)
        return start, end

    def _next_rows(self, stream: Any, end: int | None, lines: "_Lines", line: int) -> bytes:
        """Read the next few megabytes, which start at `line`, up to the end of a row."""

        def more(size: int) -> bytes:
            if end is not None and (left := end - stream.tell()) <= size + size // 4:
                return stream.read(max(left, 0))
            text = whole_lines(stream, size, self._file)
            return text if self._as_bytes else text.encode()

        rows, start = more(thresholds.CSV_PIECE_BYTES), 0
        while (opened := _unclosed_quote(rows, start, self._delimiter)) is not None:
            start = opened
            if rows.count(b"\n", start) > MOST_LINES_IN_A_CELL or not (rest := more(0)):
                at = lines.number(line + rows.count(b"\n", 0, start))
                raise DataError(
                    f"Line {at} of {self._file} opens a quote that is never closed, so the rows "
                    "after it would be lost. Close it, or write the mark twice inside quotes."
                )
            rows += rest
        return rows

    def _without_total(self, block: bytes) -> bytes:
        """Remove a last row of totals, or raise if there may be one and the options do not say."""
        options = self._dialect.options
        tail = block[-_START_BYTES:].rstrip(f"{options.delimiter} \r\n".encode())
        last = tail.rpartition(b"\n")[2]
        start = len(block) - len(block[-_START_BYTES:]) + len(tail) - len(last)
        if options.total_row is not None:
            return block[:start] if options.total_row else block
        for cell in last.decode(errors="replace").split(options.delimiter):
            word = cell.strip(' "')
            if _TOTAL.fullmatch(word) and block.count(word.encode()) == 1:
                raise Unsettled(
                    f"The last row of {self._file} says {word!r}, so it may be a total. The read "
                    "option total_row=True leaves it out, and total_row=False keeps it.",
                    total_row=True,
                )
        return block


def _unclosed_quote(block: bytes, start: int, delimiter: str) -> int | None:
    """Return where a quoted cell begins that does not end in `block`, looking from `start` on.

    A quote inside a cell, as in 7" disk, opens nothing.
    """
    if block.find(b'"', start) < 0:
        return None
    text = np.frombuffer(block, np.uint8)
    quotes = start + np.flatnonzero(text[start:] == _QUOTE)
    borders = list(f'{delimiter}\r\n"'.encode())
    opening, closing = quotes[::2], quotes[1::2]
    around = np.append(opening[opening > 0] - 1, closing[closing < len(text) - 1] + 1)
    if not len(quotes) % 2 and np.isin(text[around], borders).all():
        return None
    mark = rb"[ \t]" if delimiter == BLANKS else re.escape(delimiter.encode())
    cell = re.compile(
        rb'(?:^|(?<=%b)|(?<=\A\xef\xbb\xbf)) *("(?:[^"]+|"")*+("?))' % mark, re.MULTILINE
    )
    ends = re.compile(rb" *(%b|\r|\n|\Z)" % mark)
    for found in cell.finditer(block, max(block.rfind(b"\n", 0, start), 0)):
        if not found[2] or (b"\n" in found[1] and not ends.match(block, found.end())):
            return found.start(1)
    return None


@dataclass(frozen=True)
class _Lines:
    """Numbers the lines from a byte on. Only a message needs those before it to be counted."""

    file: File
    start: int

    def number(self, line: int) -> int:
        if self.start:
            with self.file.open() as stream:
                spans = cut(range(self.start), _COUNTED_BYTES)
                line += sum(stream.read(len(span)).count(b"\n") for span in spans)
        return line + 1


@dataclass(frozen=True)
class _Parser:
    file: File
    lines: _Lines
    encoding: str
    delimiter: str
    width: int
    empty_rows: bool
    columns: Mapping[str, int]
    spellings: Mapping[int, Spelling]
    numbers: frozenset[int]

    def parse(self, block: bytes, line: int) -> Batch:
        """Parse a block with Arrow, or if it is irregular with `csv`, which locates the fault."""
        with explaining_errors(self.file, self.encoding):
            if self.delimiter == BLANKS:
                block = single_spaced(block.decode()).encode()
            cells, empty = self._by_arrow(block) or self._by_python(block, line)
        rows: Any = range(len(next(iter(cells.values()))))
        if empty is not None and not self.empty_rows:
            rows = np.flatnonzero(~empty)
            cells = {j: values.take(rows) for j, values in cells.items()}
        columns = {name: Column(cells[j], self.spellings[j]) for name, j in self.columns.items()}
        return Batch(columns, len(rows), partial(self._place, block, line, rows), empty)

    def _by_arrow(
        self, block: bytes
    ) -> tuple[dict[int, pa.Array], NDArray[np.bool_] | None] | None:
        """Return the wanted columns, and which rows are empty. None if Arrow cannot say."""
        if b'"' in block and f'{self.delimiter} "'.encode() in block:  # it would keep these quotes
            return None
        decimal, typed = self._typed(block)
        for numbers in typed, set[int]():
            with suppress(pa.ArrowInvalid):
                cells = self._read(block, sorted(self.spellings), numbers, decimal)
                empty = _blank(list(cells.values()))
                if empty is not None:  # a word such as NA is missing, but no empty cell
                    empty = _blank(list(self._read(block, range(self.width), set(), ".").values()))
                return cells, empty
        return None

    def _typed(self, block: bytes) -> tuple[str, set[int]]:
        """Return a decimal mark, and the columns that Arrow can read as numbers with it."""
        spellings = {j: self.spellings[j] for j in self.numbers}
        if typed := {j for j, spelling in spellings.items() if reads_plainly(spelling)}:
            return ".", typed
        # Without a mark of their own, they may only be whole numbers.
        marks = (",", None) if b"," not in block or self.delimiter == "," else (",",)
        simple = {j: s for j, s in spellings.items() if not (s.thousands or s.na_values)}
        return ",", {
            j for j, s in simple.items() if s.decimal in marks and (s.decimal or s.semicolons)
        }

    def _read(
        self, block: bytes, wanted: Sequence[int], numbers: set[int], decimal: str
    ) -> dict[int, pa.Array]:
        table = csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(
                column_names=list(map(str, range(self.width))),
                use_threads=False,
                block_size=max(_BLOCK_BYTES, 2**12 * self.width, 2 * block.find(b"\n")),
            ),
            csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=b'"' in block,
                ignore_empty_lines=self.width > 1,  # else a blank line is all there is of a gap
            ),
            csv.ConvertOptions(
                column_types={
                    str(j): pa.float64() if j in numbers else pa.string() for j in wanted
                },
                include_columns=list(map(str, wanted)),
                null_values=_GAPS,
                decimal_point=decimal,
            ),
        )
        return dict(zip(wanted, (column.combine_chunks() for column in table.columns), strict=True))

    def _by_python(
        self, block: bytes, line: int
    ) -> tuple[dict[int, pa.Array], NDArray[np.bool_] | None]:
        rows, empty = [], []
        for first, _, row in records(block.decode(), self.delimiter, empty=True):
            empty.append(not any(map(str.strip, row)))
            if not empty[-1] and (len(row) < self.width or any(map(str.strip, row[self.width :]))):
                raise DataError(
                    f"Line {self.lines.number(line + first)} of {self.file} has {len(row)} cells, "
                    f"but the header has {self.width}: {self.delimiter.join(row)!r:.200}. Correct "
                    "the line, or the read options delimiter and skip."
                )
            rows.append([""] * self.width if empty[-1] else row)
        cells = {j: pa.array([row[j] for row in rows], pa.string()) for j in self.spellings}
        return cells, np.array(empty) if any(empty) else None

    def _place(self, block: bytes, line: int, rows: Sequence[int], row: int) -> str:
        found = records(block.decode(errors="replace"), self.delimiter, empty=True)
        at = rows[row] if self.width == 1 else next(islice(found, int(rows[row]), None))[0]
        return f"line {self.lines.number(line + int(at))} of {self.file}"


def _blank(columns: list[pa.Array]) -> NDArray[np.bool_] | None:
    """Return the rows that have nothing in any of these columns. None if there are none."""
    rows = None
    for values in sorted(
        columns, key=lambda each: (pa.types.is_string(each.type), each.null_count)
    ):
        if pa.types.is_string(values.type):
            blank = pc.or_(pc.equal(pc.binary_length(values), 0), pc.ascii_is_space(values))
        elif values.null_count:
            blank = values.is_null()
        else:
            return None
        rows = blank if rows is None else pc.and_(rows, blank)
        if not rows.true_count:
            return None
    return None if rows is None else rows.to_numpy(zero_copy_only=False)


def _count(block: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))

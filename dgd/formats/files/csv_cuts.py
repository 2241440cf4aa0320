"""Where to cut a CSV file between two rows, found without reading it from its start.

A line may begin inside a quoted cell or outside. Both readings are followed until one of them is
impossible, or they agree. Whoever reads the rows on either side of a cut finds the same place.
"""

import re
from typing import BinaryIO, NamedTuple

import numpy as np

MOST_LINES_IN_A_CELL = 1000
_GLANCE_BYTES = 2**17
_QUOTES = re.compile(rb'"+')


class _Reading(NamedTuple):
    row_start: int | None  # the first that it has met
    n_lines: int = 0  # for which its cell has been open


def find_cut(stream: BinaryIO, span: range, delimiters: bytes) -> int | None:
    """Return a byte in `span` at which a row surely begins, if there is one to be found."""
    stream.seek(span.start - 1)
    at = span.start - 1 + len(stream.readline())
    if _is_unquoted(stream):
        return at if at < span.stop else None
    stream.seek(at)
    readings = {False: _Reading(at), True: _Reading(None)}  # by whether a cell is open
    n_beyond = 0
    while n_beyond < 2 * MOST_LINES_IN_A_CELL:
        if line := stream.readline():
            at, n_beyond = at + len(line), n_beyond + (at >= span.stop)
            readings = _after(readings, line, at, delimiters)
        else:
            readings.pop(True, None)
        starts = [each.row_start for each in readings.values()]
        if len(starts) == 1 and starts[0] is not None:
            return starts[0] if starts[0] < span.stop else None
        if not (line and readings):
            break
    return None


def _is_unquoted(stream: BinaryIO) -> bool:
    """Tell whether no quote follows for as long as a cell may last, as in most files."""
    n_lines = 0
    while n_lines <= MOST_LINES_IN_A_CELL and (text := stream.read(_GLANCE_BYTES)):
        if b'"' in text:
            return False
        n_lines += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
    return True


def _after(
    readings: dict[bool, _Reading], line: bytes, end: int, delimiters: bytes
) -> dict[bool, _Reading]:
    """Return the readings that are still possible after a line."""
    toggles = [run for run in _QUOTES.finditer(line) if len(run[0]) % 2]
    padding = b"" if b" " in delimiters else b" "
    after: dict[bool, _Reading] = {}
    for was_open, (start, n_lines) in readings.items():
        if was_open and not toggles:
            is_open, n_lines = True, n_lines + 1
        elif was_open and not _is_border(line[toggles[0].end() :].lstrip(padding)[:1], delimiters):
            continue  # text follows the end of a cell of several lines
        else:
            is_open, n_lines = was_open, 0
            for run in toggles:  # a quote inside a cell, as in 7" disk, opens nothing
                before = line[: run.start()].rstrip(padding)[-1:]
                is_open = not is_open and _is_border(before, delimiters)
        if is_open in after:  # the two agree from here on, but not on what came before
            start, n_lines = None, min(n_lines, after[is_open].n_lines)
        if n_lines <= MOST_LINES_IN_A_CELL:
            after[is_open] = _Reading(end if start is None and not is_open else start, n_lines)
    return after


def _is_border(character: bytes, delimiters: bytes) -> bool:
    return character in delimiters + b"\r\n"  # as is no character at all

"""A division of rows into consecutive spans."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self


@dataclass(frozen=True)
class Grid:
    """Spans that begin at `starts`. Even spans are a `range`, so their number costs nothing."""

    starts: Sequence[int]
    stop: int

    @classmethod
    def even(cls, n_rows: int, size: int) -> Self:
        return cls(range(0, n_rows, max(size, 1)), n_rows)

    @classmethod
    def of_sizes(cls, sizes: Iterable[int]) -> Self:
        """Return spans of these sizes, leaving out the empty ones."""
        *starts, stop = accumulate((int(size) for size in sizes if size), initial=0)
        return cls(starts, stop)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> range:
        last = index + 1 == len(self.starts)
        return range(self.starts[index], self.stop if last else self.starts[index + 1])

    def __iter__(self) -> Iterator[range]:
        return map(self.__getitem__, range(len(self)))

    @property
    def n_rows(self) -> int:
        return self.stop - self.starts[0] if self.starts else 0

    @property
    def longest(self) -> int:
        if isinstance(self.starts, range):
            return min(self.starts.step, self.n_rows)
        return max(map(len, self), default=0)

    def part(self, first: int, stop: int) -> Self:
        """Return the spans `first` up to `stop`."""
        end = self.starts[stop] if stop < len(self) else self.stop
        return type(self)(self.starts[first:stop], end)

    def overlapping(self, rows: range) -> range:
        """Return the indices of the spans that hold any of `rows`."""
        first = bisect_right(self.starts, rows.start) - 1
        return range(max(first, 0), bisect_right(self.starts, rows.stop - 1))

    def clip(self, rows: range) -> Self:
        """Return the spans, cut down to `rows`."""
        indices = self.overlapping(rows)
        return type(self)([rows.start, *self.starts[indices.start + 1 : indices.stop]], rows.stop)

    def every(self, count: int) -> Self:
        """Join each `count` neighbours."""
        return type(self)(self.starts[::count], self.stop)

    def coarsen(self, rows: int) -> Self:
        """Join neighbours into spans of about `rows` rows."""
        return self.every(max(1, rows * len(self) // max(self.n_rows, 1)))


def cut(span: range, size: int) -> Iterator[range]:
    """Yield `span` in pieces of `size` rows."""
    for start in range(span.start, span.stop, size):
        yield range(start, min(start + size, span.stop))


def even_size(n_rows: int, most: int) -> int:
    """Return the size that cuts rows into the fewest equal spans of up to `most`."""
    return -(-n_rows // max(-(-n_rows // most), 1)) or 1

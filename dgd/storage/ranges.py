"""A remote file of which only the bytes that are needed get fetched."""

import io
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from dgd.storage.location import Location

_BRIDGED_BYTES = 2**13  # a gap between two ranges that costs less than a request


def read_range(location: Location, start: int, stop: int) -> bytes:
    """Return the bytes from `start` up to `stop`."""
    if not location.is_local:
        return location.fs.cat_file(location.path, start=start, end=stop) if start < stop else b""
    with open(location.path, "rb", buffering=0) as file:  # noqa: PTH123
        file.seek(start)
        return file.read(stop - start)


class RangeFile(io.RawIOBase):
    """Fetches the `wanted` ranges at once, side by side, and any others as they are read."""

    def __init__(self, location: Location, size: int, wanted: Iterable[range] = ()) -> None:
        self._location, self._size, self._at = location, size, 0
        self._starts, stops = list[int](), list[int]()
        for span in sorted(wanted, key=lambda span: span.start):
            if stops and span.start <= stops[-1] + _BRIDGED_BYTES:
                stops[-1] = max(stops[-1], span.stop)
            else:
                self._starts.append(span.start)
                stops.append(span.stop)
        paths = [location.path] * len(stops)
        self._fetched = location.fs.cat_ranges(paths, self._starts, stops) if stops else []
        for content in self._fetched:
            if isinstance(content, Exception):  # fsspec returns errors among the results
                raise content

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._at + size, self._size)
        content = self._between(self._at, stop) if self._at < stop else b""
        self._at += len(content)
        return content

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _between(self, start: int, stop: int) -> bytes:
        if (index := bisect_right(self._starts, start) - 1) >= 0:
            first, content = self._starts[index], self._fetched[index]
            if stop <= first + len(content):
                return content[start - first : stop - first]
        return read_range(self._location, start, stop)

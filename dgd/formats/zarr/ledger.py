"""A store's record of which rows of which files it holds, and where."""

import json
import warnings
import zlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dgd.formats.zarr.manifest import Manifest
from dgd.formats.zarr.writer import Destination
from dgd.storage.location import Location

Numbers = NDArray[np.int64]  # of rows, rising
Partition = frozenset[tuple[str, str | None]]

_MOST_BYTES_IN_ATTRIBUTES = 2**13
_SIDE_FILE = "dgd_sources.json"


class Run(NamedTuple):
    """`n_rows` of the row numbers in [start, stop). If that is not all, `bitmap` says which."""

    start: int
    stop: int
    n_rows: int
    bitmap: str = ""

    @classmethod
    def whole(cls, start: int, stop: int) -> Self:
        return cls(start, stop, stop - start)

    @classmethod
    def of(cls, numbers: Numbers) -> Self:
        start, stop = int(numbers[0]), int(numbers[-1]) + 1
        if stop - start == len(numbers):
            return cls.whole(start, stop)
        bits = np.zeros(stop - start, np.bool_)
        bits[numbers - start] = True
        packed = zlib.compress(np.packbits(bits).tobytes())
        return cls(start, stop, len(numbers), b64encode(packed).decode())

    def numbers(self) -> Numbers:
        if not self.bitmap:
            return np.arange(self.start, self.stop)
        packed = np.frombuffer(zlib.decompress(b64decode(self.bitmap)), np.uint8)
        return self.start + np.flatnonzero(np.unpackbits(packed))

    def at(self, positions: Numbers) -> Numbers:
        return self.numbers()[positions] if self.bitmap else self.start + positions

    def head(self, n_rows: int) -> Self:
        if n_rows >= self.n_rows:
            return self
        if self.bitmap:
            return self.of(self.numbers()[:n_rows])
        return self.whole(self.start, self.start + n_rows)

    def meets(self, other: "Run") -> bool:
        """Tell whether the two have a row in common."""
        start, stop = max(self.start, other.start), min(self.stop, other.stop)
        listed = [run.numbers() for run in (self, other) if run.bitmap]
        if not listed:
            return start < stop
        within = listed[0][(start <= listed[0]) & (listed[0] < stop)]
        return bool(np.isin(within, listed[-1]).any())


class Origin(NamedTuple):
    """A file that rows came from."""

    name: str
    size: int
    digest: str
    partition: Partition

    def may_be_in(self, partition: Partition) -> bool:
        """Tell whether it is this partition: the path that was opened may show only part of it."""
        return partition <= self.partition or self.partition <= partition


class Entry(NamedTuple):
    """Rows of one file that follow each other in a store."""

    file: Any  # an `Origin`, or a `File` whose digest is not known yet
    first: int  # the first one's number in the store
    rows: Run  # their numbers in the file


@dataclass
class Ledger:
    entries: list[Entry] = field(default_factory=list)  # in the store's order
    sampled: list[str] = field(default_factory=list)  # older digests, which say nothing of rows

    @classmethod
    def read(cls, location: Location, manifest: Manifest | None, n_rows: int) -> Self:
        """Read the record of a store's first `n_rows`. An append that stopped may have more."""
        if manifest is None:
            return cls()
        record = manifest.sources or {}
        try:
            if "path" in record:
                record = json.loads((location / record["path"]).read_bytes())
        except (FileNotFoundError, ValueError):
            warnings.warn(
                f"{location / record['path']} is missing or damaged, so the files that this store "
                "holds could be appended again. Restore it, or write the store again from them.",
                stacklevel=2,
            )
        files = [
            Origin(**file | {"partition": frozenset(file["partition"].items())})
            for file in record.get("files", ())
        ]
        entries = [
            Entry(files[index], first, Run(*run).head(n_rows - first))
            for index, first, *run in record.get("rows", ())
            if first < n_rows
        ]
        return cls(entries, list(manifest.files))

    def write(self, destination: Destination) -> dict[str, Any] | None:
        """Return the group's attribute: the record or, if that is long, the path of its file."""
        files = {file: i for i, file in enumerate(dict.fromkeys(e.file for e in self.entries))}
        record = {
            "files": [f._asdict() | {"partition": dict(sorted(f.partition))} for f in files],
            "rows": [[files[file], first, *rows] for file, first, rows in self.entries],
        }
        if len(content := json.dumps(record).encode()) <= _MOST_BYTES_IN_ATTRIBUTES:
            return record if files else None
        # zarr warns of a stray file in a group, but not of one in an array.
        path = f"{next(iter(destination.arrays()))}/{_SIDE_FILE}"
        (destination.location / path).write_bytes(content, destination.durable)
        return {"path": path}

    def add(self, file: Any, first: int, numbers: Numbers) -> None:
        """Record that the store has these rows of a file from its row `first` on."""
        rows = Run.of(numbers)
        if self.entries and not rows.bitmap:
            own, at, last = self.entries[-1]
            if (
                own is file
                and not last.bitmap
                and (at + last.n_rows, last.stop) == (first, rows[0])
            ):
                self.entries.pop()
                first, rows = at, Run.whole(last.start, rows.stop)
        self.entries.append(Entry(file, first, rows))


def repeats(entries: Sequence[Entry], start: int) -> Iterator[tuple[Entry, Entry]]:
    """Yield each (earlier, later) pair that shares a row, if the later is from row `start` on."""
    by_content = defaultdict(list)
    for entry in entries:
        by_content[entry.file.digest].append(entry)
    for same in by_content.values():
        reaching: list[Entry] = []
        for entry in sorted(same, key=lambda e: e.rows.start) if same[-1].first >= start else ():
            reaching = [each for each in reaching if each.rows.stop > entry.rows.start]
            for other in reaching:
                earlier, later = (other, entry) if other.first < entry.first else (entry, other)
                alike = later.first >= start and other.file.may_be_in(entry.file.partition)
                if alike and other.rows.meets(entry.rows):
                    yield earlier, later
            reaching.append(entry)

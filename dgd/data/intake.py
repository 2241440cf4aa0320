"""Follow which rows of which files a write takes, and refuse those that a store holds already."""

import hashlib
import json
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd import thresholds
from dgd.data.census import count_rows
from dgd.data.conditions import Where
from dgd.engine.runner import Runner
from dgd.errors import DataError, listing
from dgd.formats.files.file import File
from dgd.formats.files.file_table import require_same_file
from dgd.formats.side_by_side import SideBySide
from dgd.formats.zarr.ledger import Ledger, Numbers, Origin, Run, repeats
from dgd.formats.zarr.manifest import Manifest
from dgd.formats.zarr.transaction import Transaction
from dgd.rows import Grid, Read, Schema, Source, Step, Tile, View
from dgd.rows.grid import cut
from dgd.rows.views import parts_of
from dgd.storage.versions import Version, versions_of

_HASHING_THREADS = 4


@contextmanager
def begin_intake(source: Source, transaction: Transaction) -> Iterator["Intake"]:
    """Yield the intake of a write. Raise first if it takes all of a file that the store holds."""
    with ExitStack() as stack:
        intake = Intake(source, transaction, _Origins(parts_of(source)[0], stack))
        intake.require_new_files()
        yield intake


class Intake:
    """Is shown a write's rows in order, by `watching` or `count_rows`, and makes the new ledger."""

    def __init__(self, source: Source, transaction: Transaction, origins: "_Origins") -> None:
        base, steps = parts_of(source)
        self._files, self._origins, self._transaction = base.files, origins, transaction
        self._filters = [_as_sampled(step, base) for step in steps if step.drops_rows]
        self._held, self._taken, self._row = transaction.ledger(), Ledger(), transaction.old_rows
        self._copied, self._from_itself = Ledger(), False
        if isinstance(base, SideBySide) and (folder := base.catalogue and base.catalogue.folder):
            self._copied = Ledger.read(folder, Manifest.read(folder), base.layout().n_rows)
            self._from_itself = folder.overlaps(transaction.location)
        self._settled: Ledger | None = None

    def require_new_files(self) -> None:
        """Raise if the store has a row of a file that is taken whole. Its size says if it may."""
        by_size = defaultdict(set)
        for entry in () if self._filters else self._held.entries:
            by_size[entry.file.size].add(entry.file)
        alike = [
            (file, held)
            for file in (self._files if by_size else ())
            for held in by_size[file.size]
            if held.may_be_in(frozenset(file.partition.items()))
        ]
        origins = self._origins.of([file for file, _ in alike])
        pairs = zip(alike, origins, strict=True)
        self._refuse([str(file) for (file, held), own in pairs if held.digest == own.digest])

    def watching(self, tiles: Iterable[Tile]) -> Iterator[Tile]:
        """Yield the tiles, and note their rows."""
        for tile in tiles:
            if self._files or self._copied.entries:
                self._take(tile.row_numbers(), tile.schema)
            yield tile
        self.ledger()  # a short write is thus refused before it has begun

    def count_rows(self, source: Source) -> NDArray[np.int64]:
        """Count the rows in each block of an indexed source, and note them."""
        if not (self._files or self._copied.entries):
            return count_rows(source)
        blocks = _runs_by_block(source)
        for run in chain.from_iterable(blocks):
            self._take(run.numbers(), source.schema)
        if self._transaction.appends:
            self.ledger()
        return np.array([sum(run.n_rows for run in runs) for runs in blocks], np.int64)

    def ledger(self) -> Ledger:
        """Return the record of the store with the new rows, or raise if they repeat any."""
        if self._settled is None:
            held, taken = self._held, self._taken.entries
            if self._files:
                origins = self._origins.of([entry.file for entry in taken])
                taken = [e._replace(file=own) for e, own in zip(taken, origins, strict=True)]
            sampled = list(dict.fromkeys([*held.sampled, *self._copied.sampled]))
            ledger = Ledger([*held.entries, *taken], sampled)
            if not self._from_itself:
                self._require_new_rows(ledger)
            self._settled = ledger
        return self._settled

    def _take(self, numbers: Numbers, schema: Schema) -> None:
        """Note the next rows, given by their numbers in the source."""
        if self._files:
            places: Any = schema.place_of_row
            for (file, _), at, rows in _divided(numbers, places.files):
                if not self._taken.entries or self._taken.entries[-1].file is not file:
                    self._require_not_sampled(file)
                    self._origins.expect(file)
                self._taken.add(file, self._row + at, rows)
        for (origin, _, run), at, positions in _divided(numbers, self._copied.entries):
            if len(positions := positions[positions < run.n_rows]):  # the others had no file
                self._taken.add(origin, self._row + at, run.at(positions))
        self._row += len(numbers)

    def _require_new_rows(self, ledger: Ledger) -> None:
        start, transaction = self._transaction.old_rows, self._transaction
        names = {e.first: str(e.file) if self._files else e.file.name for e in self._taken.entries}
        pairs = list(repeats(ledger.entries, start))
        self._refuse([names[later.first] for earlier, later in pairs if earlier.first < start])
        if pairs and self._files:  # a store that has rows twice was meant to
            original, copy = (names[entry.first] for entry in pairs[0])
            twice = f"{copy} is a copy of {original}, so their rows"
            if transaction.appends:
                raise DataError(
                    f"{twice} would be in {transaction.location} twice. Nothing was appended: "
                    "leave one of them out."
                )
            warnings.warn(f"{twice} are in {transaction.location} twice.", stacklevel=2)

    def _require_not_sampled(self, file: File) -> None:
        """Raise if an earlier dgd recorded the file: whole, or under the same conditions."""
        filters: list[Any] = [[], list(filter(None, self._filters))]
        for digest in file.sampled_digests() if self._held.sampled else ():
            keys = (hashlib.sha256(json.dumps([digest, each]).encode()) for each in filters)
            if any(key.hexdigest()[:32] in self._held.sampled for key in keys):
                self._refuse([str(file)])

    def _refuse(self, names: Sequence[str]) -> None:
        if names:
            raise DataError(
                f"{self._transaction.location} already holds rows of "
                f"{listing(list(dict.fromkeys(names)))}, or of a copy, that would be added again. "
                "Nothing was appended: leave that file out, or select only its other rows."
            )


class _Origins:
    """Hashes files beside their parse: on workers or threads or, if downloaded, as they pass."""

    def __init__(self, base: Source, stack: ExitStack) -> None:
        files, client = base.files, getattr(base, "client", None)
        stamps = versions_of(base.locations()) if files else ()
        self._stamps = dict(zip(map(id, files), stamps, strict=True))
        self._seen = {
            id(file): stack.enter_context(file.digesting())
            for file in files
            if not (client or file.location.is_local or file.kind == "parquet")
        }
        self._futures: dict[int, Future[Origin]] = {}
        self._stop = None if client else Event()
        if client:
            self._pool = client.get_executor(pure=False)
            stack.callback(self._pool.shutdown, wait=False)
        else:
            self._pool = ThreadPoolExecutor(_HASHING_THREADS, "dgd-hash")
            stack.callback(self._pool.shutdown, cancel_futures=True)
            stack.callback(self._stop.set)  # type: ignore[union-attr]

    def expect(self, file: File) -> None:
        """Begin to hash a file, unless its parse will."""
        if id(file) not in self._seen:
            self._future(file)

    def of(self, files: Sequence[File]) -> list[Origin]:
        return [future.result() for future in list(map(self._future, files))]

    def _future(self, file: File) -> Future[Origin]:
        if id(file) not in self._futures:
            known = self._stamps[id(file)], self._seen.get(id(file)), self._stop
            self._futures[id(file)] = self._pool.submit(_origin, file, *known)
        return self._futures[id(file)]


def _origin(
    file: File, stamp: Version | None, seen: list[str] | None, stop: Event | None
) -> Origin:
    digest = seen[-1] if seen else file.digest(stop)
    require_same_file(file, stamp, elsewhere=stop is None)
    return Origin(file.name, file.size, digest, frozenset(file.partition.items()))


def _as_sampled(step: Step, base: Source) -> Any:
    """Return a step's identity as an earlier dgd had it, which read no fitted number as text."""
    if isinstance(step, Where):
        schema = base.schema
        numbers = {*schema.feature_names, *(schema.target_names or ()), schema.weight_name}
        numbers -= set(map(schema.name, schema.levels))
        readings = {k: v for k, v in step.readings.items() if step.columns[k] not in numbers}
        step = replace(step, readings=readings)
    return step.identity()


def _divided(numbers: Numbers, parts: Sequence[Any]) -> Iterator[tuple[Any, int, Numbers]]:
    """Divide row numbers among `parts`, each of which has its first row as its second item.

    Yield each part that gets any, where in `numbers` they begin, and their numbers within it.
    """
    low, high = (bisect_right(parts, row, key=itemgetter(1)) for row in numbers[[0, -1]])
    parts = parts[max(low - 1, 0) : high]
    starts = np.searchsorted(numbers, [part[1] for part in parts]).tolist()
    for part, start, stop in zip(parts, starts, [*starts[1:], len(numbers)], strict=False):
        if start < stop:
            yield part, start, numbers[start:stop] - part[1]


def _runs_by_block(source: Source) -> list[list[Run]]:
    """Return the numbers of the rows in each block. A filtered view takes a pass."""
    layout = source.layout()
    if layout.unfiltered:
        spans = (cut(block, thresholds.TILE_ROWS) for block in layout.blocks)
        return [[Run.whole(span.start, span.stop) for span in block] for block in spans]
    with Runner(source.for_counting() if isinstance(source, View) else source) as runner:
        parts = runner.divide("count", layout.blocks)
        return list(chain(*runner.run("count", [(partial(_runs, part), part) for part in parts])))


def _runs(blocks: Grid, read: Read) -> list[list[Run]]:
    return [[Run.of(tile.row_numbers()) for tile in read(block) if len(tile)] for block in blocks]

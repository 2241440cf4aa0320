"""Tables whose log says which files count: Delta, Iceberg, Hudi and Spark's streaming output.

Their folders also hold files that were removed or never committed.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from dgd.errors import DataError
from dgd.formats.files.delta import EXPORT, LOG, DeltaTable
from dgd.formats.files.file import File, plain_path
from dgd.formats.files.walk import Parts, Selection
from dgd.storage.location import Location

_SPARK_LOG = "_spark_metadata"
# Delta comes first, because a Delta table may carry the others' metadata too.
MARKS = {LOG: "Delta", ".hoodie": "Hudi", "metadata": "Iceberg", _SPARK_LOG: "Spark"}
ICEBERG_METADATA = re.compile(r".*\.metadata\.json(\.gz)?")


class Place(NamedTuple):
    """Where a file or folder lies in a table."""

    kind: str
    table: Location
    inner: str


class Logs:
    """Finds the tables that files lie in. It asks about a folder once, and reads a log once."""

    def __init__(self) -> None:
        self._kinds: dict[Location, str | None] = {}
        self._delta = cache(DeltaTable.at)
        self._committed = cache(_committed)
        self._around = cache(self._table_around)

    def learn(self, selection: Selection, folders: set[Parts]) -> None:
        """Note the tables among the folders that a walk saw, which saves a request for each."""
        for parts in [(), *folders]:
            marks = [mark for mark in MARKS if (*parts, mark) in folders]
            folder = selection.locate(parts)
            self._kinds[folder] = _kind(folder, marks)
        self._around.cache_clear()

    def place(self, location: Location) -> Place | None:
        """Return the nearest table that holds a file, by its path or through a linked folder."""
        if (found := self._around(location.parent)) is None:
            return None
        return found._replace(inner=found.inner + plain_path(location).rpartition("/")[2])

    def current(self, file: File, place: Place) -> File | None:
        """Return the file as its table describes it. None if the table does not count it."""
        if place.kind == "Spark":
            return file if file.name in self._committed(place.table) else None
        if place.kind != "Delta":
            raise DataError(
                f"{place.table.shown} is an Apache {place.kind} table, whose folder keeps removed "
                f"rows too. dgd does not read its log. {EXPORT}"
            )
        table = self._delta(place.table)
        if (live := table.files.get(place.inner)) is None:
            return None
        if live.has_deleted_rows:
            raise DataError(
                f"The Delta table {place.table.shown} has deletion vectors, which dgd does not "
                f"apply. Remove them with REORG TABLE ... APPLY (PURGE). Or: {EXPORT}"
            )
        partition = {**file.partition, **live.partition}
        return replace(file, partition=partition, schema=table.schema, listed_size=live.size)

    def expected(self, selection: Selection, folders: set[Parts]) -> Iterator[Parts]:
        """Yield the selected files that Delta logs name, whether or not they are there."""
        tables = [parts[:-1] for parts in folders if parts[-1] == LOG and len(parts) > 1]
        for above in [(), *filter(selection.enters, tables)]:
            place = self.place(selection.locate((*above, "*")))
            if place and place.kind == "Delta":
                prefix = place.inner.removesuffix("*")
                for path in self._delta(place.table).files:
                    parts = (*above, *path.removeprefix(prefix).split("/"))
                    if path.startswith(prefix) and selection.holds(parts):
                        yield parts

    def _table_around(self, folder: Location) -> Place | None:
        """Return the place of a file in `folder`, but for its name."""
        found = self._above(Location(folder.fs, f"{folder.path}/"))
        if found is None and folder.is_local:
            return self._above(Location(folder.fs, f"{os.path.realpath(folder.path or '/')}/"))
        return found

    def _above(self, location: Location) -> Place | None:
        folder = location
        while (folder := folder.parent).path:
            if folder not in self._kinds:
                if folder.is_http:  # a server may answer to any name
                    return None
                self._kinds[folder] = _kind(folder, [m for m in MARKS if _is_folder(folder / m)])
            if kind := self._kinds[folder]:
                inner = plain_path(location).removeprefix(f"{plain_path(folder)}/")
                return Place(kind, folder, inner)
            if folder.path.endswith("/.."):  # what precedes it need not lie above the file
                return None
        return None


def _kind(folder: Location, marks: list[str]) -> str | None:
    for mark in marks:
        if mark != "metadata" or any(map(ICEBERG_METADATA.fullmatch, _names(folder / mark))):
            return MARKS[mark]
    return None


def _is_folder(location: Location) -> bool:
    with suppress(OSError):  # one may be allowed to read a folder, but not those above it
        return bool(location.fs.isdir(location.path))
    return False


def _names(folder: Location) -> list[str]:
    with suppress(PermissionError):
        return folder.names()
    return []


def _committed(folder: Location) -> set[str]:
    """Return the names of the files that a Spark stream has committed. Each has a unique id."""
    log = folder / _SPARK_LOG
    found = (re.fullmatch(r"(\d+)(\.compact)?", name) for name in log.names())
    batches = {match[0]: int(match[1]) for match in found if match}
    first = max((n for name, n in batches.items() if name.endswith(".compact")), default=0)
    names = set()
    for batch in (log / name for name, n in batches.items() if n >= first):
        try:
            records = map(json.loads, batch.read_bytes().splitlines()[1:])
            names |= {unquote(record["path"].rpartition("/")[2]) for record in records}
        except (ValueError, KeyError) as error:
            raise DataError(f"Spark's log {batch.shown} is damaged ({error}). {EXPORT}") from None
    return names

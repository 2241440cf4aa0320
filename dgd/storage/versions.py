"""Which version of a file is there: a value that changes when the file is rewritten."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dgd.read_ahead import ReadAhead
from dgd.storage.location import Location

_MARKS = "ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "last_modified"
_FEW_FILES = 32  # are asked for side by side. More are listed.


class Version(NamedTuple):
    size: int | None
    mark: str  # a checksum, or the time of the last change
    inode: int = 0

    @property
    def portable(self) -> tuple[int | None, str]:
        """What another host sees too."""
        return self.size, self.mark


def version_of(location: Location) -> Version | None:
    """Return the version of a file. None if it is gone."""
    try:
        if location.is_local:
            found = os.stat(location.path)  # noqa: PTH116  a Path takes longer than the call
            return Version(found.st_size, str(found.st_mtime_ns), found.st_ino)
        location.fs.invalidate_cache()
        info = location.fs.info(location.path)
        if location.in_process:  # its details lack the time of a change
            info["mtime"] = location.fs.modified(location.path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _from_details(info)


def versions_of(locations: Sequence[Location]) -> list[Version | None]:
    """Return the version of each file, in few requests."""
    first = locations[0]
    if len(locations) == 1 or first.is_local or first.in_process:
        return list(map(version_of, locations))
    listed = {}
    if len(locations) > _FEW_FILES and first.is_object_storage:
        folder = posixpath.commonpath([each.parent.path for each in locations])
        if folder and all(each.fs is first.fs for each in locations):
            first.fs.invalidate_cache()
            listed = first.fs.find(folder, detail=True)

    def version(location: Location) -> Version | None:
        info = listed.get(location.path)
        return version_of(location) if info is None else _from_details(info)

    if listed:
        return list(map(version, locations))
    with ReadAhead(version, locations, _FEW_FILES) as versions:
        return list(versions)


def _from_details(info: Mapping[str, Any]) -> Version:
    mark = next(filter(None, map(info.get, _MARKS)), "")
    return Version(info.get("size"), str(mark).strip('"'))

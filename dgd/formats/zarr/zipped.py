"""The members of a zip file, read in place.

zarr's and fsspec's own readers share one open file, so threads wait for each other and forked
processes move each other's offset. Here each read asks the storage for its own range of bytes.
"""

import io
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fsspec import AbstractFileSystem

from dgd.errors import DataError
from dgd.storage.location import Location
from dgd.storage.ranges import RangeFile

_HEADER = struct.Struct("<4s22xHH")  # a signature, and the lengths of the name and the extras
_HEADER_BYTES = 1024  # usually enough for both
_BUFFER_BYTES = 2**23


@dataclass(frozen=True)
class _Directory:
    stamp: object
    files: dict[str, zipfile.ZipInfo]
    folders: dict[str, set[str]]  # the paths in each


class ZipMembers(AbstractFileSystem):
    """A read-only file system in which the zip file at `archive` is a folder of the same path."""

    protocol = "zip"
    cachable = False

    def __init__(self, archive: Location) -> None:
        super().__init__()
        self.archive = archive
        self._known: _Directory | None = None

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.rstrip("/")

    def unstrip_protocol(self, name: str) -> str:
        return str(Location(self.archive.fs, name))

    def invalidate_cache(self, path: str | None = None) -> None:
        self._known = None

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        directory = self._directory()
        if path in directory.folders:
            return {"name": path, "type": "directory", "size": 0}
        member = self._member(path)
        identity = {"ETag": f"{member.CRC:08x}", "mtime": directory.stamp}
        return {"name": path, "type": "file", "size": member.file_size, **identity}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        paths = sorted(self._directory().folders.get(path, ()))
        return list(map(self.info, paths)) if detail else paths

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        member = self._member(path)
        wanted = range(member.file_size)[start:end]
        if member.compress_type == zipfile.ZIP_STORED and len(wanted) < member.file_size:
            file = _bytes(self.archive, member.header_offset, _HEADER.size)
            with _reading(self.archive):
                first = member.header_offset + _HEADER.size + _rest_of_header(file) + wanted.start
            return _bytes(self.archive, first, len(wanted)).readall()
        with self._open(path) as stream, _reading(self.archive):
            stream.seek(wanted.start)
            return stream.read(len(wanted))

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        member = self._member(path)
        size = member.compress_size + _HEADER_BYTES
        raw = _bytes(self.archive, member.header_offset, size + 2**17)  # the longest header
        file = io.BufferedReader(raw, min(size, _BUFFER_BYTES))
        with _reading(self.archive):
            file.read(_rest_of_header(file))
            return _Member(file, member, self.archive)

    def _member(self, path: str) -> zipfile.ZipInfo:
        if member := self._directory().files.get(path):
            return member
        raise FileNotFoundError(path)

    def _directory(self) -> _Directory:
        self._known = known = self._known or _read_directory(self.archive, self.archive.stamp())
        return known


class _Member(zipfile.ZipExtFile):
    """A member's content, which is checked against its CRC as it ends."""

    def __init__(self, file: Any, member: zipfile.ZipInfo, archive: Location) -> None:
        super().__init__(file, "r", member, close_fileobj=True)
        self.size, self._archive = member.file_size, archive

    def read(self, n: int | None = -1) -> bytes:
        with _reading(self._archive):
            return super().read(n)


def _bytes(file: Location, start: int, size: int) -> RangeFile:
    """Return up to `size` bytes of a file, from `start`."""
    stream = RangeFile(file, start + size)
    stream.seek(start)
    return stream


def _rest_of_header(file: Any) -> int:
    """Read the fixed part of a member's header, and return how many more bytes it has."""
    signature, name, extras = _HEADER.unpack(file.read(_HEADER.size))
    if signature != b"PK\3\4":
        raise zipfile.BadZipFile("a member is not where the directory says")
    return name + extras


@lru_cache(maxsize=4)  # each task on a worker gets a new `ZipMembers`
def _read_directory(archive: Location, stamp: object) -> _Directory:
    with _reading(archive), archive.fs.open(archive.path, "rb") as file:
        members = [each for each in zipfile.ZipFile(file).infolist() if not each.is_dir()]
    if any(member.flag_bits & 1 for member in members):
        raise DataError(f"{archive} is encrypted. Unpack it, and open the folder.")
    files, folders = {}, defaultdict[str, set[str]](set)
    for member in members:  # of two with one name, zarr wrote the later to replace the earlier
        path = f"{archive.path}/{member.filename.removeprefix('./')}"
        files[path] = member
        while path != archive.path:
            parent = path.rpartition("/")[0]
            folders[parent].add(path)
            path = parent
    return _Directory(stamp, files, dict(folders))


@contextmanager
def _reading(archive: Location) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError) as error:
        raise DataError(
            f"{archive} cannot be read as a zip file: {error}. Restore it from a copy, or pack "
            "it again."
        ) from error

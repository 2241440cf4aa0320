"""One file of rows, on its own or in a zip archive, and its bytes."""

import csv
import gzip
import hashlib
import io
import lzma
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from threading import Event
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import unquote, urlsplit

import dask
from fsspec.compression import compr
from fsspec.utils import infer_compression

from dgd.errors import DataError
from dgd.storage.location import Location
from dgd.storage.versions import Version, version_of

if TYPE_CHECKING:
    import pyarrow as pa

PARQUET_MAGIC = b"PAR1"

_KINDS = {
    **dict.fromkeys(["csv", "tsv", "tab", "txt", "dat"], "csv"),
    **dict.fromkeys(["parquet", "parq", "pq"], "parquet"),
    **dict.fromkeys(["svm", "svmlight", "libsvm"], "svmlight"),
}
_WINDOWS, _WINDOW_BYTES, _HASHED_BYTES = 64, 2**18, 2**20
_HEAD_BYTES, _LONGEST_LINE = 2**12, 2**26
_MOST_BYTES_OF_NOTHING = 64  # what compression may make of an empty file
_ZIP_LENGTHS_AT = 26  # in a member's header: of the name and the extras, which precede its bytes
_SVMLIGHT = re.compile(rb"(#.*\n)*[-+.\de]+( +qid:\d+)?[ \t]+\d+:[-+.\de]+\s")
_TAR = re.compile(rb".{257}ustar(\x0000|  \x00)", re.DOTALL)
_DAMAGE = EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, csv.Error, struct.error


@dataclass(frozen=True, repr=False)
class File:
    """A file, or a member of the zip archive at `location`."""

    location: Location
    partition: Mapping[str, str | None] = field(default_factory=dict)  # from NAME=VALUE folders
    inherited: frozenset[str] = frozenset()  # the partition names at or above the path given
    schema: "pa.Schema | None" = None  # of the Delta table, with its partition columns
    listed_size: int | None = None
    member: str | None = None
    is_only_member: bool = False
    _listeners: dict[object, list[str]] = field(default_factory=dict, init=False, compare=False)

    def __str__(self) -> str:
        return self.location.shown + (f"/{self.member}" if self.member else "")

    def __repr__(self) -> str:
        return f"File({str(self)!r})"

    @cached_property
    def name(self) -> str:
        return (self.member or plain_path(self.location)).rpartition("/")[2]

    @cached_property
    def compression(self) -> str | None:
        name = self.name.lower()
        return "lz4" if name.endswith(".lz4") else infer_compression(name)

    @cached_property
    def suffix(self) -> str:
        """The ending in lower case, before that of any compression."""
        return ["", *self.name.lower().split(".")[1:]][-2 if self.compression else -1]

    @property
    def kind(self) -> str | None:
        """The format that the name says."""
        return _KINDS.get(self.suffix)

    @property
    def is_plain(self) -> bool:
        """Whether `location` itself holds the bytes."""
        return not self.compression and self.member is None

    @cached_property
    def has_ranges(self) -> bool:
        """Whether any range of its bytes can be read without those before."""
        return self.is_plain and not self.location.is_http

    @property
    def size(self) -> int:
        """The stored bytes. They are asked for only if the listing had none, as on HTTP."""
        if self.listed_size is not None:
            return self.listed_size
        return self.location.fs.size(self.location.path) or 0

    def is_empty(self) -> bool:
        """Whether it is known to hold no bytes. Only a tiny compressed file is read to tell."""
        if self.listed_size is None or self.is_plain:
            return self.listed_size == 0
        return self.listed_size <= _MOST_BYTES_OF_NOTHING and not self.head()

    def stamp(self) -> Version | None:
        """Return a value that changes when the file is rewritten. None if it is gone."""
        return version_of(self.location)

    def format(self) -> str:
        """Return the format that the name says, or else that the content starts with."""
        if self.kind and self.suffix not in ("txt", "dat"):
            return self.kind
        self._refuse_tar(start := self.head())
        return format_of(start)

    def head(self) -> bytes:
        """Return the first few kilobytes, decompressed."""
        if self.listed_size == 0:
            return b""
        if self.has_ranges:  # open() would fetch megabytes ahead
            return self.location.fs.cat_file(self.location.path, start=0, end=_HEAD_BYTES)
        with explaining_errors(self), self._stored(seekable=False) as stored:
            return self._decompressed(stored).read(_HEAD_BYTES)

    @contextmanager
    def open(self, ahead: int | None = None) -> Iterator[BinaryIO]:
        """Open the decompressed bytes. They are seekable unless they are compressed text.

        `ahead` limits how many more than are asked for get fetched from remote storage.
        """
        with ExitStack() as stack:
            stored = stack.enter_context(self._stored(not self.compression, ahead))
            if listeners := list(self._listeners.values()):
                stored = io.BufferedReader(_Hashing(stored, listeners))
            stream = stack.enter_context(self._decompressed(stored))
            start = b"" if self.is_plain and self.kind != "csv" else stream.peek(_HEAD_BYTES)
            self._refuse_tar(start)
            if not self.is_plain and start.startswith(PARQUET_MAGIC):
                # Parquet is read out of order, and each step back would decompress from the top.
                folder = dask.config.get("temporary-directory", None)
                copy = stack.enter_context(tempfile.TemporaryFile(prefix="dgd-", dir=folder))
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                stream = copy
            yield stream

    def digest(self, stop: Event | None = None) -> str:
        """Hash all the bytes of the file or the member, unless `stop` is set first."""
        digest, buffer = hashlib.sha256(), memoryview(bytearray(_HASHED_BYTES))
        with explaining_errors(self), self._stored(seekable=False) as stream:
            while count := stream.readinto(buffer):
                if stop and stop.is_set():
                    raise CancelledError
                digest.update(buffer[:count])
        return digest.hexdigest()

    @contextmanager
    def digesting(self) -> Iterator[list[str]]:
        """Yield a list that gets the `digest` whenever `open` is read from front to back."""
        key = object()
        try:
            yield self._listeners.setdefault(key, [])
        finally:
            del self._listeners[key]

    def sampled_digests(self) -> list[str]:
        """Return the digests by which older stores know a file: of its size, partition and 16 MB.

        Their writer saw only the partition below the path that it opened, so each depth has one.
        """
        # That writer took an archive of one member for a compressed file.
        file = replace(self, member=None) if self.is_only_member else self
        pairs = list(self.partition.items())
        with explaining_errors(self), file._stored(seekable=True) as stream:  # noqa: SLF001
            size = stream.seek(0, io.SEEK_END)
            starts = (f"{size} {dict(pairs[depth:])}" for depth in range(len(pairs) + 1))
            digests = [hashlib.sha256(start.encode()) for start in starts]
            for start, stop in _windows(size):
                if file.member is None:  # a stream would fetch megabytes ahead
                    window = self.location.fs.cat_file(self.location.path, start=start, end=stop)
                else:
                    window = stream.read(stop - stream.seek(start))
                for digest in digests:
                    digest.update(window)
        return [digest.hexdigest() for digest in digests]

    @contextmanager
    def _stored(self, seekable: bool, ahead: int | None = None) -> Iterator[Any]:
        """Open the file or the member, still compressed as its name says."""
        with _open(self.location, seekable or self.member is not None, ahead) as stream:
            if self.member is None:
                yield stream
                return
            # ZipFile would parse the whole directory again for each member.
            info = _directory(self.location, self.stamp()).get(self.member)
            if info is None:
                raise FileNotFoundError(f"{self} is gone. Open the archive again.")
            stream.seek(info.header_offset + _ZIP_LENGTHS_AT)
            stream.seek(sum(struct.unpack("<HH", stream.read(4))), io.SEEK_CUR)
            with io.BufferedReader(zipfile.ZipExtFile(stream, "r", info)) as member:  # type: ignore[type-var]
                yield member

    def _decompressed(self, stored: Any) -> Any:
        # A name like a.parquet.gz often means only that the pages inside are compressed.
        if not self.compression or stored.peek(4).startswith(PARQUET_MAGIC):
            return stored
        # zstandard ends quietly at a cut, and the module bz2 at a damaged second stream.
        if self.compression in ("zstd", "lz4", "bz2"):
            import pyarrow as pa

            return io.BufferedReader(pa.CompressedInputStream(stored, self.compression))
        if self.compression == "gzip":
            return io.BufferedReader(gzip.GzipFile(fileobj=stored))  # type: ignore[type-var]
        return io.BufferedReader(compr[self.compression](stored, mode="rb"))

    def _refuse_tar(self, start: bytes) -> None:
        if _TAR.match(start):
            raise DataError(f"{self} is a tar archive. Unpack it, and open the folder.")


class _Hashing(io.RawIOBase):
    """A stream that gives `listeners` its digest at its end, unless it was read out of order."""

    def __init__(self, stream: Any, listeners: list[list[str]]) -> None:
        self._stream, self._listeners, self._digest = stream, listeners, hashlib.sha256()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream.seekable()

    def tell(self) -> int:
        return self._stream.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._listeners = []
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._digest.update(buffer[:count])
        for listener in () if count else self._listeners:
            listener.append(self._digest.hexdigest())
        return count


def format_of(start: bytes) -> str:
    """Return the format of a file that starts with these bytes."""
    if start.startswith(PARQUET_MAGIC):
        return "parquet"
    return "svmlight" if _SVMLIGHT.match(start) else "csv"


def plain_path(location: Location) -> str:
    """Return the path. Of an HTTP URL, that is without host, query and escapes."""
    return unquote(urlsplit(location.path).path) if location.is_http else location.path


def zip_members(location: Location) -> list[zipfile.ZipInfo]:
    with _open(location, seekable=True) as stream, zipfile.ZipFile(stream) as archive:
        return [info for info in archive.infolist() if not info.is_dir()]


@lru_cache(maxsize=2)
def _directory(location: Location, stamp: object) -> dict[str, zipfile.ZipInfo]:
    """Return an archive's members by name. They are remembered while its `stamp` is the same."""
    return {info.filename: info for info in zip_members(location)}


@contextmanager
def explaining_errors(file: File, encoding: str = "utf-8") -> Iterator[None]:
    """Turn a wrong encoding or damage into a `DataError` that names the file."""
    try:
        yield
    except UnicodeError as error:
        raise DataError(
            f"{file} is not {encoding} text ({error}). Name its encoding with a read option, such "
            "as encoding='cp1252' or encoding='utf-16'."
        ) from None
    except (FileNotFoundError, PermissionError):
        raise
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and (error.errno or file.is_plain):
            raise
        raise DataError(f"{file} is damaged or cut short ({error}). Export it again.") from None


def whole_lines(stream: Any, size: int, file: File) -> Any:
    """Read about `size` more of a text or binary stream, up to the end of a line."""
    piece, rest = stream.read(size), stream.readline(_LONGEST_LINE)
    if len(rest) == _LONGEST_LINE:
        raise DataError(f"{file} has a line of over {_LONGEST_LINE:,} bytes, which is the limit.")
    return piece + rest


def _open(location: Location, seekable: bool, ahead: int | None = None) -> Any:
    if location.is_local:
        return open(location.path, "rb")  # noqa: PTH123
    if location.in_process:  # fsspec gives every reader the same object, and so one position
        return io.BufferedReader(io.BytesIO(location.read_bytes()))
    # Without blocks, HTTP needs one request and no server that knows of ranges.
    options = {"block_size": 0} if location.is_http and not seekable else {}
    options |= {"block_size": ahead} if ahead and not location.is_http else {}
    try:
        return io.BufferedReader(location.fs.open(location.path, "rb", **options))
    except FileNotFoundError:
        raise FileNotFoundError(f"{location.shown} is gone, or access to it has ended.") from None


def _windows(size: int) -> list[tuple[int, int]]:
    step = max(_WINDOW_BYTES, (size - _WINDOW_BYTES) // (_WINDOWS - 1))
    return [(start, min(start + _WINDOW_BYTES, size)) for start in range(0, size, step)]

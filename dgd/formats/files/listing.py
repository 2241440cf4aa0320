"""The files that a path, a list, a glob or a partitioned folder stands for."""

import csv
import hashlib
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO
from urllib.parse import unquote

import zstandard
from fsspec.core import OpenFile
from fsspec.utils import infer_compression

from dgd.errors import DataError, listing
from dgd.storage.location import Location, PathLike, StorageOptions

Paths = PathLike | Sequence[PathLike]

_KINDS = {
    **dict.fromkeys(["csv", "tsv", "tab", "txt", "dat"], "csv"),
    **dict.fromkeys(["parquet", "parq", "pq"], "parquet"),
    **dict.fromkeys(["svm", "svmlight", "libsvm"], "svmlight"),
}
_NOT_READ = "xlsx", "xls", "ods", "json", "jsonl", "npz", "npy", "h5", "h5ad", "nc", "pkl"
_ZARR_MARKS = "zarr.json", ".zgroup", ".zarray"
_WINDOWS, _WINDOW_BYTES = 64, 2**18
_LONGEST_LINE = 2**26
_SVMLIGHT = re.compile(rb"(#.*\n)*[-+.\de]+( +qid:\d+)?[ \t]+\d+:[-+.\de]+\s")
_DAMAGE = EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, zstandard.ZstdError, csv.Error


@dataclass(frozen=True)
class File:
    location: Location
    partition: Mapping[str, str | None] = field(default_factory=dict)  # from NAME=VALUE folders

    def __str__(self) -> str:
        return str(self.location)

    @property
    def compression(self) -> str | None:
        return infer_compression(self.location.path.lower())

    @property
    def suffix(self) -> str:
        parts = self.location.path.lower().rpartition("/")[2].split(".")[1:]
        return ["", *parts[: len(parts) - bool(self.compression)]][-1]

    @property
    def kind(self) -> str | None:
        return _KINDS.get(self.suffix)

    def format(self) -> str:
        """What the name says, or else how the content starts."""
        if self.kind and self.suffix not in ("txt", "dat"):
            return self.kind
        with reading(self), self.open() as stream:
            start = stream.read(2**12)
        return (
            "parquet" if start[:4] == b"PAR1" else "svmlight" if _SVMLIGHT.match(start) else "csv"
        )

    def open(self) -> AbstractContextManager[BinaryIO]:
        """The content, decompressed."""
        return OpenFile(self.location.fs, self.location.path, "rb", self.compression)

    def digest(self) -> str:
        """Of the size and content. Of a file over 16 MB, that much is read, in even steps."""
        size = self.location.fs.size(self.location.path)
        digest = hashlib.sha256(f"{size} {dict(self.partition)}".encode())
        step = max(_WINDOW_BYTES, (size - _WINDOW_BYTES) // (_WINDOWS - 1))
        for start in range(0, size, step):
            stop = min(start + _WINDOW_BYTES, size)
            digest.update(self.location.fs.cat_file(self.location.path, start=start, end=stop))
        return digest.hexdigest()


@contextmanager
def reading(file: File, encoding: str = "utf-8") -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise DataError(
            f"{file} is not {encoding} text ({error}). Name its encoding with a read option, such "
            "as encoding='cp1252' or encoding='utf-16'."
        ) from None
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and (error.errno or not file.compression):
            raise
        raise DataError(f"{file} is damaged or cut short ({error}). Export it again.") from None


def whole_lines(stream: Any, size: int, file: File) -> Any:
    """About `size` more of a text or binary stream, up to the end of a line."""
    piece, rest = stream.read(size), stream.readline(_LONGEST_LINE)
    if len(rest) == _LONGEST_LINE:
        raise DataError(f"{file} has a line of over {_LONGEST_LINE:,} bytes, which is the limit.")
    return piece + rest


def find_files(paths: Paths, storage_options: StorageOptions) -> list[File] | None:
    """In the order given, and by name within a folder or a glob. None for a zarr group."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise DataError("The list of files is empty. Check the pattern that made it.")
    files: list[File] = []
    for path in given:
        found = _expand(Location.of(path, storage_options))
        if found is None:
            if len(given) == 1:
                return None
            raise FileNotFoundError(f"There are no CSV or Parquet files at {path}. Check the path.")
        files += found
    if len({str(file) for file in files}) < len(files):
        raise DataError("A file is named more than once, so its rows would count twice.")
    if foreign := [str(file) for file in files if file.suffix in _NOT_READ]:
        raise DataError(
            f"dgd reads CSV, Parquet, svmlight and zarr, but not {listing(foreign)}. Convert it."
        )
    return files


def _expand(location: Location) -> list[File] | None:
    fs, path = location.fs, location.path
    fs.invalidate_cache()
    if fs.isfile(path):
        return [File(location)]
    if any((location / mark).exists() for mark in _ZARR_MARKS):
        return None
    if fs.isdir(path):
        root, names = path, fs.find(path)
    elif magic := re.search(r"[*?\[]", path):
        root, names = path[: magic.start()].rpartition("/")[0], fs.glob(path)
        names = [inner for name in names for inner in fs.find(name)]
        if not names:
            raise FileNotFoundError(f"No file matches {location}. Check the pattern.")
    else:
        return None
    files = []
    for name in sorted(names, key=_natural):
        *folders, _ = parts = name.removeprefix(root).strip("/").split("/")
        # Writers leave marks and unfinished files under such names.
        if not any(part.startswith((".", "_")) and "=" not in part for part in parts):
            pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
            partition = {k: None if v == "__HIVE_DEFAULT_PARTITION__" else v for k, v in pairs}
            files.append(File(Location(fs, name), partition))
    if root == path:  # a folder may hold a README too
        files = [file for file in files if file.kind or file.compression]
        files = [file for file in files if file.suffix != "txt"] or files
    return files or None


def _natural(name: str) -> list[str | int]:
    """part-2 comes before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

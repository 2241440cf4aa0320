"""A file or folder, on a local disk or behind any fsspec URL."""

import errno
import hashlib
import os
import posixpath
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import urlsplit

from fsspec import AbstractFileSystem
from fsspec.core import split_protocol, url_to_fs
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFile

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_IDENTITY = "size", "ino", "mtime", "ETag", "etag", "LastModified", "generation"
_OBJECT_STORAGE = frozenset({"s3", "gcs", "abfs", "memory"})


@dataclass(frozen=True)
class Location:
    """A path on a file system. It is absolute, so it means the same to a worker elsewhere."""

    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, path: PathLike, storage_options: StorageOptions = None) -> Self:
        text = os.fspath(path)
        if "://" not in text:  # fsspec would read "::" in a plain name as a chain of URLs
            return cls(LocalFileSystem(), str(Path(text).expanduser().absolute()))
        fs, inner = url_to_fs(text, **(storage_options or {}))
        return cls(fs, inner.rstrip("/"))

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.fs, f"{self.path}/{name}") if name else self

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def shown(self) -> str:
        """Its name without the password and the query of a URL, which may be secrets."""
        if not self.is_http:
            return str(self)
        url = urlsplit(self.path)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"

    @property
    def is_http(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def parent(self) -> Self:
        return type(self)(self.fs, self.path.rpartition("/")[0])

    @property
    def storage_options(self) -> dict[str, Any]:
        return {k: v for k, v in self.fs.storage_options.items() if k != "asynchronous"}

    def overlaps(self, other: "Location") -> bool:
        """Whether one of the two is the other, or lies inside it."""
        paths = [str(self), str(other)]
        if self.is_local and other.is_local:  # with os.path, as a lake has many files to compare
            with suppress(OSError):
                if os.path.samefile(self.path, other.path):  # noqa: PTH121
                    return True
            paths = [os.path.realpath(each.path).replace(os.sep, "/") for each in (self, other)]
        first, second = (posixpath.normpath(path).rstrip("/") + "/" for path in paths)
        return first.startswith(second) or second.startswith(first)

    def shares_protocol(self, path: PathLike) -> bool:
        return split_protocol(os.fspath(path))[0] in self._protocols

    @property
    def _protocols(self) -> set[str]:
        return {self.fs.protocol} if isinstance(self.fs.protocol, str) else set(self.fs.protocol)

    @property
    def is_object_storage(self) -> bool:
        return bool(self._protocols & _OBJECT_STORAGE)

    @property
    def is_s3(self) -> bool:
        return "s3" in self._protocols

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def in_process(self) -> bool:
        return self.fs.protocol == "memory"

    def exists(self) -> bool:
        """Whether anything is here. On object storage, markers of empty folders do not count."""
        self.fs.invalidate_cache()
        if not self.is_object_storage or "/" not in self.path:  # a bucket exists while empty
            return bool(self.fs.exists(self.path))
        try:
            return self.fs.info(self.path)["type"] == "file" or self._holds_a_file()
        except FileNotFoundError:
            return False

    def _holds_a_file(self) -> bool:
        entries = self._entries()
        return any(entries.values()) or any(Location._holds_a_file(self / name) for name in entries)

    def names(self) -> list[str]:
        return sorted(self._entries())

    def _entries(self) -> dict[str, bool]:
        """Return whether each entry of this folder is a file, by its name."""
        self.fs.invalidate_cache()
        listed = self.fs.ls(self.path, detail=True)
        is_file = {each["name"].rstrip("/"): each["type"] == "file" for each in listed}
        if "abfs" in self._protocols and is_file == {self.path: True}:
            # adlfs takes a folder's marker for a file, and then lists and remembers nothing else.
            self.fs.invalidate_cache()
            depth = self.path.count("/") + 2
            paths = {"/".join(path.split("/")[:depth]) for path in self.fs.find(self.path)}
            is_file = {path: bool(self.fs.isfile(path)) for path in paths}
        return {path.rpartition("/")[2]: is_file[path] for path in is_file.keys() - {self.path}}

    def stamp(self) -> tuple[str, ...] | None:
        """Return a value that changes when the file is replaced. None if there is no file."""
        self.fs.invalidate_cache()
        try:
            info = self.fs.info(self.path)
            if self.in_process and info["type"] == "file":  # its details lack the time of a change
                info["mtime"] = self.fs.modified(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        info = {"LastModified": info.get("Last-Modified"), **info}  # as HTTP spells it
        return tuple(str(info.get(key)) for key in _IDENTITY)

    def digest(self) -> str:
        """Return a value that changes when any file in this folder does, the same on every host."""
        self.fs.invalidate_cache()
        digest = hashlib.sha256()
        for name, info in self._files():
            changed = info.get("ETag") or info.get("etag") or info.get("mtime")
            changed = self.fs.modified(name) if self.in_process else changed
            digest.update(f"{name.removeprefix(self.path)} {info['size']} {changed}\n".encode())
        return digest.hexdigest()

    def _files(self) -> Iterator[tuple[str, dict[str, Any]]]:
        if not self.is_local:
            yield from sorted(self.fs.find(self.path, detail=True).items())
            return
        for folder, folders, names in os.walk(self.path):  # without holding every file's details
            folders.sort()
            for name in sorted(names):
                yield f"{folder}/{name}", self.fs.info(f"{folder}/{name}")

    def write_probe(self) -> Self:
        """Write an empty, hidden file into this folder, and return it for its removal."""
        probe = self / f".probe-{secrets.token_hex(8)}"
        probe.write_bytes(b"", durable=False)
        return probe

    def require_writable(self) -> None:
        """Raise unless a file could be written here. Nothing is left behind."""
        try:
            if self.is_local:
                _try_writing(Path(self.path).resolve())
                return
            probe = self.parent.write_probe()
        except OSError as error:
            cause = error.strerror or error
            raise OSError(f"{self} cannot be written: {cause}. Use another path.") from error
        with suppress(OSError):  # one may be allowed to write, but not to delete
            probe.remove()

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def create(self, content: bytes) -> bool:
        """Write a file unless it exists.

        On a disk or on object storage, exactly one of several writers that race gets True.
        """
        if self.in_process:  # whose pipe_file looks first, and then writes
            new = MemoryFile(self.fs, self.path, content)
            return self.fs.store.setdefault(self.path, new) is new
        try:
            if self.is_local:
                with self._drafting(True, lambda draft, target: target.hardlink_to(draft)) as file:
                    file.write(content)
            else:
                self.fs.pipe_file(self.path, content, mode="create")
        except FileExistsError:
            return False
        return True

    def read_bytes(self) -> bytes:
        return self.fs.cat_file(self.path)

    def write_bytes(self, content: bytes, durable: bool = True) -> None:
        with self.replacing(durable) as file:
            file.write(content)

    def replacing(self, durable: bool = True) -> AbstractContextManager[BinaryIO]:
        """Open a file that takes this name only once it is whole. `durable` waits for the disk."""
        if self.is_local:
            return self._drafting(durable, Path.replace)
        return self._uploading() if self.is_object_storage else self._moving()

    @contextmanager
    def _uploading(self) -> Iterator[BinaryIO]:
        upload = self._open_upload()
        try:
            with upload:
                yield upload
            upload.commit()
        except BaseException:
            with suppress(OSError):  # the first error is the one to report
                upload.discard()
            raise

    def _open_upload(self) -> Any:
        """Open a file that only `commit` publishes. Azure and memory:// ignore `autocommit`."""
        if self.in_process:
            return MemoryFile(self.fs, self.path)
        if "abfs" in self._protocols:
            return _azure_upload()(self.fs, self.path, "wb", block_size=self.fs.blocksize)
        return self.fs.open(self.path, "wb", autocommit=False)

    @contextmanager
    def _moving(self) -> Iterator[BinaryIO]:
        draft = self.parent / f".{secrets.token_hex(8)}.partial"
        try:
            with self.fs.open(draft.path, "wb") as file:
                yield file
            self.fs.mv(draft.path, self.path)
        except BaseException:
            with suppress(Exception):  # each protocol has errors of its own
                draft.remove()
            raise

    @contextmanager
    def _drafting(self, durable: bool, publish: Callable[[Path, Path], Any]) -> Iterator[BinaryIO]:
        target = Path(self.path).resolve()
        draft = target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            publish(draft, target)
        finally:
            draft.unlink(missing_ok=True)


@cache
def _azure_upload() -> type:
    """Return a kind of Azure file that closing, or collecting it as garbage, does not publish."""
    from adlfs import AzureBlobFile

    class Upload(AzureBlobFile):
        def close(self) -> None:
            """Leave the blocks uncommitted. Azure hides them, and drops them in a week."""

        def commit(self) -> None:
            super().close()

    return Upload


def _try_writing(path: Path) -> None:
    """Make a nameless file in the nearest folder that exists, where `path` would begin."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a folder")
    tempfile.TemporaryFile(dir=next(each for each in path.parents if each.exists())).close()

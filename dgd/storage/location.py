"""A file or folder, on a local disk or behind any fsspec URL."""

import errno
import hashlib
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self

from fsspec import AbstractFileSystem
from fsspec.core import split_protocol, url_to_fs
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_IDENTITY = "size", "ino", "mtime", "ETag", "etag", "LastModified", "generation"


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
    def parent(self) -> Self:
        return type(self)(self.fs, self.path.rpartition("/")[0])

    @property
    def storage_options(self) -> dict[str, Any]:
        return {k: v for k, v in self.fs.storage_options.items() if k != "asynchronous"}

    def overlaps(self, other: "Location") -> bool:
        """Whether one of the two is the other, or lies inside it."""
        paths = [PurePosixPath(str(each)) for each in (self, other)]
        if self.is_local and other.is_local:
            if self.exists() and other.exists() and Path(self.path).samefile(other.path):
                return True
            paths = [PurePosixPath(Path(each.path).resolve().as_posix()) for each in (self, other)]
        return paths[0].is_relative_to(paths[1]) or paths[1].is_relative_to(paths[0])

    def shares_protocol(self, path: PathLike) -> bool:
        own = [self.fs.protocol] if isinstance(self.fs.protocol, str) else self.fs.protocol
        return split_protocol(os.fspath(path))[0] in own

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def in_process(self) -> bool:
        return self.fs.protocol == "memory"

    def exists(self) -> bool:
        self.fs.invalidate_cache()
        return bool(self.fs.exists(self.path))

    def names(self) -> list[str]:
        self.fs.invalidate_cache()
        entries = (entry.rstrip("/") for entry in self.fs.ls(self.path, detail=False))
        return sorted(entry.rpartition("/")[2] for entry in entries if entry != self.path)

    def stamp(self) -> tuple[str, ...] | None:
        """Return a value that changes when the file is replaced. None if there is no file."""
        self.fs.invalidate_cache()
        try:
            info = self.fs.info(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return tuple(str(info.get(key)) for key in _IDENTITY)

    def digest(self) -> str:
        """Return a value that changes when any file in this folder does, the same on every host."""
        self.fs.invalidate_cache()
        digest = hashlib.sha256()
        for name, info in self._files():
            changed = info.get("ETag") or info.get("etag") or info.get("mtime")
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
        """Write a file unless it exists. Of several writers that race, exactly one gets True."""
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
        return self._drafting(durable, Path.replace) if self.is_local else self._uploading()

    @contextmanager
    def _uploading(self) -> Iterator[BinaryIO]:
        upload = self.fs.open(self.path, "wb", autocommit=False)
        try:
            with upload:
                yield upload
        except BaseException:
            upload.discard()
            raise
        upload.commit()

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


def _try_writing(path: Path) -> None:
    """Make a nameless file in the nearest folder that exists, where `path` would begin."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a folder")
    tempfile.TemporaryFile(dir=next(each for each in path.parents if each.exists())).close()

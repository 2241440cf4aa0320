"""A file or folder, on a local disk or behind any fsspec URL."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_IDENTITY = "size", "ino", "mtime", "ETag", "etag", "LastModified", "generation"


@dataclass(frozen=True)
class Location:
    """Always absolute, so that it means the same to a worker in another folder."""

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
        """A value that changes when the file is replaced."""
        self.fs.invalidate_cache()
        try:
            info = self.fs.info(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return tuple(str(info.get(key)) for key in _IDENTITY)

    def read_bytes(self) -> bytes:
        return self.fs.cat_file(self.path)

    def write_bytes(self, content: bytes, durable: bool = True) -> None:
        with self.replacing(durable) as file:
            file.write(content)

    @contextmanager
    def replacing(self, durable: bool = True) -> Iterator[BinaryIO]:
        """A file that takes this name only once it is whole. `durable` waits for the disk."""
        if not self.is_local:
            upload = self.fs.open(self.path, "wb", autocommit=False)
            try:
                with upload:
                    yield upload
            except BaseException:
                upload.discard()
                raise
            upload.commit()
            return
        target = Path(self.path).resolve()
        draft = target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

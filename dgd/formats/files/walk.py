"""Everything under a folder that a glob selects, in few requests and through links."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from urllib.parse import quote, unquote

from fsspec.utils import glob_translate

from dgd.storage.location import Location

Parts = tuple[str, ...]

_NOTHING_THERE = errno.ENOENT, errno.ENOTDIR, errno.ELOOP
_FEW_FOLDERS = 16  # of an object store. More are listed at once, with all that lies beside them.


@dataclass(frozen=True)
class Entry:
    """A file, with the names that lead to it from the root."""

    parts: Parts
    location: Location
    size: int | None


@dataclass(frozen=True)
class Selection:
    """A folder, and a glob below it. A folder that matches stands for all that it holds."""

    root: Location
    pattern: str = "**"

    def locate(self, parts: Parts) -> Location:
        path = "/".join(parts)
        return self.root / (quote(path) if self.root.is_http else path)

    def holds(self, parts: Parts) -> bool:
        """Whether the file is selected."""
        return self.enters(parts[:-1]) and bool(self._within.match("/".join(parts)))

    def enters(self, folders: Parts) -> bool:
        """Whether the folder may hold selected files."""
        fixed = takewhile(lambda segment: segment != "**", self.pattern.split("/"))
        return all(map(fnmatchcase, folders, fixed)) and not any(
            is_hidden(name) and "=" not in name and not self._asks_for(name) for name in folders
        )

    def names(self, parts: Parts) -> bool:
        """Whether the glob singles the file out, as `*.log` does and `*` does not."""
        name = parts[-1]
        if is_hidden(name) and not self._asks_for(name):
            return False
        return not self.pattern.endswith("*") and bool(self._exact.match("/".join(parts)))

    def _asks_for(self, name: str) -> bool:
        return any(is_hidden(each) and fnmatchcase(name, each) for each in self.pattern.split("/"))

    @cached_property
    def _exact(self) -> re.Pattern[str]:
        return re.compile(glob_translate(self.pattern))

    @cached_property
    def _within(self) -> re.Pattern[str]:
        return re.compile(f"{self._exact.pattern}|{glob_translate(f'{self.pattern}/**')}")


def is_hidden(name: str) -> bool:
    """Whether writers leave marks and unfinished files under such a name."""
    return name.startswith((".", "_")) or name == "lost+found"


def natural(parts: Sequence[str]) -> list[str | int]:
    """Return a sort key by which part-2 comes before part-10."""
    pieces = re.split(r"(\d+)", "/".join(parts))
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def walk(selection: Selection) -> tuple[list[Entry], set[Parts]]:
    """Return the selected files by name, and the folders that were seen, hidden ones too."""
    root, folders = selection.root, set[Parts]()
    if root.is_local:
        found = _on_disk(selection, Path(root.path or "/"), (), [], folders)
    elif root.is_http:
        found = _on_pages(selection, (), folders)
    else:
        found = _in_store(selection, folders)
    entries = [entry for entry in found if selection.holds(entry.parts)]
    return sorted(entries, key=lambda entry: (natural(entry.parts), entry.parts)), folders


def _on_disk(
    selection: Selection, folder: Path, above: Parts, trail: list[Path], folders: set[Parts]
) -> Iterator[Entry]:
    real = folder.resolve()
    if not folder.is_dir() or any(each.is_relative_to(real) for each in trail):  # a link back up
        return
    with os.scandir(folder) as scan:
        children = list(scan)
    for child in children:
        parts = (*above, child.name)
        try:
            found = child.stat()
        except OSError as error:
            if error.errno not in _NOTHING_THERE:
                raise
            if child.is_symlink():  # it is an error only if it is read
                yield Entry(parts, selection.locate(parts), None)
            continue
        if S_ISDIR(found.st_mode):
            folders.add(parts)
            if selection.enters(parts):
                yield from _on_disk(selection, folder / child.name, parts, [*trail, real], folders)
        elif S_ISREG(found.st_mode):
            yield Entry(parts, selection.locate(parts), found.st_size)


def _on_pages(selection: Selection, above: Parts, folders: set[Parts]) -> Iterator[Entry]:
    """Follow the links of index pages downwards."""
    fs, url = selection.root.fs, selection.locate(above).path
    for link in fs.ls(f"{url}/", detail=False):
        name = link.removeprefix(f"{url}/").removeprefix("./").removesuffix("/")
        if name in ("", ".", "..") or re.search(r"[/?#]", name):
            continue
        parts = (*above, unquote(name))
        if not link.endswith("/"):
            yield Entry(parts, selection.locate(parts), None)
        elif parts not in folders:
            folders.add(parts)
            if selection.enters(parts):
                yield from _on_pages(selection, parts, folders)


def _in_store(selection: Selection, folders: set[Parts]) -> Iterator[Entry]:
    fs, root = selection.root.fs, selection.root.path

    def parts_of(name: str) -> Parts:
        return tuple(name.removeprefix(root).strip("/").split("/"))

    try:
        top = fs.ls(root, detail=True)
    except FileNotFoundError:
        return
    top = [info for info in top if info["name"].rstrip("/") != root]
    below = [info["name"] for info in top if info["type"] == "directory"]
    folders.update(map(parts_of, below))
    below = [name for name in below if selection.enters(parts_of(name))]
    infos = {info["name"]: info for info in top if info["type"] != "directory"}
    for name in below if len(below) <= _FEW_FOLDERS else [root]:
        infos |= fs.find(name, detail=True)
    for name, info in infos.items():
        parts = parts_of(name)
        folders.update(parts[:n] for n in range(1, len(parts)))
        if info["type"] != "directory" and not name.endswith(("/", "_$folder$")):
            yield Entry(parts, Location(fs, name), info["size"])

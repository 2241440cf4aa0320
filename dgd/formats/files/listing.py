"""The files that a path, a list, a glob, a partitioned folder or a zip archive stands for."""

import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from urllib.parse import unquote

from dgd.errors import DataError, listing
from dgd.formats.files.choice import OTHER_FORMATS, TARS, choose, is_note
from dgd.formats.files.file import File, explaining_errors, plain_path, zip_members
from dgd.formats.files.logged import ICEBERG_METADATA, MARKS, Logs
from dgd.formats.files.walk import Entry, Parts, Selection, is_hidden, natural, walk
from dgd.formats.zarr.stores import METADATA_FILES
from dgd.storage.location import Location, PathLike, StorageOptions

Paths = PathLike | Sequence[PathLike]

_ZIP_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA


def find_files(paths: Paths, storage_options: StorageOptions) -> list[File] | None:
    """List the files in the order given, and by name within a folder. None for a zarr group.

    A `UserWarning` names what is left out although it may hold rows.
    """
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise DataError("The list of files is empty. Check the pattern that made it.")
    search, files = _Search(), list[File]()
    for path in given:
        location = Location.of(path, storage_options)
        found = search.expand(location)
        if found is None:
            if len(given) == 1:
                return None
            raise FileNotFoundError(
                f"There are no CSV or Parquet files at {location.shown}. Check the path."
            )
        files += found
    _require_readable(files)
    _require_distinct(files)
    if search.left_out:
        warnings.warn(
            f"dgd leaves out {listing(search.left_out)}, which may hold rows. To choose the files "
            "yourself, give a list or a glob.",
            stacklevel=3,
        )
    if search.twins:
        warnings.warn(
            f"dgd reads all of {listing(search.twins)}. If they are copies, their rows count "
            "twice: choose the files with a list or a glob.",
            stacklevel=3,
        )
    return [file for file in files if not file.is_empty()] or files[:1]


class _Search:
    """Expands paths, and notes what the user must be told."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self.twins: list[str] = []
        self._logs = Logs()

    def expand(self, location: Location) -> list[File] | None:
        """List the data files of one path, folder or glob. None if only zarr can be there."""
        location.fs.invalidate_cache()
        if file := _single(location):
            return self._file(file)
        if location.is_http and "?" in location.path:
            raise FileNotFoundError(f"{location.shown} is not there, or access to it is refused.")
        if _is_zarr(location):
            return None
        if location.fs.isdir(location.path):
            return self._folder(Selection(location), location)
        magic = re.search(r"[*?\[]", plain_path(location))
        if not magic:  # a server may call any file a page
            return [File(location)] if location.is_http and location.exists() else None
        depth = magic.string[magic.start() :].count("/") + 1
        root, *segments = ["", *location.path.rsplit("/", depth)][-depth - 1 :]
        selection = Selection(Location(location.fs, root), "/".join(segments))
        return self._folder(selection, location)

    def _file(self, file: File) -> list[File] | None:
        if file.compression == "zip":
            return self._members(file)
        place = self._logs.place(file.location) if _may_be_parquet(file) else None
        if place is None or place.kind == "Spark":
            return [file]
        if current := self._logs.current(file, place):
            return [current]
        raise DataError(
            f"{file} lies in the Delta table {place.table.shown}, but is not among its current "
            "files. Open the table's folder. To read this file anyway, copy it elsewhere."
        )

    def _folder(self, selection: Selection, given: Location) -> list[File] | None:
        root, before = selection.root, len(self.left_out)
        entries, folders = walk(selection)
        self._logs.learn(selection, folders)
        # A live file that is missing must fail when it is read, rather than go unnoticed.
        absent = set(self._logs.expected(selection, folders)) - {entry.parts for entry in entries}
        if absent:
            entries += [Entry(parts, selection.locate(parts), None) for parts in absent]
            entries.sort(key=lambda entry: natural(entry.parts))
        if not entries and root != given:
            raise FileNotFoundError(f"No file matches {given.shown}. Check the pattern.")
        inherited = _partition_above(plain_path(root))
        files = {
            entry.parts: _placed(
                File(entry.location, listed_size=entry.size), inherited, entry.parts
            )
            for entry in entries
        }
        has_zarr = self._drop_zarr(files, root.shown)
        removed_from = self._apply_logs(files)
        named = [selection.names(parts) or file.schema is not None for parts, file in files.items()]
        found = self._chosen(list(files.values()), named)
        if not selection.pattern.rpartition("/")[2].strip("*"):
            self._note_twins(found)
        if found:
            return found
        if removed_from:
            raise DataError(f"The log of {removed_from} names no current file at {given.shown}.")
        if has_zarr or len(self.left_out) == before:
            return None
        raise _nothing_to_read(given, self.left_out[before:])

    def _apply_logs(self, files: dict[Parts, File]) -> str | None:
        """Leave only the files that their tables count. Return a table that had others."""
        removed_from, strays = None, []
        for parts, file in list(files.items()):
            if is_hidden(file.name) or is_note(file):
                continue
            if not (place := self._logs.place(file.location)):
                continue
            if place.kind != "Spark" and not _may_be_parquet(file):
                strays += [parts] if not ICEBERG_METADATA.fullmatch(file.name) else []
            elif current := self._logs.current(file, place):
                files[parts] = current
            else:
                del files[parts]
                removed_from = place.table.shown
                self.left_out += [str(file)] if place.kind == "Spark" and file.size else []
        if strays and (removed_from or any(file.schema for file in files.values())):
            self.left_out += [str(files.pop(parts)) for parts in strays]
        return removed_from

    def _chosen(self, files: list[File], named: list[bool]) -> list[File]:
        """Return the files that hold rows, with the members of archives in their place."""
        unpacked = list[tuple[File, bool]]()
        for file, asked in zip(files, named, strict=True):
            if file.compression != "zip" or (is_hidden(file.name) and not asked):
                unpacked.append((file, asked))
            elif file.member is None and (members := self._members(file, required=False)):
                unpacked += [(member, True) for member in members]
            else:
                self.left_out.append(str(file))
        found, left = choose([file for file, _ in unpacked], [asked for _, asked in unpacked])
        self.left_out += map(str, left)
        return found

    def _members(self, file: File, required: bool = True) -> list[File] | None:
        """List the data files in a zip archive. None if it holds a zarr group instead."""
        with explaining_errors(file):
            infos = zip_members(file.location)
        files, before = dict[Parts, File](), len(self.left_out)
        for info in sorted(infos, key=lambda info: natural([info.filename])):
            parts = tuple(part for part in re.split(r"[/\\]", info.filename) if part != ".")
            _require_readable_member(file, info, parts, repeated=parts in files)
            if Selection(file.location).holds(parts):
                member = replace(file, member=info.filename, listed_size=info.compress_size)
                files[parts] = _placed(member, file.partition, parts, file.inherited)
        has_zarr = self._drop_zarr(files, str(file))
        members = [each for each in files.values() if not is_note(each)]
        alone = required and len(members) == 1 and not is_hidden(members[0].name)
        found = self._chosen(members, [alone] * len(members))
        if found:
            return [replace(each, is_only_member=len(found) == 1) for each in found]
        if required and not has_zarr:
            raise _nothing_to_read(file.location, self.left_out[before:])
        del self.left_out[before:]
        return None

    def _drop_zarr(self, files: dict[Parts, File], root: str) -> bool:
        """Leave out the files of zarr stores, and return whether there were any."""
        stores = {parts[:-1] for parts in files if parts[-1] in METADATA_FILES}
        outermost = dict[str, None]()
        for parts in list(files) if stores else ():
            if above := [parts[:n] for n in range(len(parts)) if parts[:n] in stores]:
                outermost["/".join((root, *above[0]))] = None
                del files[parts]
        self.left_out += outermost
        return bool(stores)

    def _note_twins(self, files: list[File]) -> None:
        """Note the files that look like copies: a.csv, a.csv.gz, a.parquet, or a.csv in a zip."""
        by_stem: dict[str, list[File]] = {}
        for file in files:
            if file.kind:
                folder, _, name = file.location.path.rpartition("/")
                stem = (file.member or name).rsplit(".", 2 if file.compression else 1)[0]
                by_stem.setdefault(f"{folder}/{stem}", []).append(file)
        for alike in by_stem.values():
            # Archives of different days often have members of the same name.
            if len(alike) > 1 and any(file.member is None for file in alike):
                self.twins += map(str, alike)


def _single(location: Location) -> File | None:
    """Return the file at a location. None if there is a folder or nothing."""
    try:
        info = location.fs.info(location.path)
    except OSError:
        return None
    file = File(location, listed_size=info["size"])
    if info["type"] != "file":
        return None
    if location.is_http:
        # Every URL that answers counts as a file, a folder's index page too.
        is_named = file.kind or file.compression or "?" in location.path
        if not is_named and (info.get("mimetype") == "text/html" or _is_zarr(location)):
            return None
    elif not info["size"] and not location.is_local and not file.kind:  # it may mark a folder
        return None
    partition = _partition_above(plain_path(location).rpartition("/")[0])
    return replace(file, partition=partition, inherited=frozenset(partition))


def _is_zarr(location: Location) -> bool:
    return any((location / mark).exists() for mark in METADATA_FILES)


def _partition(folders: Iterable[str]) -> dict[str, str | None]:
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {k: None if v == "__HIVE_DEFAULT_PARTITION__" else v for k, v in pairs}


def _partition_above(folder: str) -> dict[str, str | None]:
    """Return the unbroken run of NAME=VALUE folders that ends at this one."""
    upwards = reversed(folder.split("/"))
    return _partition(reversed(list(takewhile(lambda name: "=" in name[1:], upwards))))


def _placed(
    file: File,
    above: Mapping[str, str | None],
    parts: Parts,
    inherited: frozenset[str] | None = None,
) -> File:
    """Give a file the partition of the folders above it, and of those in `parts`."""
    own = _partition(parts[:-1])
    inherited = frozenset(above) if inherited is None else inherited
    return replace(file, partition={**above, **own}, inherited=inherited.difference(own))


def _may_be_parquet(file: File) -> bool:
    """Whether a file in a table's folder may be one of the table's own, by its name."""
    is_other = file.suffix in OTHER_FORMATS and file.suffix not in ("orc", "avro")
    return file.kind == "parquet" or not (file.kind or file.compression or is_other)


def _nothing_to_read(location: Location, left_out: list[str]) -> DataError:
    holds = f" It holds {listing(left_out, 3)}: unpack or convert that." if left_out else ""
    return DataError(
        f"{location.shown} is not a zarr group, and has no CSV, Parquet or svmlight files.{holds}"
    )


def _require_readable(files: list[File]) -> None:
    if tars := [str(file) for file in files if file.suffix in TARS]:
        raise DataError(f"{tars[0]} is a tar archive. Unpack it, and open the folder.")
    if foreign := [str(file) for file in files if file.suffix in OTHER_FORMATS]:
        raise DataError(
            f"dgd reads CSV, Parquet, svmlight and zarr, but not {listing(foreign)}. Convert it."
        )


def _require_readable_member(
    archive: File, info: zipfile.ZipInfo, parts: Parts, repeated: bool
) -> None:
    if info.flag_bits & 1:
        fault = "is encrypted"
    elif info.compress_type not in _ZIP_METHODS:
        fault = "is compressed by a method that Python lacks"
    elif repeated:
        fault = "is there more than once"
    elif ICEBERG_METADATA.fullmatch(parts[-1]) or any(is_hidden(p) and p in MARKS for p in parts):
        fault = "belongs to the log of a table"
    else:
        return
    raise DataError(f"{info.filename!r} in {archive} {fault}. Unpack it, and open the folder.")


def _require_distinct(files: list[File]) -> None:
    seen: dict[tuple[str, str | None], File] = {}
    real_folder = cache(os.path.realpath)

    def real(path: str) -> str:
        folder, _, name = path.rpartition("/")
        linked = os.path.islink(path)  # noqa: PTH114  a Path takes longer than the call
        return os.path.realpath(path) if linked else f"{real_folder(folder or '/')}/{name}"

    for file in files:
        location = file.location
        key = real(location.path) if location.is_local else str(location), file.member
        if (first := seen.setdefault(key, file)) is not file:
            alias = f", also as {file}" if str(first) != str(file) else ""
            raise DataError(
                f"{first} is named more than once{alias}, so its rows would count twice. Give a "
                "list or a glob that reaches it once."
            )

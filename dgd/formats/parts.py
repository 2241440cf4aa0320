"""A folder of Parquet parts that tasks write. It replaces the old one only when it is whole."""

import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from dgd.formats.files.file import File
from dgd.formats.predictions import PART_MARK
from dgd.read_ahead import ReadAhead
from dgd.storage.location import Location
from dgd.storage.staging import Staging

SUCCESS = "_SUCCESS"
_PART, _DRAFTS = re.compile(r"part-\d+\.parquet"), "_drafts-"
_MOVES_AT_ONCE = 16


@dataclass(frozen=True)
class Folder:
    """One write. Its `drafts` are its own, so a late task of an earlier one can spoil nothing."""

    location: Location
    staging: Staging | None
    drafts: Location

    def draft(self, index: int) -> Location:
        return self.drafts / f"{index}.parquet"

    def commit(self, indices: Sequence[int]) -> None:
        """Give these drafts their names, in this order, and mark the folder as whole."""
        folder, digits = self.drafts.parent, max(len(str(len(indices))), 5)
        names = [f"part-{at:0{digits}}.parquet" for at in range(len(indices))]
        old = set(folder.names()) - {*names, SUCCESS}
        (folder / SUCCESS).remove()
        sources, targets = map(self.draft, indices), (folder / name for name in names)
        with ReadAhead(_move, zip(sources, targets, strict=True), _MOVES_AT_ONCE) as moves:
            list(moves)
        for name in old:
            _remove(folder / name)
        (folder / SUCCESS).write_bytes(b"")
        if self.staging:
            self.staging.commit()


@contextmanager
def new_folder(location: Location) -> Iterator[Folder]:
    """Yield a write to `location`. A failure before its commit leaves that as it was."""
    with ExitStack() as stack:
        staging = stack.enter_context(Staging(location).locked()) if location.is_local else None
        _require_replaceable(location)
        drafts = (staging.new if staging else location) / f"{_DRAFTS}{secrets.token_hex(8)}"
        try:
            yield Folder(location, staging, drafts)
        except BaseException:
            with suppress(OSError):  # the first error is the one to report
                _remove(drafts)
            raise


def _require_replaceable(location: Location) -> None:
    """Raise if there is anything but predictions."""
    import pyarrow.parquet as pq

    if not location.exists():
        return
    if location.fs.isfile(location.path):
        raise FileExistsError(f"{location} is a file. Use another path, or delete it first.")
    names = [n for n in location.names() if n != SUCCESS and not n.startswith(_DRAFTS)]

    def is_foreign(name: str) -> bool:
        if _PART.fullmatch(name):
            with suppress(ValueError), File(location / name).open(ahead=2**16) as stream:
                return (pq.read_schema(stream).metadata or {}) != PART_MARK
        return True

    with ReadAhead(is_foreign, names, _MOVES_AT_ONCE) as verdicts:
        foreign = next((name for name, v in zip(names, verdicts, strict=True) if v), None)
    if foreign:
        raise FileExistsError(
            f"{location} holds {foreign!r}, which is not a part of predictions, so it was not "
            "replaced. Use another folder, or empty it yourself."
        )


def _move(pair: tuple[Location, Location]) -> None:
    source, target = pair
    if source.is_local:
        source.fs.mv(source.path, target.path)
    else:  # mv would take its paths for patterns
        source.fs.cp_file(source.path, target.path)


def _remove(location: Location) -> None:
    """Remove a file or a folder, if it is there."""
    if location.is_local:
        shutil.rmtree(location.path, ignore_errors=True)
        return
    location.fs.invalidate_cache()
    for path in location.fs.find(location.path):
        Location(location.fs, path).remove()

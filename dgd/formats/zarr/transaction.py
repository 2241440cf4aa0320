"""Create, replace or extend a store so that a reader finds all of the change or none of it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from dgd import thresholds
from dgd.errors import DataError, format_bytes, listing
from dgd.formats.roles import Roles
from dgd.formats.side_by_side import SideBySide
from dgd.formats.zarr.group import open_group
from dgd.formats.zarr.manifest import Manifest
from dgd.formats.zarr.plain import MAX_CHUNK_BYTES, PlainChunks
from dgd.formats.zarr.writer import MEMBERS, Destination
from dgd.rows import Schema
from dgd.storage.location import Location
from dgd.storage.staging import Staging

_SMALLEST_CHUNK_BYTES = 2**18  # a store that starts small may be appended to
_GROUP_FILES = "zarr.json", ".zgroup", ".zattrs", ".zmetadata"


@dataclass
class Transaction:
    """One write to a store. Its rows go to `destination`, after those of `existing`."""

    location: Location
    staging: Staging | None
    existing: SideBySide | None
    replaces: bool

    @property
    def old_rows(self) -> int:
        return self.existing.features[0].shape[0] if self.existing else 0

    def require_new(self, files: Mapping[str, str]) -> None:
        """Raise if the store holds any of `files` already. They are names by digest."""
        if repeated := [name for digest, name in files.items() if digest in self._old_files]:
            raise DataError(
                f"{self.location} already holds the rows of {listing(repeated)}, or of a copy. "
                "Nothing was appended: leave that file out."
            )

    @property
    def _old_files(self) -> list[str]:
        manifest = Manifest.read(self.location) if self.existing else None
        return manifest.files if manifest else []

    def destination(
        self, schema: Schema, n_rows: int, chunk_rows: int | None, compress: bool
    ) -> Destination:
        """Choose the chunks for about `n_rows` rows, and return where to write them."""
        if self.existing:
            stored = getattr(self.existing.features[0], "indptr", self.existing.features[0])
            assert isinstance(stored, PlainChunks)
            chunk_rows, compress = stored.chunk_shape[0], stored.compressed
            return Destination(self.location, self.existing.schema, chunk_rows, compress, True)
        chunk_rows = chunk_rows or _default_chunk_rows(n_rows, schema.row_bytes)
        if chunk_rows * schema.row_bytes > MAX_CHUNK_BYTES:
            raise ValueError(
                f"chunk_rows={chunk_rows:,} makes chunks larger than "
                f"{format_bytes(MAX_CHUNK_BYTES)}. Use fewer rows, or leave it out."
            )
        location = self.staging.new if self.staging else self.location
        if not self.staging:
            replace(Manifest.describing(schema, []), complete=False).write(location)
        return Destination(location, schema, chunk_rows, compress, self.replaces)

    def commit(
        self, destination: Destination, ends: tuple[int, int], schema: Schema, files: Iterable[str]
    ) -> None:
        """Make the written rows visible.

        `ends` are the rows and sparse entries in all, and `schema` has the final levels.
        """
        old_files = self._old_files
        manifest = Manifest.describing(schema, [*old_files, *files])
        if self.existing:
            before = Manifest.describing(self.existing.schema, old_files)
            replace(before, rows_before_append=self.old_rows).write(self.location)
        destination.write_metadata(*ends)
        manifest.write(destination.location, destination.durable)
        if self.staging and not self.existing:
            self.staging.commit()


@contextmanager
def begin_transaction(location: Location, mode: str) -> Iterator[Transaction]:
    """Lock a local store, check that `mode` may write there, and yield the transaction."""
    if mode not in ("w-", "w", "a"):
        raise ValueError(f"mode must be 'w-' (new), 'w' (replace) or 'a' (append), not {mode!r}.")
    with ExitStack() as stack:
        staging = stack.enter_context(Staging(location).locked()) if location.is_local else None
        occupied = location.exists() and bool(location.fs.isfile(location.path) or location.names())
        existing = None
        if occupied and mode == "a":
            existing = _open_for_append(location)
        elif occupied:
            _require_replaceable(location, mode)
        yield Transaction(location, staging, existing, occupied)


def _open_for_append(location: Location) -> SideBySide:
    if Manifest.read(location) is None:
        raise DataError(
            f"{location} was not written by dgd, so dgd cannot append to it safely. "
            "Copy it with to_zarr(), and append to the copy."
        )
    return open_group(location, Roles(), fill_missing=False)


def _require_replaceable(location: Location, mode: str) -> None:
    if not location.is_local:
        raise FileExistsError(
            f"{location} exists, and object storage cannot replace a store safely. "
            "Write to a new path, or delete it first."
        )
    if mode == "w-":
        raise FileExistsError(
            f"{location} exists. Use mode='w' to replace it, or mode='a' to append to it."
        )
    names = set() if location.fs.isfile(location.path) else set(location.names())
    foreign = sorted(n for n in names - {*MEMBERS, *_GROUP_FILES} if not n.endswith(".partial"))
    if "X" not in names or not names & set(_GROUP_FILES) or foreign:
        holds = f": it holds {listing(foreign)}" if foreign else ""
        raise FileExistsError(
            f"{location} is not just a dataset{holds}, so it was not replaced. "
            "Use another path, or delete it yourself."
        )


def _default_chunk_rows(n_rows: int, row_bytes: int) -> int:
    """Divide rows into equal chunks of up to 16 MB, because a last chunk is padded."""
    n_chunks = max(1, -(-n_rows * row_bytes // thresholds.CHUNK_BYTES))
    return max(1, -(-n_rows // n_chunks), _SMALLEST_CHUNK_BYTES // row_bytes)

"""Create, replace or extend a store so that a reader finds all of the change or none of it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from dgd import thresholds
from dgd.errors import DataError, format_bytes, listing
from dgd.formats.side_by_side import SideBySide
from dgd.formats.zarr.array import open_array, reading_metadata, zarr_columns
from dgd.formats.zarr.group import open_group
from dgd.formats.zarr.ledger import Ledger
from dgd.formats.zarr.manifest import Manifest
from dgd.formats.zarr.plain import MAX_CHUNK_BYTES, PlainChunks
from dgd.formats.zarr.writer import (
    CONSOLIDATED,
    MEMBERS,
    TEXT,
    ArrayWriter,
    Destination,
    members_of,
    read_metadata,
    write_group,
)
from dgd.rows import Schema
from dgd.rows.roles import Roles
from dgd.storage.location import Location
from dgd.storage.staging import Staging

_SMALLEST_CHUNK_BYTES = 2**18  # a store that starts small may be appended to
_GROUP_FILES = "zarr.json", ".zgroup", ".zattrs", ".zmetadata"
_COPY = "Copy it with open_dataset(...).to_zarr(new_path), and append to the copy."
_RESTORE = "Undo what changed it, or write it again from its source."


@dataclass
class Transaction:
    """One write to a store. Its rows go to `destination`, after those of `existing`."""

    location: Location
    staging: Staging | None
    existing: SideBySide | None
    replaces: bool
    manifest: Manifest | None  # of `existing`
    appends: bool  # also if there is no store yet

    @property
    def old_rows(self) -> int:
        return self.existing.features[0].shape[0] if self.existing else 0

    def ledger(self) -> Ledger:
        """Read the record of the files that `existing` holds."""
        return Ledger.read(self.location, self.manifest, self.old_rows)

    def destination(
        self,
        schema: Schema,
        n_rows: int,
        chunk_rows: int | None,
        compress: bool,
        kept: Mapping[str, Any],
    ) -> Destination:
        """Choose the chunks for about `n_rows` rows, and return where to write them."""
        if self.existing:
            return _extension(self.location, self.existing.schema, kept)
        chunk_rows = chunk_rows or _default_chunk_rows(n_rows, schema.row_bytes)
        if chunk_rows * schema.row_bytes > MAX_CHUNK_BYTES:
            raise ValueError(
                f"chunk_rows={chunk_rows:,} makes chunks larger than "
                f"{format_bytes(MAX_CHUNK_BYTES)}. Use fewer rows, or leave it out."
            )
        location = self.staging.new if self.staging else self.location
        if not self.staging:
            replace(Manifest.describing(schema, kept), complete=False).write(location)
        return Destination(location, schema, chunk_rows, compress, self.replaces, kept)

    def commit(
        self, destination: Destination, ends: tuple[int, int], schema: Schema, ledger: Ledger
    ) -> None:
        """Make the written rows visible.

        `ends` are the rows and sparse entries in all, and `schema` has the final levels.
        """
        manifest = Manifest.describing(schema, destination.kept)
        manifest = replace(manifest, files=ledger.sampled, sources=ledger.write(destination))
        if self.manifest:
            replace(self.manifest, rows_before_append=self.old_rows).write(self.location)
        destination.write_metadata(*ends)
        manifest.write(destination.location, destination.durable)
        if self.staging and not self.existing:
            self.staging.commit()
        _consolidate_above(self.location)


@contextmanager
def begin_transaction(location: Location, mode: str) -> Iterator[Transaction]:
    """Lock a local store, check that `mode` may write there, and yield the transaction."""
    if mode not in ("w-", "w", "a"):
        raise ValueError(f"mode must be 'w-' (new), 'w' (replace) or 'a' (append), not {mode!r}.")
    with ExitStack() as stack:
        staging = stack.enter_context(Staging(location).locked()) if location.is_local else None
        occupied = location.exists() and bool(location.fs.isfile(location.path) or location.names())
        existing, manifest = None, None
        if occupied and mode == "a":
            existing, manifest = _open_for_append(location)
        elif occupied:
            _require_replaceable(location, mode)
        yield Transaction(location, staging, existing, occupied, manifest, mode == "a")


def _open_for_append(location: Location) -> tuple[SideBySide, Manifest]:
    """Open a store, and raise unless more rows would leave all that it holds as it is."""
    try:
        with reading_metadata(location):
            manifest = Manifest.read(location)
            if manifest is None:
                raise DataError(f"It was not written by dgd. {_COPY}")
            members = dict(members_of(location))
            _require_agreement(manifest, members)
            existing = _open_as_recorded(location, manifest)
            store = _extension(location, existing.schema, manifest.kept_columns())
            n_rows = existing.features[0].shape[0]
            arrays = store.arrays()
            for name, array in arrays.items():
                _require_layout(name, array)
            for name, length in store.lengths(n_rows, store.entries_before(n_rows)).items():
                _require_length(name, arrays[name], length, members[name]["shape"][0], manifest)
            _require_no_other_rows({k: v for k, v in members.items() if k not in arrays}, n_rows)
    except DataError as error:
        raise DataError(f"Nothing was appended to {location}. {error}") from error
    return existing, manifest


def _open_as_recorded(location: Location, manifest: Manifest) -> SideBySide:
    misfit = "Its attribute 'dgd' does not fit its arrays"
    try:
        existing = open_group(location, Roles(), fill_missing=False)
    except DataError as error:
        raise DataError(f"{misfit} ({error}) {_RESTORE}") from error
    if not manifest.fits(existing.schema):
        raise DataError(f"{misfit}: it has names or levels for other columns. {_RESTORE}")
    return existing


def _extension(location: Location, schema: Schema, kept: Mapping[str, Any]) -> Destination:
    """Return the destination that continues a store, with the chunks that its X has."""
    leader = read_metadata(location / ("X/indptr" if schema.n_sparse else "X"))
    chunk_rows = leader["chunk_grid"]["configuration"].get("chunk_shape", [1])[0]
    compress = any(codec["name"] == "zstd" for codec in leader["codecs"])
    return Destination(location, schema, chunk_rows, compress, True, kept)


def _require_agreement(manifest: Manifest, members: Mapping[str, Any]) -> None:
    """Raise unless the arrays that `manifest` tells of are there, and equally long."""
    kept = [f"kept/{j}" for j in range(len(manifest.kept))]
    if missing := [name for name in ("X", *kept) if name not in members]:
        raise DataError(
            f"It lacks {listing(missing)}, as a copy by another tool may. Append to the original, "
            "or write it again from its source."
        )
    shapes = {name: members[name].get("shape") for name in (*MEMBERS, *kept) if name in members}
    lengths = {name: shape[0] for name, shape in shapes.items() if shape}
    if manifest.rows_before_append is None and len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise DataError(f"Its arrays differ in their rows: {found}. {_RESTORE}")


def _require_layout(name: str, array: ArrayWriter) -> None:
    """Raise unless the stored array is encoded as `array` would encode it."""
    stored = open_array(array.location)
    # Both go through zarr, which spells the same layout differently when it sets an attribute.
    ours = type(stored.metadata).from_dict(array.metadata(stored.shape[0])).to_dict()
    theirs = stored.metadata.to_dict()
    keys = sorted({*ours, *theirs} - {"attributes"})
    if differing := [key for key in keys if ours.get(key) != theirs.get(key)]:
        raise DataError(
            f"{name!r} differs in {listing(differing)} from what dgd writes, so another tool "
            f"wrote or changed it. {_COPY}"
        )
    if array.dtype != TEXT and not isinstance(zarr_columns(stored, False), PlainChunks):
        raise DataError(
            f"{name!r} has an attribute, such as scale_factor or missing_value, that would change "
            f"the new values. {_COPY}"
        )


def _require_length(
    name: str, array: ArrayWriter, length: int, found: int, manifest: Manifest
) -> None:
    """Raise unless an array holds `length` values. An append that stopped may have left more."""
    if found < length or (found > length and manifest.rows_before_append is None):
        raise DataError(f"{name!r} has the length {found:,}, not {length:,}. {_RESTORE}")
    if length and not (last := array.chunk((length - 1) // array.chunk_rows)).exists():
        raise DataError(f"{last} is missing, so {name!r} was resized or lost rows. {_RESTORE}")


def _require_no_other_rows(others: Mapping[str, Any], n_rows: int) -> None:
    """Raise if any of a store's further arrays has a value for each row."""

    def follows_rows(metadata: Mapping[str, Any]) -> bool:
        names = metadata.get("dimension_names")
        return "sample" in names if names else metadata.get("shape", [])[:1] == [n_rows]

    if short := [name for name, metadata in others.items() if follows_rows(metadata)]:
        raise DataError(
            f"It also holds {listing(short)}, with a value for each row, which the new rows would "
            "lack. Move that out of the store first."
        )


def _consolidate_above(location: Location) -> None:
    """Renew the consolidated metadata of the groups around a store, which would hide its rows."""
    while (location := location.parent).path:
        try:
            group = read_metadata(location)
        except (OSError, ValueError):  # access may end at the store
            return
        if not group:
            return
        try:
            if group.get(CONSOLIDATED):
                write_group(location, {})
        except (OSError, ValueError, KeyError) as error:  # a retry would repeat the rows
            warnings.warn(
                f"The consolidated metadata of {location} is out of date, and could not be "
                f"renewed: {error}. Run zarr.consolidate_metadata on it.",
                stacklevel=2,
            )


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

"""The checkpoint file: a fit's snapshot, and what it is a fit of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dgd.errors import DataError
from dgd.rows.journal import Entry
from dgd.solvers.monitor import Snapshot
from dgd.storage.archive import read_archive, write_archive
from dgd.storage.location import Location
from dgd.storage.records import Arrays, decode, encode, record

FORMAT_VERSION = 1


@record("Checkpoint", "parameters data seed memory cache snapshot")
@dataclass
class Checkpoint:
    parameters: dict[str, Any]
    data: str  # a fingerprint
    # These fix the order of rows and of sums, so a resumed fit takes them over.
    seed: int
    memory: int
    cache: bool
    snapshot: Snapshot

    def require_same_fit(self, other: "Checkpoint", place: object) -> None:
        remedy = "Delete it to start again, or use another path."
        for name in {**self.parameters, **other.parameters}:
            then, now = self.parameters.get(name), other.parameters.get(name)
            if then != now:
                raise ValueError(
                    f"The checkpoint {place} was made with {name}={then!r}, not {now!r}. {remedy}"
                )
        if self.data != other.data:
            raise DataError(
                f"The checkpoint {place} is of other data: the rows, their files or a view have "
                f"changed. A split needs a random_state to be the same twice. {remedy}"
            )


@dataclass(frozen=True)
class CheckpointFile:
    location: Location
    earlier: Sequence[Location] = ()  # to go on from if there is none at `location`

    def read(self) -> Checkpoint | None:
        for location in self.location, *self.earlier:
            if location.exists():
                with read_archive(location, "checkpoint", FORMAT_VERSION) as (
                    header,
                    arrays,
                ):
                    saved = decode(header["content"], arrays)
                    now = saved.snapshot
                    now.finished = [e if isinstance(e, Entry) else _named(e) for e in now.finished]
                    return saved
        return None

    def write(self, checkpoint: Checkpoint) -> None:
        arrays: Arrays = {}
        header = {"content": encode(checkpoint, arrays)}
        write_archive(self.location, "checkpoint", FORMAT_VERSION, header, arrays)


def _named(total: Any) -> Entry:
    """Name a pass of version 1, which stored only totals."""
    names = {
        "Tally": "census",
        "ColumnStatistics": "survey",
        "Gradient": "gradient",
        "Triangle": "qr",
    }
    return Entry(names.get(type(total).__name__, "moments"), total)

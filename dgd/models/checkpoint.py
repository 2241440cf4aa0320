"""The checkpoint file: a fit's snapshot, and what it is a fit of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dgd.core.errors import DataError
from dgd.core.records import Arrays, decode, encode, record
from dgd.data import access
from dgd.solvers.monitor import Snapshot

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
    location: access.Location
    earlier: Sequence[access.Location] = ()  # to go on from if there is none at `location`

    def read(self) -> Checkpoint | None:
        for location in self.location, *self.earlier:
            if location.exists():
                with access.read_archive(location, "checkpoint", FORMAT_VERSION) as (
                    header,
                    arrays,
                ):
                    return decode(header["content"], arrays)
        return None

    def write(self, checkpoint: Checkpoint) -> None:
        arrays: Arrays = {}
        header = {"content": encode(checkpoint, arrays)}
        access.write_archive(self.location, "checkpoint", FORMAT_VERSION, header, arrays)

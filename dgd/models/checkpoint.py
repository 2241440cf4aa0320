"""The checkpoint file: a fit's snapshot, and what it is a fit of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dgd.core.chains import Chains
from dgd.core.errors import DataError
from dgd.core.gradient import Gradient
from dgd.core.journal import Part
from dgd.core.left_out import LeftOut
from dgd.core.local import Recession
from dgd.core.means import Means
from dgd.core.moments import Moments, Outline, Triangle
from dgd.core.records import flatten, restore
from dgd.core.residuals import PreciseGradient
from dgd.core.sparse_moments import SparseMoments
from dgd.core.survey import Survey
from dgd.core.tally import Tally
from dgd.core.textbook import LongestRow, Walk
from dgd.data import access
from dgd.solvers.conjugate import ConjugateState
from dgd.solvers.line_search import Point, SearchState
from dgd.solvers.monitor import Milestone, Snapshot
from dgd.solvers.quasi_newton import Metric
from dgd.solvers.textbook import TextbookState

FORMAT_VERSION = 1
_TOTALS = (
    *(Chains, Gradient, LeftOut, LongestRow, Means, Moments, Outline, PreciseGradient),
    *(Recession, SparseMoments, Survey, Tally, Triangle),
)
_STATES = ConjugateState, Metric, Milestone, Part, Point, SearchState, Snapshot, TextbookState, Walk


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
                    return restore(header["content"], arrays, [Checkpoint, *_TOTALS, *_STATES])
        return None

    def write(self, checkpoint: Checkpoint) -> None:
        arrays: access.Arrays = {}
        header = {"content": flatten(checkpoint, "", arrays)}
        access.write_archive(self.location, "checkpoint", FORMAT_VERSION, header, arrays)

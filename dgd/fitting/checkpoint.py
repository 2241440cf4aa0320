"""The checkpoint file: where a fit stands, and what it is a fit of.

Any later dgd goes on from its θ. Only the code that wrote it also reads the `Replay`, which gives
the same bits, so solvers and passes can change without a new version of the format.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from dgd.errors import DataError
from dgd.fitting.identity import Identity, code_digest
from dgd.solvers.monitor import Replay, Snapshot
from dgd.solvers.settings import Iterate
from dgd.stats.means import Centring
from dgd.storage.archive import read_archive, write_archive
from dgd.storage.location import Location
from dgd.storage.records import Arrays, decode, encode, record

FORMAT_VERSION = 2


@record("Checkpoint", "parameters data seed memory cache snapshot replay many_classes")
@dataclass(frozen=True)
class Checkpoint:
    """What a fit is of, and how far it has come."""

    parameters: dict[str, Any]  # as `Identity` records them
    data: str  # a fingerprint
    # These fix the order of rows and of sums, so a resumed fit takes them over.
    seed: int
    memory: int
    cache: bool
    snapshot: Snapshot = field(default_factory=Snapshot)
    replay: Replay = field(default_factory=Replay)
    many_classes: bool = False  # y has more than the two that its first rows have


class _UntypedDigest(str):
    """A fingerprint from a dgd whose tables had no types."""


@dataclass(frozen=True)
class CheckpointFile:
    """Where a fit keeps its checkpoint."""

    location: Location
    earlier: Sequence[Location] = ()  # to go on from if there is none at `location`
    is_due: Callable[[], bool] = lambda: True  # asked before each write, which it may skip

    def read(self, with_replay: bool = True) -> Checkpoint | None:
        """Return the latest checkpoint. Its replay has records that only the solvers define."""
        for location in self.location, *self.earlier:
            if location.exists():
                with read_archive(location, "checkpoint", FORMAT_VERSION) as (header, arrays):
                    if header["format_version"] == 1:
                        saved = _from_version_1(decode(header["content"], arrays, raw=True))
                    else:
                        saved = decode(header["content"], arrays)
                    if with_replay and header.get("code") == code_digest():
                        return replace(saved, replay=decode(header["replay"], arrays))
                    data = saved.data if header.get("typed") else _UntypedDigest(saved.data)
                    return replace(saved, data=data, replay=Replay(origin=saved.snapshot.iterate))
        return None

    def write(
        self, checkpoint: Checkpoint, identity: Identity, snapshot: Snapshot, replay: Replay
    ) -> None:
        if not self.is_due():
            return
        arrays: Arrays = {}
        parameters = identity.recorded(snapshot.iterate.n_updates if snapshot.iterate else 0)
        content = replace(checkpoint, parameters=parameters, snapshot=snapshot, replay=None)  # type: ignore[arg-type]
        header = {
            "content": encode(content, arrays),
            "code": code_digest(),
            "typed": True,
            "replay": encode(replay, arrays, "replay"),
        }
        write_archive(self.location, "checkpoint", FORMAT_VERSION, header, arrays)

    def begin(
        self, saved: Checkpoint | None, fresh: Checkpoint, identity: Identity, typed: bool
    ) -> Checkpoint:
        """Return `saved` if it is of the same fit. Without one, write `fresh` to test the path.

        With `typed`, the rows are a table's or hold codes or times, whose digest an older file
        may have in another form. Its θ is then only a start, so the fit is right for any rows.
        """
        if saved is None:
            self.write(fresh, identity, fresh.snapshot, fresh.replay)
            return fresh
        remedy = "Delete it to start again, or use another path."
        if difference := identity.difference(saved.parameters):
            raise ValueError(
                f"The checkpoint {self.location} was made with {difference}. Give the same value "
                f"to go on from it. {remedy}"
            )
        if saved.data != fresh.data and typed and isinstance(saved.data, _UntypedDigest):
            last, constant = saved.snapshot.iterate, saved.parameters.get("learning_rate") != "auto"
            start = (
                None
                if last is None or constant or saved.parameters.get("tol") == 0
                else Iterate(last.theta, centred=last.centred)
            )
            return replace(fresh, seed=saved.seed, replay=Replay(origin=start))
        if saved.data != fresh.data:
            raise DataError(
                f"The checkpoint {self.location} is of other data: the rows, their files or a view "
                f"have changed. A split needs a random_state to be the same twice. {remedy}"
            )
        return saved


def _from_version_1(old: SimpleNamespace) -> Checkpoint:
    """Find θ in the state of whichever descent it was. Version 1 kept nothing else of use."""
    milestone, iterate = old.snapshot.milestone, None
    if milestone:
        state, centred = milestone.state, False
        if state.record == "TextbookState":
            theta = state.theta
        elif state.record == "ConjugateState":  # which finds the intercept by itself
            theta = np.pad(state.coef, ((0, 0), (0, 1)))
        else:
            theta, centred = state.point.theta, True
            # It was centred on the means of the first rows, if it began there and never restarted.
            surveys = [each.outline for each in old.snapshot.finished if each.record == "Survey"]
            means = [outline.means for outline in surveys if outline.record == "Outline"]
            if means and not any(each.count == state.point.count for each in means):
                centre = (means[0].shift + means[0].remainder)[: theta.shape[1] - 1]
                theta = (
                    Centring(centre).uncentred(theta) if old.parameters["fit_intercept"] else theta
                )
                centred = False
        counts = milestone.n_iter, getattr(state, "n_updates", 0), milestone.n_passes
        iterate = Iterate(theta, *counts, milestone.converged, centred)
    snapshot = Snapshot(iterate, Snapshot().history | old.snapshot.history, old.snapshot.seconds)
    return Checkpoint(old.parameters, old.data, old.seed, old.memory, old.cache, snapshot)

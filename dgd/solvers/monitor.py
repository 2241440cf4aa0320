"""The one loop around every solver: history, progress, stopping, divergence and checkpoints."""

import copy
import math
import time
import warnings
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dgd.rows.journal import Journal, Part
from dgd.rows.reduction import Passes
from dgd.rows.tile import Floats
from dgd.solvers.progress import Progress
from dgd.solvers.settings import Settings
from dgd.storage.records import record

HISTORY = "loss", "gradient_norm", "seconds"
_GUESSED_PASSES = 8  # for the time left, until there is a rate of convergence to go by
_WATCH_SECONDS = 0.1
_SAVE_SECONDS, _SAVE_SHARE = 1.0, 0.01  # save at most this often, and for this share of the time


@dataclass(frozen=True)
class Steps:
    """How things stand after each of one or more iterations."""

    loss: Floats
    gradient_norm: Floats
    distance: float  # from the optimum, after the last: 1 or less is within `tol`


class Descent(Protocol):
    state: Any  # a dataclass with all that changes from one iteration to the next

    def step(self, most: int) -> Steps:
        """Make at least one iteration, and at most `most`."""

    def check(self, steps: Steps, last: bool) -> None:
        """Raise if the descent is running away."""


@record("Milestone", "state n_iter n_passes converged")
@dataclass
class Milestone:
    """A descent between two iterations."""

    state: Any
    n_iter: int
    n_passes: float
    converged: bool


@record("Snapshot", "milestone finished parts history seconds")
@dataclass
class Snapshot:
    """All that a fit needs in order to go on: its last milestone, and the passes made since."""

    milestone: Milestone | None = None
    finished: list[Any] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    history: dict[str, Floats] = field(default_factory=dict)
    seconds: float = 0.0


class Monitor:
    def __init__(self, passes: Passes, watch: Callable[[Progress], None] | None = None) -> None:
        """`watch` hears of progress, and may raise to stop the fit."""
        self._passes, self._watch = passes, watch
        self._started = self._next_watch = time.perf_counter()
        self._history = {name: array("d") for name in HISTORY}
        self._solver = "fit"
        self._expected_passes = 1.0
        self._first_distance = math.nan
        self._journal: Journal | None = None
        self._milestone: Milestone | None = None
        passes.observe(self._on_progress, None)

    def keep_checkpoints(self, snapshot: Snapshot, save: Callable[[Snapshot], None]) -> None:
        """Go on from `snapshot`, and hand newer ones to `save`."""
        self._journal = Journal(snapshot.finished, snapshot.parts, on_change=self._save_if_due)
        self._passes.observe(self._on_progress, self._journal)
        self._milestone, self._save = snapshot.milestone, save
        for name, values in snapshot.history.items():
            self._history[name].frombytes(values.tobytes())
        self._started -= snapshot.seconds
        self._next_save = time.perf_counter() + _SAVE_SECONDS

    def save_checkpoint(self) -> None:
        if self._journal is None:
            return
        started, n_iter = time.perf_counter(), self._milestone.n_iter if self._milestone else 0
        history = {name: values[:n_iter] for name, values in self.history().items()}
        passes = self._journal.finished, self._journal.parts
        self._save(Snapshot(self._milestone, *passes, history, started - self._started))
        now = time.perf_counter()
        self._next_save = now + max(_SAVE_SECONDS, (now - started) / _SAVE_SHARE)

    @property
    def n_iter(self) -> int:
        return len(self._history["loss"])

    def history(self) -> dict[str, Floats]:
        return {name: np.array(values) for name, values in self._history.items()}

    def begin(self, solver: str, direct: bool) -> None:
        self._solver = solver
        self._expected_passes = 1 if direct else _GUESSED_PASSES

    def record(self, loss: Floats, gradient_norm: Floats) -> None:
        """Add iterations. Those made in one compiled call share its time evenly."""
        seconds = self._history["seconds"]
        last, now = seconds[-1] if seconds else 0.0, time.perf_counter() - self._started
        times = last + (now - last) / len(loss) * np.arange(1, len(loss) + 1)
        for values, new in zip(self._history.values(), (loss, gradient_norm, times), strict=True):
            values.frombytes(new.tobytes())

    def descend(self, descent: Descent, settings: Settings) -> bool:
        """Iterate until `tol` or `max_iter`. Returns whether it was `tol`."""
        converged, set_up = False, self._journal.position if self._journal else 0
        if self._milestone:
            descent.state, converged = _copied(self._milestone.state), self._milestone.converged
            self._passes.count_passes(self._milestone.n_passes - self._passes.n_passes)
        while not converged and self.n_iter < settings.max_iter:
            steps = descent.step(settings.max_iter - self.n_iter)
            self.record(steps.loss, steps.gradient_norm)
            converged = settings.tol > 0 and steps.distance <= 1
            descent.check(steps, last=converged or self.n_iter >= settings.max_iter)
            if not converged:
                self._estimate(steps.distance, settings)
            if journal := self._journal:
                state = _copied(descent.state)
                reached = Milestone(state, self.n_iter, self._passes.n_passes, converged)
                kept = journal.finished[:set_up]
                # In one statement, so that a save after Ctrl-C cannot find only half of it done.
                self._milestone, journal.finished, journal.position = reached, kept, set_up
                self._save_if_due()
        if settings.tol > 0 and not converged:
            remedy = "" if settings.rate is None else "learning_rate='auto', "
            self.warn(
                f"solver={settings.solver!r} did not reach tol={settings.tol:g} in "
                f"{self.n_iter:,} iterations. Use {remedy}a larger max_iter, or solver='auto'."
            )
        return converged

    def warn(self, message: str) -> None:
        """That the fit did not converge."""
        warnings.warn(message, ConvergenceWarning, stacklevel=7)

    @contextmanager
    def aside(self) -> Iterator["Monitor"]:
        """For a fit on the way to this one. It has no checkpoints, and is not in the history."""
        try:
            other = Monitor(self._passes)
            self._passes.observe(self._on_progress, None)
            yield other
        finally:
            self._passes.observe(self._on_progress, self._journal)

    def _save_if_due(self) -> None:
        if time.perf_counter() >= self._next_save:
            self.save_checkpoint()

    def _on_progress(self, n_passes: float) -> None:
        if self._watch is None or (now := time.perf_counter()) < self._next_watch:
            return
        self._next_watch = now + _WATCH_SECONDS
        self._expected_passes = max(self._expected_passes, math.ceil(n_passes))
        seconds, fraction = now - self._started, n_passes / self._expected_passes
        self._watch(
            Progress(
                solver=self._solver,
                iteration=self.n_iter,
                loss=self._history["loss"][-1] if self.n_iter else None,
                fraction=fraction,
                rows_per_second=n_passes * self._passes.layout.n_rows / seconds,
                seconds_left=seconds * (1 / fraction - 1) if fraction else None,
            )
        )

    def _estimate(self, distance: float, settings: Settings) -> None:
        """Guess the passes still to come, as if the distance kept shrinking at the same rate."""
        done = self.n_iter / settings.max_iter
        if settings.tol > 0:
            if math.isnan(self._first_distance):
                self._first_distance = distance
                return
            done = max(done, 1 - math.log(distance) / math.log(self._first_distance))
        self._expected_passes = max(self._passes.n_passes / done, 1)


def _copied(state: Any) -> Any:
    """Descents change their state's arrays and lists in place, but not what the lists hold."""
    result = copy.copy(state)
    vars(result).update({name: copy.copy(value) for name, value in vars(state).items()})
    return result

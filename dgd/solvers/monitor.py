"""The one loop around every solver: history, progress, stopping, divergence and checkpoints."""

import copy
import math
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dgd.rows import Floats, Passes
from dgd.rows.journal import Entry, Journal, Part
from dgd.solvers.objective import Solution
from dgd.solvers.progress import Progress
from dgd.solvers.settings import Iterate, Settings
from dgd.storage.records import record

History = dict[str, Floats]
_HISTORY = "loss", "gradient_norm", "seconds"
_GUESSED_PASSES = 8  # for the time left, until there is a rate of convergence to go by
_WATCH_SECONDS = 0.1
_SAVE_SECONDS, _SAVE_SHARE = 1.0, 0.01  # save at most this often, and for this share of the time


@dataclass(frozen=True)
class Steps:
    """How things stand after each of one or more iterations."""

    loss: Floats
    gradient_norm: Floats
    distance: float  # from the optimum, after the last: 1 or less is within `tol`
    stalled: bool = False  # it finds no way on


class Descent(ABC):
    """An iterative solver, as the `Monitor` drives it."""

    state: Any  # a record with all that changes from one iteration to the next

    @abstractmethod
    def step(self, most: int) -> Steps:
        """Make at least one iteration, and at most `most`."""

    @abstractmethod
    def iterate(self) -> Iterate:
        """Return the present θ, and the number of updates if a schedule counts them."""

    def check(self, steps: Steps, last: bool) -> None:
        """Raise if the descent is running away. With a line search it cannot."""


@record("Replay", "origin state finished parts")
@dataclass(frozen=True)
class Replay:
    """What lets the same code go on to the same bits: a descent's state, and the journal."""

    origin: Iterate | None = None  # where the descent began, if it took over from other code
    state: Any = None
    finished: list[Entry] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)


@record("Standing", "iterate history seconds")
@dataclass(frozen=True)
class Snapshot:
    """A fit after its last whole iteration."""

    iterate: Iterate | None = None
    history: History = field(default_factory=lambda: {name: np.empty(0) for name in _HISTORY})
    seconds: float = 0.0


class Monitor:
    """Keeps the record of one fit. `watch` hears of progress, and may raise to stop the fit."""

    def __init__(self, passes: Passes, watch: Callable[[Progress], None] | None = None) -> None:
        self.warnings: list[str] = []  # that the fit did not converge
        self._passes, self._watch = passes, watch
        self._started = self._next_watch = time.perf_counter()
        self._history = {name: array("d") for name in _HISTORY}
        self._solver = "fit"
        self._expected_passes = 1.0
        self._first_distance = math.nan
        self._journal: Journal | None = None
        self._latest: tuple[Iterate | None, Any] = None, None  # with the descent's state
        self.origin: Iterate | None = None  # from which a resumed descent must start
        passes.observe(self._on_progress, None)

    def keep_checkpoints(
        self, snapshot: Snapshot, replay: Replay, save: Callable[[Snapshot, Replay], None]
    ) -> None:
        """Go on from `snapshot` and `replay`, and hand newer ones to `save`."""
        self._journal = Journal(replay.finished, replay.parts, on_change=self._save_if_due)
        self._passes.observe(self._on_progress, self._journal)
        self.origin, self._save = replay.origin, save
        self._latest = snapshot.iterate, replay.state
        for name, values in snapshot.history.items():
            self._history[name].frombytes(values.tobytes())
        self._started -= snapshot.seconds
        self._next_save = time.perf_counter() + _SAVE_SECONDS

    def save_checkpoint(self) -> None:
        if (journal := self._journal) is None:
            return
        started, (iterate, state) = time.perf_counter(), self._latest
        n_iter = iterate.n_iter if iterate else 0
        history = {name: values[:n_iter] for name, values in self.history().items()}
        snapshot = Snapshot(iterate, history, started - self._started)
        self._save(snapshot, Replay(self.origin, state, journal.finished, journal.parts))
        now = time.perf_counter()
        self._next_save = now + max(_SAVE_SECONDS, (now - started) / _SAVE_SHARE)

    @property
    def n_iter(self) -> int:
        return len(self._history["loss"])

    def history(self) -> History:
        return {name: np.array(values) for name, values in self._history.items()}

    def begin(self, solver: str, direct: bool) -> None:
        """Name the stage that the progress is about."""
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
        """Iterate until `tol` or `max_iter`, and return whether it was `tol`."""
        converged = stalled = False
        set_up = self._journal.position if self._journal else 0
        iterate, state = self._latest
        if iterate:
            descent.state, converged = _copied(state or descent.state), iterate.converged
            self._passes.count_passes(iterate.n_passes - self._passes.n_passes)
        while not (converged or stalled) and self.n_iter < settings.max_iter:
            steps = descent.step(settings.max_iter - self.n_iter)
            self.record(steps.loss, steps.gradient_norm)
            converged = settings.tol > 0 and steps.distance <= 1
            stalled = settings.tol > 0 and steps.stalled
            descent.check(steps, last=converged or self.n_iter >= settings.max_iter)
            if not converged:
                self._estimate(steps.distance, settings)
            if journal := self._journal:
                counts: Any = {"n_iter": self.n_iter, "n_passes": self._passes.n_passes}
                iterate = replace(descent.iterate(), converged=converged, **counts)
                latest, kept = (iterate, _copied(descent.state)), journal.finished[:set_up]
                # In one statement, so that a save after Ctrl-C cannot find only half of it done.
                self._latest, journal.finished, journal.position = latest, kept, set_up
                self._save_if_due()
        if settings.tol > 0 and not converged:
            self.warnings.append(
                f"solver='{settings.solver}' did not reach tol={settings.tol:g} in "
                f"{self.n_iter:,} iterations. {_advice(settings, stalled)}"
            )
        return converged

    def record_direct(self, solution: Solution) -> Solution:
        """Record a direct solve as one iteration, and return it."""
        history = direct_history(solution, 0.0)
        self.record(history["loss"], history["gradient_norm"])
        if not solution.converged:
            advice = "Use a larger alpha, or fewer columns."
            self.warnings.append(f"The lasso did not settle on its columns. {advice}")
        return solution

    @contextmanager
    def aside(self) -> Iterator["Monitor"]:
        """Yield a monitor for a fit on the way to this one, without checkpoints or history."""
        try:
            other = Monitor(self._passes)
            other.warnings = self.warnings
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
        n_rows = self._passes.n_rows if self._passes.n_rows < math.inf else 0
        self._watch(
            Progress(
                solver=self._solver,
                iteration=self.n_iter,
                loss=self._history["loss"][-1] if self.n_iter else None,
                fraction=fraction,
                rows_per_second=n_passes * n_rows / seconds,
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


def direct_history(solution: Solution, seconds: float) -> History:
    """Return the history of a direct solve, which is one iteration."""
    assert solution.residual_squares is not None
    loss = solution.residual_squares.sum() / (2 * solution.weight)
    return dict(zip(_HISTORY, np.array([[loss], [solution.gradient_norm], [seconds]]), strict=True))


def _advice(settings: Settings, stalled: bool) -> str:
    """Return what may help a descent that fell short, and has not been done already."""
    if settings.rate is not None:
        return "Use learning_rate='auto', or a larger max_iter."
    if not settings.automatic:
        return "Use solver='auto'." if stalled else "Use solver='auto', or a larger max_iter."
    nearly = (
        "some columns are nearly a combination of others: keep what they differ by in their place "
        "(a duration, not an end time), centre a column before taking its powers, or raise alpha."
    )
    return f"It is stuck, as {nearly}" if stalled else f"Use a larger max_iter. Or {nearly}"


def _copied(state: Any) -> Any:
    """Copy a state and its members, which change in place. What its lists hold does not."""
    result = copy.copy(state)
    vars(result).update({name: copy.copy(value) for name, value in vars(state).items()})
    return result

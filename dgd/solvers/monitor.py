"""The one loop around every descent: history, progress, stopping and divergence."""

import math
import time
import warnings
from array import array
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dgd.core.tile import Floats
from dgd.solvers.progress import ProgressBar
from dgd.solvers.settings import Settings

_GUESSED_PASSES = 8  # for the time left, until there is a rate of convergence to go by


@dataclass(frozen=True)
class Steps:
    """How things stand after each of one or more iterations."""

    loss: Floats
    gradient_norm: Floats
    distance: float  # from the optimum, after the last: 1 or less is within `tol`


class Descent(Protocol):
    def step(self, most: int) -> Steps:
        """Make at least one iteration, and at most `most`."""

    def check(self, steps: Steps, last: bool) -> None:
        """Raise if the descent is running away."""


class Monitor:
    def __init__(self, bar: ProgressBar | None = None) -> None:
        self._bar = bar
        self._started = time.perf_counter()
        self._history = {name: array("d") for name in ("loss", "gradient_norm", "seconds")}
        self._label = "fit"
        self._passes = 0.0
        self._expected_passes = 1.0
        self._first_distance = math.nan

    @property
    def n_iter(self) -> int:
        return len(self._history["loss"])

    def history(self) -> dict[str, Floats]:
        return {name: np.array(values) for name, values in self._history.items()}

    def begin(self, solver: str, direct: bool) -> None:
        self._label = solver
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
        while True:
            steps = descent.step(settings.max_iter - self.n_iter)
            self.record(steps.loss, steps.gradient_norm)
            converged = settings.tol > 0 and steps.distance <= 1
            last = converged or self.n_iter >= settings.max_iter
            descent.check(steps, last)
            if last:
                break
            self._estimate(steps.distance, settings)
        if settings.tol > 0 and not converged:
            remedy = "" if settings.rate is None else "learning_rate='auto', "
            warnings.warn(
                f"solver={settings.solver!r} did not reach tol={settings.tol:g} in "
                f"{self.n_iter:,} iterations. Use {remedy}a larger max_iter, or solver='auto'.",
                ConvergenceWarning,
                stacklevel=5,
            )
        return converged

    def on_progress(self, n_passes: float) -> None:
        self._passes = n_passes
        self._expected_passes = max(self._expected_passes, math.ceil(n_passes))
        if self._bar:
            loss = self._history["loss"]
            note = f"iteration {len(loss):,}, loss {loss[-1]:.6g}" if loss else ""
            self._bar.show(self._label, n_passes / self._expected_passes, note)

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _estimate(self, distance: float, settings: Settings) -> None:
        """Guess the passes still to come, as if the distance kept shrinking at the same rate."""
        done = self.n_iter / settings.max_iter
        if settings.tol > 0:
            if math.isnan(self._first_distance):
                self._first_distance = distance
                return
            done = max(done, 1 - math.log(distance) / math.log(self._first_distance))
        self._expected_passes = max(self._passes / done, 1)

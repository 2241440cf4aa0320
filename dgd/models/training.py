"""One fit, from a dataset to a solution, with its progress bar and its checkpoints."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dgd.core.passes import Passes
from dgd.core.randomness import as_seed
from dgd.core.source import digest_of_array
from dgd.core.textbook import rates
from dgd.core.tile import Floats
from dgd.data import access
from dgd.data.dataset import Dataset
from dgd.data.fingerprint import fingerprint
from dgd.models.checkpoint import Checkpoint, CheckpointFile
from dgd.solvers.monitor import Monitor, Snapshot
from dgd.solvers.progress import Progress, ProgressBar
from dgd.solvers.settings import Settings
from dgd.solvers.solution import Solution

Solve = Callable[[Passes, Settings, Monitor], Solution]


@dataclass(frozen=True)
class Training:
    """The circumstances of a fit, as opposed to the model's parameters."""

    start: Floats | None = None
    checkpoint: CheckpointFile | None = None
    watch: Callable[[Progress], None] | None = None

    def run(self, model: Any, data: Dataset, solve: Solve) -> tuple[Solution, Monitor, int]:
        """Returns the number of passes too."""
        settings = Settings.checked(vars(model), as_seed(model.random_state), self.start)
        with ExitStack() as stack:
            watch = self.watch
            if watch is None and access.progress_enabled():
                watch = stack.enter_context(closing(ProgressBar()))
            passes = stack.enter_context(access.passes_over(data))
            monitor = Monitor(passes, watch)
            if file := self.checkpoint:
                saved = self._open(file, model, data, settings.seed, passes)
                settings = replace(settings, seed=saved.seed)
                passes.memory, passes.cache_enabled = saved.memory, saved.cache
                monitor.keep_checkpoints(
                    saved.snapshot, lambda now: file.write(replace(saved, snapshot=now))
                )
            try:
                solution = solve(passes, settings, monitor)
            except (ValueError, ArithmeticError):  # the data or the settings: no use going on
                raise
            except BaseException:
                with suppress(Exception):  # the first error is the one to report
                    monitor.save_checkpoint()
                raise
            monitor.save_checkpoint()
        return solution, monitor, round(passes.n_passes)

    def _open(
        self, file: CheckpointFile, model: Any, data: Dataset, seed: int, passes: Any
    ) -> Checkpoint:
        given = {"model": type(model).__name__, "start": self.start, **model.get_params()}
        parameters = {name: _comparable(value) for name, value in given.items()}
        identity = fingerprint(data.source)
        fresh = Checkpoint(
            parameters, identity, seed, passes.memory, passes.cache_enabled, Snapshot()
        )
        if (saved := file.read()) is None:
            file.write(fresh)  # so that a path that cannot be written fails now
            return fresh
        saved.require_same_fit(fresh, file.location)
        return saved


def _comparable(value: Any) -> Any:
    """A parameter as JSON that is equal only for equal parameters."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if callable(value):
        return f"{getattr(value, '__name__', 'a schedule')}, from {rates(value, 0, 3).tolist()}"
    if isinstance(value, np.ndarray | list | tuple):
        return f"an array with checksum {digest_of_array(np.asarray(value, np.float64))}"
    return value.item() if isinstance(value, np.generic) else value

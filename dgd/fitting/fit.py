"""One fit, from a dataset to a solution, with its progress bar and its checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dgd import config
from dgd.data.census import fingerprint, weighed
from dgd.data.dataset import Dataset
from dgd.design.terms import Terms
from dgd.engine.runner import Runner
from dgd.fitting.checkpoint import Checkpoint, CheckpointFile
from dgd.rows.schema import Schema
from dgd.rows.source import digest_of_array
from dgd.rows.tile import Floats
from dgd.solvers.descent.textbook_kernels import rates
from dgd.solvers.monitor import Monitor, Snapshot
from dgd.solvers.progress import Progress, ProgressBar
from dgd.solvers.settings import Settings


@dataclass(frozen=True)
class Training:
    """The circumstances of a fit, as opposed to the model's parameters."""

    coef_init: Any = None
    intercept_init: Any = None
    checkpoint: CheckpointFile | None = None
    watch: Callable[[Progress], None] | None = None

    @property
    def is_plain(self) -> bool:
        return all(value is None for value in vars(self).values())

    @contextmanager
    def session(
        self, model: Any, data: Dataset, settings: Settings
    ) -> Iterator[tuple[Any, Settings, Monitor]]:
        """The passes over the data, the settings as a checkpoint has them, and the monitor."""
        with ExitStack() as stack:
            watch = self.watch
            if watch is None and config.progress_enabled():
                watch = stack.enter_context(closing(ProgressBar()))
            saved = self.checkpoint.read() if self.checkpoint else None
            memory, cache = (saved.memory, saved.cache) if saved else (None, None)
            passes = stack.enter_context(Runner(weighed(data.source), memory=memory, cache=cache))
            monitor = Monitor(passes, watch)
            if file := self.checkpoint:
                saved = self._open(file, model, data, settings.seed, passes)
                settings = replace(settings, seed=saved.seed)
                monitor.keep_checkpoints(
                    saved.snapshot, lambda now: file.write(replace(saved, snapshot=now))
                )
            try:
                yield passes, settings, monitor
            except (ValueError, ArithmeticError):  # the data or the settings: no use going on
                raise
            except BaseException:
                with suppress(Exception):  # the first error is the one to report
                    monitor.save_checkpoint()
                raise
            monitor.save_checkpoint()

    def start(self, terms: Terms, schema: Schema, fit_intercept: bool) -> Floats | None:
        """The θ to start from, if one was given."""
        coef, intercept = self.coef_init, self.intercept_init
        if coef is None and intercept is None:
            return None
        if intercept is not None and np.any(intercept) and not fit_intercept:
            raise ValueError("intercept_init needs fit_intercept=True.")
        theta = np.zeros((schema.n_targets, terms.count + 1))
        for name, given, part in (
            ("coef", coef, theta[:, :-1]),
            ("intercept", intercept, theta[:, -1]),
        ):
            if given is None:
                continue
            if np.size(given) != part.size or not np.isfinite(given).all():
                raise ValueError(f"{name}_init must hold {part.size} finite numbers.")
            part[...] = np.reshape(given, part.shape)
        theta[:, :-1] = terms.for_solver(theta[:, :-1])
        return theta

    def _open(
        self, file: CheckpointFile, model: Any, data: Dataset, seed: int, passes: Any
    ) -> Checkpoint:
        given = {"model": type(model).__name__, **model.get_params()}
        given |= {"coef_init": self.coef_init, "intercept_init": self.intercept_init}
        parameters = {name: _comparable(value) for name, value in given.items()}
        identity = fingerprint(data.source)
        fresh = Checkpoint(
            parameters, identity, seed, passes.memory, config.cache_enabled(), Snapshot()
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
        with suppress(ValueError, TypeError):
            numbers = np.atleast_1d(np.asarray(value, np.float64))
            return f"an array with checksum {digest_of_array(numbers)}"
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float | None) else repr(value)

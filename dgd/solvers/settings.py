"""What the user asked of a solver, checked once."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from numbers import Integral
from typing import Any, Self

import numpy as np

from dgd.errors import is_number, require, switch
from dgd.families.base import Family
from dgd.rows import Floats
from dgd.rows.randomness import as_seed, scramble
from dgd.solvers.penalty import Penalty
from dgd.storage.records import record

Schedule = Callable[[int], float]
NO_SHUFFLE = -1


class Solver(StrEnum):
    """The values of the parameter `solver`."""

    AUTO = "auto"
    NORMAL = "normal"
    NEWTON = "newton"
    LBFGS = "lbfgs"
    GD = "gd"
    MINIBATCH = "minibatch"
    SGD = "sgd"
    INTERIOR_POINT = "interior-point"


_STOCHASTIC = Solver.MINIBATCH, Solver.SGD
_DESCENTS = Solver.GD, *_STOCHASTIC
_DESCENT_NAMES = tuple(map(str, _DESCENTS))


@record("Iterate", "theta n_iter n_updates n_passes converged centred")
@dataclass(frozen=True)
class Iterate:
    """Where a descent stands, in terms that every solver and every version understands."""

    theta: Floats
    n_iter: int = 0
    n_updates: int = 0
    n_passes: float = 0.0
    converged: bool = False
    centred: bool = False  # the intercept is for columns that are centred on their means


@dataclass(frozen=True)
class Settings:
    """A solver's parameters, with their defaults filled in."""

    solver: Solver = Solver.AUTO
    rate: float | Schedule | None = None  # None lets the solver choose
    max_iter: int = 1000
    tol: float = 1e-9
    batch_size: int | None = None
    shuffle: bool = True
    seed: int = 0
    start: Iterate | None = None
    shortcut: Callable[[], Iterate] | None = None  # to the optimum, if a descent proves slow
    automatic: bool = True  # the user left the solver to the plan

    @classmethod
    def checked(cls, parameters: Mapping[str, Any], family: Family, penalty: Penalty) -> Self:
        """Check an estimator's parameters, and that its solver can fit this model."""
        name, rate = parameters["solver"], parameters["learning_rate"]
        max_iter, tol, batch_size = (parameters[key] for key in ("max_iter", "tol", "batch_size"))
        own = ("normal",) if family.constant_hessian else ("newton", "lbfgs")
        able = "auto", *own, *_DESCENT_NAMES
        require(name in able, "solver", f"one of {able} for this model", name)
        automatic = isinstance(rate, str) and rate == "auto"
        valid = automatic or callable(rate) or (is_number(rate) and 0 < rate < math.inf)
        require(valid, "learning_rate", "'auto', a positive number or a function", rate)
        for key, count in ("max_iter", max_iter), ("batch_size", batch_size):
            valid = count is None or (isinstance(count, Integral) and int(count) > 0)
            require(valid, key, "a positive integer or None", count)
        valid = tol is None or (is_number(tol) and 0 <= tol < math.inf)
        require(valid, "tol", "a number from 0, or None", tol)

        solver = Solver(name)
        if solver is Solver.AUTO and (batch_size or not automatic):
            solver = Solver.MINIBATCH if batch_size else Solver.GD
        if batch_size and solver is not Solver.MINIBATCH:
            raise ValueError(f"solver='{solver}' takes no batch_size. Use solver='minibatch'.")
        if not automatic and solver not in _DESCENTS:
            raise ValueError(
                f"solver='{solver}' takes no learning_rate. Use one of {_DESCENT_NAMES}."
            )
        if not penalty.smooth and solver is not Solver.AUTO:
            raise ValueError(
                f"solver='{solver}' cannot take an L1 penalty, bounds or positive=True. "
                "Use solver='auto', without a learning_rate or a batch_size."
            )
        most, close = (100, 1e-4) if solver in _STOCHASTIC else (cls.max_iter, cls.tol)
        return cls(
            solver=solver,
            rate=None if automatic else rate,
            max_iter=int(max_iter or most),
            tol=float(close if tol is None else tol),
            batch_size=batch_size and int(batch_size),
            shuffle=switch(parameters, "shuffle"),
            seed=as_seed(parameters["random_state"]),
            automatic=solver is Solver.AUTO,
        )

    @property
    def stochastic(self) -> bool:
        return self.solver in _STOCHASTIC

    def epoch_seed(self, epoch: int) -> int:
        """Return the seed of the order of rows within a tile."""
        return scramble(self.seed, epoch) if self.shuffle else NO_SHUFFLE

    def epoch_order(self, epoch: int, count: int) -> Sequence[int]:
        """Return the order in which an epoch takes `count` blocks or batches."""
        if not self.shuffle:
            return range(count)
        return np.random.default_rng([self.seed, epoch]).permutation(count).tolist()


def rates(rate: float | Schedule, first: int, count: int) -> Floats:
    """Return the rates of `count` updates, from update number `first`."""
    if not callable(rate):
        return np.full(count, float(rate))
    values = np.fromiter(map(rate, range(first, first + count)), np.float64, count)
    invalid = ~((values >= 0) & (values < np.inf))
    if invalid.any():
        at = int(np.argmax(invalid))
        raise ValueError(
            f"The learning_rate function gave {values[at]} for update {first + at}; "
            "it must give finite numbers from 0."
        )
    return values

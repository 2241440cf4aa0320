"""What the user asked of a solver, checked once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from dgd.families.base import Loss
from dgd.families.gaussian import Squared
from dgd.rows.tile import Floats
from dgd.solvers.descent.textbook_kernels import Schedule
from dgd.solvers.penalty import Penalty

DESCENTS = "gd", "minibatch", "sgd"
SOLVERS = "auto", "normal", "newton", "lbfgs", *DESCENTS


@dataclass(frozen=True)
class Settings:
    solver: str
    rate: float | Schedule | None  # None lets the solver choose
    max_iter: int
    tol: float
    batch_size: int | None
    shuffle: bool
    seed: int
    start: Floats | None = None  # θ, if not zero

    @classmethod
    def checked(cls, parameters: Mapping[str, Any], seed: int) -> "Settings":
        """From an estimator's parameters."""
        solver, rate = parameters["solver"], parameters["learning_rate"]
        max_iter, tol, batch_size = (parameters[name] for name in ("max_iter", "tol", "batch_size"))
        require(solver in SOLVERS, "solver", f"one of {SOLVERS}", solver)
        automatic = isinstance(rate, str) and rate == "auto"
        valid = automatic or callable(rate) or (is_number(rate) and 0 < rate < math.inf)
        require(valid, "learning_rate", "'auto', a positive number or a function", rate)
        for name, count in ("max_iter", max_iter), ("batch_size", batch_size):
            valid = count is None or (isinstance(count, Integral) and int(count) > 0)
            require(valid, name, "a positive integer or None", count)
        valid = tol is None or (is_number(tol) and 0 <= tol < math.inf)
        require(valid, "tol", "a number from 0, or None", tol)
        for name in "shuffle", "fit_intercept":
            require(parameters[name] in (True, False), name, "True or False", parameters[name])

        if solver == "auto" and batch_size is not None:
            solver = "minibatch"
        elif solver == "auto" and not automatic:
            solver = "gd"
        if batch_size is not None and solver != "minibatch":
            raise ValueError(f"solver={solver!r} takes no batch_size. Use solver='minibatch'.")
        if not automatic and solver not in DESCENTS:
            raise ValueError(f"solver={solver!r} takes no learning_rate. Use one of {DESCENTS}.")
        stochastic = solver in ("sgd", "minibatch")
        return cls(
            solver=solver,
            rate=None if automatic else rate,
            max_iter=int(max_iter or (100 if stochastic else 1000)),
            tol=float((1e-4 if stochastic else 1e-9) if tol is None else tol),
            batch_size=batch_size and int(batch_size),
            shuffle=bool(parameters["shuffle"]),
            seed=seed,
        )

    def require_able(self, loss: Loss, penalty: Penalty) -> None:
        squared = isinstance(loss, Squared)
        able = ("auto", *(["normal"] if squared else ["newton", "lbfgs"]), *DESCENTS)
        require(self.solver in able, "solver", f"one of {able} for this model", self.solver)
        if not penalty.smooth and self.solver != "auto":
            raise ValueError(
                f"solver={self.solver!r} cannot take an L1 penalty or positive=True. "
                "Use solver='auto', without a learning_rate or a batch_size."
            )

    @property
    def stochastic(self) -> bool:
        return self.solver in ("sgd", "minibatch")


def is_number(value: Any) -> bool:
    return isinstance(value, (float, int, Real))  # the first two are quicker to test


def require(valid: Any, name: str, wanted: str, value: object) -> None:
    if not valid:
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")

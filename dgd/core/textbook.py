"""The plain update θ ← θ − rate·Xᵀ(Xθ − y)/m, compiled for rows and small batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dgd.core.gradient import add_gradient
from dgd.core.jit import kernel
from dgd.core.losses.base import Loss, value_and_slope
from dgd.core.randomness import scramble, shuffled
from dgd.core.tile import Floats, Positions, Tile

Schedule = Callable[[int], float]

BY_ROW, FULL_BATCH = 0, -1
NO_SHUFFLE = -1


class Rule(NamedTuple):
    """What an update looks like, apart from its rate."""

    batch_size: int  # or BY_ROW, or FULL_BATCH
    fit_intercept: bool
    seed: int  # or NO_SHUFFLE

    def updates(self, n_rows: int) -> int:
        """How many updates one epoch makes."""
        if self.batch_size == FULL_BATCH:
            return 1
        return -(-n_rows // max(self.batch_size, 1))


def rates(rate: float | Schedule, first: int, count: int) -> Floats:
    """The rates of `count` updates, from update number `first`."""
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


@dataclass
class Walk:
    """θ on its way through an epoch, with the batch that is still open."""

    theta: Floats
    n_updates: int
    open_slope: Floats
    open_weight: float = 0.0
    open_rows: int = 0

    @classmethod
    def begin(cls, theta: Floats, n_updates: int) -> Self:
        return cls(theta.copy(), n_updates, np.zeros_like(theta))

    def step(self, tile: Tile, loss: Loss, rule: Rule, rate: float | Schedule) -> None:
        rows = tile.rows
        if rule.seed != NO_SHUFFLE:
            rows = shuffled(rows, scramble(rule.seed, self.n_updates))
        count, still_open = divmod(self.open_rows + len(rows), max(rule.batch_size, 1))
        steps = rates(rate, self.n_updates, count)
        for k, theta in enumerate(self.theta):
            data = tile.X, tile.target(k), tile.weights, rows
            if rule.batch_size == BY_ROW:
                _step_rows(loss, *data, rule, steps, theta)
                weight = 0.0
            else:
                opened = self.open_slope[k], self.open_weight, self.open_rows
                weight = _step_batches(loss, *data, rule, steps, theta, *opened)
        if not (np.isfinite(self.theta).all() and np.isfinite(self.open_slope).all()):
            tile.require_finite()
        self.n_updates += count
        self.open_weight, self.open_rows = weight, still_open

    def closed(self, rule: Rule, rate: float | Schedule) -> Self:
        """The walk after its short last batch, if it has one."""
        after = self.begin(self.theta, self.n_updates + bool(self.open_rows))
        if self.open_rows:
            (step,) = rates(rate, self.n_updates, 1)
            for theta, slope in zip(after.theta, self.open_slope.copy(), strict=True):
                update(theta, slope, self.open_weight, step, rule)
        return after


@kernel
def update(theta: Floats, slope: Floats, weight: float, rate: float, rule: Rule) -> None:
    """θ ← θ − rate·slope/weight, after which `slope` is zero again."""
    step = rate / weight
    for j in range(len(theta) - (not rule.fit_intercept)):
        theta[j] -= step * slope[j]
    for j in range(len(slope)):
        slope[j] = 0.0


@kernel
def _step_rows(
    loss: Loss,
    X: NDArray[Any],
    y: Floats,
    w: Floats,
    rows: Positions,
    rule: Rule,
    steps: Floats,
    theta: Floats,
) -> None:
    p = X.shape[1]
    for t in range(len(rows)):
        i = rows[t]
        margin = 0.0
        for j in range(p):
            margin += X[i, j] * theta[j]
        step = steps[t] * w[i] * value_and_slope(loss, margin + theta[p], y[i])[1]
        for j in range(p):
            theta[j] -= step * X[i, j]
        if rule.fit_intercept:
            theta[p] -= step


@kernel
def _step_batches(
    loss: Loss,
    X: NDArray[Any],
    y: Floats,
    w: Floats,
    rows: Positions,
    rule: Rule,
    steps: Floats,
    theta: Floats,
    slope: Floats,
    weight: float,
    open_rows: int,
) -> float:
    """Returns the weight of the rows left over, whose gradient stays in `slope`."""
    origin = np.zeros(X.shape[1])
    for t, start in enumerate(range(-open_rows, len(rows), rule.batch_size)):
        batch = rows[max(start, 0) : start + rule.batch_size]
        add_gradient(loss, X, y, w, batch, origin, theta, slope)
        for i in batch:
            weight += w[i]
        if start + rule.batch_size <= len(rows):
            update(theta, slope, weight, steps[t], rule)
            weight = 0.0
    return weight


@kernel
def run_epochs(
    loss: Loss,
    X: NDArray[Any],
    y: Floats,
    w: Floats,
    rows: Positions,
    rule: Rule,
    steps: Floats,
    n_updates: int,
    theta: Floats,
    thetas: Floats,
    slopes: Floats,
    losses: Floats,
) -> None:
    """Many epochs over one tile. Records θ, the gradient and the loss (as sums) after each."""
    origin, slope = np.zeros(X.shape[1]), np.zeros(len(theta))
    weight = 0.0
    for i in rows:
        weight += w[i]
    if rule.batch_size == FULL_BATCH:
        add_gradient(loss, X, y, w, rows, origin, theta, slope)
    for epoch in range(len(steps)):
        if rule.batch_size == FULL_BATCH:
            update(theta, slope, weight, steps[epoch, 0], rule)
        else:
            order = rows
            if rule.seed != NO_SHUFFLE:
                order = shuffled(rows, scramble(rule.seed, n_updates + epoch * steps.shape[1]))
            if rule.batch_size == BY_ROW:
                _step_rows(loss, X, y, w, order, rule, steps[epoch], theta)
            else:
                slope[:] = 0.0
                left = _step_batches(loss, X, y, w, order, rule, steps[epoch], theta, slope, 0.0, 0)
                if left:
                    update(theta, slope, left, steps[epoch, -1], rule)
        losses[epoch] = add_gradient(loss, X, y, w, rows, origin, theta, slope)
        for j in range(len(theta)):
            thetas[epoch, j], slopes[epoch, j] = theta[j], slope[j]


@dataclass
class LongestRow:
    """The largest w·‖[x, 1]‖², which bounds the curvature of any row's or batch's update."""

    square: float = 0.0

    def add(self, tile: Tile, by_row: bool) -> None:
        X = tile.counted(tile.X)
        squares = np.einsum("ij,ij->i", X, X, dtype=np.float64) + 1
        if by_row:
            squares *= tile.counted(tile.weights)
        self.square = max(self.square, float(squares.max()))

    def merge(self, other: Self) -> None:
        self.square = max(self.square, other.square)

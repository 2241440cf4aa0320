"""The plain update θ ← θ − rate·(Xᵀ(Xθ − y)/m + l2·θ), compiled for rows and small batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dgd.families.base import Loss, value_and_slope
from dgd.jit import kernel
from dgd.rows.positions import Positions
from dgd.rows.randomness import scramble, shuffled
from dgd.rows.sparse import SparseRows, add_row, dot
from dgd.rows.tile import Floats, Tile
from dgd.stats.gradient import add_gradient
from dgd.storage.records import record

Schedule = Callable[[int], float]

BY_ROW, FULL_BATCH = 0, -1
NO_SHUFFLE = -1


class Rule(NamedTuple):
    """What an update looks like, apart from its rate."""

    batch_size: int  # or BY_ROW, or FULL_BATCH
    fit_intercept: bool
    seed: int  # or NO_SHUFFLE
    l2: Floats  # against the mean loss: for each coefficient, one for all, or empty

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


@record("Walk", "theta n_updates open_slope stretch open_weight open_rows")
@dataclass
class Walk:
    """θ on its way through an epoch, with the batch that is still open."""

    theta: Floats
    n_updates: int
    open_slope: Floats
    # A penalty shrinks all coefficients at every step. Those of sparse columns are left as they
    # are, and stand for this many times as much.
    stretch: float = 1.0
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
        S = tile.csr
        for k, theta in enumerate(self.theta):
            data = loss, tile.X, S, tile.target(k), tile.weights, rows, rule, steps
            if rule.batch_size == BY_ROW:
                value, stretch, weight = *_step_rows(*data, theta, self.stretch), 0.0
            else:
                opened = self.open_slope[k], self.open_weight, self.open_rows
                value, stretch, weight = _step_batches(*data, theta, self.stretch, *opened)
            if not np.isfinite(value):
                tile.require_finite()
        self.n_updates += count
        self.stretch, self.open_weight, self.open_rows = stretch, weight, still_open

    def closed(self, n_dense: int, rule: Rule, rate: float | Schedule) -> Self:
        """The walk after its short last batch, if it has one."""
        after = self.begin(self.theta, self.n_updates + bool(self.open_rows))
        after.theta[:, n_dense:-1] *= self.stretch
        if self.open_rows:
            (step,) = rates(rate, self.n_updates, 1)
            for theta, slope in zip(after.theta, self.open_slope.copy(), strict=True):
                update(theta, slope, self.open_weight, step, rule)
        return after


@kernel
def update(theta: Floats, slope: Floats, weight: float, rate: float, rule: Rule) -> None:
    """θ ← θ − rate·(slope/weight + l2·θ), after which `slope` is zero again."""
    if len(rule.l2):
        _shrink(theta, len(theta) - 1, 1.0, rate, rule.l2)
    step = rate / weight
    for j in range(len(theta) - (not rule.fit_intercept)):
        theta[j] -= step * slope[j]
    for j in range(len(slope)):
        slope[j] = 0.0


@kernel
def _shrink(theta: Floats, n_dense: int, stretch: float, rate: float, l2: Floats) -> float:
    """θ ← θ − rate·l2·θ. Returns the new stretch."""
    if len(l2) > 1:
        for j in range(len(l2)):
            theta[j] -= rate * l2[j] * theta[j]
        return stretch
    factor = 1.0 - rate * l2[0]
    for j in range(n_dense):
        theta[j] *= factor
    stretch *= factor
    return stretch if 1e-50 < stretch < 1e50 else _settle(theta, n_dense, stretch)


@kernel
def _settle(theta: Floats, n_dense: int, stretch: float) -> float:
    if stretch != 1.0:
        for j in range(n_dense, len(theta) - 1):
            theta[j] *= stretch
    return 1.0


@kernel
def _step_rows(
    loss: Loss,
    X: NDArray[Any],
    S: SparseRows | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    rule: Rule,
    steps: Floats,
    theta: Floats,
    stretch: float,
) -> tuple[float, float]:
    """Returns something that is finite if the rows are, and the stretch."""
    p, l2, check = X.shape[1], rule.l2, 0.0
    for t in range(len(rows)):
        i = rows[t]
        margin = 0.0
        for j in range(p):
            margin += X[i, j] * theta[j]
        if S is not None:
            margin += stretch * dot(S, i, theta)
        step = steps[t] * w[i] * value_and_slope(loss, margin + theta[-1], y[i])[1]
        check += step + margin
        if len(l2):
            stretch = _shrink(theta, p, stretch, steps[t], l2)
        for j in range(p):
            theta[j] -= step * X[i, j]
        if S is not None:
            add_row(S, i, -step / stretch, theta)
        if rule.fit_intercept:
            theta[-1] -= step
    return check, stretch


@kernel
def _step_batches(
    loss: Loss,
    X: NDArray[Any],
    S: SparseRows | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    rule: Rule,
    steps: Floats,
    theta: Floats,
    stretch: float,
    slope: Floats,
    weight: float,
    open_rows: int,
) -> tuple[float, float, float]:
    """As `_step_rows`. Also returns the weight of the rows left over, which stay in `slope`."""
    p, check = X.shape[1], 0.0
    origin = np.zeros(p)
    for t, start in enumerate(range(-open_rows, len(rows), rule.batch_size)):
        batch = rows[max(start, 0) : start + rule.batch_size]
        check += add_gradient(loss, X, S, y, w, batch, origin, theta, slope, stretch)
        for i in batch:
            weight += w[i]
        if start + rule.batch_size > len(rows):
            break
        if S is not None:
            if start >= 0:
                stretch = _update_stored(S, batch, p, theta, stretch, slope, weight, steps[t], rule)
                weight = 0.0
                continue
            stretch = _settle(theta, p, stretch)
        update(theta, slope, weight, steps[t], rule)
        weight = 0.0
    return check, stretch, weight


@kernel
def _update_stored(
    S: SparseRows,
    batch: Positions,
    n_dense: int,
    theta: Floats,
    stretch: float,
    slope: Floats,
    weight: float,
    rate: float,
    rule: Rule,
) -> float:
    """`update`, for the columns that `batch` has values in."""
    if len(rule.l2):
        stretch = _shrink(theta, n_dense, stretch, rate, rule.l2)
    step = rate / weight
    for j in range(n_dense):
        theta[j], slope[j] = theta[j] - step * slope[j], 0.0
    for i in batch:
        for c in S.columns[S.starts[i] : S.starts[i + 1]]:
            theta[c], slope[c] = theta[c] - step / stretch * slope[c], 0.0
    theta[-1], slope[-1] = theta[-1] - rule.fit_intercept * step * slope[-1], 0.0
    return stretch


@kernel
def run_epochs(
    loss: Loss,
    X: NDArray[Any],
    S: SparseRows | None,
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
        add_gradient(loss, X, S, y, w, rows, origin, theta, slope, 1.0)
    for epoch in range(len(steps)):
        if rule.batch_size == FULL_BATCH:
            update(theta, slope, weight, steps[epoch, 0], rule)
        else:
            order = rows
            if rule.seed != NO_SHUFFLE:
                order = shuffled(rows, scramble(rule.seed, n_updates + epoch * steps.shape[1]))
            if rule.batch_size == BY_ROW:
                _, stretch = _step_rows(loss, X, S, y, w, order, rule, steps[epoch], theta, 1.0)
                left = 0.0
            else:
                slope[:] = 0.0
                _, stretch, left = _step_batches(
                    loss, X, S, y, w, order, rule, steps[epoch], theta, 1.0, slope, 0.0, 0
                )
            _settle(theta, X.shape[1], stretch)
            if left:
                update(theta, slope, left, steps[epoch, -1], rule)
        losses[epoch] = add_gradient(loss, X, S, y, w, rows, origin, theta, slope, 1.0)
        for j in range(len(theta)):
            thetas[epoch, j], slopes[epoch, j] = theta[j], slope[j]


@record("LongestRow", "square largest_y")
@dataclass
class LongestRow:
    """The largest w·‖[x, 1]‖², which bounds the curvature of any row's or batch's update."""

    square: float = 0.0
    largest_y: float = 0.0

    def add(self, tile: Tile, by_row: bool) -> None:
        X = tile.active(tile.X)
        squares = np.einsum("ij,ij->i", X, X, dtype=np.float64) + 1
        if (S := tile.csr) is not None:
            squares += S.take(tile.rows).matrix(tile.schema.n_features).power(2).sum(axis=1)
        if by_row:
            squares *= tile.active(tile.weights)
        self.merge(type(self)(float(squares.max()), float(tile.active(tile.y).max())))

    def merge(self, other: Self) -> None:
        self.square = max(self.square, other.square)
        self.largest_y = max(self.largest_y, other.largest_y)

"""Many fits of one loss side by side, so that each pass serves all penalties and folds.

Each is a proximal quasi-Newton descent. Its Hessian starts as XᵀX, follows the rows' mean
curvature, and gets BFGS's updates. A fold's fit starts from that of all rows, Hessian included.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dgd.read_ahead import side_by_side
from dgd.rows import Floats, Reduction
from dgd.rows.grid import cut
from dgd.solvers.descent.line_search import Problem
from dgd.solvers.direct.coordinate_descent import Lasso
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty, Strengths
from dgd.solvers.validation.partitions import Partition, merged
from dgd.stats.many_models import Gradients

# Of the last step in the margins: for fits that choose a penalty, and those that are only a start.
_TOLERANCE, _ROUGH = 1e-4, 1e-3
_WORTH_THREADS = 150  # terms
_MOST_PASSES, _FOLDS_AT_ONCE = 500, 10


@dataclass
class _Fit:
    """One descent. θ is centred and ends in the intercept; the loss is a mean, without penalty."""

    theta: Floats
    loss: float
    gradient: Floats
    curvature: float
    hessian: Floats
    strengths: Strengths
    step: Floats
    fold: int | None = None  # that it leaves out

    def at(self, theta: Floats, total: Gradients, index: int) -> Self:
        """Return the fit at another point, or on other rows."""
        loss, curvature = total.loss[index] / total.weight, total.curvature[index] / total.weight
        gradient = total.slope[:, index] / total.weight
        return replace(self, theta=theta, loss=loss, gradient=gradient, curvature=curvature)

    def propose(self, free: Floats) -> float:
        """Find the step to the optimum of the quadratic model, and return its size in margins."""
        sizes = np.sqrt(np.maximum(self.hessian.diagonal(), 0)) * free
        cross, norm = self.hessian @ self.theta - self.gradient, np.sqrt(self.curvature)
        lasso = Lasso(self.hessian.copy(), sizes)
        self.step = lasso.solve(cross, norm, self.strengths, self.theta, 1e-9)[0] - self.theta
        return float(np.sqrt(abs(self.step @ self.hessian @ self.step) / self.curvature))

    def advance(self, total: Gradients, index: int) -> bool:
        """Take the step if it leads down, else shorten it. Return whether it was taken."""
        there, step = self.at(self.theta + self.step, total, index), self.step
        toll = self.strengths.value(there.theta[None]) - self.strengths.value(self.theta[None])
        gain, promised = there.loss - self.loss + toll, self.gradient @ step + toll
        if not (gain <= 1e-4 * promised + 1e-13 * self.loss and np.isfinite(there.gradient).all()):
            self.step = step / 4
            return False
        hessian, change = (
            self.hessian * (there.curvature / self.curvature),
            there.gradient - self.gradient,
        )
        expected = hessian @ step
        if min(met := change @ step, assumed := expected @ step) > 0:
            both = np.array([change, expected])
            hessian += both.T / [met, -assumed] @ both
        self.theta, self.loss, self.gradient = there.theta, there.loss, there.gradient
        self.curvature, self.hessian = there.curvature, hessian
        return True


class Lockstep:
    """Fits a path of penalties on all rows, and then without each fold."""

    def __init__(
        self, problem: Problem, start: Floats, penalties: Sequence[Penalty], room: int
    ) -> None:
        """There is `room` for so many folds at once."""
        self._room = min(room, _FOLDS_AT_ONCE)
        self._problem, self._penalties, self.converged = problem, penalties, True
        objective, p = problem.objective, len(problem.spread)
        varies = problem.spread > 0 if objective.fit_intercept else np.ones(p)
        self._free = np.append(varies, objective.fit_intercept).astype(np.float64)
        moments = objective.moments().whole()
        mean = np.append(moments.means.values[:p], 1.0)
        mean[: len(problem.centring.centre)] -= problem.centring.centre
        gram = np.pad(moments.symmetric()[:p, :p], (0, 1)) / moments.means.weight
        start = problem.bounded(start[None].copy())[0]
        total = objective.reduce(self._pass(start[None]))
        hessian = (gram + np.outer(mean, mean)) * total.curvature[0] / total.weight
        null = _Fit(start, 0.0, start, 0.0, hessian, Strengths(start, start), start)
        self._whole = list(self._fits([null] * len(penalties), total, objective))
        self._descend(self._whole, None, range(0))

    def theta(self, at: int) -> Floats:
        """Return the fit on all rows for one of the penalties."""
        return self._problem.centring.uncentred(self._whole[at].theta[None])

    def folds(self, partition: Partition) -> Iterator[tuple[Floats, Floats]]:
        """Yield each fold's θ and held-out loss for every penalty."""
        thetas = np.array([each.theta for each in self._whole])
        for folds in cut(range(len(partition)), self._room):
            parts = partition.reduce(self._problem.objective, self._pass(thetas), folds)
            fits: list[_Fit] = []
            for fold in folds:
                starts = [replace(each, fold=fold) for each in self._whole]
                rows = partition.training(self._problem.objective, fold)
                fits += self._fits(starts, _without(parts, fold), rows)
            losses = self._descend(fits, partition, folds).reshape(len(folds), -1)
            found = self._problem.centring.uncentred(np.array([each.theta for each in fits]))
            yield from zip(found.reshape(len(folds), *thetas.shape), losses, strict=True)

    def _fits(self, starts: Sequence[_Fit], total: Gradients, rows: Objective) -> Iterator[_Fit]:
        """Yield a fit of `rows` for each penalty. `total` is theirs, at each start or at all."""
        spread = self._problem.spread
        if rows.penalty.standardize:
            diagonal = rows.statistics().diagonal
            spread = diagonal.means.spread(diagonal.squares)[:-1]
        for at, (start, penalty) in enumerate(zip(starts, self._penalties, strict=True)):
            strengths = penalty.strengths(total.weight, spread, per=total.weight).of_theta()
            yield replace(start.at(start.theta, total, at % len(total.loss)), strengths=strengths)

    def _pass(self, thetas: Floats) -> Reduction[Gradients]:
        problem = self._problem
        return Gradients.reduction(problem.objective.family, thetas, problem.centring.centre)

    def _propose(self, fits: Sequence[_Fit]) -> list[float]:
        """Let each fit find its next step, and return their sizes."""
        each = side_by_side if len(self._free) >= _WORTH_THREADS else map
        return list(each(partial(_Fit.propose, free=self._free), fits))

    def _descend(self, fits: list[_Fit], partition: Partition | None, folds: range) -> Floats:
        """Bring the fits to their optima. Return their held-out losses, if they have folds."""
        objective = self._problem.objective
        tolerance = (_TOLERANCE if partition else _ROUGH) * self._problem.unit
        losses, active = np.zeros(len(fits)), dict(enumerate(fits))
        self._propose(fits)
        for _ in range(_MOST_PASSES):
            reduction = self._pass(np.array([fit.theta + fit.step for fit in active.values()]))
            if partition is None:
                training: dict[int | None, Gradients] = {None: objective.reduce(reduction)}
            else:
                parts = partition.reduce(objective, reduction, folds)
                training = {fold: _without(parts, fold) for fold in folds}
            moved = [
                (index, at, fit)
                for index, (at, fit) in enumerate(active.items())
                if fit.advance(training[fit.fold], index)
            ]
            sizes = self._propose([fit for *_, fit in moved])
            for (index, at, fit), size in zip(moved, sizes, strict=True):
                if fit.fold is not None:  # the last step is too small to need a pass
                    test = parts[fit.fold]
                    losses[at] = (test.loss[index] + test.slope[:, index] @ fit.step) / test.weight
                if size <= tolerance:
                    fit.theta = fit.theta + fit.step
                    del active[at]
            if not active:
                return losses
        self.converged = False
        return losses


def _without(parts: dict[int, Gradients], fold: int) -> Gradients:
    return merged([total for part, total in parts.items() if part != fold])

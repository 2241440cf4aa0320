"""Descents for the softmax loss, whose Hessian is the mean of (diag(p) − ppᵀ) ⊗ xxᵀ.

Newton's method takes it whole. L-BFGS starts from the product of the two means, and for sparse
columns from the exact diagonal. With few classes it also gets the Hessian in the span of θ.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.linalg import inv
from scipy.linalg import block_diag, cho_factor, cho_solve, eigh, orth

from dgd.rows import Floats, Reduction, Tile, Total
from dgd.rows.randomness import drawn
from dgd.solvers.descent.line_search import (
    Columns,
    Estimate,
    LineSearchDescent,
    Point,
    Problem,
    SearchState,
    two_loops,
)
from dgd.solvers.descent.preconditioner import Preconditioner
from dgd.solvers.descent.separation import NoOptimum
from dgd.solvers.direct.coordinate_descent import Lasso
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.penalty import Strengths
from dgd.solvers.plan import Plan
from dgd.solvers.settings import Solver
from dgd.stats import softmax
from dgd.stats.columns import ColumnStatistics
from dgd.stats.counts import Tally
from dgd.stats.gradient import Gradient
from dgd.stats.moments import reciprocal
from dgd.stats.together import Totals
from dgd.storage.records import record

_DAMPING = 1e-12  # of the diagonal, which makes dependent columns solvable
_FLATTEST = 1e-12  # of the null model's curvature
_SEED = 0x5A3B_1E5A_3B1E  # of a sample, which no split is likely to have used
_EARLY = 8  # iterations, in which the curvature changes too much to remember it


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    descent = Newton if plan.settings.solver is Solver.NEWTON else QuasiNewton
    solution = descent(SoftmaxObjective(**vars(objective)), plan).run(monitor)
    solution.theta[:, -1] -= solution.theta[:, -1].mean()
    return solution


class SoftmaxObjective(Objective):
    def gradient(
        self, theta: Floats, rows: range | None = None, centre: Floats | None = None, **options: Any
    ) -> Gradient:
        start = partial(_no_gradient, theta.shape[::-1])
        total = self.at(theta, centre, "gradient", start, softmax.add_gradient, 4 * theta.nbytes)
        return replace(total, slope=np.ascontiguousarray(total.slope.T))

    def at(
        self, theta: Floats, centre: Any, name: str, start: Callable[[], Total], add: Any, size: int
    ) -> Total:
        """Return a total of `stats.softmax`, of this size in bytes, in one pass."""
        add = partial(add, theta=np.ascontiguousarray(theta.T), centre=centre)
        return self.reduce(Reduction(name, start, add, size))


def _no_gradient(shape: tuple[int, ...]) -> Gradient:
    return Gradient(np.zeros(1), np.zeros(shape))


class _Descent(LineSearchDescent):
    """What the two methods share: the start, the flat directions, and separation."""

    def __init__(self, objective: SoftmaxObjective, plan: Plan) -> None:
        n_rows = max(objective.data.n_rows, 1)
        columns = ColumnStatistics.reduction(objective.schema, plan.sample_size / n_rows, True)
        labels = Reduction("labels", Tally, Tally.add_labels)
        found, tally = objective.reduce(Totals.reduction("statistics", [columns, labels])).totals
        self._objective, self._statistics = objective, columns.finalize(found)
        shares = np.array([tally.labels.get(k, 0.0) for k in range(objective.family.n_margins)])
        self._shares = shares / shares.sum()
        self._curvature = float(np.mean(self._shares * (1 - self._shares)))  # of the null model
        logs = np.log(np.maximum(self._shares, _FLATTEST)) * objective.fit_intercept
        problem = Problem.of(objective, self._statistics.diagonal)
        problem = replace(problem, null_intercept=logs - logs.mean())
        weight, given = self._statistics.diagonal.means.weight, plan.settings.start
        self._strengths = problem.strengths(weight, per=weight)
        given = given and replace(given, theta=self._lightest(given.theta.copy()))
        super().__init__(problem, plan, problem.start(given))

    def columns(self) -> Columns:
        means = self._statistics.diagonal.means
        return Columns(means.values[:-1], reciprocal(self.problem.spread), 1.0)

    def _total(self, kind: Any, shape: Any, size: int, theta: Floats | None = None) -> Any:
        theta = self.state.point.theta if theta is None else theta
        start, centre = partial(kind.zero, shape) if shape else kind, self.problem.centring.centre
        return self._objective.at(theta, centre, kind.__name__, start, kind.add, size)

    def _estimate(self, step: Floats, shortfall: float = 1.0) -> Estimate:
        gain = abs(np.vdot(self.problem.subgradient(self.state.point), step)) / shortfall
        size = float(np.sqrt(gain / self._curvature))
        return Estimate(step, size, size)

    def _balanced(self, values: Floats) -> Floats:
        """Take out what all classes have in common, which moves no probability.

        A ridge is least without it. Under L1 that holds only for the intercepts.
        """
        part = values if self._objective.penalty.smooth else values[:, -1]
        part -= part.mean(axis=0)
        return values

    def _lightest(self, theta: Floats) -> Floats:
        """Overwrite θ, or a step, by that with the same probabilities and the least ridge."""
        for terms, shares in self._whole_categories:
            common = theta[:, terms] @ shares
            theta[:, terms] -= common[:, None]
            theta[:, -1] += common
        return self._balanced(theta)

    @cached_property
    def _whole_categories(self) -> list[tuple[slice, Floats]]:
        """The categories with a term for every row, and each term's share of their ridge.

        What their terms have in common the intercept can take for nothing, so it is left there.
        """
        objective, l2 = self._objective, self._strengths.l2
        if not (objective.fit_intercept and objective.penalty.smooth and objective.penalty.l2):
            return []
        means = self._statistics.diagonal.means.values
        whole = [t for t in objective.schema.category_terms if means[t].sum() > 1 - 1e-12]
        return [(terms, l2[terms] / l2[terms].sum()) for terms in whole if l2[terms].any()]

    def _needs_precision(self, left: Estimate) -> bool:
        return False

    def _is_overshadowed(self, left: Estimate) -> bool:
        return False

    def _look_for_separation(self, move: Floats, left: Estimate, done: bool, last: bool) -> None:
        """Raise if some rows' margins went on growing after the loss had all but settled."""
        state = self.state
        if state.mark is None and left.size <= 1e-3 and not last:
            state.mark = state.point.theta
        if last and state.mark is not None:
            since = self._objective.penalty.free_part(state.point.theta - state.mark)
            if self._total(softmax.LargestGain, None, 0, since).value > 5:
                sizes = np.abs(since[:, :-1]).max(axis=0) * self.problem.spread
                raise NoOptimum(sizes >= 0.03 * sizes.max())


class Newton(_Descent):
    """With an L1 penalty the step is the lasso's solution on the quadratic model."""

    _step: Callable[[Point], Floats]

    def propose(self) -> Floats:
        vars(self).pop("_step", None)  # which frees the Hessian
        point, intercept = self.state.point, self._objective.fit_intercept
        (k, q), size = point.theta.shape, point.theta.size
        matrix = self._total(softmax.Hessian, size, 8 * size**2).matrix / point.weight
        free = np.append(self.problem.spread > 0, True) if intercept else np.arange(q) < q - 1
        matrix[np.diag_indices(size)] += self._strengths.of_theta(k).l2
        # The loss is flat where all classes move alike, and steps are balanced afterwards.
        blocks, own = matrix.reshape(k, q, k, q), matrix.diagonal().reshape(k, q).mean(axis=0)
        flat = np.arange(0 if self._objective.penalty.smooth else q - 1, q)
        blocks[:, flat, :, flat] += (own[flat] / k)[:, None, None]
        norms = np.sqrt(matrix.diagonal()) * np.tile(free, k)
        if self._objective.penalty.smooth:
            matrix *= np.outer(unit := reciprocal(norms), unit)
            matrix[np.diag_indices(size)] = 1 + _DAMPING * size
            self._step = partial(_smooth_step, cho_factor(matrix, overwrite_a=True), unit)
        else:
            l1 = replace(self._strengths.of_theta(k), l2=np.zeros(size))
            self._step = partial(_lasso_step, Lasso(matrix.copy(), norms), matrix, l1)
        return self.estimate().step

    def estimate(self) -> Estimate:
        point = self.state.point
        return self._estimate(self._balanced(self._step(point).reshape(point.theta.shape)))


def _smooth_step(factor: Any, unit: Floats, point: Point) -> Floats:
    return -unit * cho_solve(factor, unit * point.gradient.ravel())


def _lasso_step(lasso: Lasso, hessian: Floats, strengths: Strengths, point: Point) -> Floats:
    theta = point.theta.ravel()
    return lasso.solve(hessian @ theta - point.gradient.ravel(), 1.0, strengths, theta)[0] - theta


@record(
    "SoftmaxState",
    "point iteration last_move n_failures precise mark sizes basis diagonal moves changes "
    "span correction",
)
@dataclass(kw_only=True)
class SoftmaxState(SearchState):
    sizes: Floats  # the eigenvalues of the mean of diag(p) − ppᵀ
    basis: Floats | None  # its eigenvectors. Without them, `sizes` is its diagonal
    diagonal: Floats  # of the Hessian, for each class and sparse column
    moves: list[Floats] = field(default_factory=list)
    changes: list[Floats] = field(default_factory=list)  # of the gradient, in each move
    span: Floats | None = None  # white directions, as columns, in which the Hessian is known
    correction: Any = None  # what its inverse has there beyond the metric's


class QuasiNewton(_Descent):
    """An L1 penalty keeps each step within one orthant, as in Andrew and Gao's OWL-QN."""

    state: SoftmaxState

    def __init__(self, objective: SoftmaxObjective, plan: Plan) -> None:
        super().__init__(objective, plan)
        self._n_dense, self._most_pairs = objective.schema.n_dense, objective.shape.n_pairs
        self._whitening, self._ridge = self._whitened()
        means, d = self._statistics.diagonal.means, self._n_dense
        self._centring = self.problem.centring_on(means.shift[:-1], means.remainder[:-1])
        null = np.diag(self._shares) - np.outer(self._shares, self._shares)
        squares = self.problem.spread[d:] ** 2 + means.values[d:-1] ** 2
        metric = self._metric(null, np.outer(null.diagonal(), squares))
        self.state = SoftmaxState(**vars(self.state), **metric)

    def propose(self) -> Floats:
        state = self.state
        due = state.iteration > 1 and state.iteration.bit_count() == 1
        if due or (self.settings.start and not state.iteration):
            vars(state).update(
                self._along_margins()
                if self.plan.hessian_share and self._objective.fit_intercept
                else self._by_means()
            )
            if state.iteration <= _EARLY:
                self.forget()
        return self.estimate().step

    def estimate(self) -> Estimate:
        state, scale, free = self.state, 1.0, True
        gradient, theta = self.problem.subgradient(state.point), state.point.theta
        if not (smooth := self._objective.penalty.smooth):
            free = ~self.problem.held(theta) | (gradient != 0)
        if state.moves:  # match the curvature that the last move met
            move, change = state.moves[-1], state.changes[-1] * free
            met = np.vdot(change, self._inverse(change))
            scale = float(np.vdot(move, change) / met) if np.vdot(move, change) > 0 else 1.0
        pairs = list(zip(state.moves, state.changes, strict=True))
        step = two_loops(-gradient, pairs, self._inverse, scale, free)
        if not smooth:  # from a kink it may only go down
            step[self.problem.held(theta) & (step * gradient >= 0)] = 0.0
        return self._estimate(step, min(scale, 1.0))

    def learn(self, before: Point, length: float) -> None:
        state = self.state
        move, change = state.point.theta - before.theta, state.point.gradient - before.gradient
        if not length:
            self.forget()
        elif np.vdot(move, change) > 0:
            state.moves = [*state.moves, move][-self._most_pairs :]
            state.changes = [*state.changes, change][-self._most_pairs :]

    def forget(self) -> None:
        self.state.moves, self.state.changes = [], []

    def trial(self, step: Floats) -> Floats:
        return self.problem.within_orthant(self.state.point.theta, step)

    def _whitened(self) -> tuple[Preconditioner, Floats]:
        """Return coordinates in which the columns are white and the ridge is diagonal, and that."""
        ridge = self._strengths.l2 / self._curvature
        found = Preconditioner.of(
            self._objective, self._statistics, self.problem.spread, ridge, None
        )
        found, shares = replace(found, corrections=()), ridge * found.scale**2
        if (rotation := found.rotation) is not None:
            d = len(rotation)
            shares[:d], basis = eigh(rotation.T * shares[:d] @ rotation)
            found = replace(found, rotation=rotation @ basis)
            if found.deflation is not None:
                found.deflation[:d] = found.deflation[:d] @ basis
        return found, np.clip(shares, 0.0, 1.0)

    def _by_means(self) -> dict[str, Any]:
        point = self.state.point
        size = point.theta.nbytes + 8 * len(point.theta) ** 2
        found = self._total(softmax.Curvature, point.theta.shape[::-1], size)
        diagonal = found.diagonal[self._n_dense : -1].T / point.weight
        return self._metric(found.classes / point.weight, diagonal)

    def _along_margins(self) -> dict[str, Any]:
        """Take the whole Hessian of a sample, in the few directions that θ has.

        The probabilities depend on those alone, so only there is a product of means far off.
        """
        point, share = self.state.point, self.plan.hessian_share
        k = len(point.theta)
        white = point.theta[:, :-1] @ self._to_white
        span = block_diag(orth(white.T, 1e-9), 1.0)
        directions = self._whitening.restore(span[:-1, :-1].T.copy())
        project = partial(_projected, share, self.problem.centring.centre, directions)
        theta, r = np.column_stack([white, point.theta[:, -1]]) @ span, span.shape[1]
        start, add = partial(softmax.Hessian.zero, k * r), softmax.Hessian.add
        rows = self._objective.through(project)
        hessian = rows.at(theta, np.zeros(r - 1), "Hessian", start, add, 8 * (k * r) ** 2).matrix
        hessian = hessian / (share * point.weight)
        classes = hessian.reshape(k, r, k, r)[:, -1, :, -1]
        null = self._curvature * np.eye(k) / (share * point.count)  # as if from one more row
        metric = self._metric(classes + null, self.state.diagonal)
        ridge = np.append(self._ridge, 0.0)
        data, ridge = (span.T * each @ span for each in (1 - ridge, self._curvature * ridge))
        lifted = metric["basis"] * metric["sizes"] @ metric["basis"].T
        assumed = np.kron(lifted, data) + np.kron(np.eye(k), ridge)
        hessian += assumed - np.kron(classes, data)
        doubt = k * r / (share * point.count)  # what the sample may have missed
        correction = inv(hessian + doubt * assumed) * (1 + doubt) - inv(assumed)
        return metric | {"span": span, "correction": correction}

    @cached_property
    def _to_white(self) -> Any:
        return np.linalg.pinv(self._whitening.restore(np.eye(self._n_dense)))

    def _metric(self, classes: Floats, diagonal: Floats) -> dict[str, Any]:
        least = _FLATTEST * self._curvature
        if not self._objective.penalty.smooth:
            return {
                "sizes": classes.diagonal() + least,
                "basis": None,
                "diagonal": diagonal + least,
            }
        sizes, basis = eigh(classes + classes.trace() / len(classes) ** 2)  # lifts the flat one
        return {"sizes": np.maximum(sizes, least), "basis": basis, "diagonal": diagonal}

    def _inverse(self, gradient: Floats) -> Floats:
        """Return the metric's H⁻¹·gradient."""
        gradient = self._balanced(gradient.copy())
        for terms, shares in self._whole_categories:
            gradient[:, terms] -= np.outer(gradient[:, terms].sum(axis=1) - gradient[:, -1], shares)
        coef = self._whitening.whiten(self._centring.coef_gradient(gradient))
        d, ridge, span = self._n_dense, self._curvature * self._ridge, self.state.span
        along = None if span is None else np.hstack([coef, gradient[:, -1:]]) @ span
        coef[:, :d] = self._by_class(coef[:, :d], 1 - self._ridge[:d], ridge[:d])
        sparse = self.state.diagonal * self._whitening.scale[d:] ** 2 + ridge[d:]
        coef[:, d:] /= sparse + _FLATTEST * self._curvature
        intercepts = self._by_class(gradient[:, -1:], 1.0, 0.0)
        if span is not None and along is not None:
            more = (self.state.correction @ along.ravel()).reshape(along.shape) @ span.T
            coef, intercepts = coef + more[:, :-1], intercepts + more[:, -1:]
        step = self._centring.uncentred(np.hstack([self._whitening.restore(coef), intercepts]))
        return self._lightest(step)

    def _by_class(self, values: Floats, share: Any, ridge: Any) -> Floats:
        """Solve with `share` times the classes' curvature, plus `ridge`, for each column."""
        basis, sizes = self.state.basis, self.state.sizes[:, None] * share + ridge
        return values / sizes if basis is None else basis @ (basis.T @ values / sizes)


def _projected(share: float, centre: Floats, directions: Floats, tile: Tile) -> Tile:
    """Return a sample of the rows, with their margins along some directions as the features."""
    tile = tile.compact()
    tile = drawn(tile, _SEED, 0.0, share)
    return tile.with_features(tile.schema, (tile.active(tile.X) - centre) @ directions.T)

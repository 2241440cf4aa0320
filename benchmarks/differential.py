"""Search for fits that are wrong without a word, refused without a reason, or warned about.

The reference shares no code with dgd. From dgd's answer, it takes Newton steps in extended
precision until the conditions of an optimum hold, and measures how far the margins moved.
"""

import warnings
from collections import Counter

import dask
import numpy as np
from scipy import sparse
from scipy.linalg import qr, solve_triangular
from scipy.optimize import linprog
from sklearn.exceptions import ConvergenceWarning

import dgd
from benchmarks.harness import heading, row
from benchmarks.problems import draw

LONG, EPSILON = np.longdouble, np.finfo(float).eps
TOLERANCE, STOCHASTIC_TOLERANCE = 1e-7, 1e-2  # as docs/accuracy.md has them
# The share that others leave of a column which may be dependent on them, and of one that must be.
DEPENDENT, SURELY_DEPENDENT = 1e-13, 1e-15
RIGHT, NO_OPTIMUM, WARNED, REFUSED, WRONG = OUTCOMES = (
    "right",
    "refused, and has no optimum",
    "warned",
    "refused, though well posed",
    "wrong, with no warning",
)


def run(folder, only):
    search(only or "0:5000", draw, check)


def search(span, draw, check):
    """`span` is a range of seeds, such as 5000:10000."""
    seeds = range(*map(int, span.split(":")))
    counts = Counter()
    for seed in seeds:
        outcome, detail = check(problem := draw(seed))
        counts[outcome] += 1
        if outcome not in (RIGHT, NO_OPTIMUM):
            print(f"{seed}: {outcome} ({detail}): {problem}", flush=True)
    heading(f"of {len(seeds):,} problems", "count")
    for outcome in OUTCOMES:
        row(outcome, counts[outcome])


def check(problem):
    """Return one of `OUTCOMES`, and a detail."""
    model = problem.model
    try:
        with dask.config.set({"dgd.memory": problem.memory}), warnings.catch_warnings():
            warnings.simplefilter("error")
            model.fit(problem.X, problem.y, problem.weight)
    except ConvergenceWarning as warning:
        return WARNED, str(warning)[:60]
    except dgd.DataError as error:
        return NO_OPTIMUM if Reference(problem).separable(DEPENDENT) else REFUSED, str(error)[:60]
    reference, stochastic = Reference(problem, model), model.solver_ in ("sgd", "minibatch")
    error, rounding, saturated = reference.error(np.append(model.coef_, model.intercept_))
    if saturated and reference.separable(SURELY_DEPENDENT):
        return WRONG, "there is no optimum"
    allowed = (STOCHASTIC_TOLERANCE if stochastic else TOLERANCE) + rounding
    return RIGHT if error <= allowed else WRONG, f"{error:.1e} for {allowed:.1e}"


class Reference:
    """The objective, summed over the rows of positive weight. The intercept is the last column."""

    def __init__(self, problem, fitted=None):
        model, n = problem.model, len(problem.y)
        self.logistic = isinstance(model, dgd.LogisticRegression)
        self.squares = not (self.logistic or isinstance(model, dgd.PoissonRegressor))
        w = np.ones(n) if problem.weight is None else problem.weight
        X, kept = design(problem.X, fitted), w > 0
        for name in getattr(fitted, "separated_", ()):
            rows = kept & (problem.X[name[0]].astype(str) == name[2:-1]).to_numpy()
            assert len(set(problem.y[rows])) <= 1 and (self.logistic or not problem.y[rows].any())
            kept &= ~rows
        self.X = np.c_[X, np.full(n, float(model.fit_intercept))][kept].astype(LONG)
        self.y, self.w = problem.y[kept].astype(LONG), w[kept].astype(LONG)
        self.intercept, self.positive = model.fit_intercept, getattr(model, "positive", False)

        alpha = getattr(model, "alpha", 0.0)
        alpha *= 1 if self.logistic or isinstance(model, dgd.Ridge) else self.w.sum()
        ratio = getattr(model, "l1_ratio", float(isinstance(model, dgd.Lasso)))
        size = np.ones(X.shape[1] + 1, LONG)
        if getattr(model, "standardize", False):
            spread = _rms(self.X - np.average(self.X, 0, self.w), self.w)
            size = np.where(spread > EPSILON * _rms(self.X, self.w), spread, 1)
        size[-1] = 0
        self.l1, self.l2 = alpha * ratio * size, alpha * (1 - ratio) * size**2
        self.signed = (size > 0) & bool(self.l1.any() or self.positive)

    def derivatives(self, margins):
        """Each row's weighted loss, slope and curvature."""
        y = self.y
        if self.squares:
            return self.w * np.array([(margins - y) ** 2 / 2, margins - y, np.ones_like(y)])
        if not self.logistic:
            mean = np.exp(np.minimum(margins, 5000))
            return self.w * np.array([mean - y * margins, mean - y, mean])
        wrong = (1 - 2 * y) * margins
        loss, rest = np.logaddexp(0, wrong), np.logaddexp(0, -wrong)
        return self.w * np.array([loss, (1 - 2 * y) * np.exp(-rest), np.exp(-loss - rest)])

    def error(self, theta):
        """Return how far θ's margins are from the optimum's, and how far its rounding moves them.

        Also tell whether some row's loss has all but vanished.
        """
        given, theta = theta.astype(LONG), theta.astype(LONG)
        margins = first = self.X @ theta
        unit = _rms(self.y - self.intercept * np.average(self.y, 0, self.w), self.w)
        unit = (unit or 1) if self.squares else 1
        for _ in range(60):
            step, moves = self._step(theta, margins, 1e-11 * unit)
            theta, margins = theta + step, margins + moves
            if not step.any():
                break
        weights = self.derivatives(margins)[2]
        penalty = self.l2 @ (theta - given) ** 2 / weights.sum()
        error = np.sqrt(_rms(margins - first, weights) ** 2 + penalty)
        rounding = 8 * EPSILON * _rms(np.abs(self.X) @ np.abs(theta), weights)
        return float(error / unit), float(rounding / unit), (weights / self.w).min() < 1e-9

    def _step(self, theta, margins, least):
        """A Newton step on the coefficients that are free, or else with one more of them."""
        _, slope, curvature = self.derivatives(margins)
        centre = np.append(np.average(self.X[:, :-1], 0, curvature) * self.intercept, 0)
        X, signs = self.X - centre, np.sign(theta) * self.signed
        gradient = slope @ X + self.l2 * theta
        rows = np.vstack([np.sqrt(curvature)[:, None] * X, np.diag(np.sqrt(self.l2))])
        stored = np.hypot(_rms(self.X, curvature) * np.sqrt(curvature.sum()), np.sqrt(self.l2))
        free = ((theta != 0) | ~self.signed) & (stored > 0)
        excess = (-gradient if self.positive else np.abs(gradient)) - self.l1
        excess = np.where(free | (stored == 0), 0, excess) / np.maximum(_rms(rows), 1e-300)
        for extra in [None, *np.argsort(-excess)[: min((excess > 0).sum(), 5)]]:
            columns, trial = free.copy(), signs.copy()
            if extra is not None:
                columns[extra], trial[extra] = True, -np.sign(gradient[extra])
            step = np.zeros(len(theta), LONG)
            downhill = -(gradient + self.l1 * trial)
            step[columns] = _solve(rows[:, columns], stored[columns], downhill[columns])
            with np.errstate(all="ignore"):
                shares = np.where(step * trial < 0, -theta / step, np.inf)
            share, moves = min(shares.min(), 1), X @ step
            pull = (self.l2 * theta + self.l1 * trial) @ step
            while share > 1e-30:  # until the loss falls all the way, or nearly so
                rise = self.derivatives(margins + share * moves)[1] @ moves
                if rise + pull + share * self.l2 @ step**2 <= 0.1 * downhill @ step:
                    break
                share /= 2
            size = share * np.sqrt(abs(downhill @ step) / curvature.sum())
            if size > least or 0 < share == shares.min():
                step = np.where(shares == share, -theta, share * step)
                step[-1] -= step @ centre
                return step, share * moves
        return 0 * theta, 0 * margins

    def separable(self, dependent):
        """Whether some direction lowers the loss for ever, by linear programming."""
        if self.squares:
            return False
        if self.logistic and len(set(self.y)) == 1:  # the other class has no label
            return True
        signs = np.asarray(2 * self.y - 1 if self.logistic else -1.0 * (self.y == 0), float)
        X = self.X[:, -1:] if self.l1.any() or self.l2.any() else self.X
        X = X - np.append(np.median(X[:, :-1], axis=0), 0) * self.intercept, np.abs(X)
        X, stored = X[0][:, X[1].any(axis=0)], X[1][:, X[1].any(axis=0)]
        if not (X.size and signs.any()):
            return False
        lengths = np.ones((len(X), 1))
        for _ in range(4):  # rows of one length, in coordinates where columns are orthogonal
            R, basis, scale = factor(X / lengths, _rms(stored / lengths) * len(X) ** 0.5)
            Z = (X[:, basis] / scale @ solve_triangular(R, np.eye(len(R)))).astype(float)
            lengths = np.maximum(np.linalg.norm(Z, axis=1, keepdims=True), 1e-3 / len(X))
        Z /= lengths
        own, fixed = (signs[:, None] * Z)[signs != 0], Z[signs == 0]
        program = -own.sum(axis=0), -own, np.full(len(own), 1e-9), fixed, 0 * fixed[:, 0], (-1, 1)
        found = linprog(*program)
        found = found if found.success else linprog(*program, options={"presolve": False})
        still = signs * (Z @ found.x) < 1e-4
        if still.all() or still.sum() < Z.shape[1]:
            return not still.all()
        # The program has a tolerance, so check that the rows which stay leave a direction free.
        size = np.maximum(np.linalg.norm(stored[still], axis=0), 1e-30 * stored.max(axis=0))
        moved = X[~still] / np.maximum(np.linalg.norm(X[~still] / size, axis=1), 1)[:, None]
        ranks = (
            len(factor(rows, size, dependent)[1]) for rows in (X[still], np.r_[X[still], moved])
        )
        return next(ranks) < next(ranks)


def design(X, fitted):
    """The terms of the `fitted` model, or else one for each level."""
    if sparse.issparse(X):
        return X.toarray()
    if isinstance(X, np.ndarray):
        return X
    terms = {name: X[name] for name in X if name.startswith("x")}
    for name in set(X) - set(terms):
        terms |= {f"{name}[{level}]": X[name] == level for level in X[name].cat.categories}
    names = fitted.term_names_ if fitted else sorted(terms)
    return np.array([terms[name] for name in names], float).T


def factor(rows, stored, dependent=DEPENDENT):
    scale = np.maximum(stored, 1e-300)
    R, pivots = qr((rows / scale).astype(float), mode="r", pivoting=True)
    rank = np.count_nonzero(np.abs(R.diagonal()) > dependent)
    return R[:rank, :rank], pivots[:rank], scale[pivots[:rank]]


def _solve(rows, stored, right_side):
    """Return (rowsᵀ·rows)⁻¹·right_side, on the independent columns."""
    result = np.zeros(len(right_side), LONG)
    if len(result):
        R, basis, scale = factor(rows, stored)
        half = solve_triangular(R, (right_side[basis] / scale).astype(float), trans="T")
        result[basis] = solve_triangular(R, half) / scale
    return result


def _rms(values, weights=None):
    return np.sqrt(np.average(values**2, 0, weights))

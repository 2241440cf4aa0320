"""The quantile problem in which a sample's rows are free, and all others keep their multipliers."""

from dataclasses import dataclass

import numpy as np
import scipy  # which loads `sparse` on first use
from numpy.typing import NDArray
from scipy.linalg import qr, solve_triangular

from dgd.rows import Floats
from dgd.rows.sparse import SparseRows
from dgd.solvers.robust.interior_point import Matrix, Program
from dgd.solvers.robust.strata import Leverage, Probe, Sample

_ACCURACY = 1e-7  # of a residual, as a share of the band
_RESOLUTION = 1e-4  # likewise
_IMBALANCE = 1e-11  # of the multipliers, as a share of the most that a column's can be
_FAINT = 1e-10


@dataclass(frozen=True)
class Problem:
    """What stays the same throughout a fit. Arrays are shaped as a row of θ."""

    quantile: float
    l1: Floats
    free: NDArray[np.bool_]  # the entries that are fitted
    leverage: Leverage
    n_levels: int  # of the last features, of which a row has one at most


@dataclass(frozen=True)
class Step:
    """The optimum of a reduced problem."""

    theta: Floats
    size: float  # of the move, as the radius measures it
    spread: float  # the root mean square of what it does to the margins
    multipliers: Floats  # of the sample's rows, in [τ − 1, τ]
    bound: float  # the dual objective, or −∞ if the multipliers do not balance


class Reduced:
    """A linear program in the move from the probe's θ, with dense columns whitened beside the rest.

    The sample's rows come first. The penalty on a coefficient is one more row, and so is each wall
    of the box that keeps the move finite. Solutions are within `gap` of the optimum.
    """

    def __init__(self, problem: Problem, probe: Probe, sample: Sample, gap: float) -> None:
        self._problem, self._probe, self._sample, self._gap = problem, probe, sample, gap
        (rows,), tau, squares = sample.parts, problem.quantile, problem.leverage.squares
        (n, d), p = rows.X.shape, len(probe.theta) - 1
        self.multipliers = np.clip(rows.residual / probe.band, tau - 1, tau)
        self._penalised = np.flatnonzero(problem.l1 * problem.free)
        units = scipy.sparse.eye_array(p + 1, format="csr")[self._penalised]

        self._sparse = others = d + np.flatnonzero(problem.free[d:p])
        S = SparseRows(*rows.S).matrix(p)[:, others] if rows.S else scipy.sparse.csr_array((n, 0))
        self._scale = np.zeros(len(others))
        np.maximum.at(self._scale, S.indices, np.abs(S.data))
        self._scale[self._scale == 0] = 1.0
        S = scipy.sparse.vstack([S, units[:, others]], "csr", float)
        S.data /= self._scale[S.indices]
        n_levels = int(np.count_nonzero(others >= p - problem.n_levels))

        self._dense = dense = np.flatnonzero(problem.free & ~np.isin(range(p + 1), range(d, p)))
        Z = np.column_stack([rows.X - problem.leverage.centre, np.ones(n)])[:, dense.clip(max=d)]
        Z = np.vstack([Z, units[:, dense].toarray()])
        shares = rows.weight / sample.chances
        shares = np.append(shares, problem.l1[self._penalised] ** 2 / shares.sum()) / shares.sum()
        self._shares = shares[:n]
        # A column that the levels all but determine would be lost beside them.
        self._explained = np.zeros((len(others), len(dense)))
        if len(others) and len(dense):
            solve = Matrix(Z[:, :0], S, n_levels).inverse(shares, _FAINT * shares.min())
            self._explained = np.column_stack(
                [solve(each) for each in (S.T @ (shares[:, None] * Z)).T]
            )
            Z -= S @ self._explained
        floor = _FAINT * np.sqrt(squares[dense] / squares[-1])  # keeps dependent columns apart
        R = qr(np.vstack([np.sqrt(shares)[:, None] * Z, np.diag(floor)]), mode="raw")[1]
        self._whiten = solve_triangular(R, np.eye(len(dense)))
        Z = Z @ self._whiten

        k = len(dense) + len(others)
        walls = scipy.sparse.vstack([scipy.sparse.eye_array(k, format="csr")] * 2, "csr")
        self._A = Matrix(
            np.vstack([Z, walls[:, : len(dense)].toarray()]),
            scipy.sparse.vstack([S, walls[:, len(dense) :]], "csr"),
            n_levels,
        )
        own = sample.slope[others] / self._scale
        self._slope = np.append((sample.slope[dense] - own @ self._explained) @ self._whiten, own)
        self._steepest = np.append(
            np.full(len(dense), squares[-1]), np.sqrt(squares[others] * squares[-1]) / self._scale
        )

    def solve(self, weights: Floats, band: float, radius: float, far: float = np.inf) -> Step:
        """Minimise the loss, smoothed over `band`, with the sample's rows counted by `weights`.

        An optimum that is further than `far` is found only roughly.
        """
        problem, sample, theta = self._problem, self._sample, self._probe.theta
        tau, l1, k = problem.quantile, problem.l1[self._penalised], len(self._slope)
        squares = problem.leverage.squares
        n, walls, nothing = len(weights), 2 * self._steepest, np.zeros(k)
        pad = 0, len(l1) + 2 * k
        before = np.pad(weights * self.multipliers, pad)
        r = np.concatenate(
            [sample.parts[0].residual, -theta[self._penalised], nothing - radius, nothing + radius]
        )
        low = np.concatenate([(tau - 1) * weights, -l1, nothing, -walls])
        high = np.concatenate([tau * weights, l1, walls, nothing])
        balance = self._A.sums(before) - self._slope
        program = Program(
            self._A,
            r,
            low,
            high,
            np.pad(band / weights, pad),
            balance,
            _RESOLUTION * self._probe.band,
        )
        each = _ACCURACY * self._probe.band * float(np.median(sample.parts[0].weight))
        imbalance = _IMBALANCE * self._steepest
        # A coefficient that belongs at zero is as far from it as the gap is over its penalty.
        weakest = np.min(l1 / np.sqrt(squares[self._penalised] * squares[-1]), initial=1.0)
        tolerance = max(weakest, 1e-8) * min(each, self._gap / len(r))
        move, b = program.solve(tolerance, imbalance / 10, far)

        changes = self._A.times(move)
        if b is None:
            b = np.where(r > changes, high, low)
        b[len(b) - 2 * k :] = 0.0
        excess = self._A.sums(b) - balance
        bound = sample.sums[1] + (b - before) @ r - excess @ move
        if (np.abs(excess) > imbalance).any():
            bound = -np.inf
        theta, d = theta.copy(), len(self._dense)
        theta[self._dense] += (of_dense := self._whiten @ move[:d])
        theta[self._sparse] += (move[d:] - self._explained @ of_dense) / self._scale
        effects = np.abs(theta) * np.sqrt(squares / squares[-1])
        inside = np.abs(b[n : n + len(l1)]) < 0.999 * l1
        theta[self._penalised[inside & (effects[self._penalised] < self._probe.band)]] = 0.0
        size, spread = np.abs(move).max(initial=0), np.sqrt(self._shares @ changes[:n] ** 2)
        return Step(theta, float(size), float(spread), b[:n] / weights, float(bound))

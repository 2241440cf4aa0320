"""The pass of a quantile fit: the loss and its gradient, and a sample of the rows.

Rows are put in strata by their distance from the plane, each four times as wide as the last. A
stratum keeps a fixed number by priority sampling (Duffield, Lund and Thorup), in proportion to
their leverage. So the rows near the plane are all kept, and so are those of a rare level.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.rows import Array, Floats, Positions, Reduction, Schema, Tile
from dgd.rows.products import add_rows, times
from dgd.rows.randomness import scramble
from dgd.rows.sparse import SparseRows, stack
from dgd.solvers.plan import N_STRATA
from dgd.stats.moments import Scatter, reciprocal
from dgd.storage.records import record

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Leverage:
    """A row's leverage as if columns were orthogonal: Σ factor·(x − centre)², and a constant."""

    centre: Floats  # of the dense columns
    factors: Floats  # shaped as a row of θ
    squares: Floats  # Σ w·(x − centre)², likewise

    @classmethod
    def of(cls, schema: Schema, moments: Scatter, centre: Floats) -> Self:
        p, weight = schema.n_features, moments.means.weight
        means = moments.means.values[:p] - np.pad(centre, (0, schema.n_sparse))
        squares = np.append(moments.squares[:p] + weight * means**2, weight)
        factors = reciprocal(squares)
        factors[-1] = 0.0
        for terms in schema.category_terms:  # a reference level has rows, but no column
            if (reference := weight - squares[terms].sum()) > 1e-9 * weight:
                factors[terms] -= 1 / reference
                factors[-1] += 1 / reference
        return cls(centre, factors, squares)

    def of_rows(self, tile: Tile) -> Floats:
        """Return it for the active rows, before their weights."""
        result = np.zeros(len(tile))
        if tile.S is not None:
            S, nothing = tile.S._replace(values=tile.S.values**2), tile.X[:, :0].copy()
            result = times(nothing, S, tile.rows, self.centre, self.factors, 1.0)
        _add_squares(tile.X, tile.rows, self.centre, self.factors, 1 / self.squares[-1], result)
        return result


@record("QuantileProbe", "theta band seed size limits pinned")
@dataclass(frozen=True)
class Probe:
    """Where a pass is made, and which rows it keeps."""

    theta: Floats  # one row, for centred columns
    band: float  # a row's multiplier is r / band, clipped to [τ − 1, τ]
    seed: int
    size: int  # of a stratum
    limits: Floats  # for each stratum, a key above which rows are unlikely to be needed
    pinned: Numbers  # rows to keep in any case, in order


@record("SampledRows", "X S y residual weight leverage number stratum key")
@dataclass(frozen=True)
class Rows:
    X: Array
    S: Any  # the arrays of `SparseRows`, or None
    y: Floats
    residual: Floats
    weight: Floats
    leverage: Floats
    number: Numbers
    stratum: NDArray[np.uint8]
    key: Floats  # a uniform number over the leverage, or 0 if the row is pinned

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        S = parts[0].S and stack([SparseRows(*part.S) for part in parts])
        names = vars(parts[0]).keys() - {"S"}
        return cls(S=S, **{n: np.concatenate([vars(part)[n] for part in parts]) for n in names})

    def key_after(self, count: int, stratum: int) -> float:
        """Return the key that follows the `count` lowest of a stratum."""
        return float(np.partition(self.key[self.stratum == stratum], count)[count])

    def take(self, at: Positions) -> Self:
        S = self.S and SparseRows(*self.S).take(at)
        return type(self)(S=S, **{n: v.take(at, 0) for n, v in vars(self).items() if n != "S"})


@record("QuantileSample", "size limits slope sums parts")
@dataclass
class Sample:
    """Sums over all rows, in which a is a row's multiplier, and the rows with the lowest keys."""

    size: int
    limits: Floats  # each stratum has all rows whose keys are below its limit
    slope: Floats  # Σ w·a·[x − centre, 1]
    sums: Floats  # Σ w·loss, Σ w·a·r and Σ w·a²
    parts: list[Rows] = field(default_factory=list)

    @classmethod
    def reduction(
        cls, probe: Probe, quantile: float, leverage: Leverage, nbytes: int
    ) -> "Reduction[Sample, Sample]":
        add = partial(cls.add, probe=probe, quantile=quantile, leverage=leverage)
        return Reduction("quantile", partial(cls.zero, probe), add, nbytes, cls.trimmed)

    @classmethod
    def zero(cls, probe: Probe) -> Self:
        return cls(probe.size, probe.limits, np.zeros(len(probe.theta)), np.zeros(3))

    def add(self, tile: Tile, probe: Probe, quantile: float, leverage: Leverage) -> None:
        y, w, numbers = tile.active(tile.target(0)), tile.active(tile.weights), tile.row_numbers()
        r = y - times(tile.X, tile.S, tile.rows, leverage.centre, probe.theta, 1.0)
        multipliers, sums = _multipliers(r, w, quantile, probe.band)
        add_rows(tile.X, tile.S, tile.rows, leverage.centre, multipliers, self.slope)
        self.slope[-1] += multipliers.sum()
        self.sums += sums
        own = w * leverage.of_rows(tile)
        at, strata, keys = _draw(r, own, numbers, probe.band, probe.seed, self.limits, probe.pinned)
        rows = tile.rows[at]
        S = None if tile.S is None else tile.S.take(rows).compressed()
        X = tile.X.take(rows, 0)
        self._extend([Rows(X, S, y[at], r[at], w[at], own[at], numbers[at], strata, keys)])

    def merge(self, other: Self) -> None:
        self.slope += other.slope
        self.sums += other.sums
        self.limits = np.minimum(self.limits, other.limits)
        self._extend(other.parts)

    def trimmed(self) -> Self:
        """Return the sample in one part, with at most `size` rows in a stratum."""
        rows, limits = Rows.joined(self.parts), self.limits.copy()
        for stratum in np.flatnonzero(np.bincount(rows.stratum) > self.size).tolist():
            limits[stratum] = min(limits[stratum], rows.key_after(self.size, stratum))
        kept = np.flatnonzero(rows.key < limits[rows.stratum]).astype(np.uint32)
        return replace(self, limits=limits, parts=[rows.take(kept)])

    @property
    def chances(self) -> Floats:
        """The probability with which each row of a trimmed sample was kept."""
        (rows,) = self.parts
        return np.where(rows.key > 0, np.minimum(rows.leverage * self.limits[rows.stratum], 1), 1)

    def next_limits(self, size: int, reach: float) -> Floats:
        """Return limits that would leave twice `size` rows of each stratum to choose from.

        Strata that begin further than `reach` bands from the plane get far fewer.
        """
        (rows,), counts = self.parts, np.bincount(self.parts[0].stratum, minlength=N_STRATA)
        wanted = np.where(4.0 ** np.arange(-1, N_STRATA - 1) > reach, size // 8 + 1, 2 * size)
        limits = np.where(counts > 0, self.limits * wanted / np.maximum(counts, 1), np.inf)
        for stratum in np.flatnonzero(counts > wanted).tolist():
            limits[stratum] = rows.key_after(wanted[stratum], stratum) or np.inf
        return limits

    def _extend(self, parts: list[Rows]) -> None:
        self.parts = self.parts + parts
        if sum(len(part.y) for part in self.parts[1:]) > N_STRATA * self.size // 2:
            vars(self).update(vars(self.trimmed()))


@kernel
def _add_squares(
    X: Array, rows: Positions, centre: Floats, factors: Floats, least: float, result: Floats
) -> None:
    last = np.uint64(len(rows) - 1)
    for t in range(len(rows)):
        result[t] = least + max(result[t], 0.0)
    for t in range(np.uint64(0), np.uint64(len(rows)), np.uint64(2)):  # two share the loads
        other = min(t + np.uint64(1), last)
        a, b, of_a, of_b = rows[t], rows[other], result[t], result[other]
        for j in range(X.shape[1]):
            of_a += factors[j] * (X[a, j] - centre[j]) ** 2
            of_b += factors[j] * (X[b, j] - centre[j]) ** 2
        result[t], result[other] = of_a, of_b


@kernel
def _multipliers(r: Floats, w: Floats, tau: float, band: float) -> tuple[Floats, Floats]:
    """Return w·a for each row, and what `Sample.sums` gains."""
    result, loss, linear, squares = np.empty(len(r)), 0.0, 0.0, 0.0
    for i in range(len(r)):
        a = min(max(r[i] / band, tau - 1.0), tau)
        result[i] = w[i] * a
        loss += w[i] * max(tau * r[i], (tau - 1.0) * r[i])
        linear += w[i] * a * r[i]
        squares += w[i] * a * a
    return result, np.array([loss, linear, squares])


@kernel
def _draw(
    r: Floats,
    leverage: Floats,
    numbers: Numbers,
    band: float,
    seed: int,
    limits: Floats,
    pinned: Numbers,
) -> tuple[Positions, NDArray[np.uint8], Floats]:
    """Return the places, strata and keys of the rows whose keys are below their limits."""
    at, strata, keys = np.empty(len(r), np.uint32), np.empty(len(r), np.uint8), np.empty(len(r))
    bits, stream = (np.abs(r) / band).view(np.int64), scramble(seed, 0)
    count, pin = 0, np.searchsorted(pinned, numbers[0])
    for i in range(len(r)):
        stratum = min(max(((bits[i] >> 52) - 1021) >> 1, 0), len(limits) - 1)  # 1 + ⌊log₄⌋
        uniform = (scramble(stream, numbers[i]) + 1) * 2.0**-62
        while pin < len(pinned) and pinned[pin] <= numbers[i]:
            uniform, pin = uniform * (pinned[pin] != numbers[i]), pin + 1
        if uniform < limits[stratum] * leverage[i]:
            at[count], strata[count], keys[count] = i, stratum, uniform / leverage[i]
            count += 1
    return at[:count], strata[:count].copy(), keys[:count].copy()

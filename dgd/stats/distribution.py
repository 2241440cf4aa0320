"""Totals of one variable's values that depend neither on their order nor on how they are cut up."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.rows import Floats
from dgd.storage.records import record

Counts = NDArray[np.int64]

MOST_BINS = 2**15
_LOWEST_POWER, _HALF = -1074, 26  # of two in a float64; and half of its digits


@record("Frequencies", "counts")
@dataclass
class Frequencies:
    """The rows that have each code. Those with a missing one come last."""

    counts: Counts

    @classmethod
    def zero(cls, n_codes: int) -> Self:
        return cls(np.zeros(n_codes + 1, np.int64))

    def add(self, codes: Floats, weights: Floats) -> None:
        _count(codes, self.counts)

    def merge(self, other: Self) -> None:
        self.counts += other.counts


@kernel
def _count(codes: Floats, counts: Counts) -> None:
    for code in codes:
        counts[int(code) if 0 <= code < len(counts) else -1] += 1


@record("ExactMean", "total weight")
@dataclass
class ExactMean:
    """The weighted mean of the values that are not missing, from sums that are never rounded."""

    total: int = 0
    weight: int = 0

    def add(self, values: Floats, weights: Floats) -> None:
        present = ~np.isnan(values)
        self.total += _exact_sum((values * weights)[present])
        self.weight += _exact_sum(weights[present])

    def merge(self, other: Self) -> None:
        self.total += other.total
        self.weight += other.weight

    @property
    def value(self) -> float:
        return float(Fraction(self.total, self.weight))


def _exact_sum(values: Floats) -> int:
    """Return the sum as a multiple of a tiny unit. Each power of two has a sum of its own."""
    fractions, powers = np.frexp(values)
    low, high = np.modf(np.ldexp(fractions, _HALF))
    total = 0
    for part, shift in (high, _HALF + 1), (np.ldexp(low, _HALF + 1), 0):
        sums = np.bincount(powers - _LOWEST_POWER, part)
        total += sum(int(sums[power]) << (power + shift) for power in sums.nonzero()[0].tolist())
    return total


@record("Sketch", "most shift lows highs counts n_missing")
@dataclass
class Sketch:
    """A histogram with a bin for each distinct value, as long as there are at most `most`.

    Beyond that, values share a bin if they differ only in their last `shift` bits, and `shift` is
    the least that will do. A bin knows its lowest and its highest value.
    """

    most: int = MOST_BINS
    shift: int = 0
    lows: Floats = field(default_factory=lambda: np.empty(0))
    highs: Floats = field(default_factory=lambda: np.empty(0))
    counts: Counts = field(default_factory=lambda: np.empty(0, np.int64))
    n_missing: int = 0

    def add(self, values: Floats, weights: Floats) -> None:
        values = np.sort(values + 0.0)  # which turns −0 into 0
        present = values[: values.searchsorted(np.nan)]
        ones, n_missing = np.ones(len(present), np.int64), len(values) - len(present)
        self.merge(type(self)(self.most, 0, present, present, ones, n_missing))

    def merge(self, other: Self) -> None:
        self.shift, self.n_missing = max(self.shift, other.shift), self.n_missing + other.n_missing
        bins = _merged(self._bins, other._bins, self.shift)
        if len(bins[0]) > self.most:
            bits = bins[0].view(np.uint64)
            changes = np.partition(bits[1:] ^ bits[:-1], -self.most)
            self.shift = int(changes[-self.most]).bit_length()
            bins = _merged(bins, tuple(each[:0] for each in bins), self.shift)
        self.lows, self.highs, self.counts = bins

    def quantiles(self, shares: Floats) -> Floats:
        """Return what `np.quantile` gives if each bin's values are spread evenly."""
        last = self.counts.cumsum() - 1
        ranks = np.column_stack([last - self.counts + 1, last]).ravel()
        return np.interp(shares * last[-1], ranks, np.column_stack([self.lows, self.highs]).ravel())

    def coarse(self, shares: Floats, most_share: float) -> NDArray[np.intp]:
        """Return the bins of these quantiles that hide the order of over `most_share` of rows."""
        last = self.counts.cumsum() - 1
        at = np.unique(last.searchsorted([np.floor(shares * last[-1]), np.ceil(shares * last[-1])]))
        large = self.counts[at] > max(most_share * last[-1], 2)
        return at[large & (self.lows[at] < self.highs[at])]

    def refined(self, coarse: NDArray[np.intp], finer: Self) -> Self:
        """Return the histogram with other bins in place of some. It can no longer be merged."""
        pairs = zip(self._bins, finer._bins, strict=True)
        bins = [np.append(np.delete(own, coarse), theirs) for own, theirs in pairs]
        lows, highs, counts = (each[bins[0].argsort()] for each in bins)
        return type(self)(self.most, self.shift, lows, highs, counts)

    @property
    def _bins(self) -> tuple[Floats, Floats, Counts]:
        return self.lows, self.highs, self.counts


@kernel
def _merged(these: Any, those: Any, shift: int) -> tuple[Floats, Floats, Counts]:
    """Merge two sorted lists of bins, and join the neighbours that differ in the last bits only."""
    m, n = len(these[0]), len(those[0])
    lows, highs, counts = np.empty(m + n), np.empty(m + n), np.empty(m + n, np.int64)
    bits, i, j, size = lows.view(np.uint64), 0, 0, 0
    while i < m or j < n:
        if j == n or (i < m and these[0][i] <= those[0][j]):
            lows[size], high, count = these[0][i], these[1][i], these[2][i]
            i += 1
        else:
            lows[size], high, count = those[0][j], those[1][j], those[2][j]
            j += 1
        if size and not (bits[size] ^ bits[size - 1]) >> np.uint64(shift):
            highs[size - 1] = max(highs[size - 1], high)
            counts[size - 1] += count
        else:
            highs[size], counts[size] = high, count
            size += 1
    return lows[:size], highs[:size], counts[:size]

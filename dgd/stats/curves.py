"""What the order of the predictions tells: the ROC curve, average precision and calibration.

Each works on the bins of `Ranks`, and has `doubts`: bounds on the error that comes from not knowing
the order within each bin.
"""

from dataclasses import dataclass

import numpy as np

from dgd.families.base import Family
from dgd.jit import kernel
from dgd.rows import Floats, Indices
from dgd.stats.ranks import COUNT, GROUP, HIGH, LOW, SUMS, runs


class Discrimination:
    """How well the margins put the second class above the first."""

    n_sums = 2

    def values(self, margins: Floats, y: Floats, w: Floats) -> list[Floats]:
        return [w * (1 - y), w * y]

    def doubts(self, bins: Floats) -> Floats:
        return _areas(bins)[1]

    def scores(self, bins: Floats) -> dict[float, dict[str, float]]:
        """Return the scores of each group. They are NaN if it lacks a class that they need."""
        starts = runs(bins)[0]
        areas = np.minimum(np.add.reduceat(_areas(bins)[0], starts, axis=1), 1).T.tolist()
        return {
            group: {"roc_auc": auc, "average_precision": precision}
            for group, (auc, precision) in zip(bins[GROUP, starts].tolist(), areas, strict=True)
        }

    def roc(self, bins: Floats) -> Floats:
        """Return the false and the true positive rates of one group, from (0, 0) to (1, 1)."""
        above = np.pad(bins[SUMS:, ::-1], [(0, 0), (1, 0)]).cumsum(axis=1)
        return above / above[:, -1:]


@dataclass(frozen=True)
class Calibration:
    """The mean prediction and outcome, in `n_bins` parts of equal weight. Ties stay together."""

    family: Family
    n_bins: int
    n_sums = 3

    def values(self, margins: Floats, y: Floats, w: Floats) -> list[Floats]:
        return [w, w * self.family.mean(margins), w * y]

    def doubts(self, bins: Floats) -> Floats:
        """Return the share of the weight, for each bin that a quantile may cut."""
        start, end = self._spans(bins)
        cut = (bins[LOW] < bins[HIGH]) & (np.floor(start) + 1 < np.minimum(end, self.n_bins))
        return np.where(cut, (end - start) / self.n_bins, 0.0)[None]

    def table(self, bins: Floats) -> dict[str, Floats]:
        part = np.minimum(self._spans(bins).mean(axis=0) // 1, self.n_bins - 1)
        starts = np.flatnonzero(np.diff(part, prepend=-1))
        return {
            "lowest": self.family.mean(bins[LOW, starts]),
            "highest": self.family.mean(np.maximum.reduceat(bins[HIGH], starts)),
            **self.means(np.add.reduceat(bins[COUNT:], starts, axis=1)),
        }

    @staticmethod
    def means(sums: Floats) -> dict[str, Floats]:
        """Return the columns of the table, from the count and the sums of `values`."""
        count, weight, predicted, observed = sums
        return {
            "n_samples": count.astype(np.int64),
            "weight": weight,
            "mean_prediction": predicted / weight,
            "mean_outcome": observed / weight,
        }

    def _spans(self, bins: Floats) -> Floats:
        """Return where each bin starts and ends, if all the weight spans 0 to `n_bins`."""
        borders = np.append(0.0, bins[SUMS].cumsum())
        borders = (borders / borders[-1] * self.n_bins).round(9)  # so that no sum's order decides
        return np.array([borders[:-1], borders[1:]])


def _areas(bins: Floats) -> tuple[Floats, Floats]:
    """Return each bin's part in the AUC and in the average precision, and their greatest errors."""
    starts, group = runs(bins)
    negative, positive = own = np.ascontiguousarray(bins[SUMS:])
    negatives, positives = np.add.reduceat(own, starts, axis=1)[:, group]
    (false, true), mixed = _above(group, own), bins[LOW] < bins[HIGH]
    with np.errstate(invalid="ignore"):
        recall, tied = positive / positives, _precision(true + positive, false + negative)
        auc = recall * (1 - (false + negative / 2) / negatives)
        # At best a bin's positives come first. At worst they come last, one by one, and then
        # precision is concave, so above the mean of its ends.
        best = _precision(true + positive, false)
        worst = (_precision(true, false + negative) + tied) / 2
        precision = recall * np.where(mixed, (best + worst) / 2, tied)
        doubts = recall * np.array([negative / negatives, best - worst]) / 2
    return np.array([auc, precision]), np.nan_to_num(doubts) * mixed


def _precision(true: Floats, false: Floats) -> Floats:
    return np.where(false > 0, true / (true + false), 1.0)


@kernel
def _above(group: Indices, weights: Floats) -> Floats:
    """Return for each bin the weights in the higher bins of its group."""
    sums = np.zeros(weights.shape)
    for k in range(len(weights)):
        for i in range(len(group) - 1, 0, -1):
            if group[i - 1] == group[i]:
                sums[k, i - 1] = sums[k, i] + weights[k, i]
    return sums

"""How a model does on some rows: its scores, and the plots of ROC, calibration and residuals."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.display import number
from dgd.fitting.judging import Judge
from dgd.fitting.predict import margins_or_limits
from dgd.report.charts import Axis, Chart
from dgd.report.histogram import Histogram
from dgd.rows import Floats, Reduction, Tile
from dgd.stats.curves import Calibration, Discrimination
from dgd.stats.together import Totals

_MOST_CELLS, _MOST_POINTS, _BINS = 80, 400, 10


@dataclass
class Residuals:
    """The first target's residuals against its predictions."""

    histogram: Histogram = field(default_factory=Histogram)

    def add(self, tile: Tile, theta: Floats, mean: Callable[[Floats], Floats]) -> None:
        predicted = np.minimum(mean(margins_or_limits(tile, theta[:1])[:, 0]), 1e300)
        y, w = tile.active(tile.target(0)), tile.active(tile.weights)
        self.histogram.add(predicted, y - predicted, w)

    def merge(self, other: Self) -> None:
        self.histogram.merge(other.histogram)


@dataclass(frozen=True)
class Performance:
    """What one pass over the rows tells."""

    n_rows: int
    scores: dict[str, float]
    figures: list[str]

    @classmethod
    def of(cls, judge: Judge, target: str) -> Self:
        family, parts = judge.model.family, [judge.scoring()]
        order, calibration = Discrimination(), Calibration(family, _BINS)
        if judge.has_two_classes:
            parts += [judge.ranking(calibration), judge.ranking(order)]
        elif not family.has_classes:
            add = partial(Residuals.add, theta=judge.theta, mean=family.mean)
            parts += [judge.ranking(calibration), Reduction("residuals", Residuals, add, 2**22)]
        total, *others = judge.reduce(Totals.reduction("report", parts)).totals
        scores, figures = total.scores(), list[str]()
        if judge.has_two_classes:
            (bins,) = judge.settled(order, others[1])
            scores |= order.scores(bins)[0]
            figures += _roc(order, bins, scores["roc_auc"])
        if others:
            (bins,) = judge.settled(calibration, others[0])
            figures += _calibration(calibration.table(bins), target)
        if others and not family.has_classes:
            figures += _residuals(others[1].histogram, target)
        return cls(total.count, scores, figures)


def _roc(order: Discrimination, bins: Floats, auc: float) -> Iterator[str]:
    if np.isnan(auc) or bins.shape[1] < 2:
        return
    false, true = order.roc(bins)
    along = np.linspace(0, 2, _MOST_POINTS)  # evenly along the curve, so that no corner is cut
    after = (false + true).searchsorted(along)
    shown = np.unique(np.r_[after, after - 1].clip(0, len(true) - 1))
    x, y = (Axis.around(f"{kind} positive rate", [0, 1]) for kind in ("false", "true"))
    chart = Chart(x, y)
    chart.guide(1)
    chart.line(false[shown], true[shown])
    yield chart.figure("ROC curve", f"Its area is {number(auc)}. A guess gives the dashed line.")


def _calibration(table: dict[str, Any], target: str) -> Iterator[str]:
    means = predicted, observed = table["mean_prediction"], table["mean_outcome"]
    if len(predicted) < 2:
        return
    chart = Chart(Axis.around("mean prediction", means), Axis.around(f"mean of {target}", means))
    chart.guide(1)
    chart.line(predicted, observed)
    chart.dots(predicted, observed)
    yield chart.figure(
        "Calibration",
        f"The rows in {len(predicted)} parts, by quantile of the prediction. On the dashed line, "
        "predictions are right on average.",
    )


def _residuals(histogram: Histogram, target: str) -> Iterator[str]:
    """Draw a histogram, darker where it has more rows, and the mean of each of its columns."""
    axes = histogram.axes
    middles = [axis.middles for axis in axes]
    weights = histogram.weights[: len(middles[0]), : len(middles[1])]
    joins = [-(-len(each) // _MOST_CELLS) for each in middles]
    starts = [np.arange(0, len(each), join) for each, join in zip(middles, joins, strict=True)]
    weights = np.add.reduceat(np.add.reduceat(weights, starts[0], axis=0), starts[1], axis=1)
    if np.count_nonzero(weights) < 2:
        return
    size = [axis.width * join for axis, join in zip(axes, joins, strict=True)]
    x, y = (m[s] - axis.width / 2 for m, s, axis in zip(middles, starts, axes, strict=True))
    chart = Chart(
        Axis.around(f"predicted {target}", [x[0], x[-1] + size[0]]),
        Axis.around("actual − predicted", [y[0], y[-1] + size[1]]),
    )
    i, j = np.nonzero(weights)
    shades = np.log1p(weights[i, j] / weights[i, j].min())
    chart.cells(x[i], y[j], size, 0.1 + 0.9 * shades / shades.max())
    totals = weights.sum(axis=1)
    enough = totals >= 0.002 * totals.sum()
    sums = np.add.reduceat(histogram.y_sums[: len(middles[0])], starts[0])
    chart.guide()
    chart.line(x[enough] + size[0] / 2, sums[enough] / totals[enough], "line c1")
    yield chart.figure("Residuals", "Darker cells hold more rows. The solid line is their mean.")

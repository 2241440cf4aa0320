"""Judge a model on some rows: its scores and its calibration, in all or for each group."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self

import numpy as np

from dgd import config
from dgd.data.dataset import Dataset
from dgd.design.separation import limits_of
from dgd.engine.leases import one_call
from dgd.errors import require
from dgd.fitting import predict
from dgd.fitting.arguments import names_resolved, unpacked
from dgd.fitting.grouping import Grouping
from dgd.fitting.model import FittedModel
from dgd.rows import Floats, Indices, Reduction, Tile
from dgd.rows.products import dot_rows
from dgd.rows.reduction import require_rows
from dgd.rows.tile import zeros
from dgd.stats import ranks
from dgd.stats.curves import Calibration, Discrimination
from dgd.stats.grouped import KEY, GroupSums, by_groups
from dgd.stats.ranks import Ranks
from dgd.stats.together import Totals

Curve = Discrimination | Calibration


@dataclass(frozen=True)
class Judge:
    """Makes the passes that judge a model on prepared rows."""

    model: FittedModel
    data: Dataset
    unknown: str
    grouping: Grouping | None = None

    @classmethod
    def of(
        cls, model: FittedModel, X: Any, y: Any, weight: Any, offset: Any, unknown: str, by: Any
    ) -> Self:
        """Prepare the arguments of `evaluate`. X may be (X, y) or (X, y, weight)."""
        if y is None and weight is None:
            X, y, weight = unpacked(X)
        X, y, weight = names_resolved(X, y, weight, offset, model.columns)
        grouping = None if by is None else Grouping(by, X, y)
        X, before = (grouping.holding(X), grouping.view) if grouping else (X, None)
        data = model.prepare(X, y, weight, offset=offset, before=before)
        return cls(model, data, unknown, grouping)

    @property
    def has_two_classes(self) -> bool:
        return self.model.family.has_classes and len(self.model.theta) == 1

    @cached_property
    def theta(self) -> Floats:
        return self.model.terms.for_prediction(self.model.theta)

    def score(self) -> float:
        """Return the first of the scores, without the work that the others take."""
        return next(iter(self.reduce(self.scoring()).scores().values()))

    @one_call()
    def scores(self) -> Any:
        """Return the scores: as a dict, or as a frame with a row for each group."""
        scoring, curve, grouping = self.scoring(), Discrimination(), self.grouping
        if grouping:
            scoring = by_groups(scoring, self.model.family, len(self.theta))
        parts = [scoring, self.ranking(curve)] if self.has_two_classes else [scoring]
        found = self.reduce(Totals.reduction("score", parts))
        total, *ranked = (found.total if grouping else found).totals
        areas: dict[float, dict[str, float]] = {}
        for bins in self.settled(curve, *ranked) if ranked else ():
            areas |= curve.scores(bins)
        if not grouping:
            return total.scores() | areas.get(0, {})
        rows = {
            key: each.scores() | areas.get(key, {}) | {"n_samples": each.count}
            for key, each in total.totals()
        }
        require_rows(len(rows))
        return grouping.frame(found, list(rows), list(rows.values()))

    @one_call()
    def calibration(self, n_bins: int) -> Any:
        """Return a frame with a row for each quantile of the prediction, or for each group."""
        import pandas as pd

        whole = isinstance(n_bins, Integral) and not isinstance(n_bins, bool)
        require(whole and 1 <= n_bins <= 1000, "bins", "a whole number from 1 to 1,000", n_bins)
        if len(self.theta) > 1:
            raise ValueError(
                f"Calibration is of one prediction for each row, and this model makes "
                f"{len(self.theta)}. Fit each target, or each class against the rest, alone."
            )
        curve = Calibration(self.model.family, n_bins)
        if not self.grouping:
            (bins,) = self.settled(curve, self.reduce(self.ranking(curve)))
            return pd.DataFrame(curve.table(bins)).rename_axis("bin")
        add = partial(_add_to_groups, self.theta, curve)
        found = self.reduce(Reduction("calibration", GroupSums, add))
        require_rows(len(keys := found.total.keys.tolist()))
        return self.grouping.frame(found, keys, curve.means(np.delete(found.total.sums, 1, 0)))

    def scoring(self) -> Reduction[Any, Any]:
        return predict.scoring(self.model.family, self.theta)

    def ranking(self, curve: Curve) -> Reduction[Ranks]:
        """Return the first pass that a curve needs. `settled` makes any others."""
        return _ranking(self.theta, curve, None, self._most_bins)

    def settled(self, curve: Curve, first: Ranks) -> Iterator[Floats]:
        """Yield bins that are fine enough for the curve, of some groups at a time."""

        def split(wide: Floats, most: int) -> Floats:
            found = self.reduce(_ranking(self.theta, curve, wide, most))
            return (found.total if self.grouping else found).bins()

        require_rows((bins := first.bins()).shape[1])
        return ranks.settled(bins, curve.doubts, split, self._most_bins)

    def reduce(self, reduction: Reduction[Any, Any]) -> Any:
        """Make a pass. With a grouping, its total comes with the groups' labels."""
        if self.grouping:
            return self.grouping.reduce(self.data, reduction, self._run)
        return self._run(self.data, reduction)

    def _run(self, data: Dataset, reduction: Reduction[Any, Any]) -> Any:
        return predict.reduce_scored(self.model, data, self.unknown, lambda *_: reduction)

    @property
    def _most_bins(self) -> int:
        affordable = config.memory() // (8 * ranks.BIN_BYTES) if self.grouping else 0
        return min(max(affordable, ranks.USUAL_BINS), 16 * ranks.USUAL_BINS)


def areas(reduce: Callable[[Reduction[Ranks]], Ranks], theta: Floats) -> dict[str, float]:
    """Return the ROC AUC and the average precision on the rows that `reduce` passes over."""
    curve = Discrimination()

    def bins(wide: Floats | None, most: int) -> Floats:
        return reduce(_ranking(theta, curve, wide, most)).bins()

    (found,) = ranks.settled(bins(None, ranks.USUAL_BINS), curve.doubts, bins, ranks.USUAL_BINS)
    return curve.scores(found)[0]


def _ranking(theta: Floats, curve: Curve, wide: Floats | None, most: int) -> Reduction[Ranks]:
    """Return the pass that ranks all rows, or those in some `wide` bins."""
    add = partial(_add_ranks, theta, curve, None if wide is None else ranks.containing(wide))
    return Reduction("ranks", partial(Ranks.zero, most, curve.n_sums), add, most * ranks.BIN_BYTES)


def _add_ranks(
    theta: Floats,
    curve: Curve,
    within: Callable[[Floats, Floats], Indices] | None,
    total: Ranks,
    tile: Tile,
) -> None:
    margins, y, w = _judged(tile, theta)
    groups = tile.active(tile.extras[KEY]) if KEY in tile.extras else zeros(len(tile))
    if within:
        groups = within(groups, margins).astype(np.float64)
        groups, margins, y, w = np.array([groups, margins, y, w])[:, groups >= 0]
    total.add(groups, margins, curve.values(margins, y, w))


def _add_to_groups(theta: Floats, curve: Curve, total: GroupSums, tile: Tile) -> None:
    total.add(tile, curve.values(*_judged(tile, theta)))


def _judged(tile: Tile, theta: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the margin, the first target and the weight of each active row."""
    # Rows beyond a multiple of four are rounded in another way, which would break their ties.
    rows = np.append(tile.rows, tile.rows[-1:].repeat(-len(tile) % 4))
    margins = dot_rows(tile.X, tile.S, rows, theta[:1])[: len(tile), 0]
    if tile.offset is not None:
        margins += tile.active(tile.offset)
    y = tile.active(tile.target(0))
    if not (np.isfinite(margins).all() and np.isfinite(y).all()):
        tile.require_finite()
    if (signs := limits_of(tile)) is not None:
        margins[signs != 0] = signs[signs != 0] * np.inf
    return margins, y, tile.active(tile.weights)

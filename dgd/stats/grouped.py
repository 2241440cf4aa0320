"""Sums and scores for each group of rows."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.families.base import Family
from dgd.rows import Floats, Indices, Reduction, Tile
from dgd.rows.products import predictors
from dgd.stats.gradient import derivatives
from dgd.stats.means import Means
from dgd.stats.metrics import Averages, Errors

KEY = "group key"  # an extra: a whole number that stands for the group in every tile
CODE = "group code"  # an extra: a small number, in the order of the tile's keys


def groups_in(tile: Tile) -> tuple[Floats, Indices, Indices]:
    """Return the active rows' keys in order, a row that has each, and each row's place in them."""
    codes = tile.active(tile.extras[CODE])
    rows = np.full(codes.max() + 1, -1)
    rows[codes] = np.arange(len(codes))
    present = rows >= 0
    return tile.active(tile.extras[KEY])[rows[present]], rows[present], present.cumsum()[codes] - 1


@dataclass
class GroupSums:
    """Each group's count, weight and weighted sums, with the mean and the variation of its y."""

    keys: Floats = field(default_factory=lambda: np.empty(0))  # in order
    sums: Floats = field(default_factory=lambda: np.empty(0))  # a column for each group
    means: Floats = field(default_factory=lambda: np.empty(0))
    variation: Floats = field(default_factory=lambda: np.empty(0))  # Σ w·(y − mean)²

    def add(self, tile: Tile, weighted: list[Floats]) -> None:
        """Add the rows of a tile, each with some values that have been weighted."""
        keys, some, group = groups_in(tile)
        w, y = tile.active(tile.weights), tile.active(tile.target(0))
        sums = np.array([np.bincount(group, each) for each in (None, w, *weighted)], np.float64)
        y = y - (shift := y[some])[group]  # so that a constant y has no variation
        means = np.bincount(group, w * y) / sums[1]
        variation = np.bincount(group, w * (y - means[group]) ** 2).astype(np.float64)
        self.merge(type(self)(keys, sums, shift + means, variation))

    def merge(self, other: Self) -> None:
        if not len(other.keys):
            return
        at = self._places(other)
        before, share = self.sums[1, at], other.sums[1] / (self.sums[1, at] + other.sums[1])
        step = other.means - self.means[at]
        self.variation[at] += other.variation + step * (step * before * share)
        self.means[at] += step * share
        self.sums[:, at] += other.sums

    def _places(self, other: Self) -> Indices:
        """Return where the other's groups are, after making room for the new ones."""
        if not len(self.keys):
            self.sums = other.sums[:, :0]
        at = self.keys.searchsorted(other.keys)
        if (new := at == self.keys.searchsorted(other.keys, "right")).any():
            self.keys = np.insert(self.keys, at[new], other.keys[new])
            arrays = self.sums, self.means, self.variation
            widened = (np.insert(each, at[new], 0.0, axis=-1) for each in arrays)
            self.sums, self.means, self.variation = widened
        return at + new.cumsum() - new


@dataclass
class GroupScores:
    """Takes the place of `Errors` or `Averages` in their pass, and gives one for each group."""

    family: Family
    groups: GroupSums = field(default_factory=GroupSums)

    def add(self, tile: Tile, theta: Floats) -> None:
        if not self.family.residual_loss:
            return self.add_derivatives(tile, derivatives(tile, self.family, theta))
        errors = np.abs(predictors(tile, theta) - tile.active(tile.y))[:, 0]
        if not np.isfinite(errors).all():
            tile.require_finite()
        return self._add_values(tile, [errors**2, errors])

    def add_derivatives(self, tile: Tile, derived: Floats) -> None:
        measures = self.family.measures(derived[1], tile.active(tile.target(0)))
        self._add_values(tile, [derived[0], *measures])

    def merge(self, other: Self) -> None:
        self.groups.merge(other.groups)

    def totals(self) -> Iterator[tuple[float, Errors | Averages]]:
        own = self.groups
        columns = own.keys.tolist(), own.sums.T, own.means[:, None], own.variation[:, None]
        for key, column, mean, variation in zip(*columns, strict=True):
            count, weight, sums = int(column[0]), float(column[1]), column[2:]
            if self.family.residual_loss:
                means, (squared, absolute) = Means(mean, 0 * mean, weight, count), np.split(sums, 2)
                yield key, Errors(means, variation, squared, absolute, self.family.constant_hessian)
            else:
                yield key, Averages(self.family, sums, weight, count)

    def _add_values(self, tile: Tile, values: list[Floats]) -> None:
        w = tile.active(tile.weights)
        self.groups.add(tile, [w * each for each in values])


@dataclass
class GroupTotals:
    """A whole total for each group, for scores that are no means of a few values of each row."""

    by_key: dict[float, Any] = field(default_factory=dict)

    def add(self, tile: Tile, inner: Reduction[Any, Any]) -> None:
        keys, _, group = groups_in(tile)
        parts = np.split(tile.rows[group.argsort(kind="stable")], np.bincount(group).cumsum()[:-1])
        for key, rows in zip(keys.tolist(), parts, strict=True):
            inner.add(self.by_key.setdefault(key, inner.start()), replace(tile, rows=rows))

    def merge(self, other: Self) -> None:
        for key, total in other.by_key.items():
            if key in self.by_key:
                self.by_key[key].merge(total)
            else:
                self.by_key[key] = deepcopy(total)

    def totals(self) -> Iterator[tuple[float, Any]]:
        return iter(self.by_key.items())


def by_groups(scoring: Reduction[Any, Any], family: Family, n_margins: int) -> Reduction[Any, Any]:
    """Return a scoring pass whose total has `totals`: each group's key and own total."""
    if n_margins > 1 or family.piecewise_linear:
        return Reduction(scoring.name, GroupTotals, partial(GroupTotals.add, inner=scoring))
    return replace(scoring, start=partial(GroupScores, family))

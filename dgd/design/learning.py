"""A model's design: the terms and classes that it learns from its training rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from dgd.design.encoding import Encode, Encoder
from dgd.design.target import Classes, ClassWeight, InRange
from dgd.design.terms import Terms
from dgd.errors import DataError
from dgd.families.base import Family
from dgd.rows import Passes, Reduction, Schema, Tile
from dgd.rows.reduction import require_rows
from dgd.stats.counts import Tally

_REMEMBERED = "names", "n_targets", "target_names", "flat_target", "first_index"
_SAMPLED_ROWS = 256
_FEWEST_IDS, _ID_SHARE = 50, 0.8


@dataclass(frozen=True)
class Design:
    """How a table's columns become the X and y of a loss."""

    family: Family
    columns: Schema  # that it was learned from
    terms: Terms
    classes: Classes | None

    @classmethod
    def of(
        cls, family: Family, schema: Schema, terms: Terms, classes: Classes | None = None
    ) -> Self:
        """Make a design that keeps of `schema` only what new rows must match, and no file."""
        categories = sorted(terms.categories, key=lambda category: category.position)
        levels = {category.position: tuple(category.levels) for category in categories}
        kept = {name: getattr(schema, name) for name in _REMEMBERED}
        return cls(family, Schema(schema.n_features).changed(levels=levels, **kept), terms, classes)

    def apply(self, passes: Passes, training: bool = True, allowed: int = 0) -> None:
        """Make `passes` yield terms, and y as the loss takes it.

        Without `training`, classes are not weighted, and rows are in the order of
        `Terms.for_prediction`. `allowed` are the faults of categories that do not raise.
        """
        if self.classes is not None:
            passes.through([self.classes.step(passes.schema, weighted=training)])
        elif self.family.lowest_y > -math.inf:
            passes.through([InRange(self.family)])
        if self.terms.categories or (training and not self.terms.are_columns_of(passes.schema)):
            passes.through([Encode(Encoder(self.terms, passes.schema), allowed)])


def find_classes(passes: Passes, class_weight: ClassWeight) -> Classes:
    """Find the labels of y. Balancing them takes a pass."""
    balanced = class_weight == "balanced"
    found = _tally(passes, Tally.add_labels, lambda t: len(t.labels) > 1 and not balanced)
    return Classes.of(passes.schema, found.labels, class_weight)


def find_terms(passes: Passes, fit_intercept: bool, every_level: bool, refuse_ids: bool) -> Terms:
    """Find the levels that occur in the rows. With `every_level`, none is the reference."""
    schema = passes.schema
    if schema.n_sparse:
        return Terms(schema.n_features, full=_shifted_columns(passes))
    if not schema.levels:
        return Terms(schema.n_features)
    levels, n_rows = dict(schema.levels), passes.layout.n_rows
    if not schema.every_level_occurs:
        found = _tally(passes, Tally.add_levels, _settles_levels)
        for j, counts in found.counts.items():
            levels[j] = tuple(levels[j][code] for code in np.flatnonzero(counts).tolist())
        n_rows = found.n_rows
    require_rows(n_rows)
    for j, own in levels.items():
        if not own:
            raise DataError(f"Column {schema.name(j)!r} has only missing values. Leave it out.")
        if refuse_ids and _looks_like_an_id(len(own), n_rows):
            raise DataError(
                f"Column {schema.name(j)!r} has {len(own):,} levels in {n_rows:,} rows, so it "
                "looks like an id, and each row would get a term of its own. Name it in keep, not "
                "in categorical."
            )
    terms = Terms.of_levels(schema.n_features, levels, fit_intercept, every_level)
    if not terms.count:
        raise DataError("Every feature is a category with one level, so there is nothing to fit.")
    return terms


def _tally(
    passes: Passes, add: Callable[[Tally, Tile], None], enough: Callable[[Tally], bool]
) -> Tally:
    """Count in the first block, or in all rows if that is not `enough`."""
    blocks = passes.layout.blocks
    require_rows(len(blocks))
    found = _sample(passes, add, blocks[0])
    if len(blocks) > 1 and not (found.n_rows and enough(found)):
        found = passes.reduce(Reduction("census", Tally, add))
    require_rows(found.n_rows)
    return found


def _sample(passes: Passes, add: Callable[[Tally, Tile], None], rows: range) -> Tally:
    """Count in a few rows, which `n_passes` leaves out."""
    before, found = passes.n_passes, passes.reduce(Reduction("census", Tally, add), rows)
    passes.count_passes(before - passes.n_passes)
    return found


def _settles_levels(found: Tally) -> bool:
    return all(
        c.all() and not _looks_like_an_id(len(c), found.n_rows) for c in found.counts.values()
    )


def _looks_like_an_id(n_levels: int, n_rows: int) -> bool:
    return n_levels > max(_FEWEST_IDS, _ID_SHARE * n_rows)


def _shifted_columns(passes: Passes) -> list[int]:
    """Find the sparse columns that are too far from zero to be centred after they are summed."""
    for block in passes.layout.blocks:
        found = _sample(passes, Tally.add_shifted, block[:_SAMPLED_ROWS])
        if found.n_rows:
            return found.shifted_columns
    return []

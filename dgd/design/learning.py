"""A model's design: the terms and classes that it learns from its training rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd import thresholds
from dgd.design.census import sample, tally
from dgd.design.effects import AddEffects, Effects, IdReader
from dgd.design.encoding import Encode, Encoder
from dgd.design.frame import ModelFrame
from dgd.design.framing import Framing
from dgd.design.separation import Limits, Separation, SetAside
from dgd.design.target import Classes, ClassWeight, InRange, LessOffset
from dgd.design.terms import Terms
from dgd.errors import DataError, listing, unknown_name
from dgd.families.base import Family
from dgd.families.softmax import MOST_CLASSES, family_of
from dgd.rows import Levels, Passes, Reduction, Schema, Step, Tile
from dgd.rows.reduction import require_rows
from dgd.rows.views import through
from dgd.stats.counts import Tally

_REMEMBERED = (
    *("names", "n_targets", "target_names", "flat_target", "first_index", "transforms"),
    *("types", "leading", "fills", "mapped_levels", "decoded_times", "offset"),
)
_SAMPLED_ROWS = 256
_FEWEST_IDS, _ID_SHARE = 50, 0.8

Add = Callable[[Tally, Tile], None]
Marks = Mapping[int, NDArray[np.bool_]]  # for each level of each column


@dataclass(frozen=True)
class Design:
    """How a table's columns become the X and y of a loss.

    A formula first makes its model frame of them. Without one they are that frame already.
    """

    family: Family
    columns: Schema  # that it was learned from
    terms: Terms
    classes: Classes | None
    separation: Separation = field(default_factory=Separation)
    formula: ModelFrame | None = None
    effects: Effects | None = None

    @classmethod
    def of(
        cls,
        family: Family,
        schema: Schema,
        terms: Terms,
        classes: Classes | None = None,
        separation: Separation | None = None,
        formula: ModelFrame | None = None,
    ) -> Self:
        """Make a design that keeps of `schema` only what new rows must match, and no file."""
        labels = tuple(classes.labels) if classes and classes.labels.dtype == object else None
        if formula and not formula.is_plain:
            levels = formula.input_levels(schema)
            labels = schema.target_levels and () if formula.response else labels
        else:
            categories = sorted(terms.categories, key=lambda category: category.position)
            levels = {category.position: tuple(category.levels) for category in categories}
        kept = {name: getattr(schema, name) for name in _REMEMBERED}
        columns = Schema(schema.n_features).changed(levels=levels, target_levels=labels, **kept)
        family = family_of(len(classes.labels)) if classes else family
        return cls(family, columns, terms, classes, separation or Separation(), formula)

    @property
    def frame(self) -> ModelFrame | None:
        """The formula's model frame, if it has to be computed."""
        return self.formula if self.formula and not self.formula.is_plain else None

    @cached_property
    def variables(self) -> Schema:
        """The columns that the terms are made of, and the targets as they are fitted."""
        return Framing(self.frame).schema_after(self.columns) if self.frame else self.columns

    @property
    def term_names(self) -> list[str]:
        return self.terms.names(self.variables.feature_names)

    @cached_property
    def roles(self) -> NDArray[np.bool_]:
        """Mark among the solver's terms the exogenous ones, the endogenous ones and instruments."""
        ends, frame = [self.terms.count] * 2, self.formula
        if frame and frame.n_instruments:
            n = len(frame.products) - frame.n_instruments
            ends = [frame.head(each).terms.count for each in (n - frame.n_endogenous, n)]
        roles = np.empty(self.terms.count, int)
        roles[self.terms.order] = np.searchsorted(ends, np.arange(len(roles)), "right")
        return roles == np.arange(3)[:, None]

    def names_of(self, terms: NDArray[np.bool_]) -> list[str]:
        """Return the names of the marked ones among the solver's terms."""
        return list(compress(self.term_names, terms[self.terms.order]))

    def adding_effects(self, allowed: int) -> AddEffects | None:
        """Return the step that gives new rows their absorbed effects, if there are any."""
        if not (self.formula and self.effects):
            return None
        effects = replace(self.effects, explained=np.empty((0, 0)))  # which workers need not get
        return AddEffects(effects, IdReader(self.formula), allowed)

    def level_name(self, position: int, level: str) -> str:
        return (self.frame or self.columns).level_name(position, level)

    def require_references(self) -> None:
        """Raise if a level that was named as a reference is in no row."""
        for j, leading in self.variables.leading.items():
            levels = self.columns.levels.get(j, leading)
            if set(leading).isdisjoint([*levels, *self.separation.levels]):
                place = f"the rows' levels of {self.columns.name(j)!r}, to be the reference"
                raise unknown_name(leading[0], levels, place)

    def apply(self, passes: Passes, training: bool = True, allowed: int = 0) -> None:
        """Make `passes` yield terms, and y as the loss takes it.

        With `training`, the rows of separated levels are left out. Without it they are marked with
        their limit, classes are not weighted, and rows are in the order of `Terms.for_prediction`.
        `allowed` are the faults of categories that do not raise.
        """
        if not training and (effects := self.adding_effects(allowed)):
            passes.through([effects])
        passes.through([Framing(self.frame, not training, allowed)] if self.frame else [])
        self.encode(passes, training, allowed)

    def encode(self, passes: Passes, training: bool = True, allowed: int = 0) -> None:
        """Do what `apply` does, for passes that yield the model frame."""
        passes.through(_target_steps(self.family, self.classes, passes.schema, weighted=training))
        if training and passes.schema.offset and self.family.residual_loss:
            passes.through([LessOffset()])
        if training:
            passes.through(_setting_aside(self.separation, passes.schema, self.variables.levels))
        if self.terms.is_coded or (training and not self.terms.are_columns_of(passes.schema)):
            encoder = Encoder(self.terms, passes.schema, None if training else self.separation)
            passes.through([Encode(encoder, allowed)])


def find_classes(
    passes: Passes,
    class_weight: ClassWeight,
    separation: Separation | None = None,
    many: bool = False,
) -> Classes:
    """Find the labels of y in the rows that are not set aside.

    The first two are taken for all, unless there are known to be `many`: a pass that meets a third
    raises `UnseenClass`. To find more than two takes a pass, and so does balancing them.
    """
    whole = many or class_weight == "balanced" or len(passes.schema.target_levels or ()) > 2
    add = partial(_add_through, _setting_aside(separation, passes.schema), Tally.add_labels)

    def settles(found: Tally) -> bool:
        return len(found.labels) > MOST_CLASSES or (len(found.labels) == 2 and not whole)

    first = next(iter(passes.layout.blocks), range(0))[: thresholds.TILE_ROWS]
    if whole or not first or not settles(found := _sample(passes, add, first)):
        found = _tally(passes, add, settles)
    require_rows(found.n_rows)
    return Classes.of(passes.schema, found.labels, class_weight)


def find_levels(passes: Passes, refuse_ids: bool) -> dict[int, Levels]:
    """Find the levels that occur in the rows, by the position of their column."""
    schema = passes.schema
    if not schema.levels:
        return {}
    levels, n_rows = dict(schema.levels), passes.layout.n_rows
    if not schema.every_level_occurs:
        found = _tally(passes, Tally.add_levels, _settles_levels)
        levels, n_rows = _marked(schema, {j: c > 0 for j, c in found.counts.items()}), found.n_rows
    _require_fittable(schema, levels, n_rows, refuse_ids)
    return levels


def find_separation(
    passes: Passes,
    family: Family,
    classes: Classes | None,
    refuse_ids: bool,
    frame: ModelFrame | None = None,
) -> tuple[dict[int, Levels], Separation]:
    """Set aside separated levels until there are none. Return the other levels, and those.

    A level is separated if all of its rows have one separation sign, and that is not 0. Taking its
    rows away may leave a level of another column with one sign, or with no rows. A level that
    the `frame` has only in products with numbers cannot be separated.
    """
    schema = passes.schema
    spanned = frame.spanned if frame else schema.levels.keys()
    target = _target_steps(family, classes, schema, weighted=False)

    def count(separation: Separation, enough: Callable[[Tally], bool]) -> Tally:
        add = partial(Tally.add_signs, signs_of=family.separation_signs)
        steps = [*target, *_setting_aside(separation, schema)]
        return _tally(passes, partial(_add_through, steps, add), enough)

    def staying(found: Tally) -> Marks:
        return {
            j: _mixed(c) if j in spanned else c.sum(axis=1) > 0 for j, c in found.counts.items()
        }

    def all_stay(wanted: Marks, found: Tally) -> bool:
        return all(marks[wanted[j]].all() for j, marks in staying(found).items())

    left: Marks = {j: np.ones(len(levels), bool) for j, levels in schema.levels.items()}
    found = count(Separation(), lambda t: all_stay(left, t) and not _suggests_an_id(t))
    require_rows(found.n_rows)
    occurring = _marked(schema, {j: c.sum(axis=1) > 0 for j, c in found.counts.items()})
    _require_fittable(schema, occurring, found.n_rows, refuse_ids)
    separation = Separation(found.n_rows)
    while found.n_rows:
        left, before = staying(found), len(separation)
        for j, counts in sorted(found.counts.items()):
            aside = counts.any(axis=1) & ~left[j]
            signs = np.where(counts[aside, 0] > 0, -1, 1).astype(np.int8)
            levels = list(compress(schema.levels[j], aside))
            separation = separation.extended(j, levels, signs, counts[aside].sum(axis=1))
        if not all(marks.any() for marks in left.values()):
            break
        # A row of sign 0 is never set aside, so a level that has one is safe without a new count.
        safe = all(counts[left[j], 1].all() for j, counts in found.counts.items())
        if safe or len(separation) == before:
            return _marked(schema, left), separation
        found = count(separation, partial(all_stay, left))
    names = separation.names((frame or schema).level_name)
    raise DataError(
        f"Every row is in a separated level ({listing(names)}): those levels "
        "predict y without error, so there is no finite fit. Use alpha > 0, or leave out their "
        "columns."
    )


def find_terms(
    passes: Passes, levels: dict[int, Levels], fit_intercept: bool, every_level: bool
) -> Terms:
    """Return the terms, with these levels. With `every_level`, none is the reference."""
    schema = passes.schema
    if schema.n_sparse:
        return Terms(schema.n_features, full=_shifted_columns(passes))
    return Terms.of_levels(schema, levels, fit_intercept, every_level)


def _target_steps(
    family: Family, classes: Classes | None, schema: Schema, weighted: bool
) -> list[Step]:
    if classes is not None:
        return [classes.step(schema, weighted)]
    return [InRange(family)] if family.lowest_y > -math.inf else []


def _setting_aside(
    separation: Separation | None, schema: Schema, known: Mapping[int, Levels] | None = None
) -> list[Step]:
    return [SetAside(Limits(separation, schema, known or {}))] if separation else []


def _add_through(steps: Sequence[Step], add: Add, total: Tally, tile: Tile) -> None:
    if len(tile := through(steps, tile)):
        add(total, tile)


def _tally(passes: Passes, add: Add, enough: Callable[[Tally], bool]) -> Tally:
    return tally(passes, Reduction("census", Tally, add), lambda t: t.n_rows > 0 and enough(t))


def _sample(passes: Passes, add: Add, rows: range) -> Tally:
    return sample(passes, Reduction("census", Tally, add), rows)


def _marked(schema: Schema, marks: Marks) -> dict[int, Levels]:
    return {j: tuple(compress(schema.levels[j], own)) for j, own in marks.items()}


def _mixed(counts: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return which levels are not separated, from their counts of the signs −1, 0 and 1."""
    down, neither, up = (counts > 0).T
    return neither | (down & up)


def _settles_levels(found: Tally) -> bool:
    return all(counts.all() for counts in found.counts.values()) and not _suggests_an_id(found)


def _suggests_an_id(found: Tally) -> bool:
    return any(_looks_like_an_id(len(counts), found.n_rows) for counts in found.counts.values())


def _require_fittable(
    schema: Schema, levels: dict[int, Levels], n_rows: int, refuse_ids: bool
) -> None:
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


def _looks_like_an_id(n_levels: int, n_rows: int) -> bool:
    return n_levels > max(_FEWEST_IDS, _ID_SHARE * n_rows)


def _shifted_columns(passes: Passes) -> list[int]:
    """Find the sparse columns that are too far from zero to be centred after they are summed."""
    for block in passes.layout.blocks:
        found = _sample(passes, Tally.add_shifted, block[:_SAMPLED_ROWS])
        if found.n_rows:
            return found.shifted_columns
    return []

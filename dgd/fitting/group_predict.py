"""Predict and judge each row by the model of its group."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dgd.data import matching
from dgd.data.dataset import Dataset
from dgd.data.named import Named
from dgd.data.opening import open_dataset
from dgd.design.encoding import MISSING, UNSEEN
from dgd.errors import DataError
from dgd.fitting import predict
from dgd.fitting.group_column import GroupColumn, Ids
from dgd.fitting.grouping import CarryGiven
from dgd.fitting.judging import Judge
from dgd.fitting.model import FittedModel
from dgd.fitting.per_group import GroupFits
from dgd.fitting.predict import Counts, Predictor
from dgd.formats.dicts import dict_labels, dict_rows
from dgd.formats.libraries import column_names, is_frame
from dgd.jit import kernel
from dgd.rows import Array, Floats, Indices, Positions, Reduction, SparseRows, Step, Tile
from dgd.rows.schema import plain_name
from dgd.rows.tile import EMPTY, OFFSET
from dgd.rows.views import through
from dgd.values.column import Column
from dgd.values.fields import Kind

_GROUP = "model's group"  # an extra: a row of θ, or one of the next two
_NEW, _NO_ID = -1, -2


@dataclass(frozen=True)
class _FindGroups(Step):
    """Gives each row the number of its group's model, and raises the faults not `allowed`."""

    ids: Ids
    keys: Array
    numbers: Indices
    allowed: int
    weighed: bool  # a row of weight zero is of no account
    costly = False

    def __call__(self, tile: Tile) -> Tile:
        idle = tile.active(tile.weights) == 0 if self.weighed else np.zeros(len(tile), bool)
        idle |= tile.active(tile.extras[EMPTY]) if EMPTY in tile.extras else False
        keys, labels = self.ids(tile, idle | bool(self.allowed & MISSING))
        at = self.keys[:-1].searchsorted(keys)
        numbers = np.where(self.keys[at] == keys, self.numbers[at], _NEW)
        if labels.null_count:
            numbers[np.asarray(labels.is_null())] = _NO_ID
        if not self.allowed & UNSEEN and (new := (numbers == _NEW) & ~idle).any():
            row = int(new.argmax())
            raise DataError(
                f"Column {self.ids.by!r} has the group {labels[row].as_py()!r} at "
                f"{tile.schema.place(tile.row_numbers()[row])}, which has no model. "
                "unknown='reference' uses the fit on all groups' rows for it, and unknown='nan' "
                "predicts NaN."
            )
        return tile.with_active_extra(_GROUP, numbers)


@dataclass(frozen=True, eq=False)
class Routed(FittedModel):
    """A model for each group, whose prepared rows know their groups."""

    allowed: int = 0  # the faults of ids that do not raise

    @classmethod
    def of(cls, model: FittedModel, unknown: str, missing: str = "error") -> Self:
        return cls(**vars(model), allowed=predict.allowed_faults(unknown, missing))

    def finding(self, ids: Ids, weighed: bool = False) -> Step:
        return _FindGroups(ids, *GroupFits.of(self).lookup, self.allowed, weighed)

    def prepare(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        target: bool = True,
        before: Callable[[Dataset], Dataset] | None = None,
    ) -> Dataset:
        fits, beside = GroupFits.of(self), (y, sample_weight, offset)
        is_term = plain_name(fits.by) in map(plain_name, self.columns.feature_names)
        column = GroupColumn(fits.by, is_term, X, *beside)
        if column.by_name and is_frame(X := column.X) and column_names(X):  # so it has all columns
            like = self.wanted(target)
            X = open_dataset(X, target=y, weight=sample_weight, offset=offset, like=like).as_given()
            y = sample_weight = offset = None
        else:
            X = column.grouping.holding(column.X)

        def view(data: Dataset) -> Dataset:
            data = column.view(before(data) if before else data)
            return data.through(self.finding(column.ids(fits.by_value), target))

        return super().prepare(X, y, sample_weight, offset=offset, target=target, before=view)

    def margins(self) -> Callable[[Tile], Floats]:
        """Return the function that gives an encoded tile's linear predictors, as a column."""
        theta, pooled = map(self.terms.for_prediction, (GroupFits.of(self).theta, self.theta))
        return partial(_predictors, theta, pooled)


class GroupPredictor(Predictor):
    """Gives each row the margin of its group's model, after any `steps`."""

    def __init__(
        self, model: Routed, unknown: str, missing: str, steps: Iterable[Step] = ()
    ) -> None:
        super().__init__(model, unknown, missing, model.margins())
        self._steps, self._blank_new = list(steps), unknown == "nan"

    def __call__(self, tile: Tile) -> tuple[Floats, Counts]:
        tile = through(self._steps, tile)
        groups, total = tile.active(tile.extras[_GROUP]), Counts()
        values = np.full((len(tile), 1), np.nan)
        # The new groups go apart, so that a row with two faults counts once.
        for new, rows in (False, groups >= 0), (True, groups == _NEW):
            if rows.any():
                found, counts = super().__call__(tile.select(rows))
                values[rows] = np.nan if new and self._blank_new else found
                total.merge(replace(counts, n_unseen=counts.n_rows) if new else counts)
        total.merge(Counts(n_gaps := len(tile) - total.n_rows, n_gaps))
        return values, total


def per_row(fitted: FittedModel, X: Any, unknown: str, missing: str, offset: Any) -> Any:
    """Return each row's prediction, in the form that `predict.per_row` gives."""
    model, fits, steps = Routed.of(fitted, unknown, missing), GroupFits.of(fitted), []
    if rows := dict_rows(X):
        ids = Ids(fits.by, Named(fits.by, Kind.TEXT, carried=True), fits.by_value)
        column = Column(pa.array(dict_labels(rows, fits.by), pa.string()))
        steps = [CarryGiven(column, fits.by), model.finding(ids)]
    predictor = GroupPredictor(model, unknown, missing, steps)
    return predict.per_row(model, X, predict.prediction(model), predictor, offset)


def count_unseen(fitted: FittedModel, data: Dataset) -> int:
    """Count the rows with a group or a level that the model was not fitted on."""
    model = Routed.of(fitted, "reference", "nan")
    counting = predict.counting(GroupPredictor(model, "reference", "nan"))
    with matching.passes_over(model.prepare(data)) as passes:
        return passes.reduce(counting).n_unseen


@dataclass(frozen=True)
class GroupJudge(Judge):
    """Judges a θ of zero, with each row's prediction as its offset."""

    model: Routed

    @cached_property
    def theta(self) -> Floats:
        return np.zeros_like(self.model.theta)

    def reduce(self, reduction: Reduction[Any, Any]) -> Any:
        add = partial(_add_predicted, self.model.margins(), reduction.add)
        return super().reduce(replace(reduction, add=add))


def _add_predicted(
    margins: Callable[[Tile], Floats], add: Callable[[Any, Tile], None], total: Any, tile: Tile
) -> None:
    if not np.isfinite(values := margins(tile)[:, 0]).all():
        tile.require_finite()
    add(total, tile.with_active_extra(OFFSET, values))


def _predictors(theta: Floats, pooled: Floats, tile: Tile) -> Floats:
    values = _margins(tile.X, tile.csr, tile.rows, tile.extras[_GROUP], theta, pooled)
    return (values if tile.offset is None else values + tile.active(tile.offset))[:, None]


@kernel
def _margins(
    X: Array, S: SparseRows | None, rows: Positions, groups: Indices, theta: Floats, pooled: Floats
) -> Floats:
    result = np.empty(len(rows))
    for t, i in enumerate(rows):
        own, margin = theta[groups[i]] if groups[i] >= 0 else pooled[0], 0.0
        for j in range(X.shape[1]):
            margin += X[i, j] * own[j]
        if S is not None:
            for at in range(S.starts[i], S.starts[i + 1]):
                margin += S.values[at] * own[S.columns[at]]
        result[t] = margin + own[-1]
    return result

"""A fitted model's outputs for new rows: as an array, as scores, or streamed to a file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from dgd.data import matching
from dgd.data.dataset import Dataset
from dgd.design.encoding import MISSING, UNSEEN, Encoder
from dgd.design.frame import ModelFrame
from dgd.design.framing import Framing
from dgd.design.separation import limits_of
from dgd.engine.tree import merge
from dgd.errors import require
from dgd.families.base import Family
from dgd.fitting.model import FittedModel
from dgd.formats.dicts import DictReader, dict_rows
from dgd.rows import Array, Floats, Reduction, Schema, Step, Tile
from dgd.rows.products import predictors
from dgd.rows.tile import EMPTY
from dgd.rows.views import through
from dgd.stats import metrics
from dgd.stats.slabs import slabs
from dgd.stats.softmax import ClassScores

Result = TypeVar("Result")
Unknown = Literal["error", "reference", "nan"]
Missing = Literal["error", "nan"]

_SERVING = WeakKeyDictionary[FittedModel, dict[Any, Any]]()  # beside a model, so never pickled


@dataclass(frozen=True)
class Output:
    """One kind of result for each row."""

    convert: Callable[[Floats], Array]  # from margins, which are NaN for no prediction
    row_shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float64
    dtype_with_gaps: DTypeLike = np.float64


def prediction(model: FittedModel) -> Output:
    """Return what `predict` gives: the likelier class, or else the expected y."""
    if classes := model.design.classes:
        dtype = classes.labels.dtype
        return Output(classes.likelier, (), dtype, object if dtype.kind == "O" else np.float64)
    return Output(model.family.mean, () if model.flat else (len(model.theta),))


@dataclass
class Counts:
    """How many rows were predicted, and how many of them had faults."""

    n_rows: int = 0
    n_missing: int = 0  # without a prediction, because a feature is missing
    n_unseen: int = 0  # with a level that the model was not fitted on

    def merge(self, other: Self) -> None:
        self.n_rows += other.n_rows
        self.n_missing += other.n_missing
        self.n_unseen += other.n_unseen


def allowed_faults(unknown: str, missing: str = "error") -> int:
    """Check the two options, and return the faults that they let pass."""
    require(
        unknown in ("error", "reference", "nan"),
        "unknown",
        "'error', 'reference' or 'nan'",
        unknown,
    )
    require(missing in ("error", "nan"), "missing", "'error' or 'nan'", missing)
    return (0 if unknown == "error" else UNSEEN) | (0 if missing == "error" else MISSING)


def unknown_in_scores(given: Unknown | None, default: Unknown) -> Unknown:
    """Return what an unseen level does in a score, for which a default of "nan" is of no use."""
    return given or ("error" if default == "nan" else default)


class Predictor:
    """Gives each tile's margins, or the `ends` of their intervals, with NaN for faulty rows."""

    def __init__(
        self,
        model: FittedModel,
        unknown: str,
        missing: str,
        ends: Callable[[Tile], Floats] | None = None,
    ) -> None:
        self._terms, self._allowed = model.terms, allowed_faults(unknown, missing)
        self._separation, theta = model.design.separation, model.terms.for_prediction(model.theta)
        self._function = partial(_ends, ends) if ends else partial(margins_or_limits, theta=theta)
        if model.family.n_margins > 1:
            self._function = partial(_class_margins, theta=np.ascontiguousarray(theta.T))
        self.margin_bytes = 8 * len(theta)
        self._blanking = MISSING | UNSEEN if unknown == "nan" else MISSING
        self._known: tuple[object, Encoder] | None = None
        frame = model.design.frame
        self._framing = frame and partial(_framed, {}, frame)
        self._row_bytes = frame.row_bytes if frame else 0
        self._effects = model.design.adding_effects(0)
        self.leaves_gaps = "nan" in (unknown, missing)

    def __call__(self, tile: Tile) -> tuple[Floats, Counts]:
        allowed = self._allowed
        if EMPTY in tile.extras and not allowed & MISSING:
            if len(others := tile.select(~tile.active(tile.extras[EMPTY]))):
                self._predict(others, allowed)  # it raises if one of them has a gap
            allowed |= MISSING
        first, *rest = (self._predict(each, allowed) for each in tile.narrowed_for(self._row_bytes))
        if not rest:
            return first
        values, counts = zip(first, *rest, strict=True)
        return np.concatenate(values), reduce(merge, counts)

    def _predict(self, tile: Tile, allowed: int) -> tuple[Floats, Counts]:
        counts, unseen = Counts(len(tile)), np.zeros(len(tile), bool)
        if self._effects:
            tile, unseen = self._effects.apply(tile, allowed)
        tile = self._framing(tile, allowed) if self._framing else tile
        if self._terms.is_coded:
            encoded, faults = self._encoder(tile.schema)(tile, allowed)
            values = self._function(encoded)
            values[faults & self._blanking > 0] = np.nan
            counts.n_missing = int(np.count_nonzero(faults & MISSING))
            unseen |= faults & UNSEEN > 0
        elif not np.isfinite(values := self._function(tile)).all():
            if not allowed & MISSING:
                tile.require_finite_features("Or predict NaN there, with missing='nan'.")
            blank = ~np.isfinite(values).all(axis=1)
            if limits_of(tile) is not None:  # which are infinite without any gap
                blank = ~np.isfinite(tile.X.sum(axis=1) + tile.offset)
            values[blank], counts.n_missing = np.nan, int(blank.sum())
        if unseen.any():
            counts.n_unseen = int(unseen.sum())
            values[unseen & bool(self._blanking & UNSEEN)] = np.nan
        return values, counts

    def _encoder(self, schema: Schema) -> Encoder:
        """Return the encoder for a tile's levels, which in a scan are those of its piece."""
        known = self._known
        if known is None or (known[0] is not schema.levels and known[0] != schema.levels):
            known = self._known = schema.levels, Encoder(self._terms, schema, self._separation)
        return known[1]


def _framed(steps: dict[int, Framing], frame: ModelFrame, tile: Tile, allowed: int) -> Tile:
    if allowed not in steps:
        steps[allowed] = Framing(frame, new=True, allowed=allowed, with_y=False)
    return steps[allowed](tile)


def margins_or_limits(tile: Tile, theta: Floats) -> Floats:
    """Return the margins of an encoded tile, which are ±∞ in separated levels."""
    values = predictors(tile, theta)
    if (signs := limits_of(tile)) is not None:
        values[signs > 0], values[signs < 0] = np.inf, -np.inf
    return values


def _class_margins(tile: Tile, theta: Floats) -> Floats:
    pieces = slabs(tile, np.zeros(tile.X.shape[1]), theta.shape[1])
    with np.errstate(invalid="ignore"):  # in a row with a gap
        return np.concatenate([np.empty((0, theta.shape[1])), *(s.margins(theta) for s in pieces)])


def _ends(ends: Callable[[Tile], Floats], tile: Tile) -> Floats:
    """Return the intervals. That of a limit is unbounded, as its standard error is."""
    values = ends(tile)
    if (signs := limits_of(tile)) is not None:
        values[signs != 0] = -np.inf, np.inf
    return values


def scoring(family: Family, theta: Floats) -> Reduction[Any, Any]:
    """Return the pass that scores θ, and the rows of separated levels at their limits."""
    if family.n_margins > 1:
        return ClassScores.reduction(theta)
    finite = metrics.scoring(family, theta)
    return replace(finite, add=partial(_add_scores, finite.add))


def _add_scores(add_finite: Callable[[Any, Tile], None], total: Any, tile: Tile) -> None:
    if (signs := limits_of(tile)) is not None and signs.any():
        aside, tile, signs = tile.select(signs != 0), tile.select(signs == 0), signs[signs != 0]
        aside.require_finite()
        family, y = total.family, aside.active(aside.target(0))
        loss = np.where(family.separation_signs(y) == signs, 0.0, np.inf)
        total.add_derivatives(aside, np.array([loss, family.mean(signs * np.inf) - y]))
    if len(tile):
        add_finite(total, tile)


def per_row(
    model: FittedModel, X: Any, output: Output, predictor: Predictor, offset: Any = None
) -> Any:
    """Return `output` for each row: a dask array for a `Dataset` or lazy input, else numpy."""
    function = partial(_converted, predictor, output.convert)
    if rows := dict_rows(X):
        reader, fills = _serving(model, None, partial(_dict_reader, model))
        return function(through(fills, reader(rows, offset))).reshape(-1, *output.row_shape)
    source = model.prepare(X, offset=offset, target=False).unread
    indexed = source.indexed()
    if (every_row := source.with_empty_rows()) is not source:
        indexed = every_row.indexed()
    dtype = (
        output.dtype_with_gaps if predictor.leaves_gaps or every_row is not source else output.dtype
    )
    return matching.per_row("predict", X, indexed, function, output.row_shape, dtype)


def predictor_for(model: FittedModel, X: Any, unknown: str, missing: str) -> Predictor:
    """Return a `Predictor`. That for dicts keeps its tables from one call to the next."""
    allowed_faults(unknown, missing)
    make = partial(Predictor, model, unknown, missing)
    return _serving(model, (unknown, missing), make) if dict_rows(X) else make()


def _serving(model: FittedModel, key: Any, make: Callable[[], Result]) -> Result:
    known = _SERVING.setdefault(model, {})
    return known[key] if key in known else known.setdefault(key, make())


def _dict_reader(model: FittedModel) -> tuple[DictReader, list[Step]]:
    inputs = model.design.formula and model.design.formula.inputs
    reader = (
        DictReader(model.columns, inputs.clocks, inputs.zones, inputs.ids)
        if inputs
        else DictReader(model.columns)
    )
    return reader, model.fills


def reduce_scored(
    model: FittedModel,
    data: Dataset,
    unknown: str,
    reduction: Callable[[Family, Floats], Reduction[Any, Result]],
) -> Result:
    """Run a reduction, made from the family and θ, over prepared rows as the loss takes them."""
    if unknown == "nan":
        raise ValueError("A score needs every row, so unknown must be 'error' or 'reference'.")
    with matching.passes_over(data) as passes:
        model.design.apply(passes, training=False, allowed=allowed_faults(unknown))
        return passes.reduce(reduction(model.family, model.terms.for_prediction(model.theta)))


def count_unseen(model: FittedModel, data: Dataset) -> int:
    """Count the rows with a level that the model was not fitted on."""
    if not ((known := model.variables.levels) or model.design.effects):
        return 0
    with matching.passes_over(model.prepare(data)) as passes:
        own = passes.schema.levels.items()
        if not (model.design.frame or model.design.effects) and all(
            set(levels) <= set(known[j]) for j, levels in own
        ):
            return 0
        return passes.reduce(counting(Predictor(model, "reference", "nan"))).n_unseen


def counting(predictor: Predictor) -> Reduction[Counts]:
    """Return the pass that counts the rows and their faults."""
    return Reduction("unseen", Counts, partial(_count, predictor))


def _converted(predictor: Predictor, convert: Callable[[Floats], Array], tile: Tile) -> Array:
    first, *rest = (convert(predictor(t)[0]) for t in tile.narrowed_for(predictor.margin_bytes))
    return np.concatenate([first, *rest]) if rest else first


def _count(predictor: Predictor, total: Counts, tile: Tile) -> None:
    total.merge(predictor(tile)[1])

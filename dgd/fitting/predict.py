"""A fitted model's outputs for new rows: as an array, or streamed to a file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.data import matching as access
from dgd.data.census import in_sequence
from dgd.data.dataset import Dataset, listed
from dgd.design import learning as design
from dgd.design.encoding import MISSING, UNSEEN, Encoder
from dgd.design.terms import Terms
from dgd.errors import DataError
from dgd.rows.products import dot_rows, margins
from dgd.rows.reduction import Reduction, require_rows
from dgd.rows.schema import Schema
from dgd.rows.tile import Floats, Tile, every_row
from dgd.storage.location import Location

if TYPE_CHECKING:
    from dgd.estimators.base import LinearModel

_FEW_VALUES = 2**20


@dataclass(frozen=True)
class Output:
    convert: Callable[[Floats], NDArray[Any]]  # from margins, which are NaN for no prediction
    row_shape: tuple[int, ...] = ()
    dtype: Any = np.float64
    dtype_with_gaps: Any = np.float64


@dataclass
class Counts:
    n_rows: int = 0
    n_missing: int = 0  # without a prediction, because a feature is missing
    n_unseen: int = 0  # with a level that the model was not fitted on

    def merge(self, other: Self) -> None:
        self.n_rows += other.n_rows
        self.n_missing += other.n_missing
        self.n_unseen += other.n_unseen


def unchanged(margins: Floats) -> Floats:
    return margins


def allowed_faults(unknown: str, missing: str = "error") -> int:
    if unknown not in ("error", "reference", "nan"):
        raise ValueError(f"unknown must be 'error', 'reference' or 'nan', not {unknown!r}.")
    if missing not in ("error", "nan"):
        raise ValueError(f"missing must be 'error' or 'nan', not {missing!r}.")
    return UNSEEN * (unknown != "error") | MISSING * (missing != "error")


class Predictor:
    """`function` of the tiles' terms, with NaN for the rows that have no prediction."""

    def __init__(
        self, terms: Terms, function: Callable[[Tile], Floats], unknown: str, missing: str
    ) -> None:
        self._terms, self._function = terms, function
        self._allowed = allowed_faults(unknown, missing)
        self._blanking = MISSING | UNSEEN * (unknown == "nan")
        self._known: tuple[Any, Encoder] | None = None

    @classmethod
    def of(cls, model: "LinearModel", unknown: str, missing: str) -> Self:
        # Without categories, columns are terms whether they are sparse or dense.
        theta = model._theta(encoded=bool(model._terms.categories))
        return cls(model._terms, partial(margins, theta=theta), unknown, missing)

    def __call__(self, tile: Tile) -> tuple[Floats, Counts]:
        counts = Counts(len(tile))
        if self._terms.categories:
            encoded, faults = self._encoder(tile.schema)(tile, self._allowed)
            values = self._function(encoded)
            values[faults & self._blanking > 0] = np.nan
            counts.n_missing = int(np.count_nonzero(faults & MISSING))
            counts.n_unseen = int(np.count_nonzero(faults & UNSEEN))
        elif not np.isfinite(values := self._function(tile)).all():
            if not self._allowed & MISSING:
                tile.require_finite_features("Or predict NaN there, with missing='nan'.")
            values[blank := ~np.isfinite(values).all(axis=1)] = np.nan
            counts.n_missing = int(blank.sum())
        return values, counts

    def _encoder(self, schema: Schema) -> Encoder:
        """The levels of a file grow as it is read."""
        known = self._known
        if known is None or (known[0] is not schema.levels and known[0] != schema.levels):
            known = self._known = schema.levels, Encoder(self._terms, schema)
        return known[1]


def per_row(
    model: "LinearModel",
    X: Any,
    output: Output,
    unknown: str,
    missing: str,
    predictor: Predictor | None = None,
) -> Any:
    if predictor is None and (quick := _few_plain_rows(model, X)) is not None:
        allowed_faults(unknown, missing)
        return output.convert(quick).reshape(len(X), *output.row_shape)
    data = model._prepared(X, target=False)
    function = partial(
        _converted, predictor or Predictor.of(model, unknown, missing), output.convert
    )
    dtype = output.dtype_with_gaps if "nan" in (unknown, missing) else output.dtype
    return access.per_row("predict", X, data, function, output.row_shape, dtype)


def _few_plain_rows(model: "LinearModel", X: Any) -> Floats | None:
    """The margins of a small, clean array. A pass would cost several times as much as they do."""
    plain = type(X) is np.ndarray and X.dtype == np.float64 and X.flags.c_contiguous
    if not (
        plain
        and 0 < X.size <= _FEW_VALUES
        and X.shape[1:] == (getattr(model, "n_features_in_", 0),)
    ):
        return None
    if model._terms.categories:
        return None
    values = dot_rows(X, None, every_row(len(X)), model._theta(encoded=False))
    return values if np.isfinite(values).all() else None


def score(
    model: "LinearModel", data: Dataset, unknown: str, scoring: Callable[[Floats], Reduction[Any]]
) -> Any:
    """Run `scoring`, which takes θ, over prepared data as the model's loss takes it."""
    if unknown == "nan":
        raise ValueError("A score needs every row, so unknown must be 'error' or 'reference'.")
    allowed, coded = allowed_faults(unknown), bool(model._terms.categories)
    with access.passes_over(data) as passes:
        passes.through(model._target_steps(passes.schema))
        if coded:
            passes.through(design.encoding(model._terms, passes.schema, allowed))
        total = passes.reduce(scoring(model._theta(encoded=coded)))
    require_rows(total.count)
    return total


def count_unseen(model: "LinearModel", data: Dataset) -> int:
    known = model.schema.levels
    if not known:
        return 0
    with access.passes_over(model._prepared(data)) as passes:
        if all(set(levels) <= set(known[j]) for j, levels in passes.schema.levels.items()):
            return 0
        add = partial(_count, Predictor.of(model, "reference", "nan"))
        return passes.reduce(Reduction("unseen", Counts, add)).n_unseen


def write(
    model: "LinearModel",
    X: Any,
    location: Location,
    keep: Sequence[str] | None,
    unknown: str,
) -> Counts:
    import polars as pl

    given = access.as_dataset(X, like=model.schema)
    keep = list(dict.fromkeys(given.schema.kept if keep is None else listed(keep) or ()))
    outputs, data, total = (
        model._outputs(),
        model._prepared(given, target=False, keep=keep),
        Counts(),
    )
    if taken := set(keep) & set(outputs):
        raise DataError(
            f"The output has a column {taken.pop()!r} of its own, so it cannot be kept."
        )
    predictor, targets = Predictor.of(model, unknown, "nan"), model.target_names_
    frame_of = partial(_frame, predictor, outputs, keep, targets)

    def frames() -> Iterator[Any]:
        for frame, counts in in_sequence(data.unread.keeping(()), frame_of):
            total.merge(counts)
            yield frame
        if not total.n_rows:
            yield pl.DataFrame(
                schema=dict.fromkeys(keep, pl.String) | dict.fromkeys(outputs, pl.Float64)
            )

    access.write_frames(data, frames(), location)
    return total


def _frame(
    predictor: Predictor,
    outputs: dict[str, Output],
    keep: list[str],
    targets: Sequence[str] | None,
    tile: Tile,
) -> tuple[Any, Counts]:
    import polars as pl

    values, counts = predictor(tile)
    gaps = np.isnan(values[:, 0])
    columns = (
        [c.alias(name) for name, c in zip(keep, tile.active_kept(), strict=True)] if keep else []
    )
    for name, output in outputs.items():
        converted = output.convert(np.nan_to_num(values)).reshape(len(values), -1)
        suffixes = [f"_{each}" for each in targets or range(converted.shape[1])]
        for suffix, column in zip(
            suffixes if len(suffixes) > 1 else [""], converted.T, strict=True
        ):
            series = pl.Series(name + suffix, column.tolist() if column.dtype == object else column)
            columns.append(series.scatter(np.flatnonzero(gaps), None) if gaps.any() else series)
    return pl.DataFrame(columns), counts


def _converted(
    predictor: Predictor, convert: Callable[[Floats], NDArray[Any]], tile: Tile
) -> NDArray[Any]:
    return convert(predictor(tile)[0])


def _count(predictor: Predictor, total: Counts, tile: Tile) -> None:
    total.merge(predictor(tile)[1])

"""The steps that views are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dgd.errors import DataError
from dgd.jit import kernel
from dgd.rows import Array, Floats, Schema, Step, Tile
from dgd.rows.randomness import drawn
from dgd.rows.scaling import Scaling
from dgd.rows.schema import DOUBLE
from dgd.rows.source import digest_of_array
from dgd.rows.transforms import GIVEN, MAP, Transform
from dgd.stats.counts import complete

_UNMAPPED = "kept", "carried", "weight_name", "offset", "place_of_row", "decoded_times"

_MOST_PROBED = 1000

UserFunction = Callable[[Any, Floats | None], Any]


@dataclass(frozen=True)
class RandomShare(Step):
    """Keep the rows whose uniform number, drawn from the seed and row number, is in [low, high)."""

    seed: int
    low: float
    high: float
    drops_rows, reads_values, costly, any_columns = True, False, False, True
    needs_numbers = True

    def __call__(self, tile: Tile) -> Tile:
        return drawn(tile, self.seed, self.low, self.high)


@dataclass(frozen=True)
class RowRange(Step):
    """Keep the rows whose numbers in the source are in [start, stop)."""

    start: int
    stop: int
    drops_rows, reads_values, costly, any_columns = True, False, False, True
    needs_numbers = True

    def __call__(self, tile: Tile) -> Tile:
        return tile.within(range(self.start, self.stop))

    def narrow(self, span: range) -> range:
        return range(max(span.start, self.start), min(span.stop, self.stop))


@dataclass(frozen=True)
class Numbered(Step):
    """Have rows numbered as in the whole source, also if a condition prunes some of its files."""

    reads_values, costly, any_columns, needs_numbers = False, False, True, True

    def __call__(self, tile: Tile) -> Tile:
        return tile


@dataclass(frozen=True)
class DropMissing(Step):
    """Keep the rows without NaN or infinity."""

    drops_rows = any_columns = leaves_no_rest = True

    def __call__(self, tile: Tile) -> Tile:
        whole = complete(tile)
        return tile if whole.all() else tile.select(whole)


@dataclass(frozen=True)
class PositiveWeights(Step):
    """Keep the rows of positive weight, and raise for a negative or missing one."""

    drops_rows, reads_features, costly = True, False, False

    def __call__(self, tile: Tile) -> Tile:
        weights = tile.active(tile.weights)
        n_zero, n_bad = _zero_and_bad(weights)
        if n_bad:
            at = np.argmin((weights >= 0) & (weights < np.inf))
            raise DataError(
                f"sample_weight is {weights[at]} at {tile.schema.place(tile.row_numbers()[at])}. "
                "Weights must be finite and not negative: correct it, or leave the row out."
            )
        return tile.select(weights > 0) if n_zero else tile


@kernel
def _zero_and_bad(weights: Floats) -> tuple[int, int]:
    n_zero = n_good = 0
    for i in range(len(weights)):
        n_zero += weights[i] == 0
        n_good += (weights[i] >= 0) & (weights[i] < np.inf)
    return n_zero, len(weights) - n_good


@dataclass(frozen=True)
class Uncarry(Step):
    """Leave behind the columns that earlier steps needed, so that no cache holds them."""

    reads_values, costly = False, False

    def __call__(self, tile: Tile) -> Tile:
        return replace(tile, carried={})


@dataclass(frozen=True)
class FillMissing(Step):
    """Replace each feature's NaNs by its entry in `values`."""

    values: Floats
    changes_values = True

    def __call__(self, tile: Tile) -> Tile:
        X, S = np.where(np.isnan(tile.X), self.values[: tile.X.shape[1]], tile.X), tile.csr
        if S is not None:
            S = S._replace(values=np.where(np.isnan(S.values), self.values[S.columns], S.values))
        return replace(tile, schema=self.schema_after(tile.schema), X=X, S=S)

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(dtype=DOUBLE)


@dataclass(frozen=True)
class FillOutcomes(Step):
    """Replace the NaNs in each target, and in the weights, by their entry in `values`."""

    values: Floats  # the weight's is last
    changes_values = True

    def __call__(self, tile: Tile) -> Tile:
        y, w = np.where(np.isnan(tile.y), self.values[:-1], tile.y), tile.weight
        return replace(
            tile, y=y, weight=None if w is None else np.where(np.isnan(w), self.values[-1], w)
        )


@dataclass(frozen=True)
class Standardise(Scaling):
    """Subtract `centre` from dense features, and divide all by `scale`."""

    def __call__(self, tile: Tile) -> Tile:
        schema = self.schema_after(tile.schema)
        if (S := tile.csr) is not None:
            S = S._replace(values=S.values / self.scale[S.columns])
            return replace(tile, schema=schema, X=tile.X.astype(DOUBLE), S=S)
        return replace(super().__call__(tile), schema=schema)

    def schema_after(self, schema: Schema) -> Schema:
        own, undone = self._transforms
        before = schema.transforms
        undoes = before.steps and before.steps[-1].matches(undone)
        after = replace(before, steps=before.steps[:-1]) if undoes else before.then(own)
        return schema.changed(dtype=DOUBLE, transforms=after, types=schema.types and {})

    def identity(self) -> object:
        return [digest_of_array(self.centre), digest_of_array(self.scale)]

    def inverse(self) -> "Standardise":
        return Standardise(-self.centre / self.scale, 1 / self.scale)

    @cached_property
    def _transforms(self) -> list[Transform]:
        """What it does, and what it undoes."""
        return [Transform.scaling(step.centre, step.scale) for step in (self, self.inverse())]


@dataclass(frozen=True)
class AsGiven(Step):
    """Declare the rows to be in whatever form a model or a store wants."""

    reads_values, costly, any_columns, leaves_no_rest = False, False, True, True

    def __call__(self, tile: Tile) -> Tile:
        return replace(tile, schema=self.schema_after(tile.schema))

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(transforms=GIVEN)


@dataclass(frozen=True)
class Reorder(Step):
    """Select features, in the order given."""

    positions: Sequence[int]
    names: tuple[str, ...]

    def __call__(self, tile: Tile) -> Tile:
        schema = self.schema_after(tile.schema)
        if tile.S is not None:
            return tile.with_matrix(schema, tile.matrix()[:, list(self.positions)])
        return replace(tile, schema=schema, X=tile.X.take(self.positions, axis=1))

    def schema_after(self, schema: Schema) -> Schema:
        p, schema = len(self.names), schema.rearranged(self.positions)
        return schema.changed(n_features=p, names=self.names, n_sparse=p if schema.n_sparse else 0)


@dataclass(frozen=True)
class Renumber(Step):
    """Number an svmlight file's columns as another file does, leaving out extra ones."""

    first_index: int
    n_features: int

    def __call__(self, tile: Tile) -> Tile:
        from scipy.sparse import eye_array

        shift = (tile.schema.first_index or 0) - self.first_index
        moves = eye_array(tile.schema.n_features, self.n_features, k=shift, format="csr")
        return tile.with_matrix(self.schema_after(tile.schema), tile.matrix() @ moves)

    def schema_after(self, schema: Schema) -> Schema:
        p = self.n_features
        return schema.changed(n_features=p, n_sparse=p, first_index=self.first_index)


@dataclass(frozen=True)
class Filter(Step):
    """Keep the rows that a user's function chooses."""

    function: UserFunction
    drops_rows = True

    def __call__(self, tile: Tile) -> Tile:
        keep = np.asarray(self.function(*_arguments(tile)))
        if keep.dtype != np.bool_ or keep.shape != (len(tile),):
            raise DataError(
                f"A filter must return one boolean per row. For {len(tile)} rows it returned "
                f"{keep.dtype} values of shape {keep.shape}."
            )
        return tile.select(keep)


@dataclass(frozen=True)
class Map(Step):
    """Replace X and y by the result of a user's function."""

    function: UserFunction
    result: Schema
    origins: Sequence[int | None] = ()  # of the features that hold the codes of a category
    keeps_labels: bool = False  # y still holds the codes of its labels
    changes_values = True

    @classmethod
    def probe(cls, function: UserFunction, tile: Tile, names: Sequence[str] | None) -> "Map":
        """Learn the shape of the result from one call."""
        before, tile = tile.schema, _with_every_code(tile)
        X, y, truths = _mapped(function, tile)
        keeps_labels = _same_labels(tile, y) and not truths
        n_targets = 0 if y is None else y.reshape(len(y), -1).shape[1]
        same_features = before.names if X.shape[1] == before.n_features else None
        result = Schema(
            n_features=X.shape[1],
            names=same_features if names is None else tuple(map(str, names)),
            n_targets=n_targets,
            target_names=before.target_names if n_targets == before.n_targets else None,
            flat_target=y is None or y.ndim == 1,
            weighted=before.weighted,
        )
        if hasattr(X, "nnz"):
            result = result.changed(n_sparse=X.shape[1], row_entries=X.nnz // len(tile) + 1)
            return cls(function, result, (), keeps_labels)
        by_name, origins = {before.name(j): j for j in before.levels}, []
        for at, name in enumerate(result.feature_names if by_name else ()):
            # Without names, a category is known by its place.
            in_place = (
                not result.names and at in before.levels and (X[:, at] == tile.X[:, at]).all()
            )
            origins.append(at if in_place else by_name.get(name))
        return cls(function, result, origins, keeps_labels)

    def __call__(self, tile: Tile) -> Tile:
        X, y, _ = _mapped(self.function, tile)
        y = np.empty((len(tile), 0)) if y is None else y.reshape(len(tile), -1)
        if (X.shape[1], y.shape[1]) != (self.result.n_features, self.result.n_targets):
            raise DataError(
                f"A map must return the same columns for all rows. It gave {X.shape[1]} features "
                f"and {y.shape[1]} targets at row {tile.row_numbers()[0]}, but "
                f"{self.result.n_features} and {self.result.n_targets} at the start."
            )
        if self.keeps_labels and not _same_labels(tile, y):
            raise DataError(
                f"The map changes y near row {tile.row_numbers()[0]}, but left its codes alone at "
                "the start, so the labels would be wrong. Let y's result depend on y alone."
            )
        return replace(tile.with_matrix(self.schema_after(tile.schema), X), y=y)

    def identity(self) -> Any:
        return super().identity()[:2]

    def schema_after(self, schema: Schema) -> Schema:
        """Return the result's schema. A categorical column stays one if it keeps its name."""
        coded = schema.rearranged(self.origins)
        return self.result.changed(
            levels=coded.levels,
            leading=coded.leading,
            fills=coded.fills,
            types=schema.types and {},
            target_levels=schema.target_levels if self.keeps_labels else None,
            label_type=schema.label_type if self.keeps_labels else None,
            transforms=schema.transforms.then(MAP),
            mapped_levels=schema.mapped_levels
            or {schema.name(j): own for j, own in schema.levels.items()},
            **{name: getattr(schema, name) for name in _UNMAPPED},
        )


def _with_every_code(tile: Tile) -> Tile:
    """Return rows in which each category takes all of its codes, to see what a map leaves alone."""
    schema = tile.schema
    sizes = [len(own) for own in (*schema.levels.values(), schema.target_levels or ())]
    if not any(sizes):
        return tile
    count = max(len(tile), min(max(sizes), _MOST_PROBED))
    count += count == len(tile.X)  # so that `compact` copies
    tile = replace(tile, rows=np.resize(tile.rows, count)).compact()
    for column, size in zip(
        [*(tile.X[:, j] for j in schema.levels), *tile.y.T], sizes, strict=False
    ):
        column[:] = np.arange(count) % size if size else column
    return tile


def _same_labels(tile: Tile, y: Array | None) -> bool:
    if tile.schema.target_levels is None or y is None:
        return False
    return np.array_equal(y.reshape(len(y), -1), tile.active(tile.y), equal_nan=True)


def _arguments(tile: Tile) -> tuple[Any, Floats | None]:
    """Copy X and y, so that a function that writes to its arguments cannot change the data."""
    X, y = (values.astype(np.float64, copy=True) for values in (tile.matrix(), tile.active(tile.y)))
    if not tile.schema.n_targets:
        return X, None
    return X, y[:, 0] if tile.schema.flat_target else y


def _mapped(function: UserFunction, tile: Tile) -> tuple[Any, Array | None, bool]:
    """Call a map's function, and check its result. The last is whether y holds truth values."""
    result = function(*_arguments(tile))
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DataError(f"A map must return the pair (X, y), not {type(result).__name__}.")
    X = result[0] if hasattr(result[0], "tocsr") else np.ascontiguousarray(result[0], np.float64)
    y = None if result[1] is None else np.ascontiguousarray(result[1], np.float64)
    if X.ndim != 2 or X.shape[0] != len(tile) or (y is not None and len(y) != len(tile)):
        raise DataError(
            f"A map must return a 2-D X and one row for each row. For {len(tile)} rows it gave "
            f"X of shape {X.shape}" + ("" if y is None else f" and y of shape {y.shape}") + ". "
            "To leave rows out, use filter()."
        )
    return X, y, getattr(result[1], "dtype", None) == np.bool_

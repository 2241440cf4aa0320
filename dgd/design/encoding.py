"""Turn tiles of a dataset's columns into tiles of a model's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.design.separation import LIMIT, Limits, Separation
from dgd.design.terms import Category, Terms
from dgd.errors import DataError, UnseenLevel, listing
from dgd.jit import kernel
from dgd.rows import Array, Floats, Indices, Positions, Schema, SparseRows, Step, Tile
from dgd.rows.sparse import Codes

MISSING, UNSEEN, _INVALID = 1, 2, 4  # what can be wrong with a row's categories
_REFERENCE, _UNKNOWN = -1, -2
_SLAB = 256


class Encoder:
    """Encodes the tiles of one schema. With a `separation`, they get the extra `LIMIT`."""

    def __init__(self, terms: Terms, given: Schema, separation: Separation | None = None) -> None:
        self._dense, self._given, self._products = terms.dense, given, terms.products
        self._limits = (
            Limits(separation, given, {c.position: c.levels for c in terms.categories})
            if separation
            else None
        )
        crossed = [each.category for each in terms.products if each.category]
        self._positions = np.array([c.position for c in (*terms.categories, *crossed)], np.intp)
        self._n_categories = len(terms.categories)
        compact = [each for each in terms.products if each.is_compact]
        self._n_dense = len(self._dense) + sum(each.count for each in compact)
        self._n_compact = sum(each.row_entries for each in compact)
        n_sparse = terms.count - self._n_dense
        entries = len(terms.categories) + sum(each.row_entries for each in terms.products)
        entries = entries - self._n_compact or given.row_entries or n_sparse
        self.schema = given.changed(
            n_features=terms.count,
            names=None,
            levels={},
            n_sparse=n_sparse,
            row_entries=entries if n_sparse else 0,
            category_sizes=tuple(len(category.terms) for category in terms.categories),
        )
        self._term_of = None if terms.is_coded else np.argsort(terms.columns).astype(np.uint32)
        tables, first = [], len(self._dense) + sum(each.count for each in terms.products)
        for category in terms.categories:
            tables.append(_term_numbers(category, given.levels[category.position], first))
            first += len(category.terms)
        tables += [_term_numbers(each, given.levels[each.position], 0) for each in crossed]
        self._table = np.concatenate([np.empty(0, np.int32), *tables])
        self._bounds = np.cumsum([0, *map(len, tables)])

    def __call__(self, tile: Tile, allowed: int = 0) -> tuple[Tile, NDArray[np.uint8]]:
        """Return the encoded tile and each row's faults. Raise those that are not `allowed`."""
        if self._term_of is not None:
            return self._rearranged(tile, self._term_of), np.zeros(len(tile), np.uint8)
        X, columns, faults, found = _encode(
            tile.X,
            tile.rows,
            self._dense,
            self._n_dense,
            self._positions,
            self._table,
            self._bounds,
        )
        places, values = self._entries(tile, columns[self._n_categories :])
        if self._products and allowed & MISSING:  # else the step that made their columns has looked
            faults[np.isnan(values).any(axis=0)] |= MISSING
        if tile.offset is not None and not (known := np.isfinite(tile.active(tile.offset))).all():
            faults[~known] |= MISSING
            found |= MISSING
        if first := self._n_compact:
            _scatter(places[:first], values[:first], X)
            places, values = places[first:].copy(), values[first:].copy()  # which frees the others
        S = Codes(columns[: self._n_categories], places, values)
        encoded = tile.with_features(self.schema, X, S if self.schema.n_sparse else None)
        if self._limits:
            signs = self._limits(tile)
            signs = np.where(signs, signs, encoded.extras.get(LIMIT, signs))  # of absorbed effects
            encoded = encoded.with_extra(LIMIT, signs)
            faults[signs != 0] &= ~np.uint8(UNSEEN)  # no other level could move a limit
            found = np.bitwise_or.reduce(faults)
        if int(found) & ~allowed:
            self._refuse(tile, faults & ~np.uint8(allowed))
        return encoded, faults

    def _entries(self, tile: Tile, terms: Array) -> tuple[NDArray[np.int32], Floats]:
        """Return the places and values of the products. `terms` are their categories'."""
        shape = sum(each.row_entries for each in self._products), len(tile)
        places, values, start = np.empty(shape, np.int32), np.empty(shape), 0
        first, bases, levels = len(self._dense), dict[int, Any](), iter(terms)
        for product in self._products:
            own, scales = places[start:], values[start:]
            own[0] = next(levels) if product.category else 0
            scales[0] = 1.0 if product.number is None else tile.active(tile.X[:, product.number])
            count = 1
            for j, spline in product.splines:
                if j not in bases:
                    bases[j] = spline.basis(np.ascontiguousarray(tile.active(tile.X[:, j])))
                count = _cross(own, scales, count, bases[j], spline.width)
            _shift(own[:count], first)
            first, start = first + product.count, start + count
        return places, values

    def _rearranged(self, tile: Tile, term_of: Positions) -> Tile:
        if tile.S is None:
            tile = tile.with_matrix(self._given.changed(n_sparse=len(term_of)), tile.matrix())
        X, starts, columns, values, check = _split(tile.S, tile.rows, term_of, len(self._dense))
        if not np.isfinite(check):  # while the columns still have their own numbers
            tile.require_finite_features()
        S = SparseRows(starts, columns, values) if self.schema.n_sparse else None
        return tile.with_features(self.schema, X, S)

    def _refuse(self, tile: Tile, faults: NDArray[np.uint8]) -> None:
        at = int(np.argmax(faults > 0))
        row = tile.select(slice(at, at + 1))
        if faults[at] & MISSING:
            row.require_finite_features("To predict, missing='nan' gives NaN there.")
        place, codes = self._given.place(row.row_numbers()[0]), row.active(row.X)[0]
        for j, first in zip(self._positions.tolist(), self._bounds, strict=False):
            name, levels = self._given.name(j), self._given.levels[j]
            if np.isnan(codes[j]):
                continue
            if not (0 <= codes[j] < len(levels) and codes[j] % 1 == 0):
                raise DataError(
                    f"Column {name!r} holds {codes[j]} at {place}, which is not the code of one "
                    f"of its levels, {listing(levels)}. A map must leave codes as they are."
                )
            if self._table[first + int(codes[j])] == _UNKNOWN:
                raise UnseenLevel(
                    f"Column {name!r} has the level {levels[int(codes[j])]!r} at {place}, which "
                    "the model was not fitted on."
                )


def _term_numbers(category: Category, labels: Sequence[str], first: int) -> NDArray[np.int32]:
    """Return each label's term, if the category's terms are numbered from `first`."""
    known, n_levels, lowest = category.known, len(category.levels), int(category.has_reference)
    if len(labels) == n_levels and list(labels) == category.levels:
        found = np.arange(n_levels)
    else:
        found = np.array([known.position.get(each, -1) for each in known.spell(labels)], np.intp)
    numbers = (found + (first - lowest)).astype(np.int32)
    numbers[(found < lowest) | (found >= n_levels)] = _REFERENCE
    numbers[found < 0] = _UNKNOWN
    return numbers


@kernel
def _cross(places: Array, values: Floats, count: int, basis: Any, width: int) -> int:
    """Replace each of the first `count` entries by its products with a spline's, and count anew."""
    (columns, splines), k = basis, len(basis[0])
    for entry in range(count - 1, -1, -1):
        for r in range(k - 1, -1, -1):  # backwards, so that nothing is overwritten too soon
            new = entry * k + r
            for i in range(places.shape[1]):
                present = min(places[entry, i], columns[r, i]) >= 0
                places[new, i] = places[entry, i] * width + columns[r, i] if present else -1
                values[new, i] = values[entry, i] * splines[r, i]
    return count * k


@kernel
def _scatter(places: Array, values: Floats, X: Floats) -> None:
    for i in range(len(X)):
        for entry in range(len(places)):
            if places[entry, i] >= 0:
                X[i, np.uint32(places[entry, i])] = values[entry, i]


@kernel
def _shift(places: NDArray[np.int32], first: int) -> None:
    flat = places.ravel()
    for at in range(len(flat)):
        flat[at] = flat[at] + first if flat[at] >= 0 else -1


@kernel
def _encode(
    X: Array,
    rows: Positions,
    dense: Indices,
    width: int,
    positions: Indices,
    table: NDArray[np.int32],
    bounds: Indices,
) -> tuple[Any, ...]:
    """Return the dense terms in `width` columns, each category's term, and faults: by row, all."""
    n, k = len(rows), len(positions)
    numbers, faults = np.empty((n, width), X.dtype), np.zeros(n, np.uint8)
    terms = np.empty((k, n), np.int32)
    for first in range(0, n, _SLAB):  # each slab stays in the cache while its columns are read
        slab, own = rows[first : first + _SLAB], faults[first : first + _SLAB]
        for j in range(len(dense)):
            column, position = numbers[first:, j], np.uint64(dense[j])
            for t in range(len(slab)):
                column[t] = X[slab[t], position]
        numbers[first : first + _SLAB, len(dense) :] = 0.0
        for j in range(k):
            term_of, position = table[bounds[j] : bounds[j + 1]], np.uint64(positions[j])
            out = terms[j, first:]
            for t in range(len(slab)):
                code = X[slab[t], position]
                if 0 <= code < len(term_of) and code == np.int32(code):
                    out[t] = term_of[np.uint32(np.int32(code))]
                    if out[t] == _UNKNOWN:
                        own[t] |= UNSEEN
                else:
                    out[t] = _UNKNOWN
                    own[t] |= MISSING if np.isnan(code) else _INVALID
        values, check = numbers[first : first + _SLAB].ravel(), 0.0
        for at in range(len(values)):
            check += 0.0 * values[at]  # which is zero only if the value is finite
        for t in range(0 if check == 0 else len(slab)):
            own[t] |= 0 if np.isfinite(numbers[first + t]).all() else MISSING
    found = 0
    for t in range(n):
        found |= faults[t]
    return numbers, terms, faults, found


@kernel
def _split(S: Any, rows: Positions, term_of: Positions, n_dense: int) -> tuple[Any, ...]:
    """Move the sparse entries of the first `n_dense` terms into a dense array."""
    dense = np.zeros((len(rows), n_dense), S.values.dtype)
    starts = np.zeros(len(rows) + 1, np.uint32)
    columns, values = np.empty_like(S.columns), np.empty_like(S.values)
    count, check = np.uint64(0), 0.0
    for t, i in enumerate(rows):
        for at in range(S.starts[i], S.starts[i + 1]):
            term, value = term_of[S.columns[at]], S.values[at]
            check += value
            if term < n_dense:
                dense[t, term] = value
            else:
                columns[count], values[count] = term, value
                count += np.uint64(1)
        starts[t + 1] = count
    return dense, starts, columns[:count], values[:count], check


@dataclass(frozen=True)
class Encode(Step):
    """The step that applies an `Encoder`."""

    encoder: Encoder
    allowed: int = 0  # faults

    def __call__(self, tile: Tile) -> Tile:
        return self.encoder(tile, self.allowed)[0]

    def schema_after(self, schema: Schema) -> Schema:
        return self.encoder.schema

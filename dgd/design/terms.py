"""From a dataset's columns to a model's terms.

Solvers see the dense terms first, then any sparse products, and the largest category last. Users
see them in the order of their columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from dgd.rows import Floats, Indices, Schema
from dgd.storage.records import record
from dgd.values.labels import in_order
from dgd.values.vocabulary import Known

if TYPE_CHECKING:
    from dgd.design.bases import Spline


@record("Category", "position levels has_reference")
@dataclass(frozen=True)
class Category:
    """A categorical column, with the levels that the model knows, in order."""

    position: int
    levels: list[str]
    has_reference: bool  # the first level has no term

    @property
    def terms(self) -> list[str]:
        return self.levels[1:] if self.has_reference else self.levels

    @property
    def others(self) -> Sequence[str]:
        """The levels besides `levels` that are known, and have no term."""
        return ()

    @property
    def is_whole(self) -> bool:
        """Whether each row has one of its terms."""
        return not self.has_reference

    @cached_property
    def known(self) -> Known:
        return Known([*self.levels, *self.others] if self.others else self.levels)


@dataclass(frozen=True)
class Product:
    """A category's levels times splines times a number, any of which may be absent.

    A row has few terms that are not zero: one, for each choice of one of each spline's non-zeros.
    """

    category: Category | None
    splines: Sequence[tuple[int, "Spline"]]  # each after the position of its argument
    number: int | None

    @property
    def row_entries(self) -> int:
        return math.prod(spline.degree + 1 for _, spline in self.splines)

    @property
    def is_compact(self) -> bool:
        """Whether a row's terms take no more room than its non-zeros would with their columns."""
        return self.category is None and 8 * self.count <= 12 * self.row_entries

    @property
    def count(self) -> int:
        levels = len(self.category.terms) if self.category else 1
        return levels * math.prod(spline.width for _, spline in self.splines)


@record("Terms", "n_features categories full")
@dataclass(frozen=True)
class Terms:
    """The terms of a model: each numeric column, and each level of a category."""

    n_features: int
    categories: list[Category] = field(default_factory=list)
    # Of sparse features, those far from zero. As dense columns they are centred exactly.
    full: list[int] | None = None
    products: ClassVar[Sequence[Product]] = ()

    @classmethod
    def of_levels(
        cls, schema: Schema, levels: dict[int, Any], fit_intercept: bool, every_level: bool
    ) -> Self:
        """Make the terms for these levels of each categorical column, by its position."""
        categories = [
            Category(
                j,
                list(in_order(levels[j], schema.leading.get(j, ()))),
                not every_level and (fit_intercept or j > min(levels)),
            )
            for j in sorted(levels)
        ]
        return cls(schema.n_features, sorted(categories, key=lambda category: len(category.terms)))

    @property
    def count(self) -> int:
        return self.n_features + sum(len(category.terms) - 1 for category in self.categories)

    @property
    def is_coded(self) -> bool:
        """Whether some terms are not columns as they stand."""
        return bool(self.categories or self.products)

    @cached_property
    def dense(self) -> Indices:
        """The positions of the features that are dense terms."""
        if self.full is not None:
            return np.array(self.full, np.intp)
        return np.delete(np.arange(self.n_features), [c.position for c in self.categories])

    @cached_property
    def columns(self) -> Indices:
        """The feature that each of a solver's terms comes from."""
        if not self.categories:
            return np.append(self.dense, np.delete(np.arange(self.n_features), self.dense))
        return np.concatenate(
            [self.dense, *(np.full(len(c.terms), c.position) for c in self.categories)]
        )

    @cached_property
    def order(self) -> Indices | slice:
        """Which of a solver's terms each of the user's is."""
        return (
            np.argsort(self.columns, kind="stable") if self.categories or self.full else slice(None)
        )

    def are_columns_of(self, schema: Schema) -> bool:
        """Tell whether tiles of this schema need no encoding."""
        return not (self.categories or self.full) and bool(schema.n_sparse) == (self.full == [])

    def theta(self, coef: ArrayLike, intercept: ArrayLike) -> Floats:
        """Return a solver's θ for a `coef_` and an `intercept_`."""
        coef = np.atleast_2d(coef)
        theta = np.empty((len(coef), coef.shape[1] + 1))
        theta[:, :-1][:, self.order], theta[:, -1] = coef, intercept
        return theta

    def for_prediction(self, theta: Floats) -> Floats:
        """Order θ for rows that are encoded only if they have categories.

        Without categories the columns are the terms, be they sparse or dense.
        """
        if self.categories or not self.full:
            return theta
        return np.concatenate([theta[..., :-1][..., self.order], theta[..., -1:]], axis=-1)

    def is_sound(self) -> bool:
        """Check terms that were read from a file, because kernels do not check bounds."""
        special = [*(c.position for c in self.categories), *(self.full or ())]
        return (
            len(set(special)) == len(special)
            and all(type(j) is int and 0 <= j < self.n_features for j in special)
            and all(category.levels for category in self.categories)
            and not (self.categories and self.full is not None)
        )

    def keys(self) -> list[tuple[int, str | None]]:
        """Return the feature and level of each of a solver's terms."""
        levels: list[str | None] = [level for c in self.categories for level in c.terms]
        levels = [*[None] * (self.count - len(levels)), *levels]
        return list(zip(self.columns.tolist(), levels, strict=True))

    def sources(self, features: list[str]) -> list[str]:
        """Return what each term comes from, in the user's order: `country` for `country[FR]`."""
        return [features[j] for j in self.columns[self.order].tolist()]

    def names(self, features: list[str]) -> list[str]:
        """Return the terms' names, in the user's order."""
        if not self.categories:
            return features
        names = [features[j] if at is None else f"{features[j]}[{at}]" for j, at in self.keys()]
        return np.array(names, object)[self.order].tolist()

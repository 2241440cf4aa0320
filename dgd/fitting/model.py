"""What is to be fitted, and what was fitted: two frozen values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dgd.data import matching, picking
from dgd.data.arguments import as_dataset
from dgd.data.categories import FillLabels
from dgd.data.dataset import Dataset
from dgd.data.offsets import with_offset_like
from dgd.data.steps import FillMissing
from dgd.design.frame import ModelFrame
from dgd.design.learning import Design
from dgd.design.separation import SeparatedLevels
from dgd.design.target import ClassWeight
from dgd.design.terms import Terms
from dgd.errors import DataError, listing
from dgd.families.base import Family
from dgd.fitting.arguments import names_resolved
from dgd.fitting.by_term import ByTerm
from dgd.fitting.fixed_effects import FixedEffects
from dgd.fitting.id_columns import with_effect_ids
from dgd.rows import Floats, Indices, Passes, Schema, Step
from dgd.solvers.monitor import History
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Settings
from dgd.values.labels import label_of

if TYPE_CHECKING:
    from dgd.solvers.validation.search import Search


@dataclass(frozen=True)
class Specification:
    """An estimator's parameters, checked, in the terms of the mathematics."""

    name: str
    family: Family
    penalty: Penalty  # with a search, the strongest kind that it may choose
    fit_intercept: bool
    settings: Settings
    search: "Search | None" = None
    cv: Any = None  # the search's folds, as the user gave them
    class_weight: ClassWeight = None
    several_targets: bool = False
    keeps_y_shape: bool = False  # a y of shape (n, 1) gives a `coef_` of shape (1, p)
    formula: ModelFrame | None = None  # as it applies to the data's columns
    by_term: ByTerm = field(default_factory=ByTerm)

    @property
    def keeps_every_level(self) -> bool:
        """Whether no level is the reference, because the penalised fit would depend on which."""
        return bool(self.penalty.l1 or self.penalty.l2)

    @property
    def absorbs(self) -> bool:
        """Whether the formula has absorbed effects or instruments."""
        return bool(self.formula and (self.formula.absorbed or self.formula.n_instruments))

    def penalty_for(self, design: Design) -> Penalty:
        return self.by_term.applied(self.penalty, design)

    def objective(self, passes: Passes, design: Design) -> Objective:
        return Objective(passes, design.family, self.fit_intercept, self.penalty_for(design))

    def require_target(self, schema: Schema) -> None:
        """Raise unless the data has a y that this model can take."""
        if schema.n_targets and self.formula and (response := self.formula.response):
            schema = schema.changed(n_targets=len(response), target_levels=None)
        if not schema.n_targets:
            raise DataError(
                f"{self.name} requires y to be passed, but the target y is None. "
                "Pass y, or name it with target= (--target) when opening the data."
            )
        if schema.target_levels is not None and not self.family.has_classes:
            raise DataError(
                f"{self.name} needs numbers, but the target {listing(schema.target_names or 'y')} "
                "holds text. For classes use LogisticRegression."
            )
        if schema.n_targets > 1 and not self.several_targets:
            raise DataError(
                f"{self.name} takes one target, not {schema.n_targets}. Fit each alone."
            )


@dataclass(frozen=True, eq=False)
class FittedModel:
    """All that a fit found. Predictions, inference, reports and the model file take this.

    θ has one row per target, in the solver's order of terms, with the intercept last.
    """

    specification: Specification
    design: Design
    solution: Solution
    history: History
    n_passes: int
    fill_values: Floats | None  # for the gaps in new rows
    batch_ids: Sequence[str | int] = ()
    warnings: Sequence[str] = ()  # that it did not converge
    instrumented: "FittedModel | None" = None  # the same fit, with its instruments among the terms

    def __post_init__(self) -> None:
        if not np.isfinite(self.theta).all():
            raise DataError("The coefficients overflow float64. Rescale the data with map().")

    @property
    def family(self) -> Family:
        return self.design.family

    @property
    def columns(self) -> Schema:
        return self.design.columns

    @property
    def variables(self) -> Schema:
        return self.design.variables

    @property
    def ids(self) -> Sequence[str]:
        return self.design.formula.inputs.ids if self.design.formula else ()

    @property
    def terms(self) -> Terms:
        return self.design.terms

    @property
    def theta(self) -> Floats:
        return self.solution.theta

    @property
    def coef(self) -> Floats:
        """The coefficients in the user's order, with one row per target."""
        return self.theta[:, :-1][:, self.terms.order]

    @property
    def term_names(self) -> list[str]:
        return self.design.term_names

    @property
    def margin_names(self) -> list[str]:
        """What each row of θ is for, if there are several: a class or a target."""
        if classes := self.design.classes:
            return list(map(label_of, classes.labels.tolist()))
        return list(self.variables.target_names or map(str, range(len(self.theta))))

    @property
    def separated(self) -> SeparatedLevels:
        """The levels that were set aside, as users see them."""
        separation = self.design.separation
        names = separation.names(self.design.level_name)
        limits = self.specification.family.mean(np.where(separation.signs > 0, np.inf, -np.inf))
        levels = SeparatedLevels(zip(names, separation.counts.tolist(), strict=True))
        levels.limits = dict(zip(names, limits.tolist(), strict=True))
        effects = self.design.effects
        others = self.solution.n_rows + (
            effects.n_singletons + effects.n_separated if effects else 0
        )
        levels.n_rows = separation.n_rows - others if separation else 0
        return levels

    @property
    def penalty(self) -> Penalty:
        """The penalty that was applied: after a search, the one that it chose."""
        kind, chosen = self.specification.penalty, self.solution.chosen
        if "alpha_" not in chosen:
            return kind
        alpha = float(np.max(chosen["alpha_"]))  # each target may have its own
        return kind.with_strength(alpha, chosen.get("l1_ratio_", float(kind.l1 > 0)))

    @property
    def flat(self) -> bool:
        """Whether `coef_` is 1-D, as scikit-learn has it for this model and this y."""
        if self.specification.keeps_y_shape:
            return self.variables.flat_target
        return self.variables.n_targets == 1 and not self.family.has_classes

    @property
    def fills(self) -> list[Step]:
        """The steps that fill the gaps of new rows, as `fillna` filled the training rows'."""
        labels, numbers = self.columns.fills, self.fill_values
        steps: list[Step] = [FillLabels(list(labels), list(labels.values()))] if labels else []
        return steps if numbers is None else [*steps, FillMissing(numbers)]

    def attributes(self) -> dict[str, Any]:
        """Return the public attributes of a fitted estimator."""
        solution, classes, targets = self.solution, self.design.classes, self.variables.target_names
        coef, intercept = self.coef.copy(), self.theta[:, -1].copy()
        by_target = self.specification.several_targets and not self.variables.flat_target
        scalar = not (classes or (by_target and self.specification.fit_intercept))
        return {
            "coef_": coef[0] if self.flat else coef,
            "intercept_": intercept[0] if scalar else intercept,
            "solver_": str(solution.solver),
            "converged_": solution.converged,
            "n_samples_": solution.n_rows,
            "n_iter_": len(self.history["loss"]),
            "n_passes_": self.n_passes,
            "history_": self.history,
            "fill_values_": self.fill_values,
            "aliased_": None if solution.aliased is None else solution.aliased[self.terms.order],
            "separated_": self.separated,
            "fixed_effects_": FixedEffects(self.design.effects),
            "target_names_": targets and list(targets),
            "batch_ids_": list(self.batch_ids),
            **matching.feature_attributes(self.columns),
            **({"classes_": classes.labels, "class_weight_": classes.weights} if classes else {}),
            **solution.chosen,
        }

    def with_coefficients(self, coef: ArrayLike, intercept: ArrayLike) -> Self:
        """Return the model with this `coef_` and `intercept_`: itself, if they are its own."""
        theta = self.terms.theta(coef, intercept)
        if theta.shape != self.theta.shape:
            raise ValueError(
                f"coef_ must hold {self.theta[:, :-1].size} numbers, one for each term."
            )
        if theta.tobytes() == self.theta.tobytes():
            return self
        return replace(self, solution=replace(self.solution, theta=theta))

    def without_instruments(self) -> Self:
        """Return the model as users have it, whose terms and new rows lack the instruments."""
        design, solution, old = self.design, self.solution, self.design.formula
        if not (old and old.n_instruments):
            return self
        frame = old.head(len(old.products) - old.n_instruments)
        places, terms = self.columns.positions(frame.inputs.features), frame.terms
        names = tuple(frame.inputs.features)
        columns = self.columns.rearranged(places).changed(n_features=len(names), names=names)
        design = replace(
            Design.of(self.family, columns, terms, None, None, frame), effects=design.effects
        )
        own = np.append(self.places_of(terms), self.terms.count)
        aliased = None if solution.aliased is None else solution.aliased[own[:-1]]
        solution = replace(solution, theta=solution.theta[:, own], aliased=aliased)
        fills = None if self.fill_values is None else self.fill_values[places]
        return replace(self, design=design, solution=solution, fill_values=fills, instrumented=self)

    def with_instruments(self) -> "FittedModel":
        """Undo `without_instruments`, and keep any change to the coefficients."""
        if (whole := self.instrumented) is None:
            return self
        coef = np.pad(self.coef, ((0, 0), (0, whole.terms.count - self.terms.count)))
        return whole.with_coefficients(coef, self.theta[:, -1])

    def places_of(self, first: Terms) -> Indices:
        """Return where in θ the solver's terms of `first` are, which are the user's first terms."""
        places = np.empty(first.count, np.intp)
        places[first.order] = np.arange(self.terms.count)[self.terms.order][: first.count]
        return places

    def wanted(self, target: bool) -> Schema:
        """Return the columns that new data must have, with or without the target."""
        return self.columns if target else self.columns.changed(n_targets=0, target_names=None)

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
        """Return new data with the columns that the training data had, and its gaps filled.

        `before` makes a view while all of the data's own columns are still there.
        """
        wanted, formula = self.wanted(target), self.design.formula
        X, y, sample_weight = names_resolved(X, y, sample_weight, offset, wanted)
        data = as_dataset(X, y, sample_weight, wanted, offset, self.ids)
        wanted.transforms.require_in(data.schema.transforms, "The model was fitted on")
        if formula:
            data = picking.reopened(data, wanted, formula.inputs)
        else:
            data = matching.reopened(data, wanted)
        if target and self.family.has_classes:
            data = matching.with_exact_classes(data)
        data = data.on(with_offset_like(data.unread, wanted)) if wanted.offset else data
        data = with_effect_ids(data, self.ids)  # `before` may have tiles carry codes in their place
        data = before(data) if before else data
        data = picking.picked(data, wanted) if formula else data
        data = matching.reordered(data, wanted, self.specification.name)
        if target:
            self.specification.require_target(data.schema)
            if (found := data.schema.n_targets) != wanted.n_targets:
                raise DataError(
                    f"y has {found} columns, but the model predicts {wanted.n_targets}."
                )
        data = reduce(Dataset.through, self.fills, data)
        return picking.with_clocks(data, formula.inputs) if formula else data

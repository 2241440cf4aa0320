"""What a summary is asked to be, checked against its model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dgd import config
from dgd.data.dataset import listed
from dgd.errors import DataError, format_bytes, require
from dgd.fitting.model import FittedModel
from dgd.rows import Floats, Indices
from dgd.rows.schema import positions
from dgd.solvers.plan import inverting_bytes

_COV_TYPES = "nonrobust", "HC0", "HC1", "HC3", "cluster"
_WEIGHTS = "precision", "frequency"


@dataclass(frozen=True)
class Request:
    """The arguments of `LinearModel.summary`, as they apply to one model."""

    cov_type: str
    ways: tuple[str, ...]  # of clustering, by name
    asked: Indices | None  # places in `coef_`, if not all terms are wanted
    frequency: bool  # a row stands for as many rows as its weight
    estimates_dispersion: bool
    class_weights: Floats | None
    balanced: bool  # the class weights were estimated from the rows
    direct: bool  # the fit keeps its moments, and is at its optimum

    @classmethod
    def of(
        cls,
        model: FittedModel,
        cov_type: str | None,
        ways: Iterable[str],
        columns: Sequence[str] | None,
        weights: str,
        scale: str | None,
    ) -> Self:
        """Check the arguments, and raise if the model cannot answer them."""
        ways = tuple(ways)
        if cov_type is None:
            cov_type = "cluster" if ways else "nonrobust"
        require(cov_type in _COV_TYPES, "cov_type", f"one of {_COV_TYPES}", cov_type)
        named = isinstance(weights, str) and weights in _WEIGHTS
        require(named, "weights", f"one of {_WEIGHTS}", weights)
        require(scale in (None, "X2"), "scale", "'X2' or None", scale)
        _require_testable(model)
        if cov_type == "cluster" and not ways:
            raise ValueError("cov_type='cluster' needs groups=, such as a column's name.")
        if ways and cov_type != "cluster":
            raise ValueError(f"groups= is for cov_type='cluster', not {cov_type!r}. Leave one out.")
        if cov_type == "HC3" and model.specification.absorbs:
            raise ValueError("HC3 is not defined with absorbed effects or instruments. Use 'HC1'.")
        if not (family := model.family).is_distribution:
            cov_type = _sandwich_for(model, cov_type)
        if scale:
            _require_dispersion(model, cov_type)
        classes, balanced = model.design.classes, model.specification.class_weight == "balanced"
        weighted = classes is not None and (balanced or (classes.weights != 1).any())
        request = cls(
            # Weights that depend on y say nothing of its variance, so H⁻¹ is no covariance.
            cov_type="HC1" if weighted and cov_type == "nonrobust" else cov_type,
            ways=ways,
            asked=None if columns is None else _asked(model, listed(columns) or []),
            frequency=weights == "frequency",
            estimates_dispersion=bool(scale)
            or (family.estimates_dispersion and family.is_distribution),
            class_weights=classes.weights if classes and weighted else None,
            balanced=balanced,
            direct=model.solution.moments is not None,
        )
        request._require_memory(model.terms.count)
        return request

    @property
    def robust(self) -> bool:
        return self.cov_type != "nonrobust"

    @property
    def clustered(self) -> bool:
        return self.cov_type == "cluster"

    @property
    def needs_rows(self) -> bool:
        """Whether the moments of the fit leave something open that only its rows can tell."""
        return self.robust or not self.direct

    @property
    def may_iterate(self) -> bool:
        """Whether some columns of the inverse Hessian are enough."""
        return self.asked is not None and self.cov_type != "HC3"

    def _require_memory(self, n_terms: int) -> None:
        if not self.may_iterate and (needed := inverting_bytes(n_terms)) > config.memory():
            way_out = "Name the columns that you need, with columns="
            way_out = "Use cov_type='HC1'" if self.cov_type == "HC3" else way_out
            raise DataError(
                f"This summary of {n_terms:,} terms needs {format_bytes(needed)}. "
                f"{way_out}, or raise dgd.memory."
            )


def _require_testable(model: FittedModel) -> None:
    if model.specification.penalty:
        raise ValueError(
            f"This {model.specification.name} is penalised or constrained, and tests on such a fit "
            "are not valid. Fit without the penalty (alpha=0) to get standard errors."
        )
    if model.family.n_margins > 1:
        raise ValueError("A summary is of two classes. Fit each class against the rest.")
    if model.variables.n_targets > 1:
        raise ValueError("A summary is of one target. Fit each target alone.")


def _sandwich_for(model: FittedModel, cov_type: str) -> str:
    """Return the kind of errors for a loss that says nothing of y's variance."""
    name, linear = model.specification.name, model.family.piecewise_linear
    if cov_type == "HC3":
        raise ValueError(f"HC3 is not defined for a {name}. Use cov_type='HC1' or 'cluster'.")
    if linear and model.specification.settings.tol and not model.solution.converged:
        raise DataError(f"This {name} stopped short of its optimum. Fit with a larger max_iter.")
    return cov_type if cov_type != "nonrobust" else "ker" if linear else "HC1"


def _require_dispersion(model: FittedModel, cov_type: str) -> None:
    if model.family.has_classes:
        raise ValueError(
            "A y of two classes has no dispersion to estimate. Leave out scale=, and use "
            "cov_type='HC1' or 'cluster' if the model may be wrong."
        )
    if cov_type != "nonrobust":
        raise ValueError(
            f"cov_type={cov_type!r} allows for any dispersion already. Leave out scale=."
        )


def _asked(model: FittedModel, columns: list[str]) -> Indices:
    """Return these terms' places in `coef_`. A categorical column stands for all its terms."""
    terms, asked = model.term_names, list[int]()
    sources = model.terms.sources(features := model.variables.feature_names)
    names = list(dict.fromkeys([*(sources if model.design.frame else features), *terms]))
    for name in map(names.__getitem__, positions(columns, names, "the model")):
        asked += [at for at, pair in enumerate(zip(sources, terms, strict=True)) if name in pair]
    return np.array(list(dict.fromkeys(asked)), np.intp)

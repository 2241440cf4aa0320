"""Penalty factors and bounds, from the names that a user gives to the terms of a design."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dgd.design.coding import FormulaTerms
from dgd.design.learning import Design
from dgd.errors import is_number, require, switch, unknown_name
from dgd.expressions.tree import columns_in
from dgd.rows import Floats
from dgd.solvers.objective import Solution
from dgd.solvers.penalty import UNBOUNDED, Box, Penalty


@dataclass(frozen=True)
class ByTerm:
    """The parameters `penalty_factor`, `bounds` and `positive`, checked."""

    factors: Mapping[str, float] = field(default_factory=dict)
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    positive: bool = False

    @classmethod
    def checked(cls, parameters: Mapping[str, Any]) -> Self:
        factors, bounds = (_named(parameters, name) for name in ("penalty_factor", "bounds"))
        for name, factor in factors.items():
            valid = is_number(factor) and 0 <= factor < math.inf
            require(valid, f"penalty_factor[{name!r}]", "a finite number from 0", factor)
        positive = switch(parameters, "positive")
        return cls(factors, {n: _ends(n, pair, positive) for n, pair in bounds.items()}, positive)

    @property
    def box(self) -> Box:
        """The bounds as far as they are known without the terms: whether there are any."""
        return Box(0.0) if self.positive or self.bounds else UNBOUNDED

    def applied(self, penalty: Penalty, design: Design) -> Penalty:
        """Return the penalty with a factor and bounds for each of the solver's terms."""
        if self.factors:
            penalty = replace(penalty, factors=_spread(design, "penalty_factor", self.factors, 1.0))
        if self.bounds:
            lows, highs = ({n: pair[at] for n, pair in self.bounds.items()} for at in (0, 1))
            low = _spread(design, "bounds", lows, 0.0 if self.positive else -math.inf)
            penalty = replace(penalty, box=Box(low, _spread(design, "bounds", highs, math.inf)))
        return penalty


def with_references(
    solution: Solution, design: Design, penalty: Penalty, intercept: bool
) -> Solution:
    """Move the first level's effect to the intercept, in categories that the penalty spares."""
    if penalty.factors is None or not intercept:
        return solution
    theta, stop = solution.theta.copy(), design.terms.count
    bounded = np.broadcast_to(np.isfinite(penalty.box.low) | np.isfinite(penalty.box.high), stop)
    for category in reversed(design.terms.categories):  # which are the solver's last terms
        own = slice(stop - len(category.terms), stop)
        if category.is_whole and not (penalty.factors[own].any() or bounded[own].any()):
            theta[:, -1] += (first := theta[:, own.start].copy())
            theta[:, own] -= first[:, None]
        stop = own.start
    return replace(solution, theta=theta)


def _named(parameters: Mapping[str, Any], name: str) -> dict[str, Any]:
    given = parameters.get(name)
    valid = given is None or (isinstance(given, Mapping) and all(isinstance(k, str) for k in given))
    require(valid, name, "a dict whose keys are names of terms or columns", given)
    return dict(given or {})


def _ends(name: str, pair: Any, positive: bool) -> tuple[float, float]:
    valid = np.shape(pair) == (2,) and all(end is None or is_number(end) for end in pair)
    require(valid, f"bounds[{name!r}]", "(low, high), with None for no bound", pair)
    low, high = (
        float(far if end is None else end)
        for end, far in zip(pair, (-math.inf, math.inf), strict=True)
    )
    low = max(low, 0.0) if positive else low
    valid = low <= high and low < math.inf and high > -math.inf
    require(valid, f"bounds[{name!r}]", "in order" + " and above 0" * positive, pair)
    return low, high


def _spread(design: Design, parameter: str, given: Mapping[str, float], default: float) -> Floats:
    """Return a value for each of the solver's terms. The narrowest name that it has decides."""
    values, known = np.full(design.terms.count, default), dict[str, None]()
    for name, terms in _names(design):
        known[name] = None
        if name in given:
            values[terms] = given[name]
    if unknown := [name for name in given if name not in known]:
        raise unknown_name(unknown[0], known, f"the model's terms and columns, for {parameter}")
    return design.terms.theta(values, 0.0)[0, :-1]


def _names(design: Design) -> Iterator[tuple[str, Any]]:
    """Yield each name with its terms, in the user's order: columns, products, then single terms."""
    terms, frame = design.terms, design.formula
    if frame and isinstance(terms, FormulaTerms):
        ends = np.cumsum([0, *(block.size for block in terms.blocks)]).tolist()
        spans = list(zip(terms.blocks, map(slice, ends, ends[1:]), strict=True))
        for block, span in spans:
            nodes = (frame.variables[at].argument for at in block.variables)
            yield from ((name, span) for name in columns_in(*nodes))
        yield from ((block.name, span) for block, span in spans)
    elif terms.categories:
        names, columns = design.variables.feature_names, terms.columns[terms.order]
        yield from ((names[c.position], columns == c.position) for c in terms.categories)
    yield from zip(design.term_names, range(terms.count), strict=True)

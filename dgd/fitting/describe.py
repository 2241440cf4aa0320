"""How a fitted model prints."""

import numpy as np

from dgd.design.learning import Design
from dgd.display import MOST_ROWS, Panel, number
from dgd.errors import listing
from dgd.fitting.by_term import ByTerm
from dgd.fitting.model import FittedModel


def facts(model: FittedModel) -> dict[str, object]:
    """Return the lines above the table of coefficients."""
    solution, classes = model.solution, model.design.classes
    passes = "1 pass" if model.n_passes == 1 else f"{model.n_passes:,} passes"
    finished = solution.converged or model.specification.settings.tol == 0
    effort = f"{solution.solver}, {passes}, {model.history['seconds'][-1]:.2f} s"
    found = {
        "formula": model.design.formula and model.design.formula.text,
        "target": listing(model.variables.target_names or ()),
        "offset": model.variables.offset,
        "classes": listing(classes.labels.tolist() if classes else ()),
        "through": str(model.columns.transforms),
        "penalty": _penalty(model),
        "constraint": _constraint(model.specification.by_term),
        "set aside": _set_aside(model),
        **_absorbed(model.with_instruments().design),
        "solver": effort if finished else f"{effort}, not converged",
    }
    return {name: value for name, value in found.items() if value}


def strength(model: FittedModel) -> dict[str, float]:
    """Return the `alpha` and `l1_ratio` of the penalty that was applied."""
    penalty = model.penalty
    alpha = penalty.l1 + penalty.l2
    found = {"alpha": alpha, "l1_ratio": penalty.l1 / alpha if alpha else 0.0}
    return {name: float(f"{value:.15g}") for name, value in found.items()}  # undoes the rounding


def _penalty(model: FittedModel) -> str:
    (alpha, ratio), searched = strength(model).values(), "alpha_" in model.solution.chosen
    if not (alpha or searched):
        return ""
    kind = {0.0: "L2", 1.0: "L1"}.get(ratio, f"elastic net, l1_ratio={ratio:.4g}")
    columns = ", on standardised columns" if model.penalty.standardize else ""
    factors = model.specification.by_term.factors.items()
    columns += "".join(f", times {factor:g} on {name}" for name, factor in factors)
    alphas = np.ravel(model.solution.chosen.get("alpha_", alpha))
    each = ", ".join(f"{float(f'{own:.4g}'):g}" for own in alphas)  # 10000, and not 1e+04
    return f"{kind}, alpha={each}{' by cross-validation' if searched else ''}{columns}"


def _constraint(by_term: ByTerm) -> str:
    ranges = (f"{low:g} ≤ {name} ≤ {high:g}" for name, (low, high) in by_term.bounds.items())
    return ", ".join([*["no negative coefficient"] * by_term.positive, *ranges])


def _set_aside(model: FittedModel) -> str:
    if not (levels := model.separated):
        return ""
    rows, count = _counted(levels.n_rows, "row"), _counted(len(levels), "separated level")
    return f"{rows} in {count}: {listing(levels)}"


def _absorbed(design: Design) -> dict[str, str]:
    """Return the lines about instruments and absorbed effects."""
    found = {}
    if design.formula and design.formula.n_instruments:
        endogenous, instruments = (listing(design.names_of(own)) for own in design.roles[1:])
        found["instrumented"] = f"{endogenous}, by {instruments}"
    if effects := design.effects:
        sizes = zip(effects.effects, effects.sizes, strict=True)
        found["absorbed"] = ", ".join(f"{each.name} ({_counted(n, 'level')})" for each, n in sizes)
        rows = {"singleton": effects.n_singletons, "separated row": effects.n_separated}
        found["dropped"] = ", ".join(_counted(n, noun) for noun, n in rows.items() if n)
        found["collinear with the effects"] = listing(design.names_of(effects.dropped), 50)
    return found


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def coefficient_panel(model: FittedModel, title: str, most: int = MOST_ROWS) -> Panel:
    """Return the facts and the first `most` coefficients."""
    k, p = model.coef.shape
    rows = [
        ("intercept", model.theta[:, -1]),
        *zip(model.term_names[:most], model.coef.T, strict=False),
    ]
    headings = ["coefficient"] if k == 1 else model.margin_names
    notes = [f"and {p - most:,} more terms, in coef_"] if p > most else []
    table = [[name, *map(number, values)] for name, values in rows]
    table = table[bool(model.design.effects) :]  # which hold the constant
    return Panel(title, facts(model), ["term", *headings], table, notes)

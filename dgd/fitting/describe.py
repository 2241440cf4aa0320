"""How a fitted model prints."""

from dgd.display import MOST_ROWS, Panel
from dgd.errors import listing
from dgd.fitting.model import FittedModel


def facts(model: FittedModel) -> dict[str, object]:
    """Return the lines above the table of coefficients."""
    solution, classes = model.solution, model.design.classes
    passes = "1 pass" if model.n_passes == 1 else f"{model.n_passes:,} passes"
    finished = solution.converged or model.specification.settings.tol == 0
    effort = f"{solution.solver}, {passes}, {model.history['seconds'][-1]:.2f} s"
    chosen = (name for name in ("alpha_", "l1_ratio_") if name in solution.chosen)
    found = {
        "target": listing(model.columns.target_names or ()),
        "classes": listing(classes.labels.tolist() if classes else ()),
        "solver": effort if finished else f"{effort}, not converged",
        **{name[:-1]: f"{solution.chosen[name]:.6g}" for name in chosen},
    }
    return {name: value for name, value in found.items() if value}


def coefficient_panel(model: FittedModel, title: str, most: int = MOST_ROWS) -> Panel:
    """Return the facts and the first `most` coefficients."""
    k, p = model.coef.shape
    rows = [
        ("intercept", model.theta[:, -1]),
        *zip(model.term_names[:most], model.coef.T, strict=False),
    ]
    headings = ["coefficient"] if k == 1 else model.columns.target_names or map(str, range(k))
    notes = [f"and {p - most:,} more terms, in coef_"] if p > most else []
    table = [[name, *(f"{value:.10g}" for value in values)] for name, values in rows]
    return Panel(title, facts(model), ["term", *headings], table, notes)

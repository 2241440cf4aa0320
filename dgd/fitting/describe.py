"""How a fitted model prints."""

from typing import Any

import numpy as np

from dgd.display import MOST_ROWS, Panel
from dgd.errors import listing

_CHOSEN = "alpha_", "l1_ratio_"


def facts(model: Any) -> dict[str, object]:
    passes = f"{model.n_passes_:,} pass" + "es" * (model.n_passes_ != 1)
    unfinished = "" if model.converged_ or model.tol == 0 else ", not converged"
    found = {
        "target": listing(model.target_names_ or ()),
        "classes": listing(np.asarray(getattr(model, "classes_", ())).tolist()),
        "solver": f"{model.solver_}, {passes}, {model.history_['seconds'][-1]:.2f} s{unfinished}",
        **{name[:-1]: f"{getattr(model, name):.6g}" for name in _CHOSEN if hasattr(model, name)},
    }
    return {name: value for name, value in found.items() if value}


def title(model: Any) -> str:
    return " ".join(repr(model).split()) + f" on {model.n_samples_:,} rows"


def panel(model: Any, most: int = MOST_ROWS) -> Panel:
    coef = np.atleast_2d(model.coef_)
    rows = [("intercept", np.broadcast_to(model.intercept_, len(coef)))]
    rows += zip(model.term_names_[:most], coef.T, strict=False)
    headings = (
        ["coefficient"] if len(coef) == 1 else model.target_names_ or map(str, range(len(coef)))
    )
    notes = [f"and {coef.shape[1] - most:,} more terms, in coef_"] * (coef.shape[1] > most)
    table = [[name, *(f"{value:.10g}" for value in values)] for name, values in rows]
    return Panel(title(model), facts(model), ["term", *headings], table, notes)

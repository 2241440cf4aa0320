"""Models as text."""

from typing import Any

_MOST_TERMS = 200


def describe(model: Any) -> str:
    import numpy as np

    passes = f"{model.n_passes_:,} pass" + "es" * (model.n_passes_ != 1)
    seconds = model.history_["seconds"][-1]
    heading = f"{type(model).__name__} on {model.n_samples_:,} rows"
    heading += f": solver {model.solver_}, {passes}, {seconds:.2f} s"
    coef = np.atleast_2d(model.coef_)
    rows = [("intercept", np.broadcast_to(model.intercept_, len(coef)))]
    rows += zip(map(printable, model.term_names_[:_MOST_TERMS]), coef.T, strict=False)
    width = max(len(name) for name, _ in rows)
    lines = [f"  {name:<{width}}" + "".join(f" {v:>17.10g}" for v in row) for name, row in rows]
    if coef.shape[1] > _MOST_TERMS:
        lines.append(f"  and {coef.shape[1] - _MOST_TERMS:,} more terms; --json prints them all")
    return "\n".join([heading, *lines])


def printable(name: str) -> str:
    """A name from the data must not act on the terminal."""
    return name if name.isprintable() else repr(name)

"""The models of all groups as a frame, and as they print."""

from typing import Any

import numpy as np

from dgd.display import Panel, number
from dgd.errors import listing
from dgd.fitting.describe import facts
from dgd.fitting.model import FittedModel
from dgd.fitting.per_group import GroupFits
from dgd.rows import Floats

_MOST_LINES = 40


def in_users_order(model: FittedModel, theta: Floats) -> Floats:
    """Return rows like θ with the intercept first, and then the terms as users see them."""
    return np.column_stack([theta[:, -1], theta[:, :-1][:, model.terms.order]])


def group_frame(model: FittedModel, n_groups: int | None = None) -> Any:
    """Return a row for each group and term: of all groups, or of the first `n_groups`."""
    import pandas as pd

    fits, first = GroupFits.of(model), int(not model.specification.fit_intercept)
    names, counts = ["intercept", *model.term_names][first:], fits.counts[:n_groups]
    coef, stderr = (
        in_users_order(model, a[:n_groups])[:, first:] for a in (fits.theta, fits.stderr)
    )
    columns = {
        fits.by: fits.values[:n_groups].repeat(len(names)),
        "term": np.tile(np.array(names, object), len(counts)),
        "coef": coef.ravel(),
        "stderr": stderr.ravel(),
        "n_samples": counts.repeat(len(names)),
    }
    return pd.DataFrame(columns)


def group_panel(model: FittedModel, title: str) -> Panel:
    """Return the facts, and the coefficients of as many groups as fit on a screen."""
    fits, shown = GroupFits.of(model), max(_MOST_LINES // model.theta.size, 1)
    found = facts(model) | {"groups": f"{len(fits.labels):,}"}
    if small := [fits.labels[at] for at in np.flatnonzero(fits.too_small)]:
        found["too small"] = listing(small)
    rows = [
        [str(group), term, number(coef), "" if np.isnan(error) else number(error), f"{n:,}"]
        for group, term, coef, error, n in group_frame(model, shown).itertuples(index=False)
    ]
    rest = len(fits.labels) - shown
    notes = [f"and {rest:,} more groups, in to_frame()"] if rest > 0 else []
    headings = [fits.by, "term", "coefficient", "std. error", "rows"]
    return Panel(title, found, headings, rows, notes, words=(0, 1))

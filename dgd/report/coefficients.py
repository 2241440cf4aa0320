"""A model's coefficients: as a plot of intervals, as a table, and as the curves of its splines."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from dgd.design.coding import Block
from dgd.design.terms import Product
from dgd.display import number, p_value
from dgd.expressions.tree import spelt
from dgd.fitting.model import FittedModel
from dgd.inference.summary import Summary
from dgd.report import text
from dgd.report.charts import N_COLOURS, Axis, Chart
from dgd.rows import Floats

_MOST_PLOTTED, _MOST_OPEN, _MOST_LISTED, _MOST_COLUMNS = 30, 40, 10_000, 10
_ROW_HEIGHT, _CURVE_POINTS = 20, 200


def intervals(model: FittedModel, summary: Summary | None) -> str:
    """Return the plot of the terms that stand out most. Splines have curves instead."""
    names, coef = (summary.names, summary.coef) if summary else (model.term_names, model.coef[0])
    curved = {name for _, block in _splines(model) for name in block.names()}
    first = int(bool(summary) and model.specification.fit_intercept)
    shown = np.array([at for at in range(first, len(names)) if names[at] not in curved], np.intp)
    if len(shown) < 2 or len(model.theta) > 1:
        return ""
    ends = summary.conf_int() if summary else np.full((len(coef), 2), np.nan)
    caption = "With 95% intervals. " * bool(summary) + "Each is for one unit of its term."
    if len(shown) > _MOST_PLOTTED:
        sizes = np.nan_to_num(np.abs(summary.statistic if summary else coef))[shown]
        measure = "furthest from 0 in standard errors" if summary else "largest in size"
        caption = f"The {_MOST_PLOTTED} of {len(shown):,} terms that are {measure}. {caption}"
        shown = shown[np.argsort(-sizes, kind="stable")[:_MOST_PLOTTED]]
        shown = shown[np.argsort(-coef[shown], kind="stable")]
    x = Axis.around("coefficient", np.r_[0, coef[shown], ends[shown].ravel()])
    chart = Chart(x, Axis.of_names([names[at] for at in shown]), 960, _ROW_HEIGHT * len(shown) + 8)
    chart.upright(0)
    for row, at in enumerate(shown):
        chart.line(ends[at], [-row, -row])
    chart.dots(coef[shown], -np.arange(len(shown)))
    return chart.figure("Coefficients", caption)


def table(model: FittedModel, summary: Summary | None) -> str:
    """Return the table, which is folded away if it is long."""
    if summary:
        names, test = summary.names, "t" if summary.use_t else "z"
        headings = ["coefficient", "std. error", test, "p", "2.5%", "97.5%"]
        tests = summary.stderr, summary.statistic, summary.pvalues
        values = np.column_stack([summary.coef, *tests, summary.conf_int()])
    else:
        first = int(not model.specification.fit_intercept)
        names = ["intercept", *model.term_names][first:]
        headings = model.margin_names if len(model.theta) > 1 else ["coefficient"]
        values = np.column_stack([model.theta[:, -1], model.coef]).T[first:]
    styles = [p_value if summary and each == "p" else number for each in headings]
    rows = (
        [name, *(style(value) for style, value in zip(styles, row, strict=False))]
        for name, row in zip(names, values[:_MOST_LISTED, :_MOST_COLUMNS].tolist(), strict=False)
    )
    html = text.table(["term", *headings[:_MOST_COLUMNS]], rows)
    if len(names) > _MOST_OPEN:
        count = f"{min(len(names), _MOST_LISTED):,} coefficients"
        html = f"<details><summary>Show the table of {count}</summary>{html}</details>"
    more = {"terms": len(names) - _MOST_LISTED, "columns": len(headings) - _MOST_COLUMNS}
    return html + text.notes(f"coef_ has {n:,} more {what}." for what, n in more.items() if n > 0)


def curves(model: FittedModel, summary: Summary | None) -> Iterator[str]:
    """Yield the plot of each term that has one spline, with a line for each of its levels."""
    place = {name: at for at, name in enumerate(summary.names)} if summary else {}
    for start, block in _splines(model):
        product: Any = block.term
        ((_, spline),), names = product.splines, block.names()
        x = np.linspace(spline.knots[0], spline.knots[-1], _CURVE_POINTS)
        origin, lines = float(np.median(spline.knots)), []  # among many rows
        basis = _basis(spline, x) - _basis(spline, np.array([origin]))
        for at in range(0, min(block.size, N_COLOURS * spline.width), spline.width):
            middle = basis @ model.coef[0, start + at : start + at + spline.width]
            own, reach = names[at : at + spline.width], np.nan
            if summary and all(name in place for name in own):
                root = basis @ summary.cov_root[[place[name] for name in own]]
                reach = np.linalg.norm(root, axis=1) * _standard_errors(summary)
            lines.append([middle, middle - reach, middle + reach])
        chart = Chart(Axis.around(spelt(spline.argument), x), Axis.around("effect", lines))
        for colour, (middle, low, high) in enumerate(lines):
            chart.band(x, low, high, colour)
            chart.line(x, middle, f"line c{colour}")
        levels = block.axes[0] if product.category else []
        caption = [
            "What the term adds to the linear predictor",
            "" if len(model.theta) == 1 else f" of {model.margin_names[0]}",
            "" if product.number is None else " for each unit of its other factors",
            f", beyond what it adds at {number(origin)}.",
            " The band is a 95% interval." * bool(np.isfinite(lines).all()),
            f" The first {N_COLOURS} of {len(levels):,} levels:" * (len(levels) > N_COLOURS),
        ]
        legend = [":".join(level.values()) for level in levels[:N_COLOURS]]
        yield chart.figure(block.name, "".join(caption), legend)


def _splines(model: FittedModel) -> Iterator[tuple[int, Block]]:
    """Yield the blocks of terms that have one spline, each after its first place in `coef_`."""
    blocks = model.design.frame.terms.blocks if model.design.frame else []
    starts = accumulate((block.size for block in blocks), initial=0)
    for start, block in zip(starts, blocks, strict=False):
        if isinstance(block.term, Product) and len(block.term.splines) == 1 and block.size:
            yield start, block


def _basis(spline: Any, x: Floats) -> Floats:
    columns, values = spline.basis(x)
    basis = np.zeros((len(x), spline.width + 1))  # the column −1 has no term
    basis[np.arange(len(x)), columns] = values
    return basis[:, :-1]


def _standard_errors(summary: Summary) -> float:
    """Return how many of them a 95% interval reaches to either side."""
    return float(stdtrit(summary.df_test, 0.975) if summary.use_t else ndtri(0.975))

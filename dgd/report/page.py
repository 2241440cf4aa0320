"""One self-contained HTML page about a fit. It has no scripts, and loads nothing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from html import escape
from typing import Any, Self

import numpy as np

from dgd.data.dataset import Dataset
from dgd.display import Panel
from dgd.families.base import Family
from dgd.fitting.describe import coefficient_panel
from dgd.fitting.model import FittedModel
from dgd.fitting.predict import margins_or_limits, reduce_scored, scoring
from dgd.inference.covariance import summarise
from dgd.inference.summary import Summary
from dgd.report import charts
from dgd.report.histogram import Histogram
from dgd.rows import Floats, Reduction, Tile
from dgd.stats.metrics import Averages, Errors

_MOST_TERMS = 1000
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
div { overflow-x: auto }
table { border-collapse: collapse; margin: .8rem 0; font-variant-numeric: tabular-nums }
td, th { padding: .15rem 1.2rem .15rem 0; border-bottom: 1px solid #8883; overflow-wrap: normal }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: 1rem }
figure { margin: 0 } figcaption { font-size: .85rem; opacity: .75 }
svg text { font-size: 13px; fill: currentColor } rect { fill: #2b6cb0; shape-rendering: crispEdges }
.frame { fill: none; stroke: #888 } .grid { stroke: #8883 } circle { fill: #dd6b20 }
polyline { fill: none; stroke-width: 2 } .mean { stroke: #dd6b20 }
.ideal { stroke: currentColor; stroke-width: 1; stroke-dasharray: 5 4 }
"""


@dataclass
class _Diagnosis:
    """The scores, and the histograms behind the plots."""

    total: Errors | Averages
    actual: Histogram = field(default_factory=Histogram)
    residual: Histogram = field(default_factory=Histogram)

    @classmethod
    def zero(cls, scores: Reduction[Any]) -> Self:
        return cls(scores.start())

    def add(
        self, tile: Tile, scores: Reduction[Any], theta: Floats, mean: Callable[[Floats], Floats]
    ) -> None:
        scores.add(self.total, tile)
        margins = margins_or_limits(tile, theta[:1])[:, 0]  # the first target's
        predicted = np.minimum(mean(margins), 1e300)
        y, w = tile.active(tile.target(0)), tile.active(tile.weights)
        self.actual.add(predicted, y, w)
        self.residual.add(predicted, y - predicted, w)

    def merge(self, other: Self) -> None:
        self.total.merge(other.total)  # type: ignore[arg-type]
        self.actual.merge(other.actual)
        self.residual.merge(other.residual)


def page(model: FittedModel, heading: str, data: Dataset, summary: Summary | None) -> str:
    """Return the page for a model, with its scores and plots on prepared `data`."""
    found = reduce_scored(model, data, "reference", _diagnosis)
    scores = found.total.scores()
    if summary is None:
        with suppress(ValueError):  # only a direct, unpenalised fit has one without its data
            summary = summarise(model, heading, None, "nonrobust", None, None)
    name = (model.variables.target_names or ["y"])[0]
    key = " Darker cells hold more rows; the solid line is their mean."
    across, misses = f"predicted {name}", "What the model misses. The mean should stay at zero."
    figures = [
        charts.density(
            found.actual, f"Actual against predicted.{key}", (across, f"actual {name}"), 1
        ),
        charts.density(found.residual, misses, (across, "actual − predicted"), 0),
        charts.loss_curve(model.history["loss"]),
    ]
    title = escape(f"{model.specification.name} of {name}")
    results = Panel(
        f"On {found.total.count:,} rows",
        {metric: f"{value:.6g}" for metric, value in scores.items()},
    )
    fit = summary.panel(_MOST_TERMS) if summary else coefficient_panel(model, heading, _MOST_TERMS)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}</style></head>\n<body><h1>{title}</h1>\n"
        f"<h2>Results</h2>{results.html()}\n<section>{''.join(figures)}</section>\n"
        f"<h2>The fit and its coefficients</h2>{fit.html()}\n</body></html>\n"
    )


def _diagnosis(family: Family, theta: Floats) -> Reduction[_Diagnosis]:
    scores = scoring(family, theta)
    add = partial(_Diagnosis.add, scores=scores, theta=theta, mean=family.mean)
    return Reduction("report", partial(_Diagnosis.zero, scores), add, 2**23)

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
from dgd.fitting import describe as display
from dgd.fitting import predict as predicting
from dgd.inference.summary import Summary
from dgd.report import charts
from dgd.report.histogram import Histogram
from dgd.rows.products import margins
from dgd.rows.reduction import Reduction
from dgd.rows.tile import Floats, Tile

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
    scores: Any
    actual: Histogram = field(default_factory=Histogram)
    residual: Histogram = field(default_factory=Histogram)
    count: int = 0

    def add(
        self, tile: Tile, scoring: Reduction[Any], theta: Floats, mean: Callable[[Floats], Floats]
    ) -> None:
        """The plots are of the first target."""
        scoring.add(self.scores, tile)
        predicted = np.minimum(mean(margins(tile, theta[:1])[:, 0]), 1e300)
        y, w = tile.active(tile.target(0)), tile.active(tile.weights)
        self.actual.add(predicted, y, w)
        self.residual.add(predicted, y - predicted, w)
        self.count += len(tile)

    def merge(self, other: Self) -> None:
        self.scores.merge(other.scores)
        self.actual.merge(other.actual)
        self.residual.merge(other.residual)
        self.count += other.count


def page(model: Any, data: Dataset, summary: Summary | None) -> str:
    found = predicting.score(model, model._prepared(data), "reference", partial(_diagnosis, model))
    scores = model._scores(found.scores)
    if summary is None:
        with suppress(ValueError):  # only a direct, unpenalised fit has one without its data
            summary = model.summary()
    name = (model.target_names_ or ["y"])[0]
    key = " Darker cells hold more rows; the solid line is their mean."
    figures = [
        charts.density(
            found.actual,
            f"Actual against predicted.{key}",
            (f"predicted {name}", f"actual {name}"),
            1,
        ),
        charts.density(
            found.residual,
            "What the model misses. The mean should stay at zero.",
            (f"predicted {name}", "actual − predicted"),
            0,
        ),
        charts.loss_curve(model.history_["loss"]),
    ]
    title = escape(f"{type(model).__name__} of {name}")
    results = Panel(
        f"On {found.count:,} rows", {metric: f"{value:.6g}" for metric, value in scores.items()}
    )
    fit = summary.panel(_MOST_TERMS) if summary else display.panel(model, _MOST_TERMS)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}</style></head>\n<body><h1>{title}</h1>\n"
        f"<h2>Results</h2>{results.html()}\n<section>{''.join(figures)}</section>\n"
        f"<h2>The fit and its coefficients</h2>{fit.html()}\n</body></html>\n"
    )


def _diagnosis(model: Any, theta: Floats) -> Reduction[_Diagnosis]:
    scoring = model._scoring(theta)
    add = partial(_Diagnosis.add, scoring=scoring, theta=theta, mean=model._mean)
    return Reduction("report", partial(_start, scoring.start), add, 2**23)


def _start(scores: Callable[[], Any]) -> _Diagnosis:
    return _Diagnosis(scores())

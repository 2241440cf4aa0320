"""One self-contained HTML page about a fit. It has no scripts, and loads nothing."""

import math
import re
from typing import Any

import numpy as np

from dgd import thresholds
from dgd.display import number, p_value, score_name
from dgd.engine.leases import one_call
from dgd.errors import listing
from dgd.fitting import describe
from dgd.fitting.judging import Judge
from dgd.fitting.model import FittedModel
from dgd.fitting.predict import count_unseen
from dgd.inference.covariance import summarise
from dgd.inference.summary import Summary
from dgd.report import coefficients, progress, text
from dgd.report.charts import safe
from dgd.report.performance import Performance

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.7rem } h3 { font-size: 1rem; margin: .8rem 0 .2rem }
h2 { font-size: 1.25rem; margin: 2rem 0 .6rem; border-bottom: 1px solid #8886 }
dl { display: grid; grid-template-columns: 9.5rem 1fr; gap: .15rem 1rem } dd { margin: 0 }
dt, figcaption, .note { color: color-mix(in srgb, currentColor 70%, transparent) }
div { overflow-x: auto } summary { cursor: pointer; margin: .8rem 0 }
table { border-collapse: collapse; margin: .8rem 0; font-variant-numeric: tabular-nums }
td, th { padding: .15rem 0 .15rem 1.6rem; border-bottom: 1px solid #8883; text-align: right }
td + td, th { white-space: nowrap }
td:first-child, th:first-child { padding-left: 0; text-align: left; overflow-wrap: break-word }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)) }
section { gap: .5rem 2rem } figure { margin: 0; break-inside: avoid }
figcaption, .note { font-size: .87rem } svg text { font-size: 13px; fill: currentColor }
rect, circle, polyline, polygon, .c0 { color: #2f7ac6 } .c1 { color: #dd6b20 }
.c2 { color: #2f9e6e } .c3 { color: #c2509a } .c4 { color: #a88f14 } .c5 { color: #888 }
rect, circle, polygon { fill: currentColor } rect { shape-rendering: crispEdges }
polygon { opacity: .18 } polyline { fill: none; stroke: currentColor; stroke-width: 2 }
.frame { fill: none; stroke: #888 } .grid { stroke: #8883 }
.guide { stroke: #888; stroke-width: 1; stroke-dasharray: 5 4 }
"""


@one_call()
def page(judge: Judge, heading: str, data: Any, summary: Summary | None) -> str:
    """Return the page for a model and some rows. `data` is those rows as the user gave them."""
    model, lack = judge.model, ""
    targets = model.variables.target_names or ["y"]
    found = Performance.of(judge, _outcome(model, targets[0]))
    if summary is None:
        summary, lack = _plain_summary(model, heading, data, found.n_rows)
    title = safe(f"{model.specification.name} of {', '.join(targets)}")
    caveats = summary.panel(len(summary.names)).notes if summary else [lack]
    body = [
        f"<h1>{title}</h1><h2>The fit</h2>",
        text.facts(_fit_facts(model, heading) | (_summary_facts(summary) if summary else {})),
        text.notes(dict.fromkeys(model.warnings)),
        f"<h2>How it does on {found.n_rows:,} rows</h2>",
        text.table(list(map(score_name, found.scores)), [list(map(number, found.scores.values()))]),
        text.notes(_row_notes(judge)),
        text.figures(found.figures),
        "<h2>Terms</h2>",
        text.notes(caveats),
        coefficients.intervals(model, summary),
        text.figures(coefficients.curves(model, summary)),
        coefficients.table(model, summary),
    ]
    if figures := [*progress.validation_path(model), *progress.loss_curve(model)]:
        body += ["<h2>How it was found</h2>", text.figures(figures)]
    content = "\n".join(body)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}</style></head>\n<body>{content}\n</body></html>\n"
    )


def _plain_summary(
    model: FittedModel, heading: str, data: Any, n_rows: int
) -> tuple[Summary | None, str]:
    """Return the summary that is valid without being asked for, or else why there is none."""
    if model.specification.penalty:
        return None, "The fit is penalised or constrained, so it has no valid intervals."
    if len(model.theta) > 1:
        return None, ""
    direct, n_fitted = model.solution.moments is not None, model.solution.n_rows
    cheap = model.terms.count <= thresholds.UNASKED_SUMMARY_TERMS
    if direct or (cheap and n_rows == n_fitted + model.separated.n_rows):
        try:
            return summarise(model, heading, None if direct else data, "nonrobust", None, None), ""
        except ValueError as error:
            return None, f"There are no intervals. {error}"
    return None, "Intervals need the training rows: give report() summary=model.summary(train)."


def _outcome(model: FittedModel, target: str) -> str:
    classes = model.design.classes
    return f"{target} = {classes.labels[-1]}" if classes else target


def _fit_facts(model: FittedModel, heading: str) -> dict[str, object]:
    found, aliased = describe.facts(model), model.solution.aliased
    if "penalty" in found:
        found["penalty"] = re.sub(
            r"\d+\.\d+", lambda n: f"{float(n[0]):.4g}", str(found["penalty"])
        )
    terms, n_zeros = f"{model.terms.count:,}", np.count_nonzero(~model.coef.any(axis=0))
    if aliased is not None and aliased.any():
        names = np.array(model.term_names, object)[aliased[model.terms.order]]
        found["aliased"] = listing(names.tolist())
    return {
        "model": heading,
        "formula": None,  # to keep its place
        "terms": f"{terms}, of which {n_zeros:,} have a coefficient of 0" if n_zeros else terms,
        **found,
        "target": None,  # which the title has
    }


def _summary_facts(summary: Summary) -> dict[str, object]:
    """Return what a summary prints, to four digits."""
    found: dict[str, object] = {}
    if summary.model.family.constant_hessian:
        name = "training R²" if summary.centred else "uncentred R²"
        found[name] = f"{number(summary.r2)}, adjusted {number(summary.adjusted_r2)}"
    elif not math.isnan(summary.r2):
        found["training D²"] = number(summary.r2)
    if summary.dispersion is not None:
        found["dispersion"] = number(summary.dispersion)
    if not math.isnan(summary.f_statistic):
        found["F test"] = f"{number(summary.f_statistic)}, p {p_value(summary.f_pvalue)}"
    if not math.isnan(summary.aic):
        found["AIC and BIC"] = f"{summary.aic:,.1f} and {summary.bic:,.1f}"  # differences count
    printed = summary.panel(0).facts
    return found | {name: printed.get(name) for name in ("weights", "standard errors")}


def _row_notes(judge: Judge) -> list[str]:
    """Say which of the rows were left out, and which have a level that the model lacks."""
    gaps, unseen = judge.data.dropped(), count_unseen(judge.model, judge.data)
    return [
        f"{gaps}. They were left out." if gaps.n_incomplete else "",
        f"{unseen:,} rows have an unseen level, which counts as the reference." if unseen else "",
    ]

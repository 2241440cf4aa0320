"""How a fit got to its answer: the path of a cross-validation, and the loss of a descent."""

from collections.abc import Iterator

import numpy as np

from dgd.display import number
from dgd.fitting.model import FittedModel
from dgd.report.charts import N_COLOURS, Axis, Chart

_MOST_POINTS, _MOST_DOTS = 400, 30


def validation_path(model: FittedModel) -> Iterator[str]:
    """Yield the plot of the held-out error against alpha, with a line for each L1 ratio."""
    chosen, search = model.solution.chosen, model.specification.search
    if search is None or np.ndim(chosen["alpha_"]):  # each target has a path of its own
        return
    scorer = getattr(search, "scorer", None)
    ratios = getattr(search, "ratios", None) or [1.0]
    alphas = np.atleast_2d(chosen.get("alphas_", search.alphas))
    errors = np.reshape(
        chosen["score_path_" if scorer else "mse_path_"], (len(ratios), alphas.shape[1], -1)
    )[:N_COLOURS]
    logs = np.log10(np.where(alphas > 0, alphas, np.nan))
    if len(known := np.unique(logs[np.isfinite(logs)])) < 2:
        return
    n_folds, means = errors.shape[2], errors.mean(axis=2)
    reach = errors.std(axis=2) / np.sqrt(max(n_folds - 1, 1))
    name = scorer.name if scorer else "mean squared error"
    y = Axis.around(f"held-out {name}", [means - reach, means + reach])
    chart = Chart(Axis.of_logs("alpha", known), y)
    for colour, (mean, error) in enumerate(zip(means, reach, strict=True)):
        order = (x := logs[colour % len(logs)]).argsort()
        chart.band(x[order], (mean - error)[order], (mean + error)[order], colour)
        chart.line(x[order], mean[order], f"line c{colour}")
    if chosen["alpha_"] > 0:
        chart.upright(np.log10(chosen["alpha_"]))
    caption = f"It chose alpha = {number(chosen['alpha_'])}."
    caption += f" The band is one standard error over {n_folds} folds." * (n_folds > 1)
    legend = [f"l1_ratio {ratio:.4g}" for ratio in ratios[:N_COLOURS] if len(ratios) > 1]
    yield chart.figure("Cross-validation", caption, legend)


def loss_curve(model: FittedModel) -> Iterator[str]:
    if len(losses := model.history["loss"]) < 3:  # fewer make no curve
        return
    shown = np.unique(np.linspace(0, len(losses) - 1, _MOST_POINTS).astype(int))
    x, y = shown + 1, losses[shown]
    chart = Chart(Axis.around("iteration", x, whole=True), Axis.around("loss", y))
    chart.line(x, y)
    if len(losses) <= _MOST_DOTS:
        chart.dots(x, y)
    yield chart.figure("Convergence", "The loss on the training rows after each iteration.")

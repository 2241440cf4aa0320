"""`dgd fit`."""

import json
import math
from typing import Any

from dgd.cli import options as shared
from dgd.cli.text import scores_line

_MOST_TERMS_UNASKED = 5000  # for standard errors


def register(commands: Any) -> None:
    parser = shared.command(commands, "fit", run)
    parser.add_argument("data", metavar="DATA", nargs="+", help=shared.DATA)
    shared.add_data(parser)
    shared.add_model(parser)
    shared.add_scheduler(parser)
    parser.add_argument(
        "--checkpoint", metavar="FILE", help="save progress here, and go on from it"
    )
    group = parser.add_argument_group("results")
    group.add_argument(
        "--cov-type",
        choices=("nonrobust", "HC0", "HC1", "HC3", "cluster"),
        help="of standard errors",
    )
    group.add_argument("--groups", metavar="COL", help="cluster the standard errors by this column")
    group.add_argument("--out", metavar="MODEL", help="save the model to this .npz file")
    group.add_argument("--report", metavar="HTML", help="write a page about the fit")
    group.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: shared.Options) -> None:
    """Fit a model, and print its coefficients and score."""
    shared.require_distinct(options.out, options.report, options.checkpoint, *options.data)
    shared.require_distinct(options.report, *options.data)
    if options.groups and options.groups not in (options.categorical or ()):
        options.keep = [*(options.keep or ()), options.groups]
    with shared.configured(options):
        model = shared.make_model(options)
        train, test = shared.split(shared.open_data(options), options)
        model.fit(train, checkpoint=options.checkpoint)
        shared.say_dropped(train)
        if options.out:
            model.save(options.out)
        summary, scored = _summary(model, train, options), train if test is None else test
        if (
            test is None
            and summary is not None
            and summary.use_t
            and model.fit_intercept
            and math.isfinite(summary.r2)
        ):
            scores = {"r2": summary.r2, "rmse": (2 * model.history_["loss"][-1]) ** 0.5}  # no pass
        else:
            scores = shared.evaluate(model, scored, "error" if test is None else "reference")
        if options.report:
            model.report(scored, options.report, summary=summary)
    if options.json:
        print(json.dumps(_as_json(model, summary, scores)))
    else:
        print(summary or model)
        print(f"\nOn the {'training' if test is None else 'held-out'} rows: {scores_line(scores)}")


def _summary(model: Any, train: Any, options: shared.Options) -> Any:
    """Unasked, only where it is valid and cheap."""
    if options.cov_type or options.groups:
        return model.summary(train, cov_type=options.cov_type or "cluster", groups=options.groups)
    if model.coef_.size > _MOST_TERMS_UNASKED or not model.converged_:
        return None
    try:
        return model.summary(train if model.solver_ in ("newton", "lbfgs") else None)
    except ValueError:
        return None


def _as_json(model: Any, summary: Any, scores: dict[str, float]) -> dict[str, Any]:
    coef = model.coef_.reshape(-1, model.coef_.shape[-1])
    one = len(coef) == 1
    result = {
        "coef": dict(zip(model.term_names_, (coef[0] if one else coef.T).tolist(), strict=True)),
        "intercept": model.intercept_.item() if one else model.intercept_.tolist(),
        "n_samples": model.n_samples_,
        "score": next(iter(scores.values())),
        "scores": scores,
        "solver": model.solver_,
        "n_iter": model.n_iter_,
        "n_passes": model.n_passes_,
        "converged": model.converged_,
    }
    result |= {n[:-1]: getattr(model, n) for n in ("alpha_", "l1_ratio_") if hasattr(model, n)}
    if hasattr(model, "classes_"):
        result["classes"] = model.classes_.tolist()
    if summary is not None:
        errors = (None if math.isnan(error) else error for error in summary.stderr.tolist())
        result["stderr"] = dict(zip(summary.names, errors, strict=True))
    return result

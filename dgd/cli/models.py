"""`dgd fit`, `predict` and `score`."""

import math
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import dgd
from dgd import thresholds
from dgd.cli import options
from dgd.cli.options import add, command, flag, say, show_json
from dgd.display import Panel, number, score_name

if TYPE_CHECKING:
    from dgd.estimators.base import LinearModel
    from dgd.inference.summary import Summary

_COV_TYPES = "nonrobust", "HC0", "HC1", "HC3", "cluster"


def register(commands: Any) -> None:
    parser = command(commands, fit)
    add(parser, "data DATA", options.DATA, nargs="+")
    options.add_data(parser)
    options.add_model(parser)
    options.add_scheduler(parser)
    add(parser, "--checkpoint FILE", "save progress here, and go on from it")
    group = parser.add_argument_group("results")
    add(group, "--cov-type", "of standard errors", choices=_COV_TYPES)
    add(group, "--groups COL", "cluster the standard errors, or keep folds whole, by this column")
    add(group, "--cluster A,B", "cluster the errors in up to three ways", type=options.names)
    flag(group, "--frequency-weights", "for standard errors, a row stands for --weight rows")
    add(group, "--scale", "estimate a Poisson model's dispersion", choices=["X2"])
    add(group, "--out MODEL", "save the model to this .npz file")

    predicting, scoring = command(commands, predict), command(commands, score)
    for parser, more in (predicting, ["nan"]), (scoring, []):
        add(parser, "model MODEL", "a saved model")
        add(parser, "data DATA", options.DATA, nargs="+")
        choices = "error", "reference", *more
        add(parser, "--unknown", "what a new level does; default: as saved", choices=choices)
        options.add_data(parser, for_model=True)
        options.add_scheduler(parser)
    add(predicting, "--out FILE", ".csv, .parquet, .zarr, or a folder/ for parts", required=True)
    add(scoring, "--by COL", "also score each value of this column")
    add(scoring, "--calibration N", "also compare means in N bins", type=int, nargs="?", const=10)
    for results in group, scoring:
        add(results, "--report HTML", "write a page about the results")
        flag(results, "--json", "print one JSON object")


def fit(args: Namespace) -> None:
    """Fit a model, and print its coefficients and score."""
    _require_distinct(args.out, args.report, args.checkpoint, *args.data)
    _require_distinct(args.report, args.coef_init, *args.data)
    options.require_writable(args.out, args.report)
    if args.cluster and args.groups:
        raise ValueError("Give --cluster or --groups, not both.")
    options.keep_groups(args, args.cluster or ())
    with options.configured(args):
        model, start = options.make_model(args), options.load_start(args)
        train, test = options.open_split(args)
        folds: dict[str, Any] = {}
        if hasattr(model, "cv"):  # which has folds, and no standard errors
            folds["groups"], args.groups = args.groups, None
        if args.by is None:
            model.fit(train, coef_init=start, checkpoint=args.checkpoint, **folds)
        else:
            model.fit(train)
        options.say_dropped(train, model)
        if args.out:
            model.save(args.out)
        summary = _summary(model, train, args) if args.by is None else None
        if test is not None:
            scores = _evaluate(model, test, "reference")
        elif summary and summary.f_df[0] and model.fit_intercept and math.isfinite(summary.r2):
            scores = {"r2": summary.r2, "rmse": (2 * model.history_["loss"][-1]) ** 0.5}  # no pass
        else:
            scores = model.evaluate(train, unknown="error")
        if args.report:
            model.report(train if test is None else test, args.report, summary=summary)
    if args.json:
        show_json(
            _as_json(model, summary, scores) if args.by is None else _groups_json(model, scores)
        )
    else:
        print(summary or model)
        print(f"\nOn the {'training' if test is None else 'held-out'} rows: {_scores_line(scores)}")


def predict(args: Namespace) -> None:
    """Write a prediction for each row."""
    _require_distinct(args.out, args.model)
    model = dgd.load(args.model)
    with options.configured(args):
        data = options.open_data(args, like=model.schema.changed(n_targets=0, target_names=None))
        counts = model.write_predictions(data, args.out, keep=args.keep or [], unknown=args.unknown)
        options.say_dropped(data, model, y=False)
    say(f"dgd: wrote {counts.n_rows:,} rows to {args.out}.")
    empty = "their prediction is empty"
    if counts.n_missing:
        say(f"dgd: {counts.n_missing:,} have a missing feature, so {empty}.")
    if counts.n_unseen:
        effect = empty if (args.unknown or model.unknown) == "nan" else "it counts as the reference"
        say(f"dgd: {counts.n_unseen:,} have an unseen {_level(model)}, so {effect}.")


def score(args: Namespace) -> None:
    """Print how well a model does on some rows."""
    _require_distinct(args.report, args.model, *args.data)
    options.require_writable(args.report)
    if _is_per_group(model := dgd.load(args.model)):
        options.refuse_by_group(args, "calibration report")
    with options.configured(args):
        data = options.open_data(args, like=model)
        scores = _evaluate(model, data, args.unknown)
        tables, asked = {}, {"by": args.by, "unknown": args.unknown}
        if args.by is not None:
            tables["groups"] = model.evaluate(data, **asked)
        if args.calibration is not None:
            tables["calibration"] = model.calibration(data, bins=args.calibration, **asked)
        options.say_dropped(data, model)
        if args.report:
            model.report(data, args.report)
    if args.json:
        records = {name: _records(frame, bool(args.by)) for name, frame in tables.items()}
        show_json({"score": next(iter(scores.values())), **scores, **records})
    else:
        print(_scores_line(scores), *map(_table, tables.values()), sep="\n")


def _require_distinct(output: str | None, *others: str | None) -> None:
    """Refuse an output that is also another of the paths, before any work is done."""
    if output and Path(output).resolve() in (Path(path).resolve() for path in others if path):
        raise ValueError(f"{output} is also an input or another output. Write to another path.")


def _evaluate(
    model: "LinearModel", data: "dgd.Dataset", unknown: Literal["reference"] | None
) -> dict[str, float]:
    scores = model.evaluate(data, unknown=unknown)
    if (unknown or model.unknown) == "reference" and (unseen := model.count_unseen(data)):
        level = _level(model)
        say(f"dgd: {unseen:,} scored rows have an unseen {level}, which counts as the reference.")
    if model.fitted_model().separated and any(map(math.isinf, scores.values())):
        say(
            "dgd: some scored rows contradict the limit of a separated level, so the loss is "
            "infinite. A penalty (--set alpha=...) keeps every prediction off its limit."
        )
    return scores


def _level(model: object) -> str:
    return "group or level" if _is_per_group(model) else "level"


def _is_per_group(model: object) -> bool:
    return hasattr(model, "by")  # its class would import the solvers


def _scores_line(scores: dict[str, float]) -> str:
    return ", ".join(f"{score_name(name)} {_shown(name, v)}" for name, v in scores.items())


def _shown(name: str, value: float) -> str:
    """Return a count in full, an area to the four decimals that are known, or four digits."""
    if name in ("roc_auc", "average_precision"):
        return f"{value:.4f}"
    return f"{value:,}" if isinstance(value, int) else number(value)


def _table(frame: Any) -> str:
    labels = frame.index.astype(object).fillna("(missing)")
    rows = [
        [str(label), *(_shown(name, value) for name, value in row.items())]
        for label, row in zip(labels, frame.to_dict("records"), strict=True)
    ]
    return Panel("", {}, [frame.index.name, *map(score_name, frame)], rows).text()[1:]


def _records(frame: Any, grouped: bool) -> list[dict[str, Any]]:
    labels = frame.index.astype(object).where(frame.index.notna(), None)
    rows = zip(labels, frame.to_dict("records"), strict=True)
    return [{"group" if grouped else "bin": label, **row} for label, row in rows]


def _summary(model: "LinearModel", train: "dgd.Dataset", args: Namespace) -> "Summary | None":
    """Return the summary that was asked for, or else the plain one if it is valid and cheap."""
    if args.cov_type or args.groups or args.cluster or args.frequency_weights or args.scale:
        return model.summary(
            train,
            cov_type=args.cov_type,
            groups=args.cluster or args.groups,
            weights="frequency" if args.frequency_weights else "precision",
            scale=args.scale,
        )
    if model.coef_.size > thresholds.UNASKED_SUMMARY_TERMS or not model.converged_:
        return None
    try:
        return model.summary(
            train if model.solver_ in ("newton", "lbfgs", "interior-point") else None
        )
    except ValueError:
        return None


def _groups_json(model: "dgd.PerGroup", scores: dict[str, float]) -> dict[str, Any]:
    return {
        "by": model.by,
        "coef": model.to_frame().to_dict("records"),
        "too_small": model.groups_[model.too_small_].tolist(),
        "n_samples": model.n_samples_,
        "score": next(iter(scores.values())),
        "scores": scores,
        "n_passes": model.n_passes_,
    }


def _as_json(
    model: "LinearModel", summary: "Summary | None", scores: dict[str, float]
) -> dict[str, Any]:
    import numpy as np

    from dgd.fitting.describe import strength

    fitted, separated = model.fitted_model(), model.separated_
    by_term = fitted.specification.by_term
    kind: dict[str, Any] = {"standardize": fitted.penalty.standardize, "positive": by_term.positive}
    kind |= {name: own for name in ("factors", "bounds") if (own := getattr(by_term, name))}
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
        "penalty": strength(fitted) | kind if fitted.penalty else None,
        "separated": {
            name: {"n_rows": count, "limit": separated.limits[name]}
            for name, count in separated.items()
        },
        "n_set_aside": separated.n_rows,
    }
    if effects := fitted.design.effects:
        result["absorbed"] = dict(zip(model.fixed_effects_, effects.sizes, strict=True))
        result |= {"n_singletons": effects.n_singletons, "n_separated": effects.n_separated}
    result |= {
        n[:-1]: np.asarray(getattr(model, n)).tolist()
        for n in ("alpha_", "l1_ratio_", "scale_")
        if hasattr(model, n)
    }
    if hasattr(model, "classes_"):
        result["classes"] = model.classes_.tolist()
    if summary is not None:
        errors = (None if math.isnan(error) else error for error in summary.stderr.tolist())
        result["stderr"] = dict(zip(summary.names, errors, strict=True))
    return result

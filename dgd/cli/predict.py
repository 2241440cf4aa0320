"""`dgd predict` and `dgd score`."""

import json
from typing import Any

import dgd
from dgd.cli import options as shared
from dgd.cli.text import scores_line


def register(commands: Any) -> None:
    for run, choices in (predict, ("error", "reference", "nan")), (score, ("error", "reference")):
        parser = shared.command(commands, run.__name__, run)
        parser.add_argument("model", metavar="MODEL", help="a saved model")
        parser.add_argument("data", metavar="DATA", nargs="+", help=shared.DATA)
        parser.add_argument(
            "--unknown", choices=choices, default="error", help="what a level that is new does"
        )
        shared.add_data(parser, for_model=True)
        shared.add_scheduler(parser)
        if run is predict:
            parser.add_argument(
                "--out", metavar="FILE", required=True, help=".csv, .parquet or .zarr"
            )
        else:
            parser.add_argument("--report", metavar="HTML", help="write a page about the results")
            parser.add_argument("--json", action="store_true", help="print one JSON object")


def predict(options: shared.Options) -> None:
    """Write a prediction for each row."""
    shared.require_distinct(options.out, options.model)
    model = dgd.load(options.model)
    with shared.configured(options):
        data = shared.open_data(options, like=model.schema.changed(n_targets=0, target_names=None))
        keep = options.keep or []
        counts = model.write_predictions(data, options.out, keep=keep, unknown=options.unknown)
        shared.say_dropped(data)
    shared.say(f"dgd: wrote {counts.n_rows:,} rows to {options.out}.")
    if counts.n_missing:
        shared.say(
            f"dgd: {counts.n_missing:,} have a missing feature, so their prediction is empty."
        )
    if counts.n_unseen:
        effect = (
            "their prediction is empty"
            if options.unknown == "nan"
            else "it counts as the reference"
        )
        shared.say(f"dgd: {counts.n_unseen:,} have an unseen level, so {effect}.")


def score(options: shared.Options) -> None:
    """Print how well a model does on some rows."""
    shared.require_distinct(options.report, options.model, *options.data)
    model = dgd.load(options.model)
    with shared.configured(options):
        data = shared.open_data(options, like=model)
        scores = shared.evaluate(model, data, options.unknown)
        shared.say_dropped(data)
        if options.report:
            model.report(data, options.report)
    print(
        json.dumps({"score": next(iter(scores.values())), **scores})
        if options.json
        else scores_line(scores)
    )

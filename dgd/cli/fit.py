"""`dgd fit`."""

import json
from typing import Any

from dgd.cli import options as shared
from dgd.cli.text import describe


def register(commands: Any) -> None:
    parser = shared.command(commands, "fit", run)
    parser.add_argument("data", metavar="DATA", help="a zarr group")
    shared.add_data(parser)
    shared.add_model(parser)
    shared.add_scheduler(parser)
    parser.add_argument(
        "--checkpoint", metavar="FILE", help="save progress here, and go on from it"
    )
    parser.add_argument("--out", metavar="MODEL", help="save the model to this .npz file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: shared.Options) -> None:
    """Fit a model, and print its coefficients and score."""
    with shared.configured(options):
        model = shared.make_model(options)
        train, test = shared.split(shared.open_data(options), options)
        model.fit(train, checkpoint=options.checkpoint)
        if options.out:
            model.save(options.out)
        score = model.score(train if test is None else test)
    if options.json:
        print(json.dumps(_as_json(model, score)))
    else:
        print(describe(model))
        print(f"R² on the {'training' if test is None else 'held-out'} rows: {score:.10g}")


def _as_json(model: Any, score: float) -> dict[str, Any]:
    return {
        "coef": dict(zip(model.term_names_, model.coef_.T.tolist(), strict=True)),
        "intercept": model.intercept_.tolist(),
        "n_samples": model.n_samples_,
        "score": score,
        "solver": model.solver_,
        "n_iter": model.n_iter_,
        "n_passes": model.n_passes_,
        "converged": model.converged_,
    }

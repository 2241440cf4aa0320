"""`dgd demo`."""

import tempfile
import time
from pathlib import Path
from typing import Any

import dgd
from dgd.cli import options as shared

_FEATURES = 50
_MEMORY_MB = 64
_SOLVERS = "normal", "gd", "minibatch", "sgd"


def register(commands: Any) -> None:
    parser = shared.command(commands, "demo", run)
    parser.add_argument("--rows", metavar="N", type=shared.count, default=1_000_000)


def run(options: shared.Options) -> None:
    """Fit data larger than the memory budget on two workers, with each solver."""
    import dask
    from distributed import Client

    truth = dgd.make_regression(options.rows, _FEATURES, noise=1, features="correlated")
    megabytes = options.rows * (_FEATURES + 1) * 8 / 1e6
    with (
        tempfile.TemporaryDirectory(prefix="dgd-demo-") as folder,
        dask.config.set({"dgd.memory": f"{_MEMORY_MB}MB", "temporary-directory": folder}),
    ):
        shared.say(
            f"Writing {options.rows:,} rows × {_FEATURES} correlated features: {megabytes:,.0f} MB."
        )
        data = truth.to_zarr(Path(folder) / "demo.zarr")
        shared.say(
            f"Starting two workers on 127.0.0.1, with a memory budget of {_MEMORY_MB} MB each."
        )
        with dgd.local_cluster(2, threads_per_worker=1) as cluster, Client(cluster):
            shared.say("Compiling the kernels. They are kept for later runs.")
            for solver in _SOLVERS:
                dgd.LinearRegression(solver=solver, max_iter=1, tol=0).fit(data)
            print(f"\n{'solver':<10} {'passes':>6} {'seconds':>8}  distance from the truth")
            for solver in _SOLVERS:
                started = time.perf_counter()
                model = dgd.LinearRegression(solver=solver).fit(data)
                seconds = time.perf_counter() - started
                distance = abs(model.coef_ - truth.coef).max()
                print(f"{solver:<10} {model.n_passes_:>6} {seconds:>8.2f}  {distance:.5f}")
    shared.say(
        "\nThe distance is the largest error in a coefficient; the noise in y accounts for it."
    )
    shared.say("The data and the workers are gone.")

"""`dgd demo`."""

import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import dgd
from dgd.cli.options import add, command, count, say
from dgd.display import number

_FEATURES = 50
_MEMORY_MB = 64
_SOLVERS = "normal", "gd", "minibatch", "sgd"


def register(commands: Any) -> None:
    add(command(commands, demo), "--rows N", type=count, default=1_000_000)


def demo(args: Namespace) -> None:
    """Fit data larger than the memory budget on two workers, with each solver."""
    import dask
    from distributed import Client

    truth = dgd.make_regression(args.rows, _FEATURES, noise=1, features="correlated")
    megabytes = args.rows * (_FEATURES + 1) * 8 / 1e6
    with (
        tempfile.TemporaryDirectory(prefix="dgd-demo-") as folder,
        dask.config.set({"dgd.memory": f"{_MEMORY_MB}MB", "temporary-directory": folder}),
    ):
        say(f"Writing {args.rows:,} rows × {_FEATURES} correlated features: {megabytes:,.0f} MB.")
        data = truth.to_zarr(Path(folder) / "demo.zarr")
        say(f"Starting two workers on 127.0.0.1, with a memory budget of {_MEMORY_MB} MB each.")
        with dgd.local_cluster(2, threads_per_worker=1) as cluster, Client(cluster):
            say("Compiling the kernels. They are kept for later runs.")
            for solver in _SOLVERS:
                dgd.LinearRegression(solver=solver, max_iter=1, tol=0).fit(data)
            print(f"\n{'solver':<10} {'passes':>6} {'seconds':>8}  distance from the truth")
            for solver in _SOLVERS:
                started = time.perf_counter()
                model = dgd.LinearRegression(solver=solver).fit(data)
                seconds = time.perf_counter() - started
                distance = abs(model.coef_ - truth.coef).max()
                print(f"{solver:<10} {model.n_passes_:>6} {seconds:>8.2f}  {number(distance)}")
    say("\nThe distance is the largest error in a coefficient; the noise in y accounts for it.")
    say("The data and the workers are gone.")

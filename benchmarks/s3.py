"""Fits from an S3 server on loopback. Needs SeaweedFS's `weed` on the PATH."""

from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import fsspec
import numpy as np

import dgd
from benchmarks.harness import compare, comparison_heading, row, timed
from benchmarks.processes import LOOPBACK, free_port, s3_server


def seaweed(folder):
    port = free_port()
    command = ["weed", "server", "-s3", f"-dir={folder}", f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}"]
    command += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-master.telemetry=false"]
    return s3_server(command, port)


def run(folder, only):
    with seaweed(folder) as options, dask.config.set({"dgd.progress": False}):
        truth = dgd.make_regression(2_000_000, 100, noise=1)
        data = truth.to_zarr("s3://test/d", storage_options=options)
        X, y = (da.from_zarr(f"s3://test/d/{name}", storage_options=options) for name in "Xy")
        ours = timed(lambda: dgd.LinearRegression(fit_intercept=False).fit(data).coef_)
        peer = timed(lambda: np.linalg.solve(*da.compute(X.T @ X, X.T @ y)))
        comparison_heading()
        compare("exact fit from S3", "dask.array", peer, ours)
        files = fsspec.filesystem("s3", **options)
        with ThreadPoolExecutor(4) as pool:
            names = files.find("test/d")
            seconds, _ = timed(lambda: sum(pool.map(lambda name: len(files.cat_file(name)), names)))
        row(
            "",
            "the download alone",
            f"{seconds:.3g}",
            f"{ours[0]:.3g}",
            f"{seconds / ours[0]:.1f}×",
            "",
        )

"""Each piece of work on one shape of data, done by dgd and by its peers."""

import warnings
from functools import cached_property, partial

import dask.array as da
import numpy as np
import zarr
from sklearn.linear_model import SGDRegressor
from threadpoolctl import threadpool_limits

import dgd
from benchmarks.harness import cluster, compare, fastest, row, timed

PASSES = 10


class Workloads:
    def __init__(self, folder, n, p, dtype="f8", targets=True):
        self.folder, self.p, self.with_targets = folder, p, targets
        X, y = dgd.make_regression(n, p, noise=1, random_state=0).to_dask()
        self.X, self.y = X.astype(dtype).compute(), y.compute()
        self.chunk_rows = 32_000_000 // (p * self.X.itemsize)
        self.rate = 1 / p
        self.tolerance = 1e-7 if dtype == "f8" else 5e-2  # the peers sum float32 in float32

    def cases(self):
        return [
            self.gradient,
            self.gradient_zstd,
            self.gradient_cluster,
            self.gradient_in_memory,
            self.exact,
            self.descent,
            self.sgd_epoch,
        ]

    def gradient(self, work="gradient pass, streamed", stores=None, target=6):
        ours, theirs = stores or self._raw
        theta = self._theta_before_last_step

        def peer(chunks):
            X, y = self._dask_arrays(theirs, chunks)
            return (X.T @ (X @ theta.astype(X.dtype) - y)).compute()

        self._compare_gradient(work, "dask.array", self._best_set_up(peer), ours, target)

    def gradient_zstd(self):
        self.gradient("gradient pass, zstd", self._write("zstd", self.X, compress=True), 3)

    def gradient_cluster(self):
        stores = self._raw
        with cluster():
            self.gradient("gradient pass, two workers", stores, 8)

    def gradient_in_memory(self):
        X = self.X
        y, theta = self.y.astype(X.dtype), self._theta_before_last_step.astype(X.dtype)
        peer = timed(lambda: X.T @ (X @ theta - y))
        self._compare_gradient("gradient pass, in memory", "numpy", peer, dgd.Dataset(X, self.y), 2)

    def exact(self):
        from dask_ml.linear_model import LinearRegression
        from sklearnex.linear_model import IncrementalLinearRegression

        data, store = self._raw
        ours = timed(lambda: dgd.LinearRegression(solver="normal").fit(data).coef_)

        def incremental(chunks):
            model = IncrementalLinearRegression()
            for X, y in self._batches(store, chunks):
                model.partial_fit(X, y)
            return model.coef_

        def by_hand(chunks):
            X, y = self._dask_arrays(store, chunks)
            gram, cross, mean, y_mean = da.compute(X.T @ X, X.T @ y, X.mean(axis=0), y.mean())
            n = len(y)
            return np.linalg.solve(gram - n * np.outer(mean, mean), cross - n * mean * y_mean)

        def dask_ml():
            # One Newton step solves least squares. Its other solvers are slower or stop short.
            model = LinearRegression(solver="newton", max_iter=1, C=1e30)
            return model.fit(*self._dask_arrays(store, 2)).coef_

        for name, peer, target in [
            ("scikit-learn-intelex", fastest(partial(incremental, c) for c in (1, 4)), 3),
            ("dask.array", self._best_set_up(by_hand), 4),
            ("dask-ml", timed(dask_ml), 15),
        ]:
            compare("exact fit, streamed", name, peer, ours, self._target(target), self.tolerance)

    def descent(self):
        from dask_ml.linear_model import LinearRegression

        scales = np.logspace(-2, 3, self.p)
        truth = dgd.make_regression(len(self.X), self.p, features="correlated", random_state=1)
        X, y = da.compute(*truth.to_dask())
        data, store = self._write("correlated", ((X + 3) * scales).astype(self.X.dtype), y=y)
        exact = dgd.LinearRegression().fit(data).coef_
        seconds, model = timed(lambda: dgd.LinearRegression(solver="gd").fit(data))
        work = f'"gd" to 1e-6, correlated unscaled columns ({model.n_passes_} passes)'
        if (error := np.abs(model.coef_ / exact - 1).max()) >= 1e-6:
            return row(work, "", "", f"{seconds:.3g}", "", f"**missed**: off by {error:.0e}")

        def peer(solver, max_iter):
            with warnings.catch_warnings(action="ignore"):
                model = LinearRegression(solver=solver, max_iter=max_iter, C=1e30, tol=1e-12)
                return model.fit(*self._dask_arrays(store, 2)).coef_

        # After 5 iterations its gradient descent is already slower than its Newton step. Its
        # L-BFGS does not run with current scipy.
        attempts = [("newton", 1)] + [("gradient_descent", 5)] * self.with_targets
        outcomes = {solver: timed(partial(peer, solver, most)) for solver, most in attempts}
        arrived = {s: o for s, o in outcomes.items() if np.abs(o[1] / exact - 1).max() < 1e-6}
        if not arrived:
            return row(work, "dask-ml", "not reached", f"{seconds:.3g}", "", "")
        best = min(arrived, key=lambda solver: arrived[solver][0])
        ours = seconds, model.coef_
        return compare(work, f"dask-ml {best}", arrived[best], ours, self._target(5), 1e-6)

    def sgd_epoch(self):
        data, store = self._raw
        rate = 0.1 / self.p

        def peer():
            model = SGDRegressor(penalty=None, learning_rate="constant", eta0=rate, shuffle=False)
            for X, y in self._batches(store, 1):
                model.partial_fit(X, y)
            return model.coef_

        model = dgd.LinearRegression(
            solver="sgd", learning_rate=rate, max_iter=1, tol=0, shuffle=False
        )
        ours = timed(lambda: model.fit(data).coef_)
        target = self._target(4)
        compare("SGD epoch, streamed", "SGDRegressor", timed(peer), ours, target, self.tolerance)

    @cached_property
    def _raw(self):
        return self._write("raw", self.X)

    def _write(self, name, X, compress=False, y=None):
        """dgd's own store, with its checksums, and a plain one without them for the peers."""
        y = self.y if y is None else y
        ours = dgd.Dataset(X, y).to_zarr(
            self.folder / name, chunk_rows=self.chunk_rows, compress=compress, mode="w"
        )
        group = zarr.open_group(self.folder / f"{name}-plain", mode="w")
        for key, values in ("X", X), ("y", y.astype(X.dtype)):
            chunks = (self.chunk_rows, *values.shape[1:])
            group.create_array(
                key, data=values, chunks=chunks, compressors="auto" if compress else None
            )
        return ours, group

    def _dask_arrays(self, group, chunks):
        rows = chunks * self.chunk_rows
        return da.from_zarr(group["X"], chunks=(rows, -1)), da.from_zarr(group["y"], chunks=rows)

    def _batches(self, group, chunks):
        X, y, rows = group["X"], group["y"], chunks * self.chunk_rows
        return ((X[at : at + rows], y[at : at + rows]) for at in range(0, len(self.y), rows))

    def _best_set_up(self, peer):
        with threadpool_limits(1):  # dask's threads fill the cores
            return fastest(partial(peer, chunks) for chunks in (1, 4))

    def _steps(self, data, count):
        settings = {"learning_rate": self.rate, "fit_intercept": False, "tol": 0}
        return dgd.LinearRegression(max_iter=count, **settings).fit(data)

    @cached_property
    def _theta_before_last_step(self):
        return self._steps(dgd.Dataset(self.X, self.y), 1).coef_

    def _compare_gradient(self, work, peer_name, peer, data, target):
        """dgd's time is that of a whole fit, divided by its passes."""
        seconds, model = timed(partial(self._steps, data, PASSES - 1))
        step = self._theta_before_last_step - self._steps(data, 2).coef_
        ours = seconds / model.n_passes_, step * len(self.y) / self.rate
        compare(work, peer_name, peer, ours, self._target(target), self.tolerance)

    def _target(self, ratio):
        return ratio if self.with_targets else None

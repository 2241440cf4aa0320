"""The plan picks solvers by a table, and fits stay within the memory that it predicts."""

import tracemalloc

import dask
import numpy as np
import pytest

import dgd
from dgd.rows.grid import Grid
from dgd.rows.schema import Schema
from dgd.rows.source import Layout
from dgd.solvers import solve
from dgd.solvers.plan import Method, Shape, plan, streams

GB = 10**9


def dense(n, p, memory=GB):
    blocks = Grid.even(n, 2**20 // p + 1)
    return Shape(Schema(p, n_targets=1), Layout(blocks, blocks), memory)


def coded(n, *levels, memory=GB):
    shape, k = dense(n, 10, memory), sum(levels)
    sizes = {"n_sparse": k, "row_entries": len(levels), "category_sizes": levels}
    return Shape(Schema(10 + k, n_targets=1, **sizes), shape.layout, memory)


def planned(model, shape):
    asked = model.specification()
    return plan(shape, asked.family, asked.penalty, asked.settings)


@pytest.mark.parametrize(
    ("model", "shape", "method", "solver"),
    [
        (dgd.Ridge(), dense(10**8, 100), Method.NORMAL, "normal"),
        (dgd.Ridge(), dense(10**6, 10_000), Method.CONJUGATE, "gd"),
        (dgd.Ridge(), dense(10**6, 10_000, 2 * GB), Method.NORMAL, "normal"),
        (dgd.Ridge(), dense(100, 50_000), Method.WIDE, "normal"),
        (dgd.Ridge(), dense(100, 200), Method.NORMAL, "normal"),
        (dgd.Ridge(), coded(10**7, 300, 50_000), Method.NORMAL, "normal"),
        (dgd.Ridge(), coded(10**6, 20_000, 50_000, memory=999 * GB), Method.CONJUGATE, "gd"),
        (dgd.Ridge(solver="sgd"), dense(1000, 5), Method.CONJUGATE, "sgd"),
        (dgd.Ridge(learning_rate=0.1), dense(1000, 5), Method.TEXTBOOK, "gd"),
        (dgd.Lasso(), dense(100, 300), Method.NORMAL, "normal"),
        (dgd.Lasso(), coded(10**7, 300, 50_000), Method.QUASI_NEWTON, "lbfgs"),
        (dgd.LogisticRegression(), dense(10_000, 20), Method.NEWTON, "newton"),
        (dgd.LogisticRegression(), dense(10**7, 20), Method.QUASI_NEWTON, "lbfgs"),
        (dgd.LogisticRegression(l1_ratio=1), dense(10**7, 20), Method.NEWTON, "newton"),
        (dgd.PoissonRegressor(), coded(10**7, 50, 50_000), Method.NEWTON, "newton"),
        (dgd.PoissonRegressor(batch_size=9), dense(1000, 5), Method.QUASI_NEWTON, "minibatch"),
    ],
)
def test_the_choice_of_solver(model, shape, method, solver):
    chosen = planned(model, shape)
    assert (chosen.method, chosen.settings.solver) == (method, solver)
    assert chosen.nbytes <= shape.memory


def test_the_choices_within_a_solver():
    textbook, logistic = dgd.Ridge(learning_rate=0.1), dgd.LogisticRegression()
    assert planned(textbook, dense(1000, 5)).resident
    assert not planned(textbook, dense(10**6, 5)).resident
    assert len(planned(logistic, dense(10**7, 20)).head) == pytest.approx(10**7 / 16, rel=0.1)
    assert planned(logistic, dense(10**5, 1000)).head is None
    assert planned(logistic, dense(10**4, 1000)).defers_correlations
    assert len(planned(dgd.Ridge(batch_size=10**5), dense(10**6, 50)).batches) == 10
    assert planned(dgd.Ridge(batch_size=100), dense(10**6, 50)).batches is None


def test_a_direct_solve_that_was_asked_for_and_does_not_fit_is_refused():
    with pytest.raises(dgd.DataError, match=r"needs 1\.6 GB .* dgd\.memory is 1 GB"):
        planned(dgd.Ridge(solver="normal"), dense(10**6, 10_000))


@pytest.mark.parametrize(
    ("model", "p", "size", "expected"),
    [
        (dgd.Lasso(), 100, GB, True),
        (dgd.Lasso(), 100, 1000, False),
        (dgd.Lasso(), 2000, GB, False),
        (dgd.Ridge(solver="gd"), 100, GB, False),
        (dgd.LogisticRegression(), 100, GB, False),
    ],
)
def test_files_are_streamed_if_one_pass_will_do(model, p, size, expected):
    asked = model.specification()
    assert (
        streams(Schema(p, n_targets=1), size, GB, asked.family, asked.settings.solver) is expected
    )


@pytest.mark.parametrize(
    ("model", "n", "p", "levels"),
    [
        (dgd.Ridge(), 4000, 1000, ()),
        (dgd.Lasso(alpha=0.1), 4000, 800, ()),
        (dgd.Ridge(), 200, 10_000, ()),
        (dgd.Ridge(), 60_000, 2, (300, 3000)),
        (dgd.Ridge(solver="gd"), 6000, 600, ()),
        (dgd.LogisticRegression(solver="newton"), 2000, 1000, ()),
        (dgd.LogisticRegression(solver="lbfgs"), 200_000, 2, (20_000, 30_000)),
    ],
    ids=str,
)
def test_peak_memory_stays_within_the_plan(model, n, p, levels, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(n, p)), *(rng.integers(0, k, n) for k in levels)])
    X[:, :p] += X[:, :1]
    y = X[:, 0] + 5 * rng.normal(size=n) > 0
    data, plans = dgd.Dataset(X, y, categorical=range(p, p + len(levels)) or None), []

    def noted(*arguments):
        plans.append(plan(*arguments))
        tracemalloc.reset_peak()
        before.append(tracemalloc.get_traced_memory()[0])
        return plans[-1]

    before = []
    monkeypatch.setattr(solve, "plan", noted)
    with dask.config.set({"scheduler": "sync", "dgd.cache": False}):
        model.fit(data)  # compiles, and finds the prediction
        with dask.config.set({"dgd.memory": plans[0].nbytes}):
            tracemalloc.start()
            try:
                model.fit(data)
                peak = tracemalloc.get_traced_memory()[1] - before[-1]
            finally:
                tracemalloc.stop()
    assert plans[-1].method is plans[0].method
    tiles = 3 * 2**21
    assert peak <= plans[0].nbytes + tiles

"""A fit that is stopped anywhere goes on from its checkpoint to the same bits."""

import itertools
import subprocess
import sys
from contextlib import suppress

import dask
import numpy as np
import pandas as pd
import pytest
from cases import SOLVERS, nist, noisy
from sklearn.base import clone
from sklearn.model_selection import KFold, PredefinedSplit

import dgd
from benchmarks.processes import until
from dgd.engine.assignment import Assignment
from dgd.fitting.identity import Identity

X, Y = noisy(600, 4)
FIXED = {"learning_rate": 0.01, "tol": 0, "max_iter": 4}
SETTINGS = [
    *({"solver": solver} for solver in SOLVERS),
    *({"solver": solver, **FIXED} for solver in SOLVERS[1:]),
    {"batch_size": 7, **FIXED},
]


@pytest.fixture
def tasks(monkeypatch, small_blocks):
    """Counts the rows that tasks read, and interrupts the fit once `stop_at` have been."""

    class Tasks:
        rows, stop_at = 0, np.inf

    def run(assignment, *values):
        Tasks.rows += sum(map(len, assignment.spans))
        if Tasks.rows > Tasks.stop_at:
            raise KeyboardInterrupt
        return real(assignment, *values)

    real = Assignment.run
    monkeypatch.setattr(Assignment, "run", run)
    monkeypatch.setattr("dgd.engine.dispatch.Pace.segment_rows", lambda *_, **__: 64)
    with dask.config.set(scheduler="sync"):
        yield Tasks


def outcome(model):
    return model.coef_.tolist(), model.intercept_, model.n_passes_, model.history_["loss"].tolist()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_stopping_again_and_again_inside_passes(tasks, tmp_path, settings):
    model = dgd.LinearRegression(**settings, random_state=0)
    expected, needed = outcome(model.fit(X, Y)), tasks.rows
    for stops in itertools.count():
        assert stops < needed / 150
        tasks.rows, tasks.stop_at = 0, 250  # less than half a pass
        try:
            model.fit(X, Y, checkpoint=tmp_path / "c")
            break
        except KeyboardInterrupt:
            continue
    assert stops >= 2
    assert outcome(model) == expected
    tasks.rows = 0
    assert outcome(model.fit(X, Y, checkpoint=tmp_path / "c")) == expected
    assert tasks.rows == 0


@pytest.mark.parametrize(
    "model",
    [
        dgd.Ridge(solver="gd"),
        dgd.LassoCV(alphas=3),
        dgd.RidgeCV(),
        dgd.PoissonRegressor(alpha=0),
        dgd.LogisticRegression(l1_ratio=0.5, class_weight="balanced"),
        *(dgd.LogisticRegression(solver=s, alpha=0, random_state=0) for s in ("lbfgs", "sgd")),
    ],
    ids=repr,
)
@pytest.mark.parametrize("categorical", [None, [4]])
def test_every_model_resumes(tasks, tmp_path, model, categorical):
    data = dgd.Dataset(np.c_[X, np.arange(600) % 3], Y > 1, categorical=categorical)
    tasks.rows = 0
    expected, needed = outcome(model.fit(data)), tasks.rows
    for stops in itertools.count():
        assert stops < needed / 100
        tasks.rows, tasks.stop_at = 0, 350
        with suppress(KeyboardInterrupt):
            assert outcome(model.fit(data, checkpoint=tmp_path / "c")) == expected
            break
    assert stops >= 1


def test_absorbed_effects_resume_from_the_last_step(tasks, tmp_path):
    data = dgd.Dataset(np.c_[X, np.arange(600) % 7, np.arange(600) // 20], Y > 1)
    model = dgd.PoissonRegressor(formula="y ~ x0 + x1 | x4 + x5")
    tasks.rows = 0
    expected, needed = outcome(model.fit(data)), tasks.rows
    tasks.rows, tasks.stop_at = 0, needed - 1500
    with pytest.raises(KeyboardInterrupt):
        model.fit(data, checkpoint=tmp_path / "c")
    tasks.rows, tasks.stop_at = 0, np.inf
    assert outcome(model.fit(data, checkpoint=tmp_path / "c")) == expected
    assert tasks.rows < needed - 600


@pytest.mark.parametrize("model", [dgd.Ridge(solver="gd"), dgd.PoissonRegressor(solver="lbfgs")])
def test_deferred_correlations_resume(tasks, tmp_path, monkeypatch, model):
    monkeypatch.setattr("dgd.solvers.plan.Shape.correlations_are_expensive", True)
    monkeypatch.setattr("dgd.solvers.descent.conjugate._TRIAL", 1)
    monkeypatch.setattr("dgd.solvers.descent.conjugate._BRISK", 0)
    monkeypatch.setattr("dgd.solvers.descent.quasi_newton._PATIENCE", 1)
    expected, finished = outcome(model.fit(X, Y > 1)), None
    while finished is None:
        tasks.rows, tasks.stop_at = 0, 350
        with suppress(KeyboardInterrupt):
            finished = outcome(model.fit(X, Y > 1, checkpoint=tmp_path / "c"))
    assert finished == expected


@pytest.mark.parametrize(
    "model",
    [
        dgd.Ridge(solver="gd"),
        dgd.LinearRegression(solver="sgd", random_state=0, **FIXED),
        dgd.PoissonRegressor(solver="lbfgs", alpha=0.01),
        dgd.LogisticRegression(solver="newton"),
        dgd.LassoCV(alphas=3),
    ],
    ids=repr,
)
def test_other_code_goes_on_from_the_same_theta(tasks, tmp_path, monkeypatch, model):
    data = dgd.Dataset(np.c_[X + 100, np.arange(600) % 3] / 100, Y > 1)
    tasks.rows = 0
    expected, needed = clone(model).fit(data), tasks.rows
    for version, share in ("a", 0.6), ("b", 0.25), ("b", np.inf), ("c", np.inf):
        monkeypatch.setattr("dgd.fitting.checkpoint.code_digest", lambda version=version: version)
        tasks.rows, tasks.stop_at = 0, share * needed
        with suppress(KeyboardInterrupt):
            model.fit(data, checkpoint=tmp_path / "c")
        assert hasattr(model, "coef_") == (share == np.inf)
        if share == np.inf:
            np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-6, atol=1e-9)
            assert model.history_["loss"][0] == expected.history_["loss"][0]


def test_qr_and_refinement_passes_resume(tasks, tmp_path):
    X, y, _ = nist("Filip")
    expected, needed = outcome(dgd.LinearRegression().fit(X, y)), tasks.rows
    for stop_at in range(40, needed, 60):
        tasks.rows, tasks.stop_at = 0, stop_at
        with pytest.raises(KeyboardInterrupt):
            dgd.LinearRegression().fit(X, y, checkpoint=tmp_path / str(stop_at))
        tasks.stop_at = np.inf
        assert (
            outcome(dgd.LinearRegression().fit(X, y, checkpoint=tmp_path / str(stop_at)))
            == expected
        )


def test_a_drawn_seed_is_kept(tasks, tmp_path):
    tasks.stop_at = 1000
    with pytest.raises(KeyboardInterrupt):
        dgd.LinearRegression(solver="sgd", **FIXED).fit(X, Y, checkpoint=tmp_path / "a")
    tasks.stop_at = np.inf
    (tmp_path / "b").write_bytes((tmp_path / "a").read_bytes())
    model = dgd.LinearRegression(solver="sgd", **FIXED)
    first, second = (outcome(model.fit(X, Y, checkpoint=tmp_path / name)) for name in "ab")
    assert first == second


def test_other_data_or_parameters_are_refused(tmp_path):
    data, file = dgd.Dataset(X, Y).to_zarr(tmp_path / "d", chunk_rows=50), tmp_path / "c"
    model = dgd.LinearRegression(solver="gd").fit(data.filter(lambda X, y: y < 99), checkpoint=file)
    before = file.read_bytes()
    with pytest.raises(ValueError, match=r"tol=None, not 0\.1"):
        dgd.LinearRegression(solver="gd", tol=0.1).fit(data, checkpoint=file)
    for other in data, data.filter(lambda X, y: y < 98), dgd.Dataset(X, Y):
        with pytest.raises(dgd.DataError, match="other data"):
            model.fit(other, checkpoint=file)
    (tmp_path / "d/y/c.7").write_bytes((tmp_path / "d/y/c.8").read_bytes())
    with pytest.raises(dgd.DataError, match="other data"):
        model.fit(data.filter(lambda X, y: y < 99), checkpoint=file)
    assert file.read_bytes() == before


def test_a_file_that_is_no_checkpoint_is_not_overwritten(tmp_path):
    dgd.LinearRegression().fit(X, Y).save(tmp_path / "m")
    with pytest.raises(dgd.DataError, match="not a dgd checkpoint"):
        dgd.LinearRegression().fit(X, Y, checkpoint=tmp_path / "m")
    assert dgd.load(tmp_path / "m").n_samples_ == 600


@pytest.mark.slow
def test_a_killed_process(tmp_path):
    data = dgd.make_regression(2000, 5, random_state=0).to_zarr(tmp_path / "d")
    settings = {"learning_rate": 1e-5, "tol": 0, "max_iter": 500_000}
    command = [sys.executable, "-m", "dgd", "fit", tmp_path / "d", "--checkpoint", tmp_path / "c"]
    command += [f"--set={name}={value}" for name, value in settings.items()]
    with subprocess.Popen(command) as process:
        until(lambda: (tmp_path / "c").exists() and (tmp_path / "c").stat().st_size > 10_000)
        process.kill()
    model = dgd.LinearRegression(**settings)
    assert outcome(model.fit(data, checkpoint=tmp_path / "c")) == outcome(model.fit(data))


def slowing_at(update):
    return lambda t: 0.001 if t < update else 0.0005


@pytest.mark.parametrize(
    ("solver", "update", "stop_at"),
    [("gd", 3, np.inf), ("gd", 3, 250), ("sgd", 2399, np.inf), ("sgd", 100, 250)],
)
def test_a_schedule_is_compared_beyond_its_first_rates(tasks, tmp_path, solver, update, stop_at):
    model, file = dgd.LinearRegression(solver=solver, random_state=0, **FIXED), tmp_path / "c"
    tasks.stop_at = stop_at
    with suppress(KeyboardInterrupt):
        model.set_params(learning_rate=slowing_at(update)).fit(X, Y, checkpoint=file)
    tasks.stop_at = np.inf
    with pytest.raises(ValueError, match="another learning_rate"):
        model.set_params(learning_rate=slowing_at(update + 1)).fit(X, Y, checkpoint=file)
    table = list(map(slowing_at(update), range(3000)))
    model.set_params(learning_rate=table.__getitem__)
    assert outcome(model.fit(X, Y, checkpoint=file)) == outcome(model.fit(X, Y))


def test_late_rates_are_sampled_alike_however_often_a_fit_saves(monkeypatch):
    monkeypatch.setattr("dgd.fitting.identity._EVERY_RATE_BELOW", 64)
    monkeypatch.setattr("dgd.fitting.identity._RATES_PER_DOUBLING", 16)
    first, same, other = (
        Identity({"learning_rate": schedule}, None, 1)
        for schedule in (lambda t: t, lambda t: t, lambda t: min(t, 9 * 10**8))
    )
    *_, recorded = map(first.recorded, [0, 5, 100, 12_345, 10**9])
    assert same.difference(recorded) is None
    assert "another learning_rate" in other.difference(recorded)


def middle(value):
    """Return more numbers than numpy or pandas print, with `value` among those left out."""
    return np.where(np.arange(1200) == 601, value, np.arange(1200) % 2)


def splits(value):
    return PredefinedSplit(middle(value)).split()


@pytest.mark.parametrize(
    ("kind", "name", "first", "same", "other"),
    [
        (dgd.RidgeCV, "cv", *(PredefinedSplit(middle(value)) for value in (0, 0, 1))),
        (dgd.RidgeCV, "cv", list(splits(0)), splits(0), list(splits(1))),
        (
            dgd.RidgeCV,
            "cv",
            *(KFold(2, shuffle=True, random_state=np.random.RandomState(s)) for s in (0, 0, 1)),
        ),
        (dgd.RidgeCV, "alphas", pd.Series([1, 2.0]), [1, 2], pd.Series([1, 2 + 1e-9])),
        (dgd.LogisticRegression, "class_weight", {0: 1, 1: 2}, {1: 2.0, 0: 1}, {0: 2, 1: 1}),
    ],
)
def test_parameters_are_compared_by_value(tmp_path, kind, name, first, same, other):
    rows, y = noisy(1200, 2)
    for value in first, same:
        kind(**{name: value}).fit(rows, y > 1, checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match=f"was made with (another )?{name}"):
        kind(**{name: other}).fit(rows, y > 1, checkpoint=tmp_path / "c")


def test_setting_levels_aside_resumes(tasks, tmp_path):
    level = np.arange(600) % 5
    data = dgd.Dataset(np.c_[X, level], (Y > 1) & (level > 0), categorical=[4])
    model = dgd.LogisticRegression(alpha=0)
    expected, finished = outcome(model.fit(data)), None
    while finished is None:
        tasks.rows, tasks.stop_at = 0, 500
        with suppress(KeyboardInterrupt):
            finished = outcome(model.fit(data, checkpoint=tmp_path / "c"))
    assert (finished, model.separated_) == (expected, {"x4[0]": 120})

"""Passes: the same bits anywhere, few tasks, a bounded cache, and a prompt stop."""

import importlib
import signal
import subprocess
import sys
import threading
import time

import dask
import numpy as np
import pytest
from cases import SOLVERS, fit, noisy
from conftest import using
from dask.task_spec import Task, TaskRef
from distributed import get_task_stream

import dgd
from dgd import thresholds
from dgd.engine.assignment import Session


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """53 MB: several blocks."""
    truth = dgd.make_regression(600_000, 10, features="correlated", random_state=0)
    return truth.to_zarr(tmp_path_factory.mktemp("engine") / "d", chunk_rows=3000)


def counted(data):
    """A view of `data`, and the sizes of the tiles that were read for it."""
    sizes = []
    return data.filter(lambda X, y: sizes.append(len(X)) or np.ones(len(X), bool)), sizes


@pytest.mark.parametrize(
    "settings",
    [{"solver": solver} for solver in SOLVERS]
    + [
        {"solver": solver, "learning_rate": 0.01, "tol": 0, "max_iter": 2} for solver in SOLVERS[1:]
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_same_bits_on_any_number_of_workers(data, two_workers, settings):
    def bits():
        return dgd.LinearRegression(**settings, random_state=0).fit(data).coef_.tolist()

    with dask.config.set(scheduler="sync"):
        expected = bits()
    with dask.config.set(num_workers=3):
        assert bits() == expected
    with using(two_workers):
        assert bits() == expected


def test_large_results_merge_on_the_workers(two_workers):
    data = dgd.make_regression(12_000, 800, noise=1, random_state=0)
    with using(two_workers), get_task_stream(two_workers) as stream:
        on_cluster = fit("normal", data)
    assert any("dgd-merge" in str(task["key"]) for task in stream.data)
    assert on_cluster.coef_.tolist() == fit("normal", data).coef_.tolist()


@pytest.fixture
def merging_in_tasks(monkeypatch, small_blocks):
    monkeypatch.setattr(thresholds, "LOCAL_MERGE_BYTES", 0)
    monkeypatch.setattr(thresholds, "TILE_ROWS", 128)


@pytest.fixture
def with_levels(tmp_path):
    """A store whose rows are worth caching, so that a cluster pins each block to a worker."""
    X, y = noisy(1000, 3)
    X[:, 0] = np.arange(1000) % 7
    rows = dgd.Dataset(X, y > 1, categorical=[0])
    return rows.to_zarr(tmp_path / "d", chunk_rows=128, compress=True)


def test_merges_have_a_home_when_blocks_are_cached(merging_in_tasks, with_levels, two_workers):
    expected = dgd.LogisticRegression().fit(with_levels)
    with using(two_workers), get_task_stream(two_workers) as stream:
        model = dgd.LogisticRegression().fit(with_levels)
    assert {"dgd-merge", "dgd-cache"} <= {task["key"][0][:9] for task in stream.data}
    assert model.coef_.tolist() == expected.coef_.tolist()


def twice(graph, keys):
    """A scheduler that runs each task twice on the same inputs."""

    def repeated(task):
        def run(*values):
            inputs = dict(zip(needed, values, strict=True))
            task(inputs)
            return task(inputs)

        needed = list(task.dependencies)
        return Task(task.key, run, *map(TaskRef, needed))

    return dask.get({key: repeated(task) for key, task in graph.items()}, keys)


@pytest.mark.parametrize(
    "model",
    [
        dgd.LinearRegression(),
        dgd.LogisticRegression(),
        dgd.Ridge(solver="sgd", learning_rate=0.01, tol=0, max_iter=2, random_state=0),
        dgd.Ridge(solver="minibatch", tol=0, max_iter=2, random_state=0),
    ],
    ids=str,
)
def test_any_task_may_run_twice(merging_in_tasks, with_levels, model, tmp_path):
    def outcome():
        model.fit(with_levels)
        copied = with_levels.persist().to_zarr(tmp_path / "copy", mode="w")
        return model.n_samples_, model.coef_.tolist(), model.evaluate(with_levels), copied.n_samples

    expected = outcome()
    with dask.config.set(scheduler=twice):
        assert outcome() == expected


def test_a_pass_is_a_few_tasks_on_both_workers(data, client):
    with get_task_stream(client) as stream:
        model = fit("gd", data, learning_rate=0.01, tol=0, max_iter=9)
    tasks = [task for task in stream.data if "dgd-gradient" in str(task["key"])]
    assert model.n_passes_ == 10
    assert 20 <= len(tasks) <= 80
    assert len({task["worker"] for task in tasks}) == 2
    assert max(task["nbytes"] for task in tasks) < 10_000


@pytest.mark.parametrize(
    ("config", "fewest", "most"),
    [({}, 1, 1), ({"dgd.cache": False}, 5, 5), ({"dgd.memory": "64MB"}, 1.5, 4.5)],
)
def test_the_cache_keeps_what_fits(data, config, fewest, most):
    view, sizes = counted(data)
    with dask.config.set({**config, "num_workers": 2}):
        assert fit("gd", view, learning_rate=0.01, tol=0, max_iter=4).n_passes_ == 5
    assert fewest <= sum(sizes) / 600_000 <= most
    assert not any(session.blocks for session in Session._alive.values())


def test_workers_keep_their_blocks_and_free_them(data, client, tmp_path):
    def log(X, y):
        with (tmp_path / "reads").open("a") as file:
            print(len(X), file=file)
        return np.ones(len(X), bool)

    fit("gd", data.filter(log), learning_rate=0.01, tol=0, max_iter=30)
    assert sum(map(int, (tmp_path / "reads").read_text().split())) <= 2 * 600_000
    deadline = time.monotonic() + 10
    while any(client.run(lambda: sum(s.nbytes for s in Session._alive.values())).values()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_ctrl_c_leaves_nothing_running(anywhere, tmp_path):
    log = tmp_path / "reads"

    def slowly(X, y):
        with log.open("a") as file:
            file.write(".")
        time.sleep(0.02)
        return np.ones(len(X), bool)

    def interrupt():
        while not log.exists():
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread hears Ctrl-C")
    importlib.import_module("polars")  # it installs a handler of its own
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        fit("normal", dgd.make_regression(10**9, 10).filter(slowly))
    time.sleep(1)
    reads = log.stat().st_size
    time.sleep(0.3)
    assert log.stat().st_size == reads < 200
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dgd")]


def test_progress_shows_the_loss_and_the_time_left(data, capsys, monkeypatch):
    monkeypatch.setattr("dgd.solvers.progress._QUIET_SECONDS", 0)
    slow = data.filter(lambda X, y: time.sleep(0.005) or np.ones(len(X), bool))
    fit("gd", slow)
    assert capsys.readouterr() == ("", "")
    with dask.config.set({"dgd.progress": True, "dgd.cache": False}):
        fit("gd", slow)
    out, err = capsys.readouterr()
    assert not out
    assert " left, iteration " in err
    assert ", loss " in err


def test_a_bad_setting_is_named(data):
    with dask.config.set({"dgd.memory": "lots"}), pytest.raises(ValueError, match=r"dgd\.memory"):
        fit("normal", data)


@pytest.mark.slow
def test_a_threaded_fit_does_not_import_distributed():
    script = (
        "import sys, dgd; assert 'numpy' not in sys.modules;"
        "dgd.LinearRegression().fit(dgd.make_regression(10**6, 3));"
        "assert 'distributed' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

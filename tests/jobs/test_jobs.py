"""Jobs on real scheduler and worker processes, which get killed."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import dask
import fsspec
import numpy as np
import psutil
import pytest
import zarr
from cases import ESTIMATORS, ROOT, case_b, fit, noisy
from distributed import Client
from scipy import sparse

import dgd
from benchmarks.processes import LOOPBACK, KillableCluster, free_port, s3_server, until
from dgd.cli import main
from dgd.storage.location import Location

LONG = {"solver": "gd", "learning_rate": 0.01, "tol": 0, "max_iter": 300}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    truth = dgd.make_regression(300_000, 10, features="correlated", random_state=0)
    return truth.to_zarr(tmp_path_factory.mktemp("jobs") / "d", chunk_rows=20_000)


@pytest.fixture(scope="module")
def undisturbed(data):
    return dgd.LinearRegression(**LONG).fit(data).coef_.tolist()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(KillableCluster(tmp_path_factory.mktemp("cluster") / "c")) as cluster:
        yield cluster


@pytest.fixture
def job(cluster, data, tmp_path):
    """A running job that has saved some of its work."""
    job = dgd.submit(dgd.LinearRegression(**LONG), data, tmp_path / "job", client=cluster.client)
    until(lambda: len(job.history()["loss"]))
    return job


def assert_finishes(job, undisturbed):
    model = job.result(timeout=120)
    assert (model.coef_.tolist(), model.n_passes_) == (undisturbed, 301)
    assert (job.status().state, job.status().iteration) == ("done", 300)


@pytest.mark.slow
def test_views_and_several_jobs_on_one_cluster(cluster, data, tmp_path):
    train = data.dropna().fillna("mean").split(random_state=None)[0].split(0.1, shuffle=False)[0]
    stored = zarr.open_group(data.lineage.location.path, mode="r")
    datasets = {
        "sgd": dgd.StandardScaler().fit(train).transform(train),
        "normal": dgd.make_regression(300_000, 10),
        "gd": dgd.Dataset(stored["X"], stored["y"]),
    }
    for solver, rows in datasets.items():
        model = dgd.LinearRegression(solver=solver, random_state=0)
        dgd.submit(model, rows, tmp_path / solver, client=cluster.client)
    for solver, rows in datasets.items():
        model, expected = dgd.Job(tmp_path / solver).result(120), fit(solver, rows)
        assert model.coef_.tolist() == expected.coef_.tolist()
        np.testing.assert_array_equal(model.fill_values_, expected.fill_values_)
    assert len(list(dgd.Job.list(tmp_path))) == 3


@pytest.mark.slow
def test_every_model_as_a_job(cluster, tmp_path):
    path = ROOT / "data/california_housing.csv.gz"
    files = dgd.open_dataset(
        path, target="median_income", categorical="ocean_proximity", keep="latitude"
    )
    files.dropna().map(lambda X, y: (X, 1 + (y > 4))).to_zarr(tmp_path / "d", chunk_rows=5000)
    data = dgd.open_dataset(tmp_path / "d", categorical="housing_median_age")
    train = data.where("ocean_proximity != 'ISLAND'").split(test_where="latitude > 38")[0]
    special = {
        "LogisticRegression": {"class_weight": {1: 2}},
        "LogisticRegressionCV": {"alphas": 2, "cv": 2},
        "TweedieRegressorCV": {"alphas": 2, "cv": 2},
        "RidgeCV": {"alphas": np.array([1.0, 9])},
    }
    models = {name: kind(**special.get(name, {})) for name, kind in ESTIMATORS.items()}
    for name, model in models.items():
        dgd.submit(model, train, tmp_path / name, client=cluster.client)
    for name, model in models.items():
        expected, found = model.fit(train), dgd.Job(tmp_path / name).result(120)
        assert found.coef_.tolist() == expected.coef_.tolist()
        assert found.term_names_ == expected.term_names_


def test_chosen_columns_of_a_sparse_store(cluster, tmp_path):
    X, _ = noisy(500, 4)
    X[X < 0] = 0
    dgd.Dataset(sparse.csr_array(X), 2 * X[:, 3] - X[:, 1]).to_zarr(tmp_path / "d")
    rows = dgd.open_dataset(tmp_path / "d", features=["x3", "x1"])
    job = dgd.submit(dgd.LinearRegression(), rows, tmp_path / "job", client=cluster.client)
    assert job.result(120).coef_ == pytest.approx([2, -1])


@pytest.mark.slow
def test_the_commands(cluster, data, undisturbed, tmp_path, capsys):
    folder, path = str(tmp_path / "job"), data.lineage.location.path
    settings = [f"--set={name}={value}" for name, value in LONG.items()]
    submit = ["submit", path, "--scheduler", cluster.address, "--job", folder, *settings]
    subprocess.run([sys.executable, "-m", "dgd", *submit], check=True)  # the submitter exits
    until(lambda: dgd.Job(folder).status().iteration > 5)
    assert main(["status", folder]) == 0
    assert " rows/s, " in capsys.readouterr().out
    assert main(["cancel", folder]) == 0
    until(lambda: not any(cluster.client.processing().values()), seconds=5)
    assert main(["wait", folder]) == 1
    assert "cancelled, iteration" in capsys.readouterr().err
    assert main(["resume", folder, "--scheduler", cluster.address]) == 0
    assert main(["wait", folder, "--out", str(tmp_path / "m.npz")]) == 0
    assert dgd.load(tmp_path / "m.npz").coef_.tolist() == undisturbed
    capsys.readouterr()
    assert main(["jobs", str(tmp_path)]) == 0
    assert "job  done" in capsys.readouterr().out
    assert main(submit) == 1
    assert "already holds a job" in capsys.readouterr().err
    assert main(["fit", path, "--scheduler", cluster.address, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["n_samples"] == 300_000


def test_a_failed_job_raises_the_error_of_a_local_fit(cluster, data, tmp_path):
    X, y = case_b()
    y[17] = np.nan
    gap = dgd.Dataset(X, y).to_zarr(tmp_path / "gap")
    for name, kind, settings, rows in [
        ("nan", dgd.DataError, {}, gap),
        ("fast", dgd.DivergenceError, {"learning_rate": 5}, data),
        ("wide", dgd.DataError, {"solver": "normal"}, dgd.make_regression(10**6, 10**5)),
    ]:
        model = dgd.LinearRegression(**settings)
        with dask.config.set({"dgd.memory": "200MB"}):
            job = dgd.submit(model, rows, tmp_path / name, client=cluster.client)
            with pytest.raises(kind) as local:
                model.fit(rows)
        with pytest.raises(kind) as remote:
            job.result(timeout=60)
        assert remote.type is local.type
        assert str(remote.value) == str(local.value) == job.status().error
        assert vars(remote.value) == vars(local.value)


def test_storage_errors_are_retried_until_they_prove_lasting(cluster, data, tmp_path):
    def make_flaky(flag):
        from dgd.formats.zarr.plain import PlainChunks
        from dgd.jobs import driver

        def open_chunk(self, key, real=PlainChunks.open_chunk):
            if flag.exists():
                raise OSError(5, "Input/output error")
            return real(self, key)

        PlainChunks.open_chunk, driver._RETRY_SECONDS = open_chunk, (0.5,) * 6

    cluster.client.run(make_flaky, flag := tmp_path / "failing")
    flag.touch()
    model = dgd.LinearRegression(**{**LONG, "max_iter": 5})
    job = dgd.submit(model, data, tmp_path / "job", client=cluster.client)
    with pytest.raises(OSError, match="Input/output error"):
        job.result(timeout=60)
    job.resume(cluster.client)
    until(lambda: "running, " in str(job.status()) and "retrying" in str(job.status()))
    flag.unlink()
    found = job.result(timeout=120)
    assert (found.coef_.tolist(), found.n_passes_) == (model.fit(data).coef_.tolist(), 6)
    assert str(job.status()).startswith("done, iteration 5, ")
    assert job.status().error is None


def test_changed_data_is_refused_at_resume(cluster, tmp_path):
    rows = dgd.Dataset(*case_b()).to_zarr(tmp_path / "d")
    endless = dgd.LinearRegression(**{**LONG, "max_iter": 10**12})
    job = dgd.submit(endless, rows, tmp_path / "job", client=cluster.client)
    with pytest.raises(TimeoutError):
        job.result(timeout=0.1)
    job.cancel()
    zarr.open_array(tmp_path / "d/y")[3] = 99
    before = sorted(tmp_path.glob("job/*"))
    with pytest.raises(dgd.DataError, match="has changed"):
        job.resume(cluster.client)
    assert sorted(tmp_path.glob("job/*")) == before


def test_what_a_job_cannot_hold(cluster, data, tmp_path):
    plain = dgd.LinearRegression()
    for model, rows, message in [
        (plain, dgd.Dataset(*case_b()), "to_zarr"),
        (plain, data.filter(lambda X, y: y > 0), "to_zarr"),
        (dgd.LinearRegression(learning_rate=lambda t: 0.1), data, "cannot be a function"),
        (dgd.LinearRegression(solver="adam"), data, "solver must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            dgd.submit(model, rows, tmp_path / "job", client=cluster.client)
    assert not list(tmp_path.iterdir())


def test_a_worker_that_cannot_run_the_job_is_named(cluster, data, tmp_path, monkeypatch):
    def set_version(version):
        __import__("dgd").__version__ = version

    odd = next(iter(cluster.names()))
    cluster.client.run(set_version, "0.0", workers=[odd])
    with pytest.raises(dgd.ClusterError, match=rf"on '{odd}', dgd is 0\.0"):
        dgd.submit(dgd.LinearRegression(), data, tmp_path / "job", client=cluster.client)
    cluster.client.run(set_version, dgd.__version__, workers=[odd])
    with pytest.raises(dgd.ClusterError, match=f"{odd}.*not the folder that the submitter sees"):
        dgd.submit(dgd.LinearRegression(), data, "memory://job", client=cluster.client)
    if sys.platform == "linux":  # a path that means something else in each process
        monkeypatch.chdir(data.lineage.location.parent.path)
        local = dgd.open_dataset("/proc/self/cwd/d")
        with pytest.raises(dgd.ClusterError, match=f"{odd}.*the data cannot be reached"):
            dgd.submit(dgd.LinearRegression(), local, tmp_path / "job", client=cluster.client)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_data_and_jobs_on_s3(cluster, tmp_path):
    data = dgd.make_regression(20_000, 10, random_state=0).to_zarr(tmp_path / "d", chunk_rows=4000)
    port = free_port()
    with s3_server(
        [sys.executable, "-m", "moto.server", "-H", LOOPBACK, "-p", str(port)], port
    ) as s3:
        remote = data.to_zarr("s3://test/d", chunk_rows=4000, storage_options=s3)
        job = dgd.submit(
            dgd.LinearRegression(solver="gd"), remote, "s3://test/job", client=cluster.client
        )
        expected = dgd.LinearRegression(solver="gd").fit(data).coef_.tolist()
        model = dgd.Job("s3://test/job", storage_options=s3).result(timeout=120)
        assert model.coef_.tolist() == expected
        assert (
            model.fit(remote, checkpoint="s3://test/c", storage_options=s3).coef_.tolist()
            == expected
        )
        model.save("s3://test/m.npz", storage_options=s3)
        assert dgd.load("s3://test/m.npz", storage_options=s3).coef_.tolist() == expected
        assert not Location.of("s3://test/job/job.json", s3).create(b"")

        files = fsspec.filesystem("s3", **s3)
        written = files.cat([*files.find("test/job"), "test/c", "test/m.npz"])
        text = b"".join(written.values()).decode("latin-1") + cluster.logs() + repr(vars(job))
        assert s3["key"] not in text
        assert s3["secret"] not in text

        appended = dgd.make_regression(5, 10).to_zarr("s3://test/d", mode="a", storage_options=s3)
        assert appended.n_samples == 20_005
        files.rm_file("test/d/X/c.3.0")
        with pytest.raises(dgd.DataError, match=r"c\.3\.0 of s3://test/d/X is missing"):
            model.fit(remote)


@pytest.mark.slow
def test_cluster_up_listens_on_loopback_only(capsys):
    command = [sys.executable, "-m", "dgd", "cluster", "up", "--port", "0", "--dashboard-port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            with Client(up.stdout.readline().strip(), set_as_default=False) as client:
                assert len(client.nthreads()) == 2
            family = [up, *up.children(recursive=True)]
            listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
            assert {connection.laddr.ip for connection in listening} == {LOOPBACK}
        finally:
            up.terminate()
        assert up.wait(30) == 0
    assert not psutil.wait_procs(family[1:], 10)[1]
    assert main(["cluster", "up", "--host", "0.0.0.0"]) == 1
    assert "needs TLS" in capsys.readouterr().err


@pytest.mark.slow
def test_the_scheduler_dies(cluster, data, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr("dgd.jobs.folder.LOST_AFTER_SECONDS", 8)
    with closing(KillableCluster(tmp_path / "doomed", n_workers=1)) as doomed:
        job = dgd.submit(dgd.LinearRegression(**LONG), data, tmp_path / "job", client=doomed.client)
        until(lambda: len(job.history()["loss"]))
        doomed.kill_scheduler()
        with pytest.raises(RuntimeError, match="is lost"):
            job.result(timeout=60)
    assert_finishes(job.resume(cluster.client), undisturbed)


@pytest.mark.slow
def test_racing_resumes_take_over_from_a_frozen_driver(cluster, data, undisturbed, tmp_path):
    with closing(KillableCluster(tmp_path / "first", n_workers=1)) as first:
        job = dgd.submit(dgd.LinearRegression(**LONG), data, tmp_path / "job", client=first.client)
        until(lambda: len(job.history()["loss"]))
        frozen = psutil.Process(first.workers["worker-0"].pid)
        frozen.suspend()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: dgd.Job(job.path).resume(cluster.client), range(2)))
        frozen.resume()
        until(lambda: not any(first.client.processing().values()))
        assert_finishes(job, undisturbed)
    states = [json.loads(f.read_text())["state"] for f in tmp_path.glob("job/*/status.json")]
    assert states.count("done") <= 1
    assert json.loads((tmp_path / "job/attempt-1/status.json").read_text())["iteration"] < 300


# These come last, because a new worker takes seconds to load its kernels.


@pytest.mark.slow
def test_a_new_process_reads_the_history_of_an_unfinished_job(job):
    job.cancel()
    until(lambda: not job.status().active)
    script = "import dgd, sys; print(len(dgd.Job(sys.argv[1]).history()['loss']))"
    count = int(subprocess.check_output([sys.executable, "-c", script, job.path]))
    assert 0 < count == len(job.history()["loss"]) < LONG["max_iter"]


@pytest.mark.slow
def test_a_worker_dies_and_another_joins(cluster, job, undisturbed):
    driver = cluster.names()[job.status().worker]
    cluster.kill(*cluster.workers.keys() - {driver})
    cluster.add_workers(1)
    assert_finishes(job, undisturbed)


@pytest.mark.slow
def test_the_driver_dies_more_often_than_dask_allows(cluster, job, undisturbed):
    """First the other worker takes over. After that, each death leaves no worker at all."""

    def driver():
        status = job.status()
        name = cluster.names().get(status.worker)
        return status.state == "running" and name in cluster.workers and name

    for _ in range(5):
        cluster.kill(until(driver))
        if not cluster.workers:
            cluster.add_workers(1)
    cluster.add_workers(1)
    assert_finishes(job, undisturbed)

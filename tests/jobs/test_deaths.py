"""Workers that die at chosen moments of a job. They are in this process, so that is quick."""

import subprocess
import sys
from contextlib import nullcontext
from itertools import count

import pytest
from distributed import Client, LocalCluster, get_worker, secede

import dgd
from benchmarks.processes import LOOPBACK
from dgd.jobs import driver, task

DATA = dgd.make_regression(1000, 2, random_state=0)


@pytest.fixture
def client(monkeypatch):
    options = {"protocol": "tcp://", "host": LOOPBACK, "dashboard_address": None}
    with (
        LocalCluster(n_workers=7, threads_per_worker=1, processes=False, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        # Workers in one process would share a client, which the first to die would close.
        monkeypatch.setattr(task, "worker_client", lambda: secede() or nullcontext(client))
        yield client


@pytest.fixture
def die_in(client, monkeypatch):
    """Makes the scheduler lose the worker of each of the first few calls of a function."""

    def die_in(owner, name, times):
        calls, real = count(), getattr(owner, name)

        def deadly(*arguments):
            if next(calls) >= times:
                return real(*arguments)
            if owner is driver.Driver:
                arguments[0]._report()
            remove = client.cluster.scheduler.remove_worker
            client.sync(remove, get_worker().address, stimulus_id="test")
            raise driver._Stopped

        monkeypatch.setattr(owner, name, deadly)

    return die_in


@pytest.mark.parametrize("step", ["worker_client", "_require_harmless"])
def test_deaths_before_the_fit_begins_are_not_its_fault(
    client, die_in, step, tmp_path, monkeypatch
):
    monkeypatch.setattr(task, "_MOST_WHILE_RUNNING", 2)
    die_in(task, step, times=6)
    model = dgd.submit(dgd.Ridge(), DATA, tmp_path / "job", client=client).result(60)
    assert len(client.cluster.scheduler.workers) == 1
    assert model.coef_.tolist() == dgd.Ridge().fit(DATA).coef_.tolist()


@pytest.mark.parametrize(
    ("limit", "owner", "step"),
    [
        ("_MOST_WHILE_RUNNING", driver.Driver, "_unchanged_data"),
        ("_MOST_WHILE_STARTING", driver, "Driver"),
    ],
)
def test_a_job_that_kills_its_workers_fails_and_can_be_resumed(
    client, die_in, limit, owner, step, tmp_path, monkeypatch
):
    monkeypatch.setattr(task, limit, 5)
    die_in(owner, step, times=5)
    job = dgd.submit(dgd.Ridge(), DATA, tmp_path / "job", client=client)
    with pytest.raises(MemoryError, match="died 5 times before it could save"):
        job.result(60)
    assert job.resume(client).result(60).n_samples_ == 1000


def test_a_new_worker_claims_an_attempt_without_heavy_imports():
    script = "import sys, dgd.jobs.task; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numba", "scipy", "sklearn", "zarr", "dgd.rows"} & set(loaded)

"""What a job needs when nobody watches it: a cluster that grows, a status, logs, few requests."""

import json
import re
import shutil
import time
from collections import Counter

import numpy as np
import pytest
from aiobotocore.client import AioBaseClient
from cases import ROOT, case_b
from distributed import Client

import dgd
from benchmarks.processes import until
from dgd.cli import main
from dgd.jobs import pace
from dgd.jobs.access import Access
from dgd.jobs.folder import LOST_AFTER_SECONDS, Folder
from dgd.jobs.log import Event
from dgd.jobs.status import Status
from dgd.storage.location import Location


@pytest.fixture
def store(tmp_path):
    dgd.Dataset(*case_b()).to_zarr(tmp_path / "store.zarr")
    return str(tmp_path / "store.zarr")


@pytest.mark.slow
def test_an_empty_adaptive_cluster_grows_for_a_job_and_shrinks_after_it(tmp_path):
    data = dgd.make_regression(300_000, 10, random_state=0).split(random_state=0)[0]
    model = dgd.LinearRegression(learning_rate=0.01, tol=0, max_iter=60)
    cluster = dgd.local_cluster(0, threads_per_worker=1)
    with cluster, Client(cluster, set_as_default=False) as client:
        cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=2)
        job = dgd.submit(model, data, tmp_path / "job", client=client)
        expected = job.result(120).coef_.tolist()
        assert job.logs().count("started on") == 1
        until(lambda: not cluster.workers and not client.nthreads())
        (tmp_path / "job/model.npz").unlink()
        assert job.resume(cluster.scheduler_address).result(120).coef_.tolist() == expected
    assert model.fit(data).coef_.tolist() == expected


def test_a_path_an_address_and_the_times(two_workers, store, tmp_path):
    before = time.time()
    job = dgd.submit(
        dgd.LinearRegression(), store, tmp_path / "job", client=two_workers.scheduler.address
    )
    assert job.result(60).coef_ == pytest.approx([2, -1])
    status = job.status()
    assert before < status.started < status.started + status.elapsed < time.time()
    assert status.converged is True
    assert "converged" not in str(status)


def test_elapsed_grows_only_while_a_job_is_active(tmp_path, monkeypatch):
    def status_at(now):
        monkeypatch.setattr(time, "time", lambda: now)
        status = folder.status()
        return status.state, status.started, status.elapsed, status.converged

    folder = Folder(Location.of(tmp_path))
    monkeypatch.setattr(time, "time", lambda: 1000)
    attempt = folder.claim_after(None, "launch")
    assert status_at(1005) == ("pending", 1000, 5, None)
    folder.report(attempt, Status("running"))
    assert status_at(1030) == ("running", 1000, 30, None)
    assert status_at(2000) == ("lost", 1000, 5, None)


@pytest.mark.filterwarnings("always::sklearn.exceptions.ConvergenceWarning")
def test_an_unconverged_job_says_so(two_workers, store, tmp_path, capsys):
    model = dgd.LinearRegression(learning_rate=0.001, max_iter=2)
    job = dgd.submit(model, store, tmp_path / "job", client=two_workers)
    for command in ["wait", job.path], ["status", job.path], ["jobs", str(tmp_path)]:
        assert main(command) == 0
        assert re.search("done, iteration 2, .*not converged", "".join(capsys.readouterr()))
    main(["status", job.path, "--json"])
    assert json.loads(capsys.readouterr().out)["converged"] is False


def test_the_status_and_logs_of_a_first_version_folder(tmp_path):
    for name, converged in ("job", False), ("fits/job", True):
        job = dgd.Job(shutil.copytree(ROOT / "tests/stored/version-1" / name, tmp_path / name))
        claim = json.loads((tmp_path / name / "attempt-0/claim.json").read_text())
        assert (job.status().converged, job.status().started) == (converged, claim["claimed"])
        assert "attempt 1  done, iteration" in job.logs()


def test_the_logs_have_each_attempts_traceback(two_workers, tmp_path, capsys):
    X, y = case_b()
    X[17, 0] = np.nan
    data = dgd.Dataset(X, y, feature_names=["a", "b"]).to_zarr(tmp_path / "d")
    job = dgd.submit(dgd.Ridge(), data, tmp_path / "job", client=two_workers)
    until(lambda: job.status().state == "failed")
    job.resume(two_workers)
    until(lambda: job.status().state == "failed")
    logs = job.logs()
    events = re.findall(r"^\S+Z  attempt (\d)  (\w+)", logs, re.MULTILINE)
    driver = ["claimed", "started", "gave", "failed"]
    assert [word for _, word in events] == ["submitted", *driver, "resumed", *driver]
    assert "".join(number for number, _ in events) == "0111123333"
    assert logs.count(f"    dgd.errors.DataError: {job.status().error}") == 2
    assert logs.count("    Traceback (most recent call last):") >= 2
    assert main(["logs", job.path]) == 0
    assert capsys.readouterr().out == logs + "\n"


def test_the_logs_are_printable(tmp_path):
    job = dgd.Job(shutil.copytree(ROOT / "tests/stored/version-1/job", tmp_path / "job"))
    folder = Folder(Location.of(job.path))
    folder.write_log(folder.latest(), [Event(0, "a\nb", "c\x1b[2J\rd\ne\n")])
    assert "1970-01-01T00:00:00Z  attempt 1  a\\nb\n    c\\x1b[2J\\rd\n    e\n" in job.logs()


def test_credentials_are_masked(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-variable")
    access = Access("s3://test/job", {"secret": "from-options"}, None)
    text = "from-options from-variable ftp://me:pw@host:21/a?b=1&X-Amz-Signature=ab tcp://h:80/x"
    masked = "*** *** ftp://me:***@host:21/a?b=1&X-Amz-Signature=*** tcp://h:80/x"
    assert access.without_secrets(text) == masked


@pytest.mark.slow
def test_a_traceback_is_stored_without_its_secrets(two_workers, s3, tmp_path):
    data = dgd.Dataset([[1.0], [np.nan]], [1, 2], feature_names=[s3["secret"]])
    data.to_zarr("s3://test/quoting", storage_options=s3)
    job = dgd.submit(
        dgd.Ridge(), "s3://test/quoting", "s3://test/quoted", client=two_workers, storage_options=s3
    )
    until(lambda: job.status().state == "failed")
    stored = Location.of("s3://test/quoted/attempt-1/log.json", s3).read_bytes().decode()
    assert "'***'" in stored
    assert s3["secret"] not in stored + job.logs()


def turns(schedule, seconds, least=0):
    """Count the turns that a schedule takes in so many seconds."""
    age, count = 0, 1
    while age < seconds:
        age, count = age + max(schedule.pause(age), least), count + 1
    return count


def test_a_watcher_backs_off_and_keeps_its_timeout(monkeypatch):
    clock = [0.0]
    with monkeypatch.context() as patch:
        patch.setattr(
            pace,
            "time",
            type(
                "Clock",
                (),
                {
                    "monotonic": lambda: clock[-1],
                    "sleep": lambda pause: clock.append(clock[-1] + pause),
                },
            ),
        )
        assert len(list(pace.WATCH.turns(230))) == turns(pace.WATCH, 230)
    assert (clock[1], np.diff(clock).max(), clock[-1]) == pytest.approx((0.2, 3, 230))
    assert pace.HEARTBEAT.pause(1e6) < LOST_AFTER_SECONDS / 10


def test_a_job_of_230_seconds_makes_under_1000_requests(s3, store, monkeypatch):
    """Count all requests of a short job, and add the beats, saves and looks of 230 seconds."""
    made, call = Counter(), AioBaseClient._make_api_call

    async def counted(self, method, *arguments, **options):
        made[method] += 1
        return await call(self, method, *arguments, **options)

    def cost(action):
        before = made.total()
        action()
        return made.total() - before

    def run():
        dgd.submit(dgd.Ridge(), store, path, client=client, storage_options=s3).result(60)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", counted)
    path = "s3://test/counted"
    quiet = {
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with Client(processes=False, n_workers=1, set_as_default=False, **quiet) as client:
        short = cost(run)
    folder = Folder(Location.of(path, s3))
    folder.model.remove()
    attempt = folder.latest()
    running = Status("running", started=folder.started())
    beat = cost(lambda: (folder.revoked(attempt), folder.report(attempt, running)))
    save = cost(lambda: folder.checkpoint(attempt).location.write_bytes(b"0" * 10_000))
    look = cost(folder.status)
    assert (beat, save, look) == (2, 3, 3)
    saves = turns(pace.CHECKPOINT, 230, least=1)  # a fit offers a checkpoint once a second at most
    total = short + beat * turns(pace.HEARTBEAT, 230) + save * saves + look * turns(pace.WATCH, 230)
    assert total < 1000

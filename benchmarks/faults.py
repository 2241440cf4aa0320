"""Kill processes at random moments while jobs run, and compare every result bit for bit."""

import random
import sys
import time
from collections import Counter
from itertools import count, cycle

import pandas as pd

import dgd
from benchmarks.harness import heading, row
from benchmarks.lake import write_lake
from benchmarks.processes import LOOPBACK, KillableCluster, free_port, s3_server, until

KILLS, LAKE_KILLS = 100, 20
FAULTS = ["a worker", "the driving worker", "all workers"] * 3 + ["the scheduler"]
FIXED = {"learning_rate": 0.001, "tol": 0}
MODELS = [
    {"solver": "gd", "max_iter": 700, **FIXED},
    {"solver": "sgd", "max_iter": 120, **FIXED},
    {"solver": "minibatch", "max_iter": 40, **FIXED},
    {"solver": "sgd", "max_iter": 150, "tol": 0},
    {"solver": "normal"},
]


def run(folder, only):
    if only in "stores":
        harass(folder / "stores", stores(folder), KILLS)
    if only in "lake":
        port = free_port()
        with s3_server(
            [sys.executable, "-m", "moto.server", "-H", LOOPBACK, "-p", str(port)], port
        ) as s3:
            harass(folder / "lake", lakes(folder, s3), LAKE_KILLS)


def lakes(folder, s3):
    """Return fits of Parquet and of CSV files on S3."""
    roles = write_lake(folder / "parquet", 40_000, 1, 6, (3, 40, 300))
    for path in (folder / "parquet").rglob("*.parquet"):
        name = f"s3://test/%s/{path.parent.name}/part.%s"
        table = pd.read_parquet(path)
        table.to_parquet(name % ("parquet", "parquet"), storage_options=s3)
        table.to_csv(name % ("csv", "csv"), index=False, storage_options=s3)
    model = dgd.LogisticRegression(solver="gd", max_iter=300, **FIXED)
    opened = (
        dgd.open_dataset(f"s3://test/{kind}", **roles, storage_options=s3)
        for kind in ("parquet", "csv")
    )
    return [(model, data.where("day > 2026-03-01")) for data in opened]


def stores(folder):
    stored = dgd.make_regression(400_000, 10, random_state=0).to_zarr(
        folder / "d", chunk_rows=25_000
    )
    generated = dgd.make_regression(4 * 10**8, 10, random_state=0)  # one long pass
    return [
        (
            dgd.LinearRegression(**each, random_state=0),
            generated if each["solver"] == "normal" else stored,
        )
        for each in MODELS
    ]


def harass(folder, fits, n_kills):
    cases = [(model, data, model.fit(data).coef_.tolist()) for model, data in fits]
    trial = Trial(folder, n_kills)
    try:
        for number, (model, data, expected) in enumerate(cycle(cases)):
            if trial.kills.total() >= n_kills:
                break
            job = dgd.submit(model, data, folder / f"job-{number}", client=trial.cluster.client)
            trial.harass(job)
            assert job.result(timeout=300).coef_.tolist() == expected, f"{model} gave other bits"
    finally:
        trial.cluster.close()
    heading("SIGKILL to", "times")
    for fault, times in trial.kills.items():
        row(fault, times)
    print(f"\nAll {number} jobs finished with the bits of an undisturbed fit on threads.")
    if trial.seconds_to_lost is not None:
        print(
            f"A job whose scheduler was killed showed as lost after {trial.seconds_to_lost:.0f} s."
        )


class Trial:
    def __init__(self, folder, n_kills):
        self._n_kills = n_kills
        self._folders = (folder / f"cluster-{number}" for number in count())
        self._faults, self._random = cycle(FAULTS), random.Random(0)
        self.cluster = KillableCluster(next(self._folders))
        self.kills, self.seconds_to_lost = Counter(), None

    def harass(self, job):
        for _ in range(15):
            time.sleep(self._random.uniform(0, 3))
            if not job.status().active or self.kills.total() >= self._n_kills:
                return
            self.kills[self._strike(next(self._faults), job)] += 1

    def _strike(self, fault, job):
        cluster = self.cluster
        if fault == "the scheduler":
            cluster.kill_scheduler()
            if self.seconds_to_lost is None:  # later ones are resumed without that wait
                started = time.monotonic()
                until(lambda: not job.status().active, seconds=60)
                if job.status().state == "lost":
                    self.seconds_to_lost = time.monotonic() - started
            cluster.close()
            self.cluster = KillableCluster(next(self._folders))
            job.resume(self.cluster.client)
            return fault
        driver = cluster.names().get(job.status().worker)
        if fault == "all workers":
            victims = list(cluster.workers)
        elif fault == "the driving worker" and driver:
            victims = [driver]
        else:
            fault, victims = "a worker", [min(cluster.workers.keys() - {driver})]
        cluster.kill(*victims)
        cluster.add_workers(len(victims))
        return fault

"""Kill processes at random moments while jobs run, and compare every result bit for bit."""

import random
import time
from collections import Counter
from itertools import count, cycle

import dgd
from benchmarks.harness import heading, row
from benchmarks.processes import KillableCluster, until

KILLS = 100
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
    stored = dgd.make_regression(400_000, 10, random_state=0).to_zarr(
        folder / "d", chunk_rows=25_000
    )
    generated = dgd.make_regression(4 * 10**8, 10, random_state=0)  # one long pass
    cases = []
    for settings in MODELS:
        data = generated if settings["solver"] == "normal" else stored
        model = dgd.LinearRegression(**settings, random_state=0)
        cases.append((model, data, model.fit(data).coef_.tolist()))
    trial = Trial(folder)
    try:
        for number, (model, data, expected) in enumerate(cycle(cases)):
            if trial.kills.total() >= KILLS:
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
    print(f"A job whose scheduler was killed showed as lost after {trial.seconds_to_lost:.0f} s.")


class Trial:
    def __init__(self, folder):
        self._folders = (folder / f"cluster-{number}" for number in count())
        self._faults, self._random = cycle(FAULTS), random.Random(0)
        self.cluster = KillableCluster(next(self._folders))
        self.kills, self.seconds_to_lost = Counter(), None

    def harass(self, job):
        for _ in range(15):
            time.sleep(self._random.uniform(0, 3))
            if not job.status().active or self.kills.total() >= KILLS:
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

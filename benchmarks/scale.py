"""What a cluster and a checkpoint add to a pass."""

import gc
import time
from contextlib import contextmanager

import dask
import numpy as np
import psutil

import dgd
from benchmarks.harness import cluster, heading, row, timed
from benchmarks.processes import KillableCluster


def run(folder, only):
    with dask.config.set({"dgd.progress": False}):
        for case in speed_up, coordination, traffic, scheduler_memory, checkpoints:
            if not only or case.__name__ in only.split(","):
                case(folder)


def descend(data, iterations, **options):
    return dgd.LinearRegression(learning_rate=1e-3, tol=0, max_iter=iterations).fit(data, **options)


def milliseconds_per_iteration(model):
    return 1000 * np.median(np.diff(model.history_["seconds"]))


def idle_blocks(n_blocks):
    """Blocks that leave one row each in the workers' caches, so a pass is all coordination."""
    data = dgd.make_regression(n_blocks * 2**18, 1, random_state=0)
    return data.filter(lambda X, y: np.arange(len(y)) == 0)


def speed_up(folder):
    data, seconds = dgd.make_regression(4_000_000, 200, noise=1), {}
    for n_workers in 1, 2:
        with cluster(n_workers):
            dgd.LinearRegression().fit(dgd.make_regression(200_000, 200, noise=1))
            seconds[n_workers] = timed(lambda: dgd.LinearRegression().fit(data))[0]
    heading("exact fit of 4,000,000 × 200, generated", "one worker s", "two workers s", "ratio")
    row("", f"{seconds[1]:.2f}", f"{seconds[2]:.2f}", f"{seconds[1] / seconds[2]:.2f}×")


def coordination(folder):
    heading("workers", "ms per iteration", "of which the scheduler's processor, ms")
    for n_workers in 2, 4, 8, 16, 32, 64:
        with crowded_cluster(folder / f"crowd-{n_workers}", n_workers) as client:
            data = idle_blocks(n_workers)
            descend(data, 3)
            before = client.run_on_scheduler(time.thread_time)
            model = descend(data, 100)
            busy = (client.run_on_scheduler(time.thread_time) - before) / model.n_passes_
        row(n_workers, f"{milliseconds_per_iteration(model):.1f}", f"{1000 * busy:.1f}")


@contextmanager
def crowded_cluster(folder, n_workers):
    """At most 16 processes, because each takes 300 MB. The scheduler sees every worker alike."""
    processes = KillableCluster(folder, n_workers=0)
    try:
        for _ in range(min(n_workers, 16)):
            processes.add_crowd(max(n_workers // 16, 1))
        processes.client.wait_for_workers(n_workers, timeout=300)
        with dask.config.set(scheduler=processes.client):
            yield processes.client
    finally:
        processes.close()


def traffic(folder):
    heading("rows × 10", "kB on loopback per gradient pass")
    with cluster():
        for n in 10**6, 10**7:
            data = dgd.make_regression(n, 10).to_zarr(folder / f"traffic-{n}")
            descend(data, 2)
            before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            passes = descend(data, 100).n_passes_
            sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
            row(f"{n:,}", f"{sent / passes / 1000:.1f}")


def scheduler_memory(folder):
    workers, sizes = KillableCluster(folder / "cluster"), {}

    def rate(iteration):
        if iteration % 2000 == 0:
            workers.client.run_on_scheduler(gc.collect)
            sizes[iteration] = psutil.Process(workers.scheduler.pid).memory_info().rss
        return 1e-3

    try:
        with dask.config.set(scheduler=workers.client):
            model = dgd.LinearRegression(learning_rate=rate, tol=0, max_iter=10_001)
            model.fit(idle_blocks(2))
    finally:
        workers.close()
    heading("iteration", *(f"{iteration:,}" for iteration in sizes))
    row("scheduler's MB", *(f"{size / 1e6:.0f}" for size in sizes.values()))


def checkpoints(folder):
    stored = dgd.make_regression(2_000_000, 100).to_zarr(folder / "checkpointed")
    generated = dgd.make_regression(4 * 10**8, 10)
    heading("fit", "plain s", "with checkpoints s", "cost")
    for name, fit in [
        ("100 gradient passes", lambda **options: descend(stored, 100, **options)),
        ("one long exact pass", lambda **options: dgd.LinearRegression().fit(generated, **options)),
    ]:
        times = [
            [
                fit(checkpoint=file).history_["seconds"][-1]
                for file in (None, folder / f"{name}-{i}")
            ]
            for i in range(3)
        ]
        plain, saved = np.min(times, axis=0)
        row(name, f"{plain:.2f}", f"{saved:.2f}", f"{saved / plain - 1:+.1%}")

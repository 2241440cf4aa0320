"""Timing, agreement and tables."""

import os
import platform
import time
from contextlib import contextmanager
from importlib.metadata import version

import numpy as np
import psutil
from distributed import Client
from numba.core.event import install_recorder
from threadpoolctl import threadpool_info

import dgd

METHOD = """\
Each time is the best of up to 7 runs (at most about 3 s in all) after a warm-up, with files in the
page cache. A peer gets its best of the set-ups tried. Ratios are peer time / dgd time, and a row
is printed only if the two answers agree."""


def describe_machine():
    blas = {lib.get("architecture") for lib in threadpool_info() if lib["user_api"] == "blas"}
    libraries = ", ".join(f"{n} {version(n)}" for n in ("numpy", "dask", "zarr", "scikit-learn"))
    return (
        f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"BLAS kernels {', '.join(map(str, blas))}; "
        f"Python {platform.python_version()}, {libraries}\n"
    )


def timed(action, most=7, seconds=3):
    """(seconds, result). Work that takes over 5 s is run once: a warm-up would not matter."""
    time.sleep(0.2)  # the threads of the last BLAS call are still spinning
    with install_recorder("numba:compile") as compiled:
        started = time.perf_counter()
        result = action()
        times = [time.perf_counter() - started]
    if compiled.buffer and times[0] >= 5:
        return timed(action, most, seconds)
    while times[0] < 5 and len(times) <= most and sum(times[1:]) < seconds:
        started = time.perf_counter()
        result = action()
        times.append(time.perf_counter() - started)
    return min(times), result


def quick(action):
    """The best of a few runs, in about half a second."""
    return timed(action, most=50, seconds=0.5)[0]


def fastest(actions):
    return min(map(timed, actions), key=lambda outcome: outcome[0])


def heading(*columns):
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def comparison_heading():
    heading("work", "peer", "peer s", "dgd s", "ratio", "target")


def compare(work, peer_name, peer, ours, target=None, tolerance=1e-8):
    """Print one row from two (seconds, answer) pairs."""
    gap = np.abs(np.subtract(peer[1], ours[1])).max() / np.abs(peer[1]).max()
    if not gap <= tolerance:
        raise AssertionError(f"{work}: dgd and {peer_name} differ by {gap:.1e}")
    ratio = peer[0] / ours[0]
    verdict = "" if target is None else f"{target:g}×" + ("" if ratio >= target else " **missed**")
    row(work, peer_name, f"{peer[0]:.3g}", f"{ours[0]:.3g}", f"{ratio:.1f}×", verdict)


def compare_at_equal_accuracy(work, peer_name, peer, fit, target):
    """Print a row for the loosest `tol` that is as near the optimum as the peer, and the default's.

    `fit` takes `tol` and returns coefficients.
    """
    exact = timed(fit)

    def error(coef):
        return np.abs(coef - exact[1]).max() / np.abs(exact[1]).max()

    off = error(peer[1])
    tol = next((t for t in 0.1 ** np.arange(1, 9) if error(fit(tol=t)) <= off), 1e-9)
    name, agreement = f"{peer_name}, off by {off:.0e}", max(3 * off, 1e-8)
    assert off < 0.05
    compare(f"{work}, tol={tol:.0e}", name, peer, timed(lambda: fit(tol=tol)), target, agreement)
    compare(f"{work}, by default", name, peer, exact, None, agreement)


@contextmanager
def cluster(n_workers=2):
    with dgd.local_cluster(n_workers, threads_per_worker=1) as workers, Client(workers) as client:
        yield client

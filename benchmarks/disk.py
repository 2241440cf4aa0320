"""Fit a store larger than this machine's memory, beside a plain sequential read. Linux only."""

import os
import shutil
import time

import psutil

import dgd
from benchmarks.capped import measure
from benchmarks.harness import heading, row
from benchmarks.memory import BUDGET, FIT, MB


def run(folder, only):
    size = int(1.15 * psutil.virtual_memory().total)
    if shutil.disk_usage(folder).free < 1.2 * size:
        raise SystemExit(f"This needs {1.2 * size / 1e9:.0f} GB free in {folder}. Use --folder.")
    dgd.make_regression(size // 808, 100).to_zarr(store := folder / "large")
    files = sorted((file for file in store.rglob("c.*")), key=lambda f: int(f.name.split(".")[1]))
    os.sync()
    heading(f"{size / 1e9:.0f} GB store, cold", "seconds", "GB/s", "peak MB")
    for _ in range(2):
        evict(files)
        seconds = read_through(files)
        row("plain sequential read", f"{seconds:.1f}", f"{size / seconds / 1e9:.2f}", "")
        evict(files)
        seconds, peak = measure(FIT, store, BUDGET, cap=BUDGET + 300 * MB)
        row("exact fit", f"{seconds:.1f}", f"{size / seconds / 1e9:.2f}", f"{peak / MB:.0f}")


def evict(files):
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(files):
    buffer, started = bytearray(2**22), time.perf_counter()
    for file in files:
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass
    return time.perf_counter() - started

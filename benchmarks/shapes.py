"""The work of the headline table on other shapes."""

import dask

from benchmarks.harness import METHOD, comparison_heading
from benchmarks.workloads import Workloads

SHAPES = (20_000_000, 10, "f8"), (100_000, 2000, "f8"), (2_000_000, 100, "f4")


def run(folder, only):
    print(METHOD, "dgd.cache is off.")
    with dask.config.set({"dgd.cache": False, "dgd.progress": False}):
        for n, p, dtype in SHAPES:
            print(f"\n{n:,} × {p:,}, {dtype}")
            comparison_heading()
            for case in Workloads(folder, n, p, dtype, targets=False).cases():
                if only in case.__name__:
                    case()

"""A model for each of 100,000 groups. Both sides start from a Parquet file."""

from functools import partial

import dask
import numpy as np
import polars as pl
import polars_ds as pds

from benchmarks.harness import METHOD, compare, comparison_heading, fastest, timed
from dgd import LinearRegression, PerGroup  # now, so that no import is timed

N_ROWS, N_GROUPS = 10_000_000, 100_000
FEATURES = [f"x{j}" for j in range(5)]


def run(folder, only):
    print(METHOD)
    comparison_heading()
    with dask.config.set({"dgd.progress": False}):
        for order in "sorted", "shuffled":
            if only in order:
                path = sales(folder / f"{order}.parquet", order == "sorted")
                peer = fastest([partial(_theirs, path, e) for e in ("in-memory", "streaming")])
                work = f"{N_GROUPS:,} groups, {N_ROWS:,} × {len(FEATURES)}, {order}"
                compare(work, "polars-ds", peer, timed(partial(_ours, path)), 2)


def sales(path, in_order):
    random = np.random.default_rng(0)
    shop = random.integers(N_GROUPS, size=N_ROWS)
    shop = np.sort(shop) if in_order else shop
    columns = {name: random.standard_normal(N_ROWS) for name in FEATURES}
    y = sum(x * random.standard_normal(N_GROUPS)[shop] for x in columns.values())
    y += random.standard_normal(N_ROWS)
    pl.DataFrame({"shop": shop, **columns, "y": y}).write_parquet(path)
    return path


def _ours(path):
    return PerGroup(LinearRegression(), by="shop").fit(path, "y").coef_


def _theirs(path, engine):
    fit = pds.lin_reg(*FEATURES, target="y", add_bias=True).alias("coef")
    found = pl.scan_parquet(path).group_by("shop").agg(fit).sort("shop").collect(engine=engine)
    return found["coef"].explode().to_numpy().reshape(len(found), -1)[:, :-1]

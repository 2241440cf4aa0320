"""A small lake of clicks, and a file system that counts what is read from it."""

import secrets
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from types import SimpleNamespace

import fsspec
import numpy as np
import pandas as pd
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

DAYS = [f"2026-03-0{day}" for day in range(1, 9)]
COLUMNS = {"target": "clicked", "features": ["price", "age"], "categorical": ["country", "ad"]}


def clicks(n_rows, n_ads=30):
    """Return rows in order of time. Each day has an ad of its own."""
    random, day = np.random.default_rng(0), np.arange(n_rows) * len(DAYS) // n_rows
    ads = random.integers(0, n_ads, n_rows)
    price, age = random.normal(size=(2, n_rows))
    return pd.DataFrame(
        {
            "id": 2**60 + np.arange(n_rows),
            "ts": np.array(DAYS, "M8[s]")[day] + np.arange(n_rows) % 86_400,
            "price": price,
            "age": age,
            "country": random.choice(["DE", "FR", "NO"], n_rows),
            "ad": [f"ad{k}" for k in np.where(ads, ads, n_ads + day)],
            "clicked": (random.logistic(size=n_rows) < price + np.sin(ads)).astype(int),
            "day": np.array(DAYS)[day],
        }
    )


def write_lake(path, table, kind="parquet", storage_options=None, **options):
    """Write a file for each day, in a folder that names it."""
    for day, rows in table.groupby("day"):
        url, rows = f"{path}/day={day}/part.{kind}", rows.drop(columns="day")
        with fsspec.open(url, "wb", **storage_options or {}) as file:
            if kind == "parquet":
                rows.to_parquet(file, index=False, **options)
            else:
                rows.to_csv(file, index=False, compression="gzip" if "gz" in kind else None)


@contextmanager
def counting(folder):
    """Yield a URL of a local folder, and an object whose `n_bytes` have been fetched from it."""
    count, local, lock = SimpleNamespace(n_bytes=0), fsspec.filesystem("file"), Lock()

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            return self.fs.cat_file(self.path, start, end)

    class Counting(AbstractFileSystem):
        protocol, root_marker = f"counting{secrets.token_hex(4)}", "/"

        def ls(self, path, detail=True, **_):
            return local.ls(self._strip_protocol(path), detail)

        def info(self, path, **_):
            return local.info(self._strip_protocol(path))

        def cat_file(self, path, start=None, end=None, **_):
            content = local.cat_file(self._strip_protocol(path), start, end)
            with lock:  # files are read on several threads
                count.n_bytes += len(content)
            return content

        def _open(self, path, mode="rb", block_size=None, **_):
            return File(self, path, mode, block_size or "default")

    fsspec.register_implementation(Counting.protocol, Counting)
    yield f"{Counting.protocol}://{Path(folder).absolute()}", count

"""The same rows give the same results from every source, in any order."""

import tempfile
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray
import zarr
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import dgd
from dgd import thresholds
from dgd.values.fields import MISSING_LABELS

N = 36


def near(start, spread):
    """Integers that are close together, so that any rounding would merge them."""
    return st.integers(start, start + spread)


def is_plain_text(text):
    """Whether a text file can hold it: as text, and not as padding, a number or a gap."""
    odd = text != text.strip() or text.lower() in MISSING_LABELS or "\r" in text
    return not odd and unicodedata.is_normalized("NFC", text) and text[0] not in "=+-@"


TEXT = st.text("ab,;\"'\n é漢\\%/7", min_size=1, max_size=5).filter(is_plain_text).map("k{}".format)
NANOSECONDS = near(1_700_000_000 * 10**9, 5)
TYPES = {
    "id": ("Int64", near(2**60, 5) | near(-(2**63) + 2, 5)),
    "unsigned id": ("UInt64", near(2**64 - 9, 5)),
    "integer": ("Int32", st.integers(-20, 20)),
    "float": ("float64", st.floats(-1e25, 1e25).map(lambda x: x + 0.0)),
    "float32": ("float32", st.integers(-30, 30).map(lambda k: np.float32(k / 10))),
    "boolean": ("boolean", st.booleans()),
    "text": (object, TEXT),
    "day": ("datetime64[s]", st.dates(pd.Timestamp("1700").date(), pd.Timestamp("2200").date())),
    "nanoseconds": ("datetime64[ns]", NANOSECONDS),
    "zoned": ("datetime64[ns, Asia/Kolkata]", NANOSECONDS),
    "duration": ("timedelta64[ns]", near(10**9, 3) | st.integers(-(10**15), 10**15)),
}


@st.composite
def tables(draw, type):
    """A frame whose column `v` has the type. Its rows without a value come last."""
    dtype, values = TYPES[type]
    distinct = draw(st.lists(values, min_size=2, max_size=5, unique=True))
    n_gaps, rng = draw(st.sampled_from([0, 3])), np.random.default_rng(draw(st.integers(0, 99)))
    which = np.arange(N) % len(distinct)
    v = pd.Series([*(distinct[k] for k in which[: N - n_gaps]), *[None] * n_gaps], dtype=object)
    v = pd.Series(pd.array(v, "Int64") if "ns" in str(dtype) else v)
    if "ns" in str(dtype):
        ticks = v.to_numpy("int64", na_value=np.iinfo("int64").min)
        v = pd.Series(ticks.view("m8[ns]" if type == "duration" else "M8[ns]"))
        v = v.dt.tz_localize("UTC") if type == "zoned" else v
    x = rng.normal(size=N)
    y = x + which**2 + rng.normal(size=N)
    return pd.DataFrame({"row": np.arange(N), "x": x, "v": v.astype(dtype), "y": y})


def as_csv(frame, folder):
    frame.to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


def as_parquet(frame, folder):
    frame.to_parquet(folder / "t.parquet", row_group_size=10)
    return folder / "t.parquet"


def as_zarr(frame, folder):
    """xarray has no zones, and no gaps in truth values. Gaps in integers are a fill value."""
    v, attributes = frame.v, {}
    if v.dtype == "boolean" and v.hasnans:
        return None
    if v.dtype.kind in "iu":
        attributes = {"_FillValue": 99}
        v = v.fillna(99)
    v = v.dt.tz_convert(None) if getattr(v.dtype, "tz", None) else v
    values = np.array(v.fillna("").tolist()) if v.dtype == object else v.to_numpy()
    columns = {name: ("sample", frame[name].to_numpy()) for name in ("row", "x", "y")}
    dataset = xarray.Dataset({**columns, "v": ("sample", values, attributes)})
    with zarr.config.set({"array.write_empty_chunks": True}):
        dataset.to_zarr(
            folder / "t.zarr", consolidated=False, zarr_format=2, write_empty_chunks=True
        )
    return folder / "t.zarr"


def as_dask(frame, folder):
    """`from_pandas` would take two frames for one if their long integers are one float64."""
    return dd.from_delayed(
        [dask.delayed(frame[at : at + 12], name=uuid4().hex) for at in (0, 12, 24)], meta=frame[:0]
    )


def as_duckdb(frame, folder):
    """DuckDB has zones and durations only to the microsecond."""
    coarse = frame.v.dtype.kind == "m" or getattr(frame.v.dtype, "tz", None)
    return None if coarse else duckdb.connect().from_arrow(pa.Table.from_pandas(frame))


@dataclass
class Source:
    """One way to hold the rows. With `stored` they are written to a store before they are used."""

    write: object
    stored: bool = False

    def prepared(self, frame, folder):
        folder.mkdir()
        self.folder, self.rows = folder, self.write(frame, folder)
        return self.rows is not None

    def open(self, **roles):
        data = dgd.open_dataset(self.rows, target="y", **roles)
        return (
            data.to_zarr(tempfile.mkdtemp(dir=self.folder), chunk_rows=20) if self.stored else data
        )


SOURCES = {
    "pandas": Source(lambda frame, _: frame),
    "csv": Source(as_csv),
    "parquet": Source(as_parquet),
    "zarr": Source(as_zarr),
    "store of csv": Source(as_csv, stored=True),
    "store of parquet": Source(as_parquet, stored=True),
    "lazy polars": Source(lambda frame, _: pl.from_pandas(frame).lazy()),
    "duckdb": Source(as_duckdb),
    "dask": Source(as_dask),
}


def literal(value):
    if isinstance(value, str):
        return "'{}'".format(value.replace("'", "''"))
    if isinstance(value, pd.Timedelta):
        return repr(
            int(value.value / 864e11) + np.fmod(value.value, 86_400 * 10**9).item() / 864e11
        )
    return value.isoformat() if isinstance(value, pd.Timestamp) else str(value)


def numbers_of(data, name="row"):
    return sorted(data.to_dask()[0].compute()[:, data.feature_names.index(name)])


def read_back(path, like):
    """Return the column `v` of predictions, in the type of `like`. Text files give text."""
    table = pd.read_parquet(path, dtype_backend="pyarrow").astype({"row": int}).sort_values("row")
    text = [None if value is pd.NA else str(value) for value in table.v]
    if like.dtype.kind == "M":
        times = pd.Series(pd.to_datetime(text, utc=True, format="ISO8601"))
        return table, times.dt.tz_convert(getattr(like.dtype, "tz", None))
    convert = {"m": pd.Timedelta, "b": "True".__eq__, "i": int, "u": int, "f": float, "O": str}
    values = [value and convert[like.dtype.kind](value) for value in text]
    return table, pd.Series(values, dtype=object).astype(like.dtype)


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("n_tables", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_a_value_is_itself(type, n_tables, monkeypatch):
    monkeypatch.setattr(thresholds, "CSV_PIECE_BYTES", 700)
    seen = []

    @settings(max_examples=n_tables + 1, phases=[Phase.generate])
    @given(tables(type))
    def check(frame):
        seen.append(frame)
        if len(seen) > 1:  # the first is always the simplest
            with tempfile.TemporaryDirectory() as folder:
                compare_sources(frame, Path(folder))

    check()
    assert len(seen) > 1


def compare_sources(frame, folder):
    whole, pivot = frame.dropna(), frame.v.iloc[1]
    codes = whole.v.factorize()[0]
    by_level = np.c_[whole.x, np.eye(codes.max() + 1)[codes]]
    fitted = by_level @ np.linalg.lstsq(by_level, whole.y)[0]
    plain = dgd.LinearRegression().fit(whole[["x"]], whole.y)
    clustered = plain.summary((whole[["x"]], whole.y), cov_type="cluster", groups=codes)
    models, sides = [], []
    for at, (name, source) in enumerate(SOURCES.items()):
        if not source.prepared(frame.sample(frac=1, random_state=at), folder / name):
            continue
        note(name)
        levels = source.open(features=["x", "v"], categorical="v", keep="row")
        models.append(dgd.LinearRegression().fit(levels.dropna()))
        assert models[-1].term_names_ == models[0].term_names_, name
        assert len(levels.levels["v"]) == codes.max() + 1, name
        for model in models[0], models[1 % len(models)]:
            model.write_predictions(levels, folder / "p.parquet")
            found = pd.read_parquet(folder / "p.parquet").astype({"row": int}).sort_values("row")
            np.testing.assert_allclose(
                found.prediction[: len(whole)], fitted, 1e-9, 1e-9, err_msg=name
            )
            assert found.prediction[len(whole) :].isna().all(), name

        kept = source.open(features=["x", "row"], keep="v")
        present = frame.v.notna()
        conditions = {"==": frame.v == pivot, "<": whole.v < pivot}
        for sign, expected in conditions.items():
            rows = expected.index[expected.fillna(False).astype(bool)].tolist()
            assert numbers_of(kept.where(f"v {sign} {literal(pivot)}")) == rows, (name, sign)
        assert numbers_of(kept.where("v is null")) == frame.row[~present].tolist(), name
        sides.append(numbers_of(kept.split(0.5, by="v")[0]))
        assert sides[-1] == sides[0], name

        summary = plain.summary(kept.dropna("v"), cov_type="cluster", groups="v")
        assert summary.n_groups == clustered.n_groups, name
        np.testing.assert_allclose(summary.stderr, clustered.stderr, 1e-8, err_msg=name)
        plain.write_predictions(kept, folder / "p.parquet", keep=["row", "v"])
        values = read_back(folder / "p.parquet", frame.v)[1]
        assert values[present].tolist() == whole.v.tolist(), name
        assert values[~present].isna().all(), name

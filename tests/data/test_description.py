"""What `dgd info` and `describe` say of a table, and that the command they suggest runs."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from houses import CLEAN, HOUSES, N, command, i, opened, with_line

import dgd
from dgd.formats.tables.spill import SpillFile
from dgd.formats.tables.table import Table

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")

NUMBERS = HOUSES[["rooms", "area", "price"]]


@pytest.fixture
def info(capsys):
    """Describe a path, and run the command that is suggested. Return the text and the command."""

    def run(path, *arguments):
        text, _, line = command(capsys, "info", path, *arguments).out.partition("  dgd fit ")
        if line:
            command(capsys, "fit", *shlex.split(line))
        return text, line.strip()

    return run


def row(text, name):
    """Return the words in the line about a column."""
    return next(line.split()[1:] for line in text.splitlines() if line.startswith(f"  {name}  "))


def written(content):
    Path("h.csv").write_text(content if isinstance(content, str) else content.to_csv(index=False))
    return "h.csv"


def test_each_column_and_the_command(info):
    text, line = info(written(with_line(5, "3,2024-01-01,Oslo,1,,1")))
    assert text.startswith("Table: 40 rows × 6 columns")
    assert row(text, "date")[:3] == ["timestamp", "0", "feature"]
    assert row(text, "town") == [
        "text",
        "0",
        "3",
        "categorical",
        "'Bergen',",
        "'Oslo',",
        "'Tromsø'",
    ]
    assert row(text, "rooms") == ["integer", "0", "5", "feature", "1", "to", "5"]
    assert row(text, "area")[:2] == ["float", "1"]
    assert line == "h.csv --target price --categorical town --keep id --dropna"


@pytest.mark.usefixtures("small_pieces")
def test_a_type_is_judged_on_all_cells_and_nothing_is_spilled(info, capsys, monkeypatch):
    monkeypatch.setattr("dgd.formats.files.csv_options._SAMPLE_ROWS", 5)
    late = {
        "half": [*i[:-1].astype(str), "0.5"],
        "ticket": [*i[:-1].astype(str), "A/5"],
        "pool": ["NA"] * (N - 2) + ["Good", "Fair"],
        "day": [""] * 10 + ["2024-01-02"] * (N - 10),
        "sold": [""] * 10 + ["true", "false"] * 15,
        "shop": 2**60 + i % 5,
    }
    text, line = info(written(pd.DataFrame(late).join(NUMBERS)))
    kinds = [row(text, name)[0] for name in late]
    assert kinds == ["float", "text", "text", "timestamp", "boolean", "integer"]
    assert (row(text, "pool")[1:3], row(text, "shop")[2]) == (["38", "2"], "5")
    assert re.search(r"'A/5' at line 41 .* na_values", text)
    assert line == "h.csv --target price --keep ticket,pool,day,shop --dropna"
    monkeypatch.delattr(SpillFile, "put")
    command(capsys, "info", "h.csv")


@pytest.mark.parametrize(
    ("content", "note", "option"),
    [
        (CLEAN + "Total,,Oslo,120,40000,20000\n", "total_row=False", "total_row=true"),
        (NUMBERS.to_csv(index=False, header=False), "header=True", "header=false"),
        ("x;y\n1,234;1\n5;2\n7;2\n", "thousands=','", "decimal=,"),
        (HOUSES.assign(area=HOUSES.area.map("{:,}".format)), "thousands", "thousands=,"),
        (HOUSES.assign(town=np.array(["NA", "FR", "DE"])[i % 3]), "na_values='NA'", "na_values="),
        (CLEAN.replace("Oslo", "OSLO", 1), "match_case=False", "match_case=true"),
        (HOUSES.assign(date=[f"0{k % 9 + 1}/02/2024" for k in i]), "date_format=", "id,date"),
        (CLEAN.replace("rooms", "area"), "area (column 3)", "--features date,town"),
        (NUMBERS.to_csv(), "no name", "h.csv --target price"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_a_doubt_is_a_note(info, content, note, option):
    text, line = info(written(content))
    assert note in text
    assert option in line


@pytest.mark.parametrize(("content", "note"), [("a\n1\n2\n", "delimiter"), ("a,b\n", "no rows")])
def test_a_table_that_cannot_be_fitted_is_described(info, content, note):
    text, line = info(written(content))
    assert (note in text, line) == (True, "")


def test_dropna_is_not_suggested_where_it_loses_most_rows_or_a_class(info):
    gappy = HOUSES.assign(rooms=HOUSES.rooms.mask(i % 3 == 0), area=HOUSES.area.mask(i % 3 == 1))
    assert info(written(gappy))[1].endswith("--fillna mean")
    rare = NUMBERS.assign(area=NUMBERS.area.mask(i < 4), price=(i < 4) * 1)
    assert info(written(rare))[1] == "h.csv --target price --model logistic --fillna mean"


def test_levels_are_capped(info):
    text, _ = info(written("name,x,y\n" + "".join(f"n{k},{k},{k % 7}\n" for k in range(1500))))
    assert row(text, "name")[:4] == ["text", "0", ">1,000", "kept"]


def test_any_name_is_quoted_for_a_shell(capsys):
    names = ["-a=b", 'it\'s "$(touch run)", so', "new\nline\x1b[2J"]
    written(pd.DataFrame(dict.fromkeys(names, HOUSES.town)).join(NUMBERS))
    out = command(capsys, "info", "h.csv").out
    echo = ["bash", "-c", "printf '%s\\0' " + out.partition("  dgd fit ")[2]]
    words = subprocess.run(echo, capture_output=True, text=True, check=True).stdout
    command(capsys, "fit", *words.split("\0")[:-1], "--model", "ridge", "--out", "m.npz")
    assert list(dgd.load("m.npz").feature_names_in_[:3]) == names
    assert "\x1b" not in out
    assert not Path("run").exists()


def test_nested_columns(info):
    columns = {
        "ragged": [[1] * (k % 3) for k in i],
        "struct": [{"a": 1}] * N,
        "map": pa.array([[("a", 1)]] * N, pa.map_(pa.string(), pa.int8())),
        "bytes": [b"\xff"] * N,
        "embedding": [None, *([k % 4, k * k] for k in i[1:])],
    }
    pq.write_table(pa.table({**columns, "price": HOUSES.price}), "h.parquet")
    text, line = info("h.parquet")
    assert [row(text, name)[0] for name in columns] == ["other"] * 4 + ["vector"]
    assert line == "h.parquet --target price --features embedding --dropna"


def test_files_that_differ_in_their_columns(info):
    Path("lake").mkdir()
    HOUSES.drop(columns=["id", "date"]).to_csv("lake/a.csv", index=False)
    NUMBERS.assign(more=1).to_csv("lake/b.csv", index=False)
    text, line = info("lake")
    assert (row(text, "town")[1], "'more'" in text) == ("40", True)
    assert line == "lake --target price --features rooms,area"


def test_stores_groups_and_svmlight(info):
    opened(with_line(5, "3,2024-01-01,Oslo,1,,1")).to_zarr("h.zarr")
    text, line = info("h.zarr")
    assert (row(text, "area")[1], line) == ("1", "h.zarr --dropna")
    grid = {name: (("t", "u"), NUMBERS[name].to_numpy().reshape(8, 5)) for name in NUMBERS}
    xr.Dataset(grid).to_zarr("x.zarr", consolidated=False)
    text, line = info("x.zarr")
    assert row(text, "area") == ["float64", "8", "×", "5", "t,", "u"]
    assert line == "x.zarr --target rooms --features area,price"
    Path("s.svm").write_text("1.5 1:2\n2 3:1\n4 1:1 3:5\n")
    assert info("s.svm")[0].startswith("Dataset: 3 rows × 3 features")


def test_views_are_honoured(info):
    assert info(written(CLEAN), "--where", "rooms > 3")[0].startswith("Dataset: 16 rows")
    for source in HOUSES, "h.csv":
        data = dgd.open_dataset(source, target="price")
        assert data.describe().startswith("Dataset: 40 rows × 5 features")
        assert row(data.where("rooms > 3").describe(), "rooms")[-2:] == ["4,", "5"]
    assert "target='price', categorical=['town'], keep=['id'])" in data.describe()


def test_repr_reads_no_rows(monkeypatch):
    data = opened()
    monkeypatch.delattr(Table, "read")
    assert re.search(r"files +'.*h\.csv'", repr(data))

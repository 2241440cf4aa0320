"""CSV and Parquet files as people save them, from ingesting to predictions."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
import zstandard

import dgd
from dgd import thresholds
from dgd.cli import main
from dgd.formats.files import csv_file

N = 40
i = np.arange(N)
HOUSES = pd.DataFrame(
    {
        "id": [f"{k:04}" for k in i],
        "date": (np.datetime64("2024-01-01") + 9 * i).astype(str),
        "town": np.array(["Oslo", "Tromsø", "Bergen"])[i % 3],
        "rooms": i % 5 + 1,
        "area": 990.25 + i * i % 17 * 3.5,
    }
)
HOUSES["price"] = 7 + 2 * HOUSES.rooms + 0.5 * HOUSES.area + np.array([10, -4, 0])[i % 3]
TRUTH = {"town[Oslo]": 10, "town[Tromsø]": -4, "rooms": 2, "area": 0.5}
CLEAN = HOUSES.to_csv(index=False, lineterminator="\n")
COLUMNS = {"target": "price", "categorical": "town", "keep": ["id", "date"]}
FLAGS = "--target", "price", "--categorical", "town", "--keep", "id,date"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(thresholds, "CSV_PIECE_BYTES", 150)
        monkeypatch.setattr(thresholds, "SPILL_BYTES", 200)


def opened(content=CLEAN, name="h.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return dgd.open_dataset(name, **{**COLUMNS, **options})


def assert_truth(data, n=N):
    model = dgd.LinearRegression().fit(data)
    names = [name.lower() for name in model.term_names_]
    assert dict(zip(names, model.coef_, strict=True)) == pytest.approx(
        {k.lower(): v for k, v in TRUTH.items()}
    )
    assert (model.n_samples_, model.intercept_) == (n, pytest.approx(7))
    return model


def with_line(number, text, content=CLEAN):
    lines = content.split("\n")
    lines[number - 1] = text
    return "\n".join(lines)


def command(capsys, *arguments, status=0):
    assert main(list(arguments)) == status
    return capsys.readouterr()


SAVED = {
    "semicolons and decimal commas": HOUSES.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": HOUSES.to_csv(index=False, decimal=","),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "quotes": HOUSES.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "spaced quotes": HOUSES.to_csv(index=False, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "padding": CLEAN.replace(",", " , "),
    "capitals": with_line(1, "ID,Date,Town,Rooms,Area,PRICE"),
    "names in apostrophes": with_line(1, "'id','date','town','rooms','area','price'"),
    "empty rows": "\n\n"
    + CLEAN.replace("\n0003", "\n\n  \n0003").replace("\n0020", "\n,,,,,\n0020")
    + ",,,,,\n\n",
    "double spacing": CLEAN.replace("\n", "\r\r\n"),
    "title": "Houses, sold in 2024\n\n" + CLEAN,
    "padded title": "Houses,,,,,\n,,,,,\n" + CLEAN,
    "group names": "key,key,place,size,size,money\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "last separators": CLEAN.replace("\n", ",\n"),
    "last separators below the header": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "an index": HOUSES.to_csv(),
    "other order": HOUSES.iloc[:, ::-1].to_csv(index=False),
    "line breaks in cells": HOUSES.assign(id='a,\n"b"\n').to_csv(index=False),
    "an inch mark": CLEAN.replace("0007", '7" disk'),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it(name, pieces):
    assert_truth(opened(SAVED[name]))
    assert_truth(opened(SAVED[name], keep=None, features=["rooms", "area"]))


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("h.csv", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", zstandard.compress),
        ("zip", zipped),
    ],
)
def test_compressed_files(ending, compress, pieces):
    content = compress(CLEAN.encode())
    assert_truth(opened(content, f"h.csv.{ending}"))
    with pytest.raises(dgd.DataError, match=r"h\.csv"):
        assert_truth(opened(content[:-30], f"h.csv.{ending}"))


@pytest.mark.parametrize(
    ("content", "message", "way_out"),
    [
        (CLEAN.encode("cp1252"), "encoding=", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
        (
            HOUSES.assign(area=HOUSES.area.map("{:,}".format)).to_csv(index=False),
            "thousands",
            {"thousands": ","},
        ),
        (
            CLEAN.replace("Oslo", "Oslo.").replace("Oslo.", "Oslo", 1),
            "match_case",
            {"match_case": False},
        ),
        (CLEAN + "Total,,Oslo,120,40000,20000\n", "total_row", {"total_row": True}),
        (
            CLEAN.replace("Oslo", "OSLO").replace("OSLO", "Oslo", 1),
            "match_case",
            {"match_case": False},
        ),
    ],
)
def test_a_message_names_the_option_that_settles_it(content, message, way_out):
    with pytest.raises(dgd.DataError, match=message):
        assert_truth(opened(content))
    assert_truth(opened(content, read_options=way_out))


@pytest.mark.parametrize(("mark", "as_decimal"), [(",", 1.234), (".", 1.234)])
def test_three_digits_after_a_mark_are_ambiguous(mark, as_decimal):
    content, options = (
        f"x;y\n1{mark}234;1\n5;2\n",
        {"target": "y", "keep": None, "categorical": None},
    )
    with pytest.raises(dgd.DataError, match=r"decimal=.*thousands="):
        opened(content, **options).to_dask()
    for option, value in ("decimal", as_decimal), ("thousands", 1234):
        assert (
            opened(content, **options, read_options={option: mark}).to_dask()[0][0, 0].compute()
            == value
        )


def test_a_file_without_a_header():
    Path("n.csv").write_text("1,2\n2,4\n3,6.5\n")
    with pytest.raises(dgd.DataError, match="header=False"):
        dgd.open_dataset("n.csv")
    assert (
        dgd.open_dataset("n.csv", target="column1", read_options={"header": False}).n_samples == 3
    )


def test_na_may_be_namibia():
    content = CLEAN.replace("Oslo", "NA").replace("Tromsø", "NO").replace("Bergen", "DE")
    with pytest.raises(dgd.DataError, match="na_values"):
        dgd.LinearRegression().fit(opened(content).dropna())
    assert opened(content, read_options={"na_values": ""}).levels == {"town": ["NA", "NO", "DE"]}
    assert opened(content, read_options={"na_values": "NA"}).dropna().n_samples == 26


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "NULL", "NaN", "#N/A", "?", " "])
def test_missing_values(gap, pieces):
    content = with_line(
        30, f"x,2024-01-01,{gap},1,1,1", with_line(33, f"x,2024-01-01,Oslo,1,{gap},1")
    )
    with pytest.raises(dgd.DataError, match=r"line 30 of .*h\.csv, column 'town'.*dropna"):
        assert_truth(opened(content))
    assert_truth(data := opened(content).dropna(), N - 2)
    assert str(data.dropped()) == "2 of 40 rows have missing values: 'town' in 1, 'area' in 1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x,x,Oslo,1,12 m2,1", r"'area' has '12 m2' at line 35 of .*h\.csv"),
        ("x,x,Oslo,1,1,#DIV/0!", r"'price' has '#DIV/0!' at line 35"),
        ("x,x,Oslo,1,1,5,1", r"Line 35 .* has 7 cells"),
        ("x,x,Oslo,1", r"Line 35 .* has 4 cells"),
    ],
)
def test_a_bad_cell_is_located(line, message, pieces):
    content = with_line(
        35, line, "Title\n" + CLEAN.replace("0002", '"two\nlines"').replace("\n0009", "\n\n0009")
    )
    for options in {}, {"keep": None, "features": ["rooms", "area"]}:
        with pytest.raises(dgd.DataError, match=message):
            assert_truth(opened(content, **options))


def test_names_and_text():
    with pytest.raises(dgd.DataError, match=r"'price' has '\$514"):
        assert_truth(opened(HOUSES.assign(price=HOUSES.price.map("${}".format)).to_csv()))
    with pytest.raises(dgd.DataError, match="Did you mean 'price'"):
        opened(target="prize")
    with pytest.raises(dgd.DataError, match=r"'town' has 'Oslo' at line 2.*categorical"):
        assert_truth(opened(categorical=None))
    with pytest.raises(dgd.DataError, match="More than one column"):
        assert_truth(opened(with_line(1, "id,date,town,area,area,price")))
    with pytest.raises(dgd.DataError, match="no rows"):
        assert_truth(opened(CLEAN.partition("\n")[0]))


def test_several_files_in_any_order_of_columns():
    Path("parts").mkdir()
    HOUSES[:15].to_csv("parts/part-2.csv", index=False)
    HOUSES[15:].iloc[:, ::-1].to_csv("parts/part-10.csv.gz", index=False, sep=";", decimal=",")
    Path("parts/_SUCCESS").touch()
    for path in "parts", "parts/part-*", ["parts/part-2.csv", Path("parts/part-10.csv.gz")]:
        data = dgd.open_dataset(path, **COLUMNS)
        np.testing.assert_allclose(assert_truth(data).predict(data), HOUSES.price)
    HOUSES.drop(columns="area").to_csv("parts/part-11.csv", index=False)
    with pytest.raises(dgd.DataError, match=r"no 'area' in .*part-11"):
        assert_truth(dgd.open_dataset("parts", **COLUMNS))


def test_parquet_plain_partitioned_and_remote():
    HOUSES.astype({"town": "category"}).set_axis(i * 7 % 11).to_parquet(
        "h.parquet", row_group_size=7
    )
    assert_truth(dgd.open_dataset("h.parquet", target="price", keep=["id", "date"]))
    HOUSES.to_parquet("parts", partition_cols=["town", "rooms"])
    assert_truth(dgd.open_dataset("parts", **COLUMNS))
    fsspec.filesystem("memory").pipe(
        {"/r/h.parquet": Path("h.parquet").read_bytes(), "/r/h.csv": CLEAN.encode()}
    )
    assert_truth(dgd.open_dataset("memory://r/h.*", **COLUMNS), 2 * N)
    with pytest.raises(dgd.DataError, match="damaged"):
        opened(Path("h.parquet").read_bytes()[:-9], "cut.parquet")


def test_text_is_parsed_once_and_leaves_nothing(pieces, monkeypatch, tmp_path):
    parse, lines = csv_file._Parser.parse, []
    monkeypatch.setattr(csv_file._Parser, "parse", lambda *a: lines.append(a[-1]) or parse(*a))
    (scratch := tmp_path / "scratch").mkdir()
    with dask.config.set({"temporary-directory": str(scratch)}):
        train, test = opened().split(test_where="rooms == 2")
        assert dgd.LinearRegression(solver="gd").fit(train).score(test) == pytest.approx(1)
    assert len(lines) == len(set(lines))
    assert not list(scratch.iterdir())
    opened(with_line(3, ""))
    assert test.n_samples == 7


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("town == 'Oslo' and not rooms > 2", (HOUSES.town == "Oslo") & (HOUSES.rooms <= 2)),
        (
            'town in ("Oslo", "Bergen") or price < 520',
            (HOUSES.town != "Tromsø") | (HOUSES.price < 520),
        ),
        ("date >= 2024-06-01", HOUSES.date >= "2024-06-01"),
        (
            "'2024-03-01' <= Date < '2024-06-01T12:00'",
            HOUSES.date.between("2024-03-01", "2024-06-01"),
        ),
        ("id >= 30 AND `area` != 990.25", (i >= 30) & (HOUSES.area != 990.25)),
        ("id = '0007' or id < rooms", (i == 7) | (i < HOUSES.rooms)),
    ],
)
@pytest.mark.parametrize("form", ["csv", "zarr", "typed", "xarray"])
def test_conditions(condition, expected, form, pieces):
    data = opened()
    if form == "typed":
        HOUSES.assign(date=pd.to_datetime(HOUSES.date, utc=True)).to_parquet("h.parquet")
        data = dgd.open_dataset("h.parquet", **COLUMNS)
    if form == "xarray":
        columns = {name: ("row", np.array(HOUSES[name].tolist())) for name in HOUSES}
        columns["date"] = "row", columns["date"][1].astype("M8[s]")
        xarray.Dataset(columns).to_zarr("x.zarr", consolidated=False, zarr_format=2)
        data = dgd.open_dataset("x.zarr", features=["town", "Rooms", "area"], **COLUMNS)
    data = data if form == "csv" else data.to_zarr("h.zarr", chunk_rows=9)
    train, test = data.split(test_where=condition)
    for view, rows in (data.where(condition), expected), (test, expected), (train, ~expected):
        assert view.to_dask()[1].compute().tolist() == HOUSES.price[rows].tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%Y/%m/%d %H:%M",
        "%Y%m%d",
        "%Y-%m-%dT%H:%M:%SZ",
    ],
)
def test_dates_as_people_write_them(spelling, pieces):
    content = HOUSES.assign(date=pd.to_datetime(HOUSES.date).dt.strftime(spelling)).to_csv(
        index=False
    )
    assert opened(content, keep=None, features=["area"]).where("date < 2024-02-07").n_samples == 5


def test_a_date_in_a_condition_need_not_be_declared():
    assert_truth(opened(keep="id").split(test_where="date >= 2024-11-01")[0], 34)


def test_day_or_month_first_is_not_guessed():
    content = HOUSES.assign(date=[f"{k % 12 + 1}/2/2024" for k in i]).to_csv(index=False)
    with pytest.raises(dgd.DataError, match="date_format"):
        opened(content).where("date < 2024-02-01")
    stored = opened(content, read_options={"date_format": "%m/%d/%Y"}).to_zarr("h.zarr")
    assert stored.where("date < 2024-02-01").n_samples == 4


@pytest.mark.parametrize(
    "condition",
    [
        "__import__('os').mkdir('x')",
        "rooms >",
        "rooms > 1 1",
        "1 < 2",
        "roms > 1",
        "town > 3",
        "area > 'big'",
        "(" * 999,
    ],
)
def test_bad_conditions(condition):
    with pytest.raises(ValueError, match=r"condition|Did you mean|must be"):
        opened().where(condition).n_samples  # noqa: B018


def test_appending(capsys, pieces):
    early = (HOUSES.town == "Oslo") | (i == 1)
    HOUSES[early].to_csv("a.csv", index=False)
    HOUSES[~early].iloc[::-1, ::-1].to_csv("b.csv", index=False)
    command(capsys, "ingest", "a.csv", "h.zarr", *FLAGS, "--chunk-rows", "6")
    command(capsys, "ingest", "b.csv", "h.zarr", "--append")
    Path("copy.csv").write_bytes(Path("a.csv").read_bytes())
    assert (
        "already holds" in command(capsys, "ingest", "copy.csv", "h.zarr", "--append", status=1).err
    )
    assert "--append" in command(capsys, "ingest", "a.csv", "h.zarr", *FLAGS, status=1).err
    Path("bad.csv").write_text(with_line(39, "x,x,Alta,1,x,1"))
    command(capsys, "ingest", "bad.csv", "h.zarr", "--append", status=1)
    assert_truth(data := dgd.open_dataset("h.zarr"))
    group = zarr.open_group("h.zarr", mode="r")
    assert group["X"].shape == (N, 3)
    assert sorted(group["kept/0"][:]) == HOUSES.id.tolist()
    assert_truth(data.where("id >= 3").to_zarr("h.zarr", mode="a"), 2 * N - 3)


def test_levels_are_those_of_the_fitted_rows(anywhere):
    data = opened(categorical=["town", "rooms"]).to_zarr("h.zarr")
    train, test = data.split(test_where="town == 'Bergen' or rooms in (1, 3)")
    model = dgd.LinearRegression().fit(train)
    assert model.term_names_ == ["town[Tromsø]", "rooms[4]", "rooms[5]", "area"]
    assert dgd.Ridge().fit(train).term_names_[:3] == ["town[Oslo]", "town[Tromsø]", "rooms[2]"]
    assert dgd.LinearRegression(fit_intercept=False).fit(train).term_names_[:3] == [
        "town[Oslo]",
        "town[Tromsø]",
        "rooms[4]",
    ]
    with pytest.raises(dgd.DataError, match=r"'rooms' has the level '1' at row 0.*unknown="):
        model.score(test)
    assert np.isnan(model.predict(test, unknown="nan")).all()
    assert model.predict(test, unknown="reference")[0].compute() == pytest.approx(
        HOUSES.price[0] + 2
    )
    assert model.count_unseen(test) == test.n_samples


def test_new_rows_match_by_name_in_any_container():
    model = assert_truth(opened())
    new = HOUSES.drop(columns="price").iloc[::-1, ::-1]
    new.to_csv("new.csv", index=False)
    for X in (
        new,
        new.astype({"town": "category"}),
        dgd.open_dataset("new.csv"),
        dgd.open_dataset("new.csv").dropna().where("date > 2020-01-01"),
        xarray.Dataset.from_dataframe(new[["town", "rooms", "area"]]),
        new[["town", "rooms", "area"]].to_numpy(),
    ):
        np.testing.assert_allclose(model.predict(X), HOUSES.price[::-1])


@pytest.mark.parametrize("out", ["p.csv", "p.csv.gz", "p.parquet", "p.zarr"])
@pytest.mark.parametrize("source", ["new.csv", "new.zarr"])
def test_predictions(out, source, capsys, pieces):
    assert_truth(opened()).save("m.npz")
    new = HOUSES.drop(columns="price").iloc[:, ::-1].copy()
    new.loc[3, "area"], new.loc[30, "town"] = np.nan, "Alta"
    new.to_csv("new.csv", index=False)
    command(capsys, "ingest", "new.csv", "new.zarr", *FLAGS[2:])
    arguments = "predict", "m.npz", source, "--out", out, "--keep", "id,town"
    assert "'Alta'" in command(capsys, *arguments, status=1).err
    assert sorted(path.name for path in Path().iterdir()) == [
        "h.csv",
        "m.npz",
        "new.csv",
        "new.zarr",
    ]
    said = command(capsys, *arguments, "--unknown", "nan").err
    assert "1 have a missing feature" in said
    assert "1 have an unseen level" in said
    if out == "p.zarr":
        found = pd.DataFrame(
            {name: array[:].tolist() for name, array in zarr.open_group(out).arrays()}
        )
    else:
        found = pd.read_parquet(out) if out == "p.parquet" else pd.read_csv(out, dtype={"id": str})
    assert (found.id.tolist(), found.town.tolist()) == (new.id.tolist(), new.town.tolist())
    np.testing.assert_allclose(found.prediction, HOUSES.price.mask(np.isin(i, [3, 30])))


def test_the_input_is_never_overwritten(capsys):
    assert_truth(data := opened()).save("m.npz")
    data.to_zarr("h.zarr")
    Path("link.csv").symlink_to("h.csv")
    for source, out in (
        ("h.csv", "./h.csv"),
        ("h.csv", "link.csv"),
        ("h.zarr", "h.zarr"),
        ("h.csv", "h.zarr"),
    ):
        command(capsys, "predict", "m.npz", source, "--out", out, status=1)
    command(capsys, "fit", "h.csv", *FLAGS, "--out", "h.csv", status=1)
    assert Path("h.csv").read_text(encoding="utf-8") == CLEAN
    assert_truth(dgd.open_dataset("h.zarr"))


def test_text_from_the_data_stays_text(capsys):
    nasty = ["<script>alert(1)</script>", "=cmd|' /C calc'!A0", "\x1b[31m-x"]
    frame = HOUSES.assign(town=np.array(nasty)[i % 3], id=-i).rename(
        columns={"price": "<img src=x>", "area": "^.*$"}
    )
    frame.to_csv("h.csv", index=False)
    flags = "--target", "<img src=x>", *FLAGS[2:], "--model", "ridge", "--where", "`^.*$` > 0"
    assert (
        "\x1b"
        not in command(capsys, "fit", "h.csv", *flags, "--out", "m.npz", "--report", "r.html").out
    )
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    page = Path("r.html").read_text(encoding="utf-8")
    parser.feed(page + dgd.load("m.npz")._repr_html_() + dgd.open_dataset("h.csv")._repr_html_())
    assert "svg" in tags
    assert not tags & {"script", "img", "link"}
    assert "&lt;script&gt;" in page
    command(capsys, "predict", "m.npz", "h.csv", "--keep", "town,id", "--out", "p.csv")
    assert Path("p.csv").read_text().splitlines()[2].startswith("'=cmd|' /C calc'!A0,-1,")


def test_fit_score_and_info(capsys):
    Path("h.csv").write_text(with_line(5, "3,2024-01-01,Oslo,1,,1"), encoding="utf-8")
    fit = command(
        capsys,
        "fit",
        "h.csv",
        *FLAGS,
        "--dropna",
        "--test-where",
        "date >= 2024-11-01",
        "--json",
        "--out",
        "m.npz",
    )
    result = json.loads(fit.out)
    assert (result["coef"], result["n_samples"], result["score"]) == (
        pytest.approx(TRUTH),
        33,
        pytest.approx(1),
    )
    assert "1 of 40 rows" in fit.err
    assert "'area' in 1" in fit.err
    assert json.loads(command(capsys, "score", "m.npz", "h.csv", "--dropna", "--json").out)[
        "r2"
    ] == pytest.approx(1)
    assert "town[Oslo]" in command(capsys, "info", "m.npz").out
    assert "40 rows" in command(capsys, "info", "h.csv").out
    held_out = command(
        capsys, "fit", "h.csv", *FLAGS, "--dropna", "--test-where", "town == 'Tromsø'"
    )
    assert "13 scored rows have an unseen level" in held_out.err


@pytest.mark.parametrize(
    "model",
    [
        "ridge",
        "lasso",
        "elastic-net",
        "ridge-cv",
        "lasso-cv",
        "elastic-net-cv",
        "poisson",
        "logistic",
    ],
)
def test_every_model_from_the_command_line(model, capsys):
    frame = HOUSES.assign(price=np.where(i % 4, "dear", "cheap")) if model == "logistic" else HOUSES
    frame.to_csv("h.csv", index=False)
    fitted = command(
        capsys,
        "fit",
        "h.csv",
        *FLAGS,
        "--model",
        model,
        "--out",
        "m.npz",
        "--report",
        "r.html",
        "--json",
    )
    command(capsys, "predict", "m.npz", "h.csv", "--out", "p.csv")
    scored = command(capsys, "score", "m.npz", "h.csv", "--json")
    assert json.loads(scored.out)["score"] == json.loads(fitted.out)["score"]
    expected = dgd.load("m.npz").predict(frame)
    assert pd.read_csv("p.csv").prediction.tolist() == pytest.approx(expected.tolist())


def test_the_report_bins_every_row():
    from dgd.report.histogram import Histogram

    x, y = np.random.default_rng(0).standard_cauchy((2, 3000)) + 1e6
    whole, parts = Histogram(), [Histogram() for _ in range(3)]
    whole.add(x, y, np.ones(3000))
    for part, rows in zip(parts, np.split(np.argsort(x), 3), strict=True):
        part.add(x[rows], y[rows], np.ones(1000))
    parts[0].merge(parts[2])
    parts[0].merge(parts[1])
    assert parts[0].axes == whole.axes
    assert (parts[0].weights == whole.weights).all()
    assert whole.weights.sum() == 3000


@pytest.mark.parametrize(("noise", "spooled"), [(1, False), (0, True)])
def test_a_one_pass_fit_keeps_no_rows(noise, spooled, pieces, monkeypatch):
    monkeypatch.setattr(thresholds, "STREAM_BYTES", 0)
    frame = pd.DataFrame(np.random.default_rng(0).random((900, 3)), columns=["a", "w", "y"])
    frame.y, frame.loc[5, "a"], frame.loc[9, "w"] = frame.a + noise * frame.y, np.nan, 0
    frame.to_csv("f.csv", index=False)
    data = dgd.open_dataset("f.csv", target="y", weight="w").dropna()
    model, frame = dgd.LinearRegression().fit(data), frame.dropna()
    assert (data.dropped().n_incomplete, data.unread.base.parsed) == (1, spooled)
    expected = dgd.LinearRegression().fit(frame[["a"]], frame.y, frame.w)
    assert (model.n_samples_, model.coef_) == (898, pytest.approx(expected.coef_, rel=1e-12))


def test_files_under_a_client(client, pieces):
    data = opened().where("id >= 0")
    np.testing.assert_allclose(assert_truth(data).predict(data).compute(), HOUSES.price)


def test_a_store_is_scored_on_the_models_own_target(capsys):
    opened().to_zarr("h.zarr")
    fitted = command(capsys, "fit", "h.zarr", "--target", "rooms", "--out", "m.npz", "--json")
    scored = command(capsys, "score", "m.npz", "h.zarr", "--json")
    assert json.loads(scored.out)["score"] == pytest.approx(json.loads(fitted.out)["score"])

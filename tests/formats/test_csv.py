"""CSV files as people save them."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile
from pathlib import Path

import pytest
import zstandard
from houses import (
    CLEAN,
    HOUSES,
    N,
    assert_truth,
    opened,
    with_line,
)

import dgd

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")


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
    assert opened(content, read_options={"na_values": ""}).levels == {"town": ["DE", "NA", "NO"]}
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


@pytest.mark.parametrize("content", ["1,?,3\n2,4,5\n", "1,2,3\n2,,5\n"])
def test_a_gap_does_not_make_the_first_row_a_header(content):
    Path("n.csv").write_text(content)
    with pytest.raises(dgd.DataError, match="header=False"):
        dgd.open_dataset("n.csv")


def test_a_line_longer_than_any_cell_may_be():
    Path("w.csv").write_text(",".join(f"x{j:0999}" for j in range(140)) + "\n" + "1," * 139 + "1\n")
    assert dgd.open_dataset("w.csv").n_samples == 1

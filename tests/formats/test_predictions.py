"""Predictions are written whole, as data, and never over their input."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from houses import (
    CLEAN,
    FLAGS,
    HOUSES,
    assert_truth,
    command,
    i,
    opened,
)

import dgd

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("new.csv", "p.csv.gz"),
        ("new.csv", "p.parquet"),
        ("new.csv", "p.zarr"),
        ("new.zarr", "p.csv"),
        ("new.zarr", "p.zarr"),
    ],
)
def test_predictions(out, source, capsys, small_pieces):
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


@pytest.mark.parametrize("ending", ["gz", "zst", "bz2", "xz", "zip"])
def test_compressed_predictions(ending):
    model = dgd.LinearRegression().fit(X := np.arange(3.0)[:, None], [1, 3, 5])
    model.write_predictions(X, f"p.csv.{ending}")
    assert pd.read_csv(f"p.csv.{ending}").prediction.tolist() == pytest.approx([1, 3, 5])

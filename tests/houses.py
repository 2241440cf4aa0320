"""A small table with a known answer, and the checks and fixtures that tests of files share.

PYTEST_DONT_REWRITE: it is imported before pytest loads it as a plugin.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dgd
from dgd import thresholds
from dgd.cli import main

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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_pieces(monkeypatch):
    """A few lines to a piece, and a spill file from the first of them."""
    monkeypatch.setattr(thresholds, "CSV_PIECE_BYTES", 150)
    monkeypatch.setattr(thresholds, "SPILL_BYTES", 200)


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request):
    if request.param == "in pieces":
        request.getfixturevalue("small_pieces")

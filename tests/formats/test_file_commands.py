"""The commands that fit, score and describe files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from houses import (
    FLAGS,
    HOUSES,
    TRUTH,
    command,
    i,
    opened,
    with_line,
)

import dgd

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")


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


def test_a_store_is_scored_on_the_models_own_target(capsys):
    opened().to_zarr("h.zarr")
    fitted = command(capsys, "fit", "h.zarr", "--target", "rooms", "--out", "m.npz", "--json")
    scored = command(capsys, "score", "m.npz", "h.zarr", "--json")
    assert json.loads(scored.out)["score"] == pytest.approx(json.loads(fitted.out)["score"])

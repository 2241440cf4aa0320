"""Tables have four significant digits, in a terminal and in a notebook."""

import re

import pandas as pd
import pytest

import dgd
from dgd.cli import main

# In each shop the slope is −1/3, the intercept 12,345.6, and the residuals are ±1/7.
ROWS = pd.DataFrame({"shop": ["<a>"] * 4 + ["b"] * 4, "x": [0, 1, 2, 3] * 2})
ROWS["y"] = 12345.6 - ROWS.x / 3 + [1 / 7, -1 / 7, -1 / 7, 1 / 7] * 2


def cells(html):
    return re.findall(r'<td style="text-align:(\w+)">(.*?)</td>', html)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_model_shows_its_table_once_it_is_fitted(grouped):
    model = dgd.LinearRegression(formula="y ~ x")
    model = dgd.PerGroup(model, by="shop") if grouped else model
    assert str(model) == repr(model)
    assert "sk-container" in model._repr_mimebundle_()["text/html"]

    shown = model.fit(ROWS)._repr_mimebundle_()
    assert shown == {"text/plain": str(model), "text/html": model._repr_html_()}
    numbers = {"12,350", "−0.3333", *["0.09035"] * grouped}
    assert numbers <= set(str(model).split())
    words = {"intercept", "x", *["&lt;a&gt;"] * grouped}
    expected = {("right", each) for each in numbers} | {("left", each) for each in words}
    assert expected <= set(cells(shown["text/html"]))


def test_a_chosen_penalty_has_four_digits():
    model = dgd.RidgeCV([1 / 3], formula="y ~ x").fit(ROWS)
    assert "alpha=0.3333 by cross-validation" in str(model)


def test_a_dataset_shows_its_columns_in_a_notebook():
    html = dgd.open_dataset(ROWS, target="y", categorical="shop")._repr_html_()
    assert "8 rows × 2 features" in html
    assert ("left", "&#x27;y&#x27;") in cells(html)


def test_the_commands_print_four_digits_and_json_has_all(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ROWS.to_parquet("rows.parquet")
    dgd.LinearRegression(formula="y ~ x").fit(ROWS).save("model.npz")
    command = ["score", "model.npz", "rows.parquet", "--by", "shop"]
    assert main(command) == 0
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first == "R² 0.8719, RMSE 0.1429, MAE 0.1429, deviance 0.02041"
    assert sorted(last.split()) == ["0.02041", "0.1429", "0.1429", "0.8719", "4", "b"]
    assert main([*command, "--json"]) == 0
    assert '"rmse": 0.14285714' in capsys.readouterr().out

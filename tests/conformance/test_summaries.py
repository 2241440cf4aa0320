"""Summaries in situations that the axes do not reach, with the default thresholds."""

import dask
from calls import EXACT, assert_close
from inputs import COLUMNS, Columns, table
from oracles import MODELS, Oracle

import dgd


def test_clustered_errors_of_some_columns_from_small_files_in_little_memory(tmp_path):
    columns = Columns(n_numbers=40)
    rows = table(columns)
    rows[:600].to_csv(tmp_path / "first.csv", index=False)
    rows[600:].to_csv(tmp_path / "second.csv", index=False)
    data = dgd.open_dataset(tmp_path, target=columns.target)
    with dask.config.set({"dgd.memory": "20kB"}):  # no room for XᵀX
        model = dgd.LinearRegression().fit(data)
        found = model.summary(data, cov_type="cluster", groups="x1", columns=["x0", "x2"])
    expected = Oracle(MODELS["linear"], rows, columns).summary("cluster", "x1")
    assert (model.solver_, found.n_groups) == ("gd", 4)
    assert_close(found.stderr, expected.bse[["intercept", "x0", "x2"]], EXACT)


def test_a_summary_does_not_follow_a_later_fit():
    columns = COLUMNS["dense"]
    oracle = Oracle(MODELS["linear"], table(columns), columns)
    model = dgd.LinearRegression().fit(oracle.X, oracle.y)
    summary = model.summary()
    printed = repr(summary)
    model.fit(oracle.X[:100], -oracle.y[:100])
    expected = oracle.summary("nonrobust").get_prediction().conf_int()
    assert_close(summary.intervals(oracle.X), expected, EXACT)
    assert repr(summary) == printed

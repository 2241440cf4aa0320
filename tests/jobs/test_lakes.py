"""A job on files fixes them when it is submitted."""

import json
from pathlib import Path

import deltalake
import pytest
from houses import command
from lakes import COLUMNS, clicks, write_lake

import dgd

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")

TABLE = clicks(2000)
LONG = {"solver": "gd", "learning_rate": 0.01, "tol": 0, "max_iter": 10**7}


def test_a_lake_on_s3_gives_the_bits_of_threads_and_records_no_secret(s3, two_workers, tmp_path):
    write_lake(url := f"s3://test/{tmp_path.name}", TABLE, storage_options=s3)
    data = dgd.open_dataset(url, **COLUMNS, storage_options=s3).dropna()
    train, _ = data.split(test_where="day >= 2026-03-07")
    job = dgd.submit(dgd.LogisticRegression(), train, "job", client=two_workers)
    assert job.result().coef_.tolist() == dgd.LogisticRegression().fit(train).coef_.tolist()
    text = Path("job/job.json").read_text()
    assert json.loads(text)["format_version"] == 2
    assert "endpoint" not in text


def test_a_delta_table_and_read_options(two_workers):
    deltalake.write_deltalake("delta", TABLE.drop(columns="ts"), partition_by=["country"])
    TABLE.to_csv("t.csv", sep=";", decimal=",", encoding="utf-16")
    expected = dgd.Ridge().fit(dgd.open_dataset(TABLE, **COLUMNS))
    for path, options in ("delta", None), ("t.csv", {"encoding": "utf-16"}):
        data = dgd.open_dataset(path, like=expected, read_options=options)
        model = dgd.submit(dgd.Ridge(), data, f"jobs/{path}", client=two_workers).result()
        assert model.term_names_ == expected.term_names_
        assert model.coef_ == pytest.approx(expected.coef_)


@pytest.mark.parametrize("fault", ["has changed", "has vanished"])
def test_new_files_are_ignored_and_a_changed_one_is_named(fault, two_workers):
    write_lake("lake", TABLE[TABLE.day < "2026-03-08"])
    data = dgd.open_dataset("lake", **COLUMNS)
    job = dgd.submit(dgd.LinearRegression(**LONG), data, "job", client=two_workers)
    job.cancel()
    write_lake("lake", TABLE[TABLE.day == "2026-03-08"])
    job.resume(two_workers).cancel()
    assert job._access.data(job._folder.description()["data"]).n_samples == 1750
    if fault == "has changed":
        write_lake("lake", TABLE[TABLE.day == "2026-03-03"][1:])
    else:
        Path("lake/day=2026-03-03/part.parquet").unlink()
    with pytest.raises(dgd.DataError, match=f"2026-03-03/part.parquet {fault} since the job"):
        job.resume(two_workers)


@pytest.mark.parametrize(
    "options",
    [
        ["--fillna", "mean"],
        ["--dropna-in", "age"],
        ["--dropna", "--split-by", "id", "--test-size", "0.5"],
    ],
    ids=lambda options: options[-2],
)
def test_the_command_takes_files_and_views(options, two_workers, capsys):
    write_lake("lake", TABLE.assign(age=TABLE.age.where(TABLE.price < 1)), "csv")
    flags = "lake", "--target=clicked", "--features=price,age", "--categorical=country", *options
    command(capsys, "fit", *flags, "--out", "here.npz")
    command(capsys, "submit", *flags, "--job=job", "--scheduler", two_workers.scheduler.address)
    assert dgd.Job("job").result().coef_ == pytest.approx(dgd.load("here.npz").coef_, rel=1e-12)

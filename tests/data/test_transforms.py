"""Models and stores remember the maps and scalers that their rows went through."""

import json

import numpy as np
import pytest
from cases import noisy
from sklearn.pipeline import make_pipeline

import dgd
from dgd.cli import main

X, Y = noisy(60, 2)
RAW = dgd.Dataset(X, Y, feature_names=["a", "b"])
WAY_OUT = r"as_given\(\), which is --as-given"


def mapped(data):
    return data.map(lambda X, y: (np.exp(X), y))


def scaled(data, fitted_on=RAW):
    return dgd.StandardScaler().fit(fitted_on).transform(data)


def version_of(store):
    return json.loads((store / "zarr.json").read_text())["attributes"]["dgd"]["format_version"]


@pytest.mark.parametrize("view", [mapped, scaled])
def test_every_call_refuses_raw_rows(view, tmp_path):
    dgd.LinearRegression().fit(view(RAW)).save(tmp_path / "m.npz")
    model = dgd.load(tmp_path / "m.npz")
    assert "through  a " in str(model)
    same = view(RAW).to_dask()[0].compute()
    for call in [
        *(model.predict, model.evaluate, model.summary, model.summary().intervals),
        lambda data: model.write_predictions(data, tmp_path / "p.csv"),
        lambda data: model.report(data, tmp_path / "r.html"),
        model.partial_fit,
    ]:
        with pytest.raises(dgd.DataError, match=f"through no map or scaler.*{WAY_OUT}"):
            call(RAW)
        call(view(RAW).dropna().persist())
        call(dgd.Dataset(same, Y).as_given())
    assert model.score(same, Y) == model.score(view(RAW))
    model.write_predictions(same, tmp_path / "p.csv")
    with pytest.raises(dgd.DataError, match=WAY_OUT):  # updates have not made it forget
        model.partial_fit(same, Y).predict(RAW)


VIEWS = {
    "raw": lambda: RAW,
    "map": lambda: mapped(RAW),
    "scaler": lambda: scaled(RAW),
    "refitted": lambda: scaled(RAW, X[::-1]),
    "other scaler": lambda: scaled(RAW, X[1:]),
    "map, scaler": lambda: scaled(mapped(RAW)),
    "scaler, map": lambda: mapped(scaled(RAW)),
    "twice": lambda: scaled(scaled(RAW)),
    "undone": lambda: dgd.StandardScaler().fit(X).inverse_transform(scaled(RAW)),
    "given": lambda: mapped(RAW).as_given(),
}


@pytest.mark.parametrize(
    ("fitted_on", "accepted"),
    [
        ("raw", {"raw", "map", "undone", "given"}),
        ("map", {"map", "given"}),
        ("scaler", {"scaler", "refitted", "map, scaler", "scaler, map", "given"}),
        ("map, scaler", {"map, scaler", "given"}),
        ("given", set(VIEWS)),
    ],
)
def test_which_views_a_model_takes(fitted_on, accepted):
    model = dgd.Ridge().fit(VIEWS[fitted_on]())
    for name, view in VIEWS.items():
        if name in accepted:
            model.predict(view())
        else:
            with pytest.raises(dgd.DataError, match=WAY_OUT):
                model.predict(view())


@pytest.mark.parametrize("view", [mapped, scaled])
def test_a_merge_keeps_the_mark(view):
    marked, raw, given = (dgd.Ridge().fit(d) for d in (view(RAW), RAW, view(RAW).as_given()))
    for first, second in (marked, raw), (raw, marked):
        with pytest.raises(dgd.DataError, match="different maps or scalers"):
            first.merge(second)
    for first, second in (marked, marked), (marked, given), (given, marked):
        with pytest.raises(dgd.DataError, match=WAY_OUT):
            first.merge(second).predict(RAW)


@pytest.mark.parametrize("training", [(X, Y), (RAW,)])
def test_a_pipeline_takes_arrays_and_datasets(training):
    pipeline = make_pipeline(dgd.StandardScaler(), dgd.Ridge()).fit(*training)
    np.testing.assert_allclose(pipeline.predict(RAW).compute(), pipeline.predict(X))


@pytest.mark.parametrize("view", [mapped, scaled])
def test_a_store_carries_the_mark(view, tmp_path):
    plain, marked = tmp_path / "plain", tmp_path / "marked"
    RAW.to_zarr(plain)
    view(RAW).to_zarr(marked)
    assert (version_of(plain), version_of(marked)) == (1, 2)
    for data, store in (RAW, marked), (scaled(RAW), plain):
        with pytest.raises(dgd.DataError, match=f"The store holds.*{WAY_OUT}"):
            data.to_zarr(store, mode="a")
    view(RAW).to_zarr(marked, mode="a")
    assert RAW.as_given().to_zarr(marked, mode="a").n_samples == 180
    model = dgd.Ridge().fit(dgd.open_dataset(marked))
    model.predict(view(RAW))
    with pytest.raises(dgd.DataError, match=WAY_OUT):
        model.predict(dgd.open_dataset(plain))


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savetxt("t.csv", np.c_[X, Y], delimiter=",", header="a,b,y", comments="")
    mapped(dgd.open_dataset("t.csv", target="y")).to_zarr("t.zarr")
    (tmp_path / "t.csv").write_text("a,b,y\n1,2,3\n2,1,4\n")
    assert main(["fit", "t.zarr", "--out", "m.npz"]) == 0
    for line in (
        "predict m.npz t.csv --out p.csv",
        "score m.npz t.csv",
        "ingest t.csv t.zarr --append",
    ):
        assert main(line.split()) == 1
        assert "--as-given" in capsys.readouterr().err
        assert main([*line.split(), "--as-given"]) == 0


def test_jobs(client, tmp_path):
    data = RAW.to_zarr(tmp_path / "rows")
    views = {1: scaled(data), 2: scaled(data.as_given())}
    for version, view in views.items():
        model = dgd.submit(dgd.Ridge(), view, tmp_path / str(version), client=client).result(120)
        assert (
            json.loads((tmp_path / f"{version}/job.json").read_text())["format_version"] == version
        )
        with pytest.raises(dgd.DataError, match=WAY_OUT):
            model.predict(data)

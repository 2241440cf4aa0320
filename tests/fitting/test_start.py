"""A fit that starts from an earlier model begins with that model's predictions."""

import json

import numpy as np
import pandas as pd
import pytest

import dgd
from dgd.cli import main

STILL = {"solver": "gd", "learning_rate": 1e-300, "tol": 0, "max_iter": 1}  # it stays at its start


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=300), "z": rng.normal(size=300)})
    rows["town"], rows["shop"] = rng.choice(list("bcd"), 300), rng.choice(list("pq"), 300)
    effects = rows.town.map({"b": 0, "c": 1, "d": -2}) + (rows.shop == "q")
    return rows.assign(y=1 + rows.x - rows.z / 2 + effects + rng.logistic(size=300))


def opened(frame, town=None, **roles):
    return dgd.open_dataset(
        frame, **{"target": "y", **roles}, categorical={"town": town, "shop": None}
    )


def terms(model):
    return dict(zip(model.term_names_, model.coef_.ravel(), strict=True))


CODINGS = {
    "reference": (dgd.LinearRegression, {}, {}),
    "other reference": (dgd.LinearRegression, {}, {"town": "d"}),
    "other order": (dgd.LinearRegression, {}, {"features": ["shop", "z", "town", "x"]}),
    "no intercept": (dgd.LinearRegression, {"fit_intercept": False}, {"town": "c"}),
    "every level": (dgd.Ridge, {}, {}),
}


@pytest.mark.parametrize("new", CODINGS)
@pytest.mark.parametrize("old", CODINGS)
def test_the_start_predicts_what_the_model_did(frame, old, new):
    kind, parameters, roles = CODINGS[old]
    model = kind(**parameters).fit(opened(frame, **roles))
    kind, parameters, roles = CODINGS[new]
    start = kind(**parameters, **STILL).fit(opened(frame, **roles), coef_init=model)
    np.testing.assert_allclose(start.predict(frame), model.predict(frame), atol=1e-12)


def test_new_terms_start_at_zero_and_vanished_ones_are_dropped(frame):
    model = dgd.LinearRegression().fit(opened(frame))
    today = frame.rename(columns={"z": "w"}).replace({"town": {"b": "e"}})
    start, old = dgd.LinearRegression(**STILL).fit(opened(today), coef_init=model), terms(model)
    shifted = {"town[d]": old["town[d]"] - old["town[c]"], "town[e]": 0}
    assert terms(start) == pytest.approx(
        {"x": old["x"], "w": 0, "shop[q]": old["shop[q]"], **shifted}
    )
    assert start.intercept_ == pytest.approx(model.intercept_ + old["town[c]"])


def test_a_class_keeps_its_probability_in_another_place(frame):
    def labelled(other):
        return opened(frame.assign(y=np.where(frame.y > 1, "sold", other)))

    model = dgd.LogisticRegression().fit(labelled("kept"))
    for other, place in ("kept", 1), ("unsold", 0):
        start = dgd.LogisticRegression(**STILL).fit(labelled(other), coef_init=model)
        assert start.classes_[place] == "sold"
        np.testing.assert_allclose(
            start.predict_proba(frame)[:, place], model.predict_proba(frame)[:, 1]
        )


def test_targets_are_matched_by_name(frame):
    frame, features = frame.assign(u=-frame.y, v=frame.x), ["x", "town", "shop"]
    model = dgd.LinearRegression().fit(opened(frame, target=["y", "u"], features=features))
    today = opened(frame, target=["u", "v", "y"], features=features)
    start = dgd.LinearRegression(**STILL).fit(today, coef_init=model)
    np.testing.assert_allclose(
        start.coef_, [model.coef_[1], np.zeros(4), model.coef_[0]], atol=1e-12
    )


def test_a_start_saves_iterations_and_leaves_the_optimum(frame):
    frame = frame.assign(y=frame.y > 1)
    model = dgd.LogisticRegression(solver="newton").fit(opened(frame[:290]))
    cold = dgd.LogisticRegression(solver="newton").fit(opened(frame))
    model.fit(opened(frame), coef_init=model)
    assert model.n_iter_ < cold.n_iter_
    np.testing.assert_allclose(model.coef_, cold.coef_, atol=1e-6)


def test_a_model_that_cannot_be_a_start(frame):
    X, y = frame[["x", "z"]].to_numpy(), frame.y.to_numpy()
    for start, message in [
        (dgd.Ridge(), "not fitted"),
        (dgd.LogisticRegression().fit(X, y > 0), "same link"),
        (dgd.Ridge().fit(X, np.c_[y, y]), "Name the targets"),
    ]:
        with pytest.raises(ValueError, match=message):
            dgd.Ridge(solver="gd").fit(X, y, coef_init=start)


def test_a_checkpoint_tells_one_start_from_another(frame, tmp_path):
    data, file = opened(frame), tmp_path / "checkpoint"
    start = dgd.Ridge(alpha=50).fit(data)
    start.save(tmp_path / "start.npz")
    model = dgd.Ridge(solver="gd")
    first = model.fit(data, coef_init=start, checkpoint=file).coef_.tolist()
    same = dgd.load(tmp_path / "start.npz")
    assert model.fit(data, coef_init=same, checkpoint=file).coef_.tolist() == first
    start.intercept_ += 1e-9
    for other in start, None:
        with pytest.raises(ValueError, match="made with coef_init='a model with checksum"):
            model.fit(data, coef_init=other, checkpoint=file)


def test_the_commands_and_jobs(frame, two_workers, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = dgd.LinearRegression().fit(opened(frame))
    model.save("old.npz")
    data = opened(frame, town="d").to_zarr("rows")
    expected = dgd.LinearRegression(**STILL).fit(data, coef_init=model)
    options = ["rows", "--coef-init", "old.npz", *(f"--set={k}={v}" for k, v in STILL.items())]
    assert main(["fit", *options, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["coef"] == terms(expected)

    address = two_workers.scheduler.address
    assert main(["submit", *options, "--job", "job", "--scheduler", address]) == 0
    job = dgd.Job("job")
    assert terms(job.result(60)) == terms(expected)
    assert json.loads((tmp_path / "job/job.json").read_text())["format_version"] == 2
    for file in "old.npz", "job/model.npz":
        (tmp_path / file).unlink()
    assert terms(job.resume(address).result(60)) == terms(expected)

    numbers = [1.0, 2, 3, 4, 5]
    job = dgd.submit(
        dgd.LinearRegression(**STILL), data, "numbers", client=two_workers, coef_init=numbers
    )
    assert job.result(60).coef_.tolist() == numbers
    with pytest.raises(ValueError, match="a fitted model or finite numbers"):
        dgd.submit(dgd.Ridge(), data, "refused", client=two_workers, coef_init="old.npz")

"""Predictions, scores and the model file."""

import io
import json
import pickle
import zipfile
from decimal import Decimal
from fractions import Fraction

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from cases import ESTIMATORS, case_b, fit, noisy
from sklearn import linear_model, metrics, preprocessing
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import dgd
from dgd.estimators.loading import describe, unfitted

X, Y = case_b()


@pytest.mark.slow
def test_lazy_input_gives_lazy_predictions_in_order(anywhere, small_blocks, tmp_path):
    model = fit("normal", X, Y)
    stored = dgd.Dataset(X).to_zarr(tmp_path / "d", chunk_rows=7)
    for lazy in stored, da.from_array(X, 13), zarr.open_array(tmp_path / "d/X"):
        assert isinstance(model.predict(lazy), da.Array)
        np.testing.assert_allclose(model.predict(lazy).compute(), Y, atol=1e-12)
    out = zarr.create_array(tmp_path / "out", shape=(60,), chunks=(11,), dtype="f8")
    model.predict(stored).to_zarr(out)
    np.testing.assert_allclose(out[:], Y, atol=1e-12)
    assert isinstance(model.predict(X), np.ndarray)


def test_columns_match_by_name():
    frame = pd.DataFrame(X, columns=["age", "size"])
    model = fit("normal", frame, Y)
    np.testing.assert_allclose(model.predict(frame.assign(z=1).iloc[:, ::-1]), Y, atol=1e-12)
    np.testing.assert_allclose(model.predict(frame.rename(columns=str.title)), Y, atol=1e-12)
    with pytest.raises(dgd.DataError, match="Did you mean 'sizes'"):
        model.predict(frame.rename(columns={"size": "sizes"}))
    with pytest.raises(dgd.DataError, match="expecting 2 features"):
        model.predict(X[:, :1])


def test_a_missing_value_raises_or_gives_nan():
    model, rows = fit("normal", X, Y), [[1, 1], [np.nan, 1], [np.inf, 1]]
    with pytest.raises(dgd.DataError, match=r"row 1, column 0.*missing='nan'"):
        model.predict(rows)
    np.testing.assert_allclose(model.predict(rows, missing="nan"), [4, np.nan, np.nan])


def test_scores_agree_with_scikit_learn(small_blocks):
    X, y = noisy(200, 3)
    y, weight = np.c_[y + 1e6, y**2], abs(X[:, 0])
    model = fit("normal", X, y)
    theirs = {
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "deviance": metrics.mean_squared_error,
    }
    expected = {name: f(y, model.predict(X), sample_weight=weight) for name, f in theirs.items()}
    assert model.evaluate(X, y, weight) == pytest.approx(expected, rel=1e-9)


def test_an_unfitted_model(tmp_path):
    with pytest.raises(NotFittedError):
        dgd.LinearRegression().predict(X)
    with pytest.raises(NotFittedError):
        dgd.LinearRegression().save(tmp_path / "m")


def test_a_model_does_not_hold_its_data():
    assert len(pickle.dumps(fit("normal", *noisy(100_000, 3)))) < 5000


@pytest.mark.parametrize("solver", ["normal", "gd"])
@pytest.mark.parametrize("y", [Y, np.c_[Y, Y]])
def test_a_saved_model_is_the_same_model(tmp_path, solver, y):
    model = fit(solver, pd.DataFrame(X, columns=["π", "=1+1"]), y)
    model.save(tmp_path / "model")
    loaded = dgd.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    assert vars(loaded).keys() == vars(model).keys()
    assert loaded.term_names_ == ["π", "=1+1"]
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_equal(loaded.history_, model.history_)


def test_a_schedule_is_saved_by_name(tmp_path):
    def slowing(t):
        return 0.01 / (1 + t)

    fit("gd", X, Y, learning_rate=slowing, tol=0).save(tmp_path / "m")
    with pytest.raises(ValueError, match="'slowing' was not saved"):
        dgd.load(tmp_path / "m").fit(X, Y)


@pytest.mark.parametrize(
    "model",
    [
        dgd.Ridge(Fraction(1, 2), tol=np.longdouble(1e-9), fit_intercept=np.True_),
        dgd.RidgeCV(pd.Series([1, 2])),
        dgd.RidgeCV(range(1, 3)),
        dgd.ElasticNetCV(l1_ratio=np.array([0.5, 1], object), alphas=np.int8(2), cv=np.int8(2)),
        dgd.LogisticRegression(class_weight={b"1": Decimal(2), np.int8(0): np.float32(1)}),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.slow
def test_parameters_that_fit_can_be_saved_and_submitted(model, tmp_path):
    y = (Y > 4) * 1
    model.fit(X, y).save(tmp_path / "m")
    for again in dgd.load(tmp_path / "m"), unfitted(json.loads(json.dumps(describe(model)))):
        np.testing.assert_allclose(again.fit(X, y).coef_, model.coef_)


def test_splits_in_any_container_are_saved_by_name(tmp_path):
    splits = {"only": (np.arange(40), np.arange(40, 60))}.values()
    dgd.RidgeCV(cv=splits).fit(X, Y).save(tmp_path / "m")
    assert dgd.load(tmp_path / "m").cv.text.startswith("dict_values")


@pytest.mark.slow
def test_levels_and_names_do_not_count_against_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr("dgd.storage.archive.MAX_HEADER_BYTES", 40_000)
    levels = [f"{i}\0é𝄞" * (i % 50) + str(i) for i in range(400)]
    frame = pd.DataFrame({"g" * 2000: pd.Categorical(np.array(levels * 2, object))})
    y = np.arange(800) % 400 % 2 * np.arange(800)
    model = dgd.PoissonRegressor().fit(frame, y)
    model.save(tmp_path / "m.npz")
    loaded = dgd.load(tmp_path / "m.npz")
    assert (loaded.term_names_, loaded.separated_) == (model.term_names_, model.separated_)
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))
    rewrite(tmp_path / "m.npz", text_lengths=np.ones(3, np.uint32))
    with pytest.raises(dgd.DataError, match="not of the lengths"):
        dgd.load(tmp_path / "m.npz")


def test_what_cannot_be_saved_is_not_fitted(monkeypatch):
    monkeypatch.setattr("dgd.storage.archive.MAX_HEADER_BYTES", 40_000)
    monkeypatch.delattr("dgd.fitting.fit.solve")
    with pytest.raises(dgd.DataError, match="100 categorical columns could not be saved"):
        dgd.Ridge().fit(dgd.Dataset(np.eye(100), np.arange(100), categorical=range(100)))


@pytest.fixture
def saved(tmp_path):
    fit("normal", X, Y).save(tmp_path / "m.npz")
    return tmp_path / "m.npz"


def rewrite(path, header=None, **arrays):
    content = dict(np.load(path))
    text = json.dumps({**json.loads(content["header"].tobytes()), **(header or {})})
    np.savez(path, **{**content, "header": np.frombuffer(text.encode(), "u1"), **arrays})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"header": {"format_version": 99}}, "Upgrade dgd"),
        ({"header": {"model": "system"}}, "damaged"),
        ({"header": {"fitted": {"fields": {"predict": 1}}}}, "not those of a fitted model"),
        ({"coef_": np.array([print, print])}, "not the numeric array"),
        ({"coef_": np.ones(3)}, "its coefficients are not"),
        ({"coef_": np.array([1, np.nan])}, "its coefficients are not"),
        ({"_moments.scatter": np.ones(2)}, "wrong shape"),
    ],
)
def test_a_hostile_or_newer_file_is_refused(saved, change, message):
    rewrite(saved, **change)
    with pytest.raises(dgd.DataError, match=message):
        dgd.load(saved)


def test_a_file_cannot_claim_more_memory_than_its_size(saved):
    content = saved.read_bytes()
    with zipfile.ZipFile(saved, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("bomb.npy", bytes(10**8))
    with pytest.raises(dgd.DataError, match="unpacks to much more"):
        dgd.load(saved)
    saved.write_bytes(content)
    claim = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(claim, header)
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("huge.npy", claim.getvalue())
    with pytest.raises(dgd.DataError, match="claims to be"):
        dgd.load(saved)


def test_a_damaged_file_is_refused_or_unharmed(saved):
    content, expected = saved.read_bytes(), dgd.load(saved).predict(X)
    refused = 0
    for at in range(0, len(content), 13):
        for damaged in content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]:
            saved.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(dgd.load(saved).predict(X), expected)
            except dgd.DataError:
                refused += 1
    assert refused > len(content) // 13


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([kind() for kind in (*ESTIMATORS.values(), dgd.StandardScaler)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", ESTIMATORS.values())
def test_pipelines_and_grid_search(kind):
    y = Y > 4 if is_classifier(kind()) else Y + 3
    pipeline = Pipeline([("scale", dgd.StandardScaler()), ("model", kind())])
    search = GridSearchCV(pipeline, {"model__fit_intercept": [False, True]}, cv=3).fit(X, y)
    scaler = preprocessing.StandardScaler()
    peer = GridSearchCV(Pipeline([("scale", scaler), ("model", kind())]), search.param_grid, cv=3)
    scores = [each.cv_results_["mean_test_score"] for each in (search, peer.fit(X, y))]
    np.testing.assert_allclose(*scores, rtol=1e-8)
    by_hand = kind(fit_intercept=search.best_params_["model__fit_intercept"])
    Z = scaler.fit_transform(X)
    np.testing.assert_allclose(search.predict(X), by_hand.fit(Z, y).predict(Z), rtol=1e-8)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_column_of_targets_gives_scikit_learns_shapes(name, fit_intercept, tmp_path):
    rows, y = noisy(40, 2)
    y = (y[:, None] > 1) + 1.0
    model = ESTIMATORS[name](fit_intercept=fit_intercept).fit(rows, y)
    model.save(tmp_path / "m")
    kind = getattr(linear_model, name, None) or getattr(linear_model, name.removesuffix("CV"))
    peer = kind(fit_intercept=fit_intercept).fit(rows, y)
    own, loaded, theirs = (
        list(map(np.shape, (each.coef_, each.intercept_, each.predict(rows))))
        for each in (model, dgd.load(tmp_path / "m"), peer)
    )
    assert own == loaded == theirs

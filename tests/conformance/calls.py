"""The values of the axis `call`: each makes its call, and compares what it gets with the oracle."""

import warnings
from dataclasses import replace
from functools import cached_property
from uuid import uuid4

import dask
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import zarr
from formulas import FORMULAS
from inputs import COLUMNS, SOURCES, UNORDERED, VIEWS, table
from oracles import MODELS, Oracle
from panels import fixest_errors, partialled
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.metrics import r2_score

import dgd

EXACT, STOCHASTIC, OBJECTIVE = 1e-7, 2e-3, 1e-6  # relative to the largest value compared


class Trial:
    """A case made ready: its Dataset, its oracle, and a place for what it writes."""

    def __init__(self, case, inputs, outputs):
        self.case, self.outputs = case, outputs
        self.model, self.view = MODELS[case["model"]], VIEWS[case["view"]]
        roles = {"target": self.model.family.target, "offset": self.model.family.offset}
        self.columns = replace(COLUMNS[case["columns"]], **roles, gaps=self.view.gaps)
        self.formula = FORMULAS[case["formula"]](self.columns, case["call"] == "partial_fit")
        self.estimator = clone(self.model.estimator).set_params(formula=self.formula.text)
        self.ordered = case["source"] not in UNORDERED
        self.raw = SOURCES[case["source"]](self.columns, inputs)
        self.data = self.view.of_data(self.raw, self.columns)

    def run(self):
        CALLS[self.case["call"]](self)

    @cached_property
    def oracle(self):
        rows = self.view.of_rows(table(self.columns), self.columns)
        if self.view.random:
            held = np.isin(rows["x0"], first_column(self.data.to_dask()[0].compute()))
            assert 0.7 < held.mean() < 0.8
            rows = rows[held]
        return Oracle(self.model, rows, self.columns, self.formula)

    def checked_fit(self):
        """Fit the case's rows, compare the model with the oracle's, and return it."""
        model = self.fit(self.data)
        self.assert_fit(model)
        return model

    def fit(self, data):
        """Fit here, or as a job."""
        estimator = clone(self.estimator)
        if self.case["run"] != "job":
            return estimator.fit(data)
        folder = self.outputs / uuid4().hex
        return dgd.submit(estimator, data, folder.url, storage_options=folder.options).result(120)

    def as_id(self, name):
        """Return the oracle's name for a column as ids are read: ahead of a scaler."""
        return unscaled if (unscaled := f"unscaled_{name}") in self.oracle.rows else name

    def positions(self, x0, column="x0"):
        """Return where the rows with these values of x0 are among the oracle's. All must come."""
        known = self.oracle.rows[column].to_numpy(float)
        assert_close(np.sort(x0), np.sort(known), 1e-12)
        positions = np.argsort(known)[np.argsort(np.argsort(x0))]
        if self.ordered:
            np.testing.assert_array_equal(positions, np.arange(len(known)))
        return positions

    def assert_close(self, found, expected):
        assert_close(found, expected, STOCHASTIC if self.model.stochastic else EXACT)

    def assert_fit(self, model):
        oracle, right = self.oracle, self.oracle.fitted
        assert model.converged_
        assert model.term_names_ == list(oracle.X)
        assert model.n_samples_ == np.count_nonzero(oracle.used)
        assert model.separated_ == oracle.separated
        assert ("penalty  " in str(model)) == self.model.penalised
        if self.view.remembered:
            with pytest.raises(dgd.DataError, match="as_given"):
                model.predict(self.raw)
            model.predict(self.raw.as_given())
        if self.model.stochastic:
            assert_close(oracle.objective(model), oracle.objective(right), OBJECTIVE)
        else:
            assert_close(model.coef_, right.coef_, EXACT)
            assert_close(model.intercept_, right.intercept_, EXACT, np.abs(right.coef_).max())
        if hasattr(right, "alpha_"):
            assert model.alpha_ == right.alpha_
        if hasattr(right, "best_score_"):
            assert_close(model.best_score_, oracle.best_score(), EXACT)
        if hasattr(right, "mse_path_") and self.ordered:  # folds are consecutive rows
            assert_close(model.mse_path_, right.mse_path_, EXACT)

    def assert_predicts(self, model):
        methods = ["predict", "predict_proba"] if is_classifier(model) else ["predict"]
        lazy = [getattr(model, method)(self.data) for method in methods]
        if self.ordered:
            answers, positions = dask.compute(*lazy), slice(None)
        else:
            X, *answers = dask.compute(self.data.to_dask()[0], *lazy)
            positions = self.positions(first_column(X))
        for method, found in zip(methods, answers, strict=True):
            expected = getattr(self.oracle.fitted, method)(self.oracle.inputs)
            self.assert_close(found, expected[positions])


def assert_close(found, expected, tolerance, scale=0):
    """Require the same shape, and errors within `tolerance` of the largest value or `scale`."""
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    atol = tolerance * max(np.abs(expected).max(), scale)
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol, equal_nan=False, strict=True)


def first_column(X):
    return (X[:, [0]].toarray() if sparse.issparse(X) else X)[:, 0].astype(float)


def fit(trial):
    trial.checked_fit()


def predict(trial):
    trial.assert_predicts(trial.checked_fit())


def evaluate(trial):
    model = trial.checked_fit()
    found, expected = model.evaluate(trial.data), trial.oracle.scores()
    for name in expected:
        trial.assert_close(found[name], expected[name])
    oracle, by_group = trial.oracle, model.evaluate(trial.data, by="x1")
    used = oracle.rows[oracle.weight > 0]
    assert_close(by_group.index, np.unique(used[trial.as_id("x1")]), 1e-6)
    assert by_group["n_samples"].tolist() == used.groupby("x1").size().tolist()
    largest = by_group["n_samples"].argmax()
    own = (oracle.rows["x1"] == np.unique(used["x1"])[largest]).to_numpy()
    given = oracle.inputs[own], oracle.y[own], oracle.weight[own]
    for name, value in trial.model.family.scores(oracle.fitted, *given).items():
        trial.assert_close([by_group[name].iloc[largest], 1], [value, 1])  # D² may be near 0


def calibration(trial):
    model, oracle = trial.checked_fit(), trial.oracle
    by_group, by_quantile = model.calibration(trial.data, by="x1"), model.calibration(trial.data)
    if is_classifier(model):
        predicted = oracle.fitted.predict_proba(oracle.inputs)[:, 1]
    else:
        predicted = oracle.fitted.predict(oracle.inputs)
    rows = pd.DataFrame({"weight": 1, "mean_prediction": predicted, "mean_outcome": oracle.y})
    rows = rows.mul(oracle.weight, axis=0)[oracle.weight > 0]
    sums = rows.groupby(oracle.rows["x1"].to_numpy()[rows.index]).sum()
    compared = [(by_group, sums)]
    if not trial.model.stochastic:  # whose rows may change places
        ranked = rows.iloc[predicted[rows.index].argsort()]
        parts = np.repeat(by_quantile.index, by_quantile["n_samples"])
        compared.append((by_quantile, ranked.groupby(parts).sum()))
    for found, sums in compared:
        assert_close(found["weight"], sums["weight"], 1e-9)
        for name in "mean_prediction", "mean_outcome":
            trial.assert_close(found[name], sums[name] / sums["weight"])
    if not oracle.aside.any():  # such rows tie
        assert_close(by_quantile["weight"], np.full(10, oracle.weight.sum() / 10), 0.06)


def summary(trial):
    model = trial.checked_fit()
    for cov_type, groups in ("nonrobust", None), ("HC0", None), ("cluster", "x1"):
        found = model.summary(trial.data, cov_type=cov_type, groups=groups)
        expected = trial.oracle.summary(cov_type, groups)
        assert (found.names, found.df_resid) == (list(expected.params.index), expected.df_resid)
        trial.assert_close(found.stderr, expected.bse)


def write_predictions(trial):
    model, oracle = trial.checked_fit(), trial.oracle
    expected = oracle.fitted.predict(oracle.inputs)
    if is_classifier(model):
        shares = oracle.fitted.predict_proba(oracle.inputs)
        expected = np.c_[expected, shares[:, 1:] if len(model.classes_) == 2 else shares]
    kept = trial.as_id("x0")
    for name in "out.csv", "out.parquet", "out.zarr", "parts/":
        file = trial.outputs / name
        counts = model.write_predictions(
            trial.data, file.url, keep=["x0"], storage_options=file.options
        )
        found = _read_predictions(file)
        x0 = found.pop("x0").to_numpy(oracle.rows[kept].dtype)  # CSV has a float32's own digits
        positions = trial.positions(x0, kept)
        assert counts.n_rows == len(expected)
        trial.assert_close(found.sort_index(axis=1).squeeze(), expected[positions])


def _read_predictions(file):
    if file.url.endswith(".zarr"):
        group = zarr.open_group(file.url, mode="r", storage_options=file.options)
        return pd.DataFrame({name: array[:] for name, array in group.arrays()})
    if file.url.endswith("/"):
        return pd.read_parquet(file.url, storage_options=file.options)
    with file.open("rb") as opened:
        return pd.read_csv(opened) if file.url.endswith(".csv") else pd.read_parquet(opened)


def to_zarr(trial):
    """Write the rows, read them with plain zarr, and fit the store."""
    trial.checked_fit()
    store, columns = trial.outputs / "rows.zarr", trial.columns
    stored = trial.data.to_zarr(store.url, storage_options=store.options)
    group = zarr.open_group(store.url, mode="r", storage_options=store.options)
    found = pd.DataFrame(_read_matrix(group["X"]), columns=columns.features)
    positions = trial.positions(found["x0"].to_numpy(float))
    expected = trial.oracle.rows.iloc[positions]
    assert_close(found[columns.numbers], expected[columns.numbers], 1e-12)
    assert_close(group["y"][:], trial.oracle.y[positions], 0)
    for name in columns.categories:
        labels = np.array(stored.levels[name])[found[name].astype(int)]
        np.testing.assert_array_equal(labels, expected[name].astype(str))
    trial.assert_fit(trial.fit(stored))


def _read_matrix(X):
    if isinstance(X, zarr.Array):
        return X[:]
    return sparse.csr_array((X["data"][:], X["indices"][:], X["indptr"][:])).toarray()


def save_and_load(trial):
    model, file = trial.fit(trial.data), trial.outputs / "model.npz"
    model.save(file.url, storage_options=file.options)
    loaded = dgd.load(file.url, storage_options=file.options)
    assert type(loaded) is type(model)
    np.testing.assert_equal(loaded.get_params(), model.get_params())
    trial.assert_fit(loaded)
    trial.assert_predicts(loaded)


def partial_fit(trial):
    """Fit the first rows, as a job if the case has one, and add the rest."""
    first, rest = trial.data.split(0.4, shuffle=False)
    as_job = trial.case["run"] == "job"
    model = trial.fit(first) if as_job else clone(trial.estimator).partial_fit(first)
    trial.assert_fit(model.partial_fit(rest))


def per_group(trial):
    """Fit each day, and compare its predictions, and its slopes and errors, with the oracle's."""
    oracle, file = trial.oracle, trial.outputs / "model.npz"
    trial.estimator = dgd.PerGroup(trial.estimator, by="x1")
    trial.fit(trial.data).save(file.url, storage_options=file.options)
    model = dgd.load(file.url, storage_options=file.options)
    terms, days = oracle.X.drop(columns="x1", errors="ignore"), oracle.rows["x1"].to_numpy()
    assert model.term_names_ == list(terms)
    assert_close(model.groups_, np.unique(oracle.rows[trial.as_id("x1")]), 1e-6, 1)
    expected, x0 = np.empty(len(days)), model.term_names_.index("x0")
    for at, day in enumerate(np.unique(days)):
        X, y, weight = (
            each[(days == day) & oracle.used] for each in (terms, oracle.y, oracle.weight)
        )
        right = clone(trial.model.reference).fit(X, y, sample_weight=weight)
        expected[days == day] = right.predict(terms[days == day])
        assert model.group_sizes_[at] == len(y)
        assert_close(model.coef_[at, x0], right.coef_[x0], EXACT, 1)
        if not trial.model.penalised:
            with warnings.catch_warnings():  # within a day, x1:kind is a multiple of kind
                warnings.filterwarnings("ignore", "The design matrix is rank-deficient")
                errors = sm.WLS(y, X.assign(intercept=1), weight).fit().bse
            assert_close(model.stderr_[at, x0], errors["x0"], EXACT)
    X, found = dask.compute(trial.data.to_dask()[0], model.predict(trial.data))
    assert_close(found, expected[trial.positions(first_column(X))], EXACT)
    r2 = r2_score(oracle.y, expected, sample_weight=oracle.weight)
    assert_close(model.score(trial.data), r2, EXACT)


def absorb(trial):
    """Absorb two effects, and prove the optimum by its conditions. Cluster errors in two ways."""
    oracle, rows, file = trial.oracle, trial.oracle.rows, trial.outputs / "model.npz"
    second = "shop" if "shop" in trial.columns.categories else "I(x3 > 0.9)"
    trial.estimator.set_params(formula=f"{trial.formula.text or '~ .'} | x1 + {second}")
    trial.fit(trial.data).save(file.url, storage_options=file.options)
    model, mean = dgd.load(file.url, storage_options=file.options), np.empty(len(rows))
    lazy = (
        model.predict_proba(trial.data)[:, 1] if is_classifier(model) else model.predict(trial.data)
    )
    X, found = dask.compute(trial.data.to_dask()[0], lazy)
    mean[trial.positions(first_column(X))] = found
    ids = pd.DataFrame({"x1": rows["x1"], "second": rows.get(second, rows["x3"] > 0.9)})
    D, X = pd.get_dummies(ids.astype(str), dtype=float).to_numpy(), oracle.X[model.term_names_]
    power = getattr(model, "power", 2 if isinstance(model, dgd.GammaRegressor) else 1)
    slope = oracle.weight * (mean - oracle.y) * np.maximum(mean, 1e-300) ** (1 - power)
    assert model.converged_
    assert_close(slope @ D, np.zeros(D.shape[1]), EXACT, len(rows))
    fitted, coef, used = model.fitted_model(), model.coef_.ravel(), (mean > 0) & (oracle.weight > 0)
    penalty = fitted.specification.penalty_for(fitted.design)
    strengths = penalty.strengths(oracle.weight[used].sum(), np.ones(len(coef)))
    gradient = fitted.terms.theta(slope @ X, 0)[0, :-1] + strengths.l2 * fitted.theta[0, :-1]
    assert_close(strengths.subgradient(fitted.theta[0, :-1], gradient), 0 * coef, EXACT, len(rows))
    rest = fitted.family.link(mean) - X @ coef - rows.get(trial.model.family.offset, 0)
    assert_close(D[used] @ np.linalg.lstsq(D[used], rest[used])[0], rest[used], EXACT)
    if trial.case["model"] == "linear":
        left, w = ids[used].assign(x3=rows["x3"]), oracle.weight[used]
        Z = partialled(left, list(ids), X.loc[used, ~model.aliased_], w)
        errors = Z, w, (oracle.y - mean)[used], "cluster", ["x1", "x3"]
        found = model.summary(trial.data, groups=["x1", "x3"]).stderr[~model.aliased_]
        assert_close(found, fixest_errors(left, list(ids), *errors), 1e-6)


def instrument(trial):
    """Fit two stages, as their formula has it."""
    oracle, rows = trial.oracle, trial.oracle.rows
    categories = "".join(f" + {name}" for name in trial.columns.categories)
    trial.estimator.set_params(formula=f"~ x1{categories} + [x0 ~ I(x0 * x0) + x2]")
    model = trial.fit(trial.data)
    X = oracle.X.assign(x1=rows["x1"], intercept=1)[["intercept", *model.term_names_]].astype(float)
    Z = X.assign(x0=rows["x0"].astype(float) ** 2, x2=rows["x2"])
    predicted = X.assign(x0=sm.WLS(X["x0"], Z, oracle.weight).fit().fittedvalues)
    theta = sm.WLS(oracle.y, predicted, oracle.weight).fit().params
    assert_close(np.append(model.intercept_, model.coef_), theta, EXACT)
    y = oracle.y - (X - predicted) @ theta
    used = oracle.used
    errors = sm.WLS(y[used], predicted[used], oracle.weight[used]).fit(cov_type="HC1").bse
    assert_close(model.summary(trial.data, cov_type="HC1").stderr, errors, EXACT)


CALLS = {
    call.__name__: call
    for call in (
        *(fit, predict, evaluate, calibration, summary),
        *(write_predictions, to_zarr, save_and_load, partial_fit, per_group),
        *(absorb, instrument),
    )
}

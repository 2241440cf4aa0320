"""Sparse, coded and dense forms of the same data give the same model."""

import anndata
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from cases import STOCHASTIC
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file

import dgd

TEXTBOOK = {"learning_rate": 0.05, "max_iter": 3, "tol": 0, "shuffle": False}
MODELS = [
    dgd.LinearRegression(),
    dgd.LinearRegression(fit_intercept=False),
    dgd.LinearRegression(solver="gd"),
    dgd.Ridge(solver="gd", standardize=True),
    dgd.Ridge(solver="sgd", **TEXTBOOK),
    dgd.Ridge(solver="sgd", standardize=True, **TEXTBOOK),
    dgd.Ridge(batch_size=7, **TEXTBOOK),
    dgd.Ridge(solver="gd", **TEXTBOOK),
    dgd.ElasticNet(0.01),
    dgd.RidgeCV(),
    dgd.LassoCV(alphas=5),
    dgd.LogisticRegression(),
    dgd.LogisticRegression(solver="lbfgs", fit_intercept=False),
    dgd.LogisticRegression(l1_ratio=0.5),
    dgd.LogisticRegression(batch_size=5, **TEXTBOOK),
    dgd.PoissonRegressor(alpha=0.01),
]


def matrix(n=120, p=9, seed=0):
    rng = np.random.default_rng(seed)
    X = sparse.random_array((n, p), density=0.3, rng=rng, format="csr")
    return X, (X @ rng.normal(size=p) + rng.normal(size=n) > 0) * 1.0


def forms(seed, every_level, fit_intercept=True):
    """Codes, the same as sparse and dense dummies, y and weights."""
    rng = np.random.default_rng(seed)
    codes = np.c_[rng.permutation(90) % 7 * 3, rng.normal(size=90), rng.permutation(90) % 3]
    first, last = (codes[:, [j]] == np.unique(codes[:, j]) for j in (0, 2))
    dense = np.c_[
        first[:, fit_intercept and not every_level :], codes[:, 1], last[:, not every_level :]
    ]
    y = (dense @ rng.normal(size=dense.shape[1]) + 3 * rng.normal(size=90) > 0) * 1.0
    return codes, sparse.csr_array(dense), dense, y, rng.integers(1, 4, 90) / 2


def assert_same(a, b, tolerance=1e-6):
    np.testing.assert_allclose(a.coef_, b.coef_, tolerance, tolerance / 10)
    np.testing.assert_allclose(a.intercept_, b.intercept_, tolerance, tolerance / 10)


def check_forms(model, seed, store=lambda data, name: data):
    codes, csr, dense, y, weight = forms(
        seed, not isinstance(model, dgd.LinearRegression), model.fit_intercept
    )
    expected = clone(model).fit(dense, y, weight)
    for name, X, categorical in ("coded", codes, [0, 2]), ("sparse", csr, None):
        fitted = clone(model).fit(store(dgd.Dataset(X, y, weight, categorical=categorical), name))
        assert_same(fitted, expected)
        np.testing.assert_allclose(fitted.predict(X), expected.predict(dense), atol=1e-6)
        assert fitted.score(X, y) == pytest.approx(expected.score(dense, y), abs=1e-6)


@pytest.mark.parametrize("model", MODELS, ids=repr)
@given(seed=st.integers(0, 5))
def test_forms_agree_on_threads(model, seed, small_blocks):
    check_forms(model, seed)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_forms_agree_from_stores_on_a_cluster(model, client, tmp_path):
    with dask.config.set({"dgd.cache": False}):
        check_forms(model, 0, lambda data, name: data.to_zarr(tmp_path / name, chunk_rows=25))


@pytest.mark.parametrize("how", [{"solver": "sgd"}, {"solver": "minibatch"}, {"batch_size": 4}])
@pytest.mark.parametrize(
    "model", [dgd.Ridge(), dgd.Ridge(fit_intercept=False), dgd.LogisticRegression()], ids=repr
)
def test_stochastic_descents_reach_the_loss(model, how, small_blocks):
    for X, y in matrix(), forms(0, True)[1:4:2]:
        found = clone(model).set_params(**how, random_state=0).fit(X, y)
        assert found.solver_ in STOCHASTIC
        assert found.history_["loss"][-1] == pytest.approx(
            clone(model).fit(X, y).history_["loss"][-1], rel=1e-5
        )


@pytest.mark.parametrize("solver", ["normal", "gd"])
def test_a_timestamp_in_a_sparse_matrix(solver):
    X, _ = matrix()
    dense = X.toarray()
    dense[:, 4] = np.arange(120) % 5
    y = dense @ np.arange(9.0)
    dense[:, 4] += 1.7e9
    model = dgd.LinearRegression(solver=solver).fit(sparse.csr_array(dense), y)
    np.testing.assert_allclose(model.coef_, np.arange(9.0), atol=1e-7)


@pytest.mark.parametrize("n_levels", [20, 400])
@pytest.mark.parametrize(
    "model",
    [dgd.LinearRegression(), dgd.LinearRegression(fit_intercept=False), dgd.Ridge()],
    ids=repr,
)
def test_nested_categories_give_the_shortest_solution(model, n_levels):
    rng = np.random.default_rng(0)
    plane = rng.permutation(3000) % n_levels
    frame = pd.DataFrame(
        {"fleet": plane % 4, "x": rng.normal(size=3000), "plane": plane, "age": plane / 7}
    )
    y = frame.x + np.sin(plane) + rng.normal(size=3000)
    fitted = clone(model).fit(dgd.Dataset(frame, y, categorical=["fleet", "plane"]))
    dense = pd.get_dummies(frame, columns=["fleet", "plane"], prefix_sep="[", dtype=float)
    dense = dense[[name.removesuffix("]") for name in fitted.term_names_]].to_numpy()
    expected = clone(model).fit(dense, y)
    assert_same(fitted, expected)
    assert (fitted.aliased_ == expected.aliased_).all()


@pytest.mark.slow
def test_a_million_columns_need_no_square_matrix():
    rng = np.random.default_rng(0)
    columns = np.sort(rng.integers(0, 500, (4000, 5)) * 2000, axis=1)
    X = sparse.csr_array((np.ones(20000), columns.ravel(), np.arange(0, 20001, 5)), (4000, 10**6))
    y = rng.normal(size=4000) + columns[:, 0] % 3
    for model in dgd.Ridge(), dgd.Lasso(1e-3):
        wide = clone(model).fit(X, y)
        assert wide.solver_ != "normal"
        np.testing.assert_allclose(wide.coef_[::2000], model.fit(X[:, ::2000], y).coef_, atol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        sparse.csc_array,
        sparse.coo_matrix,
        lambda X: da.from_array(sparse.csr_matrix(X), (50, 4), asarray=False),
    ],
)
def test_other_containers(convert):
    X, y = matrix()
    assert_same(dgd.Ridge().fit(convert(X), y), dgd.Ridge().fit(X.toarray(), y))


@pytest.mark.parametrize("compress", [False, True])
def test_stores_are_those_of_anndata(compress, tmp_path, monkeypatch):
    monkeypatch.setattr("dgd.formats.zarr.writer._ENTRIES_PER_CHUNK", 50)
    X, y = matrix()
    dgd.Dataset(X[:70], y[:70]).to_zarr(tmp_path / "d", chunk_rows=30, compress=compress)
    data = dgd.Dataset(X[70:], y[70:]).to_zarr(tmp_path / "d", mode="a")
    for found in (
        anndata.io.read_elem(zarr.open_group(tmp_path / "d")["X"]),
        data.to_dask()[0].compute(),
    ):
        assert (found != X).nnz == 0
    (tmp_path / "d/X/indices/c.1").unlink()
    with pytest.raises(dgd.DataError, match=r"c\.1"):
        dgd.Ridge().fit(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dense", [False, True])
def test_a_store_that_anndata_wrote(dense, tmp_path):
    X, y = matrix()
    rows = pd.DataFrame(
        {"age": y, "kind": pd.Categorical(np.where(y, "b", "a"))}, [f"c{i}" for i in range(120)]
    )
    genes = pd.DataFrame(index=list("abcdefghi"))
    anndata.AnnData(X.toarray() if dense else X, rows, genes).write_zarr(tmp_path / "a")
    assert_same(
        dgd.Ridge().fit(dgd.open_dataset(tmp_path / "a", target="age")), dgd.Ridge().fit(X, y)
    )
    model = dgd.LogisticRegression().fit(dgd.open_dataset(tmp_path / "a", target="kind"))
    assert (model.classes_.tolist(), model.term_names_) == (["a", "b"], list("abcdefghi"))


@pytest.mark.parametrize("zero_based", [True, False])
def test_svmlight_files(zero_based, tmp_path):
    X, y = matrix()
    dump_svmlight_file(X, y, str(tmp_path / "all.svm"), zero_based=zero_based)
    model = dgd.Ridge().fit(dgd.open_dataset(tmp_path / "all.svm"))
    assert_same(model, dgd.Ridge().fit(X, y))
    (tmp_path / "new").write_text(f"0 {3 - zero_based}:2 40:1\n")
    predicted = model.predict(dgd.open_dataset(tmp_path / "new")).compute()
    assert predicted == pytest.approx(model.intercept_ + 2 * model.coef_[2])
    (tmp_path / "bad.svm").write_text("1 1:2\n0 2:x\n")
    with pytest.raises(dgd.DataError, match="Line 2"):
        dgd.Ridge().fit(dgd.open_dataset(tmp_path / "bad.svm"))


def test_views_stay_sparse():
    X, y = matrix()
    X.data[7] = np.nan
    row, column = np.argwhere(np.isnan(X.toarray()))[0]
    with pytest.raises(dgd.DataError, match=f"row {row}, column {column}"):
        dgd.Ridge().fit(X, y)

    def views(data):
        filled = data.fillna("mean")
        yield from (data.dropna(), filled, filled.where("x1 == 0 or y > 0"))
        yield filled.filter(lambda X, y: X.sum(axis=1) > 1).map(lambda X, y: (X[:, :4] * 2, y))
        yield dgd.StandardScaler().fit(filled).transform(filled)

    for thin, full in zip(
        views(dgd.Dataset(X, y)), views(dgd.Dataset(X.toarray(), y)), strict=True
    ):
        assert sparse.issparse(thin.to_dask()[0].compute())
        np.testing.assert_allclose(dgd.Ridge().fit(thin).coef_, dgd.Ridge().fit(full).coef_)


def test_damaged_indices_never_reach_a_kernel():
    X, y = matrix()
    X.indices[5] = 10**6
    with pytest.raises(dgd.DataError, match="damaged"):
        dgd.Ridge().fit(X, y)


def test_an_id_is_not_a_category():
    frame = pd.DataFrame({"x": np.arange(500.0), "id": np.arange(500) % 480})
    with pytest.raises(dgd.DataError, match="'id' has 480 levels in 500 rows"):
        dgd.Ridge().fit(dgd.Dataset(frame, frame.x, categorical="id"))


def test_rows_of_equal_length_take_no_more_passes():
    """Their columns add up to a constant, which only the penalty tells from the intercept."""
    rng, n, p = np.random.default_rng(0), 60_000, 4000
    words = np.exp(rng.random(10 * n) * np.log(p)).astype(int)
    equal = sparse.csr_array((np.ones(10 * n), words, np.arange(0, 10 * n + 1, 10)), (n, p))
    equal.sum_duplicates()
    unequal = equal * rng.uniform(0.5, 1.5, (n, 1))
    y = equal @ rng.normal(size=p) + rng.normal(size=n)
    model, other = (dgd.Ridge(solver="gd").fit(X, y) for X in (equal, unequal))
    assert model.n_passes_ <= other.n_passes_
    residuals = y - model.predict(equal)
    np.testing.assert_allclose(equal.T @ residuals, model.coef_, atol=1e-4)


@pytest.mark.parametrize("line", ["1 0:5 2:6", "1 2:5 4:6"])
def test_svmlight_columns_that_a_store_lacks_are_not_appended(line, tmp_path):
    (tmp_path / "old.svm").write_text("1 1:1 3:2\n")
    (tmp_path / "new.svm").write_text(f"{line}\n")
    dgd.open_dataset(tmp_path / "old.svm").to_zarr(tmp_path / "store")
    with pytest.raises(dgd.DataError, match="the columns 1 to 3, but"):
        dgd.open_dataset(tmp_path / "new.svm").to_zarr(tmp_path / "store", mode="a")
    assert dgd.open_dataset(tmp_path / "store").n_samples == 1

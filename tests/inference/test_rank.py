"""Degrees of freedom and aliased terms where XᵀX is not factored, against numpy's rank."""

import dask
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import dgd
from dgd.solvers.plan import Shape

N = 360
RNG = np.random.default_rng(0)
X, Y, OTHER = RNG.normal(size=(3, N))
FIRM, (AGE, YEAR) = RNG.permutation(N) % 90, RNG.integers(0, 12, (2, N))
C = pd.Categorical
DESIGNS = {
    "independent": {"firm": C(FIRM), "year": C(YEAR)},
    "nested": {"owner": C(FIRM // 2), "firm": C(FIRM), "region": C(FIRM // 30)},
    "disconnected": {"firm": C(FIRM), "worker": C(FIRM // 3 * 2 + AGE % 2)},
    "age, year and cohort": {"age": C(AGE), "year": C(YEAR), "cohort": C(YEAR - AGE)},
    "constant within levels": {
        "firm": C(FIRM),
        "owner": C(FIRM // 2),
        **{f"trait{j}": np.sin(j * FIRM) for j in range(1, 6)},
    },
    "dependent numbers": {"a": OTHER, "b": 1e9 * AGE, "c": OTHER + AGE, "d": 0 * X + 3},
}


@pytest.fixture(autouse=True)
def never_factored(monkeypatch):
    monkeypatch.setattr(Shape, "direct_pays", lambda *_, **__: False)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("name", DESIGNS)
def test_the_rank_is_exact(name, fit_intercept):
    frame = pd.DataFrame({"x": X, **DESIGNS[name]})
    A = np.c_[np.ones(N), pd.get_dummies(frame).to_numpy(float)]
    A /= np.linalg.norm(A, axis=0)
    df, inverse = N - np.linalg.matrix_rank(A), np.linalg.pinv(A, rtol=1e-10)
    variance = np.sum((Y - A @ (inverse @ Y)) ** 2) / df * (inverse[1] @ inverse[1]) / (X @ X)
    model = dgd.LinearRegression(fit_intercept=fit_intercept).fit(frame, Y)
    summary = model.summary((frame, Y), columns=["x"])
    assert (model.solver_, summary.df_resid, summary.df_is_exact) == ("gd", df, True)
    assert summary.stderr[-1] == pytest.approx(np.sqrt(variance))


@pytest.mark.parametrize("name", ["nested", "constant within levels", "dependent numbers"])
def test_the_same_terms_are_aliased_as_with_a_factor(name, small_blocks):
    frame = pd.DataFrame({"x": X, **DESIGNS[name]})
    model, direct = (dgd.LinearRegression(solver=s).fit(frame, Y) for s in ("gd", "normal"))
    with dask.config.set(scheduler="sync"):
        found = model.summary((frame, Y), columns=model.term_names_[:3] + model.term_names_[-2:])
    expected = direct.summary().to_frame().stderr[found.names]
    assert found.aliased == expected.index[expected.isna()].tolist() != []
    np.testing.assert_allclose(found.stderr, expected, rtol=1e-6)


def test_too_many_dependences_to_count_give_a_safe_bound_that_is_stated():
    words = sparse.random(N, 100, density=0.03, rng=0)
    hashed = sparse.hstack([X[:, None], *[words] * 5]).tocsr()
    summary = dgd.LinearRegression().fit(hashed, Y).summary((hashed, Y), columns=["x0"])
    df = N - 1 - np.linalg.matrix_rank(hashed.toarray())
    assert 0.75 * df < summary.df_resid <= df
    assert f"at least {summary.df_resid} residual" in str(summary)


@pytest.mark.parametrize("seconds", [3, 0.03])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("cov_type", ["nonrobust", "cluster"])
def test_start_and_end_times_are_not_aliased(cov_type, nested, seconds):
    rng, n = np.random.default_rng(0), 4000
    start, shop = 1.7e9 + rng.uniform(0, 3e7, n), rng.integers(100, size=n)
    end, item = (
        start + rng.exponential(seconds, n),
        shop // 2 if nested else rng.integers(80, size=n),
    )
    X = pd.DataFrame({"start": start, "end": end, "shop": C(shop), "item": C(item)})
    y, easy = (end - start) / seconds + rng.normal(size=n), X.assign(end=end - start)
    asked = {"cov_type": cov_type, "groups": shop // 2 if cov_type == "cluster" else None}
    expected = dgd.LinearRegression().fit(easy, y).summary((easy, y), columns=["end"], **asked)
    with dask.config.set({"dgd.memory": "200kB"}):
        found = dgd.LinearRegression().fit(X, y).summary((X, y), columns=["end"], **asked)
    assert found.stderr[1] == pytest.approx(expected.stderr[1], rel=1e-4)
    assert found.df_resid == expected.df_resid

"""What `cv`, `scoring`, weights and batch ids mean, against scikit-learn where it has them."""

from datetime import date

import dask
import numpy as np
import pandas as pd
import pytest
from cases import noisy
from numpy.testing import assert_allclose
from sklearn import linear_model as sk
from sklearn import model_selection as splitters

import dgd

RNG, ALPHAS = np.random.default_rng(0), [0.1, 3.0, 100.0]
X, Y = noisy(60, 4)
Y = np.round(Y).clip(0, 2)  # classes, for splitters that stratify
TARGETS, WEIGHT = np.c_[Y, 100 * RNG.normal(size=60)], RNG.uniform(0.2, 5, 60)
SPLITS = {
    "number": 4,
    "shuffled": splitters.KFold(3, shuffle=True, random_state=0),
    "stratified": splitters.StratifiedKFold(3),
    "repeated": splitters.RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
    "partial": splitters.ShuffleSplit(3, train_size=30, test_size=10, random_state=0),
    "time": splitters.TimeSeriesSplit(3),
    "bootstrap": [(RNG.integers(60, size=60), RNG.integers(60, size=20)) for _ in range(3)],
}


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
@pytest.mark.parametrize("cv", SPLITS.values(), ids=list(SPLITS))
def test_splits(cv, weight, small_blocks):
    ridge, peer = (each.RidgeCV(ALPHAS, cv=cv).fit(X, Y, weight) for each in (dgd, sk))
    assert ridge.alpha_ == peer.alpha_
    assert_allclose(ridge.best_score_, peer.best_score_, 1e-9)
    lasso = dgd.LassoCV(alphas=3, cv=cv).fit(X, Y, weight)
    peer = sk.LassoCV(alphas=3, cv=cv, tol=1e-13).fit(X, Y, weight)
    assert_allclose(lasso.mse_path_, peer.mse_path_, 1e-7)


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
@pytest.mark.parametrize("scoring", [None, "r2", "neg_mean_squared_error"])
@pytest.mark.parametrize("cv", [None, 3])
def test_several_targets(cv, scoring, weight):
    model, peer = (
        each.RidgeCV(ALPHAS, cv=cv, scoring=scoring).fit(X, TARGETS, weight) for each in (dgd, sk)
    )
    assert model.alpha_ == peer.alpha_
    assert_allclose(model.best_score_, peer.best_score_, 1e-9)
    assert_allclose(model.coef_, peer.coef_, 1e-9)


@pytest.mark.parametrize("cv", [60, splitters.KFold(60, shuffle=True, random_state=0)])
def test_folds_that_take_turns_in_memory(cv):
    at_once = dgd.RidgeCV(ALPHAS, cv=cv).fit(X, Y)
    with dask.config.set({"dgd.memory": "50kB"}):
        in_turns = dgd.RidgeCV(ALPHAS, cv=cv).fit(X, Y)
    assert in_turns.n_passes_ > at_once.n_passes_ == 1
    assert_allclose(in_turns.mse_path_, at_once.mse_path_, 1e-8)
    assert_allclose(at_once.best_score_, dgd.RidgeCV(ALPHAS).fit(X, Y).best_score_, 1e-9)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"cv": splitters.GroupKFold(3)}, r"needs groups.*fit\(groups=\)"),
        ({"cv": [([0, 1], [60])]}, "not an index of 60 rows"),
        ({"cv": [([0, 1], [])]}, "no rows"),
        ({"cv": []}, "at least one split"),
        ({"cv": 60, "scoring": "r2"}, "fold of one row"),
    ],
)
def test_splits_that_cannot_serve(parameters, message):
    with pytest.raises(ValueError, match=message):
        dgd.RidgeCV(**parameters).fit(X, Y)


@pytest.mark.parametrize(
    "ids",
    [
        (5, np.int64(5), np.float32(5), "5"),
        (0.1, np.float32(0.1)),
        ((1, "a"), (np.int8(1), np.str_("a"))),
        (date(2026, 3, 8), np.datetime64("2026-03-08"), pd.Timestamp("2026-03-08"), "2026-03-08"),
    ],
)
def test_a_batch_counts_by_the_value_of_its_id(ids, tmp_path):
    dgd.Ridge().partial_fit(X, Y, batch_id=ids[0]).save(tmp_path / "m.npz")
    model = dgd.load(tmp_path / "m.npz").partial_fit(X, Y, batch_id=6)
    for batch_id in ids:
        with pytest.raises(dgd.DataError, match="would count twice"):
            model.partial_fit(X, Y, batch_id=batch_id)

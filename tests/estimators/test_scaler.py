"""`StandardScaler` against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from cases import rows_of
from scipy import sparse
from sklearn import preprocessing

import dgd


def with_gaps():
    """Rows whose first tiles are whole. One column is a timestamp, and one is constant."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 4)) * (rng.random((100, 4)) < 0.7) * [1, 50, 1e3, 0] + [
        0,
        3,
        1e9,
        0.1,
    ]
    X[40:][rng.random((60, 4)) < 0.2] = np.nan
    return X, rng.uniform(0.5, 2, 100)


def dense(X):
    return X.toarray() if sparse.issparse(X) else X


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("with_std", [True, False])
def test_nan_is_ignored_by_column_and_scaling_is_undone(form, with_std, small_blocks):
    X, weight = with_gaps()
    options = {"with_mean": form is np.asarray, "with_std": with_std}
    scaler = dgd.StandardScaler(**options).fit(form(X), sample_weight=weight)
    peer = preprocessing.StandardScaler(**options).fit(X, sample_weight=weight)
    assert scaler.n_samples_seen_.tolist() == np.isfinite(X).sum(axis=0).tolist()
    scaled = scaler.transform(form(X))
    np.testing.assert_allclose(dense(scaled), peer.transform(X), rtol=1e-8, atol=1e-6)
    view = scaler.inverse_transform(scaler.transform(dgd.Dataset(form(X))))
    for back in scaler.inverse_transform(scaled), rows_of(view)[0]:
        assert sparse.issparse(back) == sparse.issparse(scaled)
        np.testing.assert_allclose(dense(back), X, rtol=1e-14, atol=1e-14)


def test_a_column_without_values_and_infinity():
    scaler = dgd.StandardScaler().fit([[1, np.nan], [5, np.nan]])
    np.testing.assert_array_equal(scaler.transform([[7, 1]]), [[2, np.nan]])
    for call in dgd.StandardScaler().fit, scaler.transform:
        with pytest.raises(dgd.DataError, match="infinity at row 1, column 0"):
            call([[1, np.nan], [np.inf, 1]])


def test_a_frames_categories_stay_categories():
    frame = pd.DataFrame({"x": [1.0, 2, 6], "g": pd.Categorical(list("cba"))})
    scaler = dgd.StandardScaler().fit(frame)
    assert scaler.n_samples_seen_ == 3
    back = scaler.inverse_transform(scaler.transform(frame)[1:])
    assert back.to_dict("list") == {"x": pytest.approx([2, 6]), "g": ["b", "a"]}

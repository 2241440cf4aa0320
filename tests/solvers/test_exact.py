"""The direct solver on hard data."""

from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
from cases import fit, nist, noisy

import dgd

LIMITS = {
    "Norris": 14.1,
    "Pontius": 13.5,
    "NoInt1": 14.7,
    "Longley": 14.6,
    "Filip": 7.6,
    "Wampler1": 15,
    "Wampler4": 15,
}


def exact_solution(X, y):
    """By elimination in rational numbers; the intercept comes first."""
    A = np.vectorize(Fraction)(np.c_[np.ones(len(X)), X, y])
    system = A[:, :-1].T @ A
    for j in range(len(system)):
        system[j] /= system[j, j]
        for i in set(range(len(system))) - {j}:
            system[i] -= system[i, j] * system[j]
    return system[:, -1].astype(float)


@pytest.mark.parametrize("chunk_rows", [1, 3, 7, 1000])
@pytest.mark.parametrize("name", LIMITS)
def test_nist_digits(name, chunk_rows):
    X, y, facts = nist(name)
    model = dgd.LinearRegression(fit_intercept=facts["intercept"])
    model.fit(da.from_array(X, (chunk_rows, -1)), y)
    found = [model.intercept_, *model.coef_] if facts["intercept"] else model.coef_
    certified = np.array(facts["coef"], float)
    np.testing.assert_allclose(found, certified, rtol=10 ** (1 - LIMITS[name]))


def test_filip_on_a_cluster(client, tmp_path):
    X, y, _ = nist("Filip")
    data = dgd.Dataset(np.tile(X, (3000, 1)), np.tile(y, 3000)).to_zarr(
        tmp_path / "d", chunk_rows=999
    )
    model = fit("auto", data)
    np.testing.assert_allclose([model.intercept_, *model.coef_], exact_solution(X, y), rtol=1e-11)


@pytest.mark.parametrize("shape", [(50, 3), (2000, 5), (300_000, 20)])
def test_well_conditioned_data_takes_one_pass(shape):
    X, y = noisy(*shape)
    model = fit("auto", X * np.logspace(-8, 8, shape[1]) + 1e3, y)
    assert (model.solver_, model.n_passes_, model.n_iter_) == ("normal", 1, 1)


def test_sorted_timestamps_keep_their_digits(small_blocks):
    X, y = noisy(400, 2)
    X[:, 0] = 1.7e15 + np.arange(400)
    y += 0.01 * np.arange(400)
    model = fit("normal", X, y)
    assert model.n_passes_ == 1
    np.testing.assert_allclose([model.intercept_, *model.coef_], exact_solution(X, y), rtol=1e-13)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_dummies_that_sum_to_one_give_the_shortest_solution(fit_intercept):
    X, y = noisy(500, 2)
    X = np.c_[X, np.eye(4)[np.arange(500) % 4], np.eye(3)[np.arange(500) % 3]]
    centred = (X - X.mean(axis=0), y - y.mean()) if fit_intercept else (X, y)
    model = fit("normal", X, y, fit_intercept=fit_intercept)
    np.testing.assert_allclose(model.coef_, np.linalg.lstsq(*centred, rcond=1e-10)[0], atol=1e-12)
    assert model.aliased_.tolist() == [False] * 2 + [True] * 7


def test_a_tiny_column_is_not_blamed_for_a_dependence():
    X, y = noisy(200, 3)
    plain = fit("normal", X, y).coef_
    model = fit("normal", np.c_[X * [1e9, 1e-20, 1], 0.3e9 * X[:, 0]], y)
    shared = plain[0] / 1e9 / 1.09
    np.testing.assert_allclose(model.coef_, [shared, plain[1] * 1e20, plain[2], 0.3 * shared], 1e-9)


def test_a_dependence_up_to_the_rounding_of_a_timestamp():
    X, y = noisy(200, 2)
    model = fit("normal", np.c_[X, X[:, 0] + 1.7e9], y)
    plain = fit("normal", X, y).coef_
    np.testing.assert_allclose(model.coef_, [plain[0] / 2, plain[1], plain[0] / 2], rtol=1e-5)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_wide_data_with_repeated_rows_and_weights(fit_intercept):
    X, y = noisy(30, 300)
    X[1], weight = X[0], np.arange(1.0, 31)
    model = fit("normal", X, y, weight, fit_intercept=fit_intercept)
    if fit_intercept:
        X, y = X - np.average(X, 0, weight), y - np.average(y, 0, weight)
    root = np.sqrt(weight)
    shortest = np.linalg.lstsq(root[:, None] * X, root * y, rcond=1e-10)[0]
    np.testing.assert_allclose(model.coef_, shortest, atol=1e-11)


def test_one_row():
    model = fit("normal", [[1.0, 2.0]], [3.0])
    assert (model.coef_.tolist(), model.intercept_) == ([0, 0], 3)


def test_the_loss_of_a_near_perfect_fit_is_measured():
    X, _ = noisy(5000, 3)
    y = X.sum(axis=1) + 1e-9 * np.sin(np.arange(5000))
    assert fit("normal", X, y).history_["loss"][0] == pytest.approx(0.25e-18, rel=0.01, abs=0)

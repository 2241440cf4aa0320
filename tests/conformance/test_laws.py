"""Properties that hold for any data."""

import dask
import dask.array as da
import numpy as np
import pytest
from cases import fit, noisy
from hypothesis import given
from hypothesis import strategies as st

from dgd.families import elementary
from dgd.families.gaussian import Gaussian
from dgd.rows.grid import Grid
from dgd.rows.schema import Schema
from dgd.rows.tile import Tile
from dgd.stats.gradient import Gradient

problems = st.builds(noisy, st.integers(30, 120), st.integers(1, 6), st.integers(0, 2**16))
full_batch = st.sampled_from(["normal", "gd"])


def tile_of(X, y, weight=None):
    return Tile.whole(Schema(X.shape[1], n_targets=1), X, y[:, None], weight, 0)


def theta_of(model):
    return np.append(model.coef_, model.intercept_)


@given(problems, full_batch, st.integers(5, 50), st.integers(5, 50), st.booleans())
def test_chunks_and_scheduler_do_not_matter(problem, solver, x_rows, y_rows, threaded):
    X, y = problem
    with dask.config.set(scheduler="threads" if threaded else "sync", **{"dgd.cache": False}):
        chunked = fit(solver, da.from_array(X, (x_rows, 4)), da.from_array(y, y_rows))
    np.testing.assert_allclose(theta_of(chunked), theta_of(fit(solver, X, y)), atol=1e-8)


@given(problems, full_batch, st.integers(-12, 12), st.floats(-1e4, 1e4))
def test_a_change_of_units_changes_one_coefficient(problem, solver, exponent, shift):
    X, y = problem
    before, changed = fit(solver, X, y), X.copy()
    changed[:, 0] = (X[:, 0] + shift) * 10.0**exponent
    after = fit(solver, changed, y)
    after.coef_[0] *= 10.0**exponent
    np.testing.assert_allclose(after.coef_, before.coef_, atol=1e-7)
    assert after.intercept_ + shift * after.coef_[0] == pytest.approx(before.intercept_, abs=1e-7)


@given(problems, full_batch, st.integers(0, 100))
def test_an_integer_weight_equals_repeated_rows(problem, solver, seed):
    X, y = problem
    weight = np.random.default_rng(seed).integers(0, 5, len(y))
    repeated = np.repeat(X, weight, axis=0), np.repeat(y, weight)
    model = fit(solver, X, y, weight)
    np.testing.assert_allclose(theta_of(model), theta_of(fit(solver, *repeated)), atol=1e-7)
    assert model.evaluate(X, y, weight) == pytest.approx(model.evaluate(*repeated))


@given(problems)
def test_the_gradient_matches_finite_differences(problem):
    X, y = problem
    tile, size = tile_of(X, y, 1 + X[:, 0] ** 2), X.shape[1] + 1

    def at(theta):
        total = Gradient.zero((1, size))
        total.add(tile, Gaussian(), theta[None], np.zeros(size - 1), fit_y=True)
        return total

    theta = np.linspace(-1, 1, size)
    slopes = [(at(theta + h).loss - at(theta - h).loss)[0] / 2e-5 for h in 1e-5 * np.eye(size)]
    np.testing.assert_allclose(at(theta).slope[0], slopes, rtol=1e-6, atol=1e-5)


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 30), st.data())
def test_grids_cover_their_rows_once(sizes, rows, data):
    grid = Grid.of_sizes([*sizes, 1])
    start = data.draw(st.integers(0, grid.stop - 1))
    wanted = range(start, data.draw(st.integers(start + 1, grid.stop)))
    assert [i for span in grid.coarsen(rows) for i in span] == list(range(sum(sizes) + 1))
    assert [i for span in grid.clip(wanted) for i in span] == list(wanted)


@given(st.floats(-800, 800))
def test_exp_is_within_two_roundings(x):
    with np.errstate(over="ignore"):
        assert elementary.exp(x) == pytest.approx(np.exp(x), rel=4.5e-16, abs=5e-324)


@given(st.floats(0, 1), st.floats(1e-300, 1e300))
def test_logs_are_within_two_roundings(small, x):
    assert elementary.log1p(small) == pytest.approx(np.log1p(small), rel=4.5e-16, abs=1e-323)
    assert elementary.log(x) == pytest.approx(np.log(x), rel=4.5e-16, abs=3e-16)


def test_exp_passes_on_what_is_not_finite():
    values = [elementary.exp(x) for x in (-np.inf, np.inf, np.nan)]
    np.testing.assert_array_equal(values, [0, np.inf, np.nan])

"""Memory and work follow the job: its targets, its folds and its sparse columns."""

import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from cases import noisy
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.model_selection import KFold

import dgd
from dgd.data.matching import passes_over
from dgd.stats.moments import Moments
from dgd.stats.sparse_moments import diagonal_reduction


def peak_of(function, *arguments):
    function(*arguments)  # compiles
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def own_peak_of(function, *arguments):
    """tracemalloc also counts other threads, such as a cluster's, which only ever add."""
    return min(peak_of(function, *arguments) for _ in range(5))


@pytest.mark.parametrize(
    "run",
    [
        lambda X, Y: dgd.Ridge().fit(X, Y).partial_fit(X, Y),
        lambda X, Y: dgd.LinearRegression().fit(X[:, [0, 0, 1]], Y).partial_fit(X[:, :3], Y),
        lambda X, Y: dgd.Ridge().fit(sparse.csr_array(X), Y),
        lambda X, Y: dgd.RidgeCV(np.logspace(-2, 3, 50), cv=2).fit(X, Y),
        lambda X, Y: dgd.RidgeCV(np.logspace(-2, 3, 50)).fit(X, Y),
    ],
    ids=["moments", "triangle", "sparse", "folds", "leave-one-out"],
)
def test_nothing_is_targets_by_targets(run):
    X, Y = noisy(30, 4)[0], noisy(30, 3000, seed=1)[0]
    assert peak_of(run, X, Y) < 8 * 3000**2 / 4


@pytest.mark.parametrize("cv", [128, KFold(128, shuffle=True, random_state=0)])
def test_folds_are_not_merged_in_pairs(cv):
    with patch.object(Moments, "merge", autospec=True, side_effect=Moments.merge) as merge:
        assert dgd.RidgeCV(cv=cv).fit(*noisy(256, 2)).n_passes_ == 1
    assert merge.call_count <= 128 * (np.log2(128) + 2)


def test_the_diagonal_of_sparse_columns_takes_few_vectors():
    p = 2**17
    X = sparse.random_array((50, p), density=1e-3, format="csr", rng=0)
    with passes_over(dgd.Dataset(X, y := np.arange(50.0))) as passes:
        reduction = diagonal_reduction(passes.schema)
        total = passes.reduce(replace(reduction, finalize=lambda total: total))
    diagonal = reduction.finalize(total)
    assert_allclose(diagonal.cross[0], (y - y.mean()) @ X, atol=1e-12)
    assert own_peak_of(reduction.start) < 3.1 * 8 * p
    assert own_peak_of(reduction.start().merge, total) < 0.1 * 8 * p
    assert own_peak_of(reduction.finalize, total) < 5 * 8 * p
    assert own_peak_of(diagonal.means.spread, diagonal.squares) < 1.1 * 8 * p

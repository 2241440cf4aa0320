"""Coefficients and errors with absorbed effects, beside pyfixest's, on small random panels."""

import warnings

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from panels import drawn_panels, remaining

import dgd

pf = pytest.importorskip("pyfixest")
pytestmark = pytest.mark.slow

PANELS = drawn_panels(fewest_people=60)
EFFECTS = st.lists(
    st.sampled_from(["person", "firm", "year", "region", "region:year"]),
    min_size=1,
    max_size=4,
    unique=True,
)
ERRORS = [
    ({}, "iid"),
    ({"cov_type": "HC1"}, "hetero"),
    *(
        ({"groups": ways}, {"CRV1": "+".join(ways)})
        for ways in (["firm"], ["person"], ["person", "kind"], ["firm", "year"])
    ),
]


def assert_same(model, data, fit):
    """Compare a model with what `fit` returns, in each kind of errors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the singletons that it drops
        theirs = fit()
    order = [list(theirs.coef().index).index(name) for name in model.term_names_]
    assert model.n_samples_ == len(theirs.resid())
    np.testing.assert_allclose(model.coef_.ravel(), theirs.coef().iloc[order], 1e-5, 1e-7)
    for options, vcov in ERRORS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of negative variances
            V = theirs.vcov(vcov).variance_covariance.vcov[np.ix_(order, order)]
        # fixest sets negative eigenvalues to zero, which pyfixest does not.
        sizes, vectors = np.linalg.eigh(V)
        if sizes.max() < 0:
            with pytest.raises(dgd.DataError, match="every variance is negative"):
                model.summary(data, **options)
            continue
        summary = model.summary(data, **options)
        assert summary.repaired == (sizes.min() < 0)
        expected = vectors * np.maximum(sizes, 0) @ vectors.T
        np.testing.assert_allclose(summary.cov, expected, 1e-4, 1e-5 * sizes.max())


@settings(max_examples=60, deadline=None, derandomize=True)
@given(PANELS, EFFECTS, st.sampled_from([None, "w"]), st.booleans())
def test_least_squares_has_the_errors_of_pyfixest(rows, effects, weight, instrumented):
    absorbed, data = " + ".join(effects), dgd.open_dataset(rows, weight=weight)
    own = f"y ~ x + {'[d ~ z]' if instrumented else 'd'} | {absorbed}"
    theirs = f"y ~ x | {absorbed} | d ~ z" if instrumented else own
    model = dgd.LinearRegression(formula=own).fit(data)
    assume(model.summary().df_resid > 0)
    assert_same(model, data, lambda: pf.feols(theirs.replace(":", "^"), rows, weights=weight))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(PANELS, EFFECTS, st.sampled_from([None, "w"]))
def test_poisson_models_have_the_errors_of_pyfixest(rows, effects, weight):
    formula, data = f"count ~ x + d | {' + '.join(effects)}", dgd.open_dataset(rows, weight=weight)
    model = dgd.PoissonRegressor(formula=formula).fit(data)
    assume(model.summary(data).df_resid > 0)
    # Unlike fixest, pyfixest does not go on dropping until no singleton or separated level is left.
    left = remaining(rows, effects, -1 * (rows["count"] == 0))
    options = {"weights": weight, "iwls_tol": 1e-12, "iwls_maxiter": 100}
    assert_same(model, data, lambda: pf.fepois(formula.replace(":", "^"), left, **options))

"""t and Wald tests against statsmodels, and the constraints that they read."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import dgd
from dgd.inference.constraints import Constraints

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(200, 3)), columns=list("abc"))
Y, FIRM = RNG.poisson(np.exp(FRAME.a / 3 + FRAME.b / 4)), np.arange(200) % 20
NAMES = [
    *("intercept", "a", "b", "ab", "a b", "2020", "e1", "x", "x:country[New York]"),
    *("bs(price, df=5)[1]", "I(a + b)", "I(a + b):c[-1]", "cut(x, [0, 1])[(0, 1]]", "c[a=b, c]"),
]


def summary_of(frame=FRAME, y=Y, **options):
    return dgd.LinearRegression().fit(frame, y).summary((frame, y), **options)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "cluster"])
@pytest.mark.parametrize("poisson", [False, True])
def test_against_statsmodels(poisson, cov_type):
    groups, X = FIRM if cov_type == "cluster" else None, sm.add_constant(FRAME)
    model = (dgd.PoissonRegressor() if poisson else dgd.LinearRegression()).fit(FRAME, Y)
    summary = model.summary((FRAME, Y), cov_type=cov_type, groups=groups)
    peer = sm.GLM(Y, X, sm.families.Poisson()) if poisson else sm.OLS(Y, X)
    options = {"cov_kwds": {"groups": FIRM}} if cov_type == "cluster" else {}
    peer = peer.fit(cov_type=cov_type, use_t=not poisson, tol=1e-13, **options)
    for text in "a + b = 0", "2*a - b/3 = 1", "c", "a = b = 0.3", ["a + 1 = c", "-(b - c) / 2"]:
        ours, theirs = summary.t_test(text), peer.t_test(text)
        assert np.shape(ours.pvalue) == np.shape(theirs.pvalue)
        expected = theirs.summary_frame().to_numpy()
        np.testing.assert_allclose(ours.table(), expected, rtol=1e-5)
        np.testing.assert_allclose(ours.conf_int(0.2), theirs.conf_int(0.2).squeeze(), rtol=1e-5)
        ours, theirs = summary.wald_test(text), peer.wald_test(text, scalar=True)
        assert [ours.statistic, ours.pvalue] == pytest.approx(
            [theirs.statistic, theirs.pvalue], 1e-5
        )
        assert ours.df_denom == (None if poisson else theirs.df_denom)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    factors=st.dictionaries(st.sampled_from(NAMES), st.integers(-9, 9).filter(bool), min_size=1),
    value=st.floats(-1e9, 1e9),
    space=st.sampled_from(["", " "]),
    quote=st.sampled_from(["", "`"]),
)
def test_any_name_may_stand_in_a_constraint(factors, value, space, quote):
    spelt = {name: f"`{name}`" if name == "2020" else quote + name + quote for name in factors}
    pieces = [piece for name, k in factors.items() for piece in ("+", spelt[name], "*", str(k))]
    found = Constraints.parse(space.join([*pieces, "=", repr(value)]), NAMES)
    assert dict(zip(np.array(NAMES)[found.terms], found.matrix[0], strict=True)) == factors
    assert found.values.tolist() == [value]


def test_the_terms_of_a_formula():
    frame = FRAME.assign(y=Y, town=np.array(["Bonn", "New York"])[FIRM % 2])
    model = dgd.LinearRegression(formula="y ~ bs(c, df=5) + I(a + b) * town").fit(frame)
    summary = model.summary()
    np.testing.assert_allclose(summary.t_test(summary.names).pvalue, summary.pvalues)
    everything = summary.wald_test(", ".join(summary.names[1:]))
    assert everything.statistic == pytest.approx(summary.f_statistic)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x:country[New Yrok] = 0", r"Did you mean 'x:country\[New York\]'"),
        ("a = bs(price,df=5)[1]", r"Did you mean 'bs\(price, df=5\)\[1\]'"),
        ("`Intercept`", "Did you mean 'intercept'"),
        ("abc + a", "no 'abc'"),
        ("__import__('os').getcwd()", "no .__import__"),
        ("a * b = 0", "not linear"),
        ("1 / a", "not linear"),
        ("a / 0", "divides by zero"),
        ("a - a = 1", "nothing of any term"),
        ("a > 0", "needs .* at '> 0'"),
        ("a ** 2", "needs a term or a number"),
        ("2 a", "needs .* at 'a'"),
        ("a =", "at its end"),
        ("", "at its end"),
        ("(a", "closing bracket"),
        ("`a", "backtick"),
        ("1e999 * a", "too large"),
        ("(" * 999 + "a", "too many brackets"),
        ([], "must be text"),
        (np.eye(2), "must be text"),
        (None, "must be text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_constraints(text, message):
    with pytest.raises(ValueError, match=message):
        Constraints.parse(text, NAMES)


@pytest.mark.parametrize("scale", [1, 1e12])
def test_dependent_constraints_count_once(scale):
    summary = summary_of(FRAME.assign(a=FRAME.a * scale))
    found = summary.wald_test([f"{scale} * a = 1", f"{scale} * a + b = 3", "2 * b = 4"])
    expected = summary_of().wald_test("a = 1, b = 2")
    assert (found.df_num, found.statistic) == (2, pytest.approx(expected.statistic))
    assert "follow from the others" in str(found)
    with pytest.raises(ValueError, match="contradict"):
        summary.wald_test(["b = 1", "2 * b = 1"])


def test_what_has_no_error_has_no_test():
    summary = summary_of(FRAME.assign(twice=2 * FRAME.a, one=1.0 * (FIRM == 3)), groups=FIRM)
    assert summary.t_test("b + a - a").pvalue == pytest.approx(summary.pvalues[2])
    for test in summary.t_test, summary.wald_test:
        with pytest.raises(dgd.DataError, match="'twice' cannot be tested: it is aliased"):
            test("b = twice")
        with pytest.raises(dgd.DataError, match=r"'one' cannot be tested.*one cluster"):
            test("one")
    with pytest.raises(dgd.DataError, match="has the rank 2"):
        summary_of(groups=np.arange(200) % 3).wald_test("a, b, c")
    perfect = summary_of(y=FRAME.a + FRAME.b)
    assert np.isnan([perfect.t_test("a").pvalue, perfect.wald_test("a, b").pvalue]).all()
    with pytest.raises(dgd.DataError, match="Several terms are named"):
        Constraints.parse("intercept", ["intercept", "intercept"])


def test_tables_have_four_digits_and_no_p_of_zero():
    summary = dgd.LinearRegression().fit([[0], [1], [2], [3]], [1, 2, 5, 6]).summary()
    assert summary.panel().rows[1] == [
        "x0",
        "1.800",
        "0.2828",
        "6.364",
        "0.02381",
        "0.5830",
        "3.017",
    ]
    assert str(summary.t_test("x0 = -90")).splitlines() == [
        "t test on 2 degrees of freedom",
        "",
        "  constraint  estimate  std. error      t       p    2.5%  97.5%",
        "  x0 = -90       1.800      0.2828  324.6  <0.001  0.5830  3.017",
    ]
    assert str(summary.wald_test("x0")).splitlines() == [
        "Wald test",
        "  constraints         x0 = 0",
        "  F                   40.50",
        "  degrees of freedom  1 and 2",
        "  p                   0.02381",
    ]

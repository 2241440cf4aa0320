"""A formula is parsed and never run, and a bad one gets an error that points into it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from trips import trips

import dgd
from dgd.design.variables import FUNCTIONS
from dgd.expressions.formula import parse_formula
from dgd.expressions.parser import parse_variable
from dgd.expressions.tree import spelt

TRIPS = trips()
MANY = " + ".join(f"I(x + {j})" for j in range(40))


@pytest.mark.parametrize(
    ("formula", "message", "marked"),
    [
        ("y ~ x + log(prise)", r"no 'prise' in the data\. Did you mean 'price'", "prise"),
        ("yy ~ x", r"no 'yy' in the data\. Did you mean 'y'", "yy"),
        ("y ~ . - di", r"no 'di' in the data", "di"),
        ("y ~ x + lgo(price)", r"no function 'lgo'\. Did you mean 'log'", "lgo"),
        ("y ~ I(__import__('os').getpid())", r"no function '__import__'", "__import__"),
        ("y ~ I(x.real.mean())", r"no function 'x.real.mean'", "x.real"),
        ("y ~ x z", r"missing operator", "x z"),
        ("y ~ I(x +)", r"it needs a column", ")"),
        ("y ~ clip(x, 1)", r"clip takes 3", "clip"),
        (
            "y ~ x + bs(z, dg=3)",
            r"no further argument 'dg'\. Did you mean 'degree'|It has 'df'",
            "bs",
        ),
        ("y ~ bs(z, df=2)", r"whole number from 3", "bs"),
        ("y ~ bs(z, df=5, knots=[1])", r"df or knots, not both", "bs"),
        ("y ~ bs(z, df=1e9)", r"to 10,000", "bs"),
        ("y ~ poly(z, 2.5)", r"whole number", "poly"),
        ("y ~ cut(z, [2, 1])", r"increasing numbers", "cut"),
        ("y ~ cut(z, 4)", r"increasing numbers", "cut"),
        ("y ~ C(country, Sum)", r"a label as the reference", "C("),
        ("y ~ C(country, missing='drop')", r"missing='level'", "C("),
        ("y ~ log(bs(z, df=4))", r"where a number is needed", "log"),
        ("bs(y, df=4) ~ x", r"where a number is needed", "bs"),
        ("y ~ I(x == 'a')", r"'x' holds no text", "I("),
        ("y ~ hour(x)", r"needs timestamps, but 'x' holds float", "hour"),
        ("y ~ x + log(y)", r"cannot stand on the right too", "y ~"),
        ("y:z ~ x", r"arithmetic goes into I", "y:z"),
        ("y ~ 2:x", r"as in I\(2 \* x\)", "2"),
        ("y ~ x ** z", r"For a power, use I", "z"),
        ("y ~ 1", r"a term besides the intercept", ""),
        ("y ~ x:offset(log(price))", r"is a term of its own", "offset"),
        ("y ~ x | fill(z, 0)", r"fill cannot stand in an absorbed effect", "fill"),
        ("y ~ [x ~ 1]", r"too few instruments", "["),
        (f"y ~ ({MANY}) ** 30", r"over 20,000 terms, the limit", "30"),
        (
            "y ~ " + ":".join(MANY.split(") + ")[j] + ")" for j in range(9)),
            r"at most 8 variables",
            "I(x + 8)",
        ),
        ("y ~ " + "I(" * 5000 + "x" + ")" * 5000, r"at most 50 levels", "(I("),
        ("y ~ I(" + "-" * 5000 + "x)", r"at most 50 levels", "--"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_points_into_the_formula(formula, message, marked):
    with pytest.raises(ValueError, match=message) as raised:
        dgd.Ridge(formula=formula).fit(TRIPS)
    *_, line, mark = str(raised.value).splitlines()
    assert line[mark.index("^") :].startswith(marked)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (
            "y ~ x + bs(log(n), df=4)",
            r"log\(n\), in bs\(log\(n\), df=4\), is not a .* at row 17, where 'n' is 0",
        ),
        ("log(n) ~ x", r"log\(n\) is not a finite number at row 17"),
        ("y ~ I(1 / n > 2)", r"1 / n, in I\(1 / n > 2\), is not a finite number at row 17"),
        (
            "y ~ cut(gap, [0])",
            r"'gap' has a missing value .* at row 17, .*fill\(x, 'mean'\).*dropna",
        ),
        ("y ~ log(country)", r"computes with 'country', whose levels are not all numbers"),
        ("y ~ C(country, reference='SE')", r"no 'SE' in the rows' levels of 'country'"),
        ("y ~ bs(z, knots=[5])", r"needs values on both sides of its knots"),
        ("y ~ poly(size, 4)", r"needs over 4 distinct values, but the rows have 4"),
        ("y ~ poly(none, 2)", r"'none' has only missing values"),
        ("y ~ C(id % 7)", r"id % 7 is computed in float64, which has lost the last digits"),
        ("y ~ C(id)", r"looks like an id"),
        ("y ~ C(id):C(x):C(z)", r"216,000,000 terms, and the limit is 2,000,000"),
        ("country ~ log(price)", r"needs numbers"),
    ],
)
def test_bad_rows(formula, message):
    frame = TRIPS.assign(n=TRIPS.price.mask(TRIPS.index == 17, 0), none=np.nan)
    with pytest.raises(dgd.DataError, match=message):
        dgd.Ridge(formula=formula).fit(frame.assign(gap=frame.x.mask(frame.n == 0)))


def test_the_parts_for_offsets_effects_and_instruments_are_parsed():
    text = "y ~ x + offset(log(n)) + [d ~ z + w] - 1 | firm + origin^year"
    found = parse_formula(text, FUNCTIONS)
    parts = found.terms, found.endogenous, found.instruments, found.absorbed, [found.offsets]
    names = [[":".join(map(spelt, term)) for term in part] for part in parts]
    assert names == [["x"], ["d"], ["z", "w"], ["firm", "origin:year"], ["log(n)"]]
    assert not found.intercept


@given(
    st.text(min_size=1, max_size=6).filter(str.strip), st.text("a'\"\\)`\n", min_size=1, max_size=4)
)
def test_names_and_levels_stay_text(name, level):
    name = f"c{name}"
    frame = TRIPS[:50].assign(**{name: np.where(TRIPS.x[:50] > 0, level, "other")})
    quoted = "`{}`".format(name.replace("`", "``"))
    model = dgd.LinearRegression(formula=f"y ~ C({quoted}, Treatment({level!r}))").fit(frame)
    assert model.term_names_ == [f"{name}[other]"]


EXPRESSIONS = st.recursive(
    st.sampled_from(["x", "`a b`", "`or`", "-2", "1e3"]),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["+", "-", "*", "/", "**", "%"]), inner).map(
            lambda parts: "({}{}{})".format(*parts)
        ),
        *(inner.map(form.format) for form in ("-{}", "log({})", "(x < {})", "(not x == {} or x)")),
    ),
)


@pytest.mark.slow
@given(EXPRESSIONS)
def test_a_tree_is_read_back_from_its_spelling(text):
    tree = parse_variable(text, ValueError)
    assert spelt(parse_variable(spelt(tree), ValueError)) == spelt(tree)
    from dgd.expressions.evaluation import evaluate

    class Rows:
        def numbers(self, name):
            return np.array([0.7, 2.0, -3.0]) * len(name)

        def labels(self, name):
            return None

    np.testing.assert_array_equal(
        *(evaluate(t, Rows()) for t in (tree, parse_variable(spelt(tree), ValueError)))
    )


def test_code_in_a_model_file_is_not_run(tmp_path):
    dgd.Ridge(formula="y ~ log(price)").fit(TRIPS).save(tmp_path / "model.npz")
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    with np.load(tmp_path / "model.npz") as stored:
        arrays = dict(stored)
    (key,) = (name for name in arrays if b"log(price)" in arrays[name].tobytes())
    changed = arrays[key].tobytes().replace(b"log(price)", code.encode())
    np.savez(tmp_path / "other.npz", **arrays | {key: np.frombuffer(changed, np.uint8)})
    with pytest.raises(dgd.DataError, match="no function 'open'"):
        dgd.load(tmp_path / "other.npz")
    assert not (tmp_path / "ran").exists()

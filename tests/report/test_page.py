"""What the report says and draws."""

import html
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import dgd
from dgd.display import number, p_value

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.uniform(0, 6, 600), "z": RNG.normal(size=600)})
ROWS["shop"] = RNG.choice(list("abc"), 600)
ROWS["y"] = np.sin(ROWS.x) * np.where(ROWS.shop == "b", -2, 1) + ROWS.z + RNG.normal(0, 0.3, 600)


@pytest.fixture
def page(tmp_path):
    def page(model, data=ROWS, **options):
        model.report(data, tmp_path / "r.html", **options)
        return (tmp_path / "r.html").read_text("utf-8")

    return page


def figures(text):
    found = re.findall(r"<figure><h3>(.*?)</h3>(.*?)</figure>", text)
    return {html.unescape(title): body for title, body in found}


def lines(figure):
    """Return the points of each solid line, with y upwards."""
    found = re.findall(r'<polyline class="line[^"]*" points="([^"]+)"', figure)
    return [np.array([p.split(",") for p in each.split()], float) * [1, -1] for each in found]


def test_numbers_have_four_digits():
    values = 1.5, -123456.7, 0.000123456, 9.99996, 2e-7, 0, np.inf, np.nan
    expected = "1.500 −123,500 0.0001235 10.00 2.000e-07 0 ∞ n/a"
    assert " ".join(map(number, values)) == expected
    assert [p_value(p) for p in (0, 0.0009, 0.04321)] == ["<0.001", "<0.001", "0.04321"]


def test_a_classifier_shows_its_intervals_its_curves_and_what_was_left_out(page):
    rows = ROWS.assign(y=(ROWS.y > 0) | (ROWS.shop == "c"), z=ROWS.z.mask(ROWS.index < 7))
    data = dgd.open_dataset(rows).dropna()
    model = dgd.LogisticRegression(alpha=0, formula="y ~ x + z + shop").fit(data)
    text, summary = page(model, data), model.summary(data)
    assert list(figures(text)) == ["ROC curve", "Calibration", "Coefficients"]
    assert f"on {model.n_samples_} rows" in text
    assert "7 of 600 rows have missing values" in text
    assert f"{model.separated_.n_rows} rows in 1 separated level" in text
    assert all(f"<td>{number(each)}</td>" in text for each in summary.conf_int().flat)
    assert "<td>&lt;0.001</td>" in text
    ((x, y),) = (each.T for each in lines(figures(text)["ROC curve"]))
    area = np.trapezoid(y - y[0], x) / np.ptp(x) / np.ptp(y)
    assert area == pytest.approx(model.evaluate(data)["roc_auc"], abs=2e-3)
    drawn = np.array(lines(figures(text)["Coefficients"]))[:, :, 0]
    assert np.corrcoef(drawn.flat, summary.conf_int()[1:].flat)[0, 1] > 0.99999

    other = page(model, ROWS.assign(y=ROWS.y > 0, shop=ROWS.shop.mask(ROWS.index < 3, "new"))[:99])
    assert "3 rows have an unseen level" in other
    assert "Intervals need the training rows" in other


def test_a_spline_is_drawn_as_the_model_predicts_it(page):
    model = dgd.LinearRegression(formula="y ~ z + shop + bs(x, df=6):shop").fit(ROWS)
    figure = figures(page(model))["bs(x, df=6):shop"]
    grid = pd.DataFrame({"x": np.linspace(ROWS.x.min(), ROWS.x.max(), 200), "z": 0.0})
    assert figure.count("<polygon") == 3
    for shop, line in zip("abc", lines(figure), strict=True):
        assert np.corrcoef(line[:, 1], model.predict(grid.assign(shop=shop)))[0, 1] > 0.9999


@pytest.mark.parametrize(
    ("estimator", "n_lines"),
    [
        (dgd.RidgeCV([10, 0.1, 1]), 1),
        (dgd.RidgeCV([10, 0, 1], cv=3), 1),
        (dgd.RidgeCV([1.0]), 0),
        (dgd.LassoCV(alphas=5), 1),
        (dgd.ElasticNetCV(alphas=5, l1_ratio=[0.5, 1]), 2),
        (dgd.ElasticNetCV(alphas=[0.1, 1], l1_ratio=[0.5, 1]), 2),
    ],
)
def test_a_saved_search_shows_its_path(estimator, n_lines, page, tmp_path):
    data = ROWS[["x", "z"]], ROWS.y
    estimator.fit(*data).save(tmp_path / "m.npz")
    text = page(dgd.load(tmp_path / "m.npz"), data)
    assert "no valid intervals" in text
    found = lines(figures(text).get("Cross-validation", ""))
    assert len(found) == n_lines
    assert all((np.diff(x) > 0).all() and y[-1] > y[0] for x, y in map(np.transpose, found))


def test_one_point_makes_no_plot(page):
    model = dgd.LinearRegression(formula="y ~ z").fit(ROWS)
    assert list(figures(page(model))) == ["Calibration", "Residuals"]
    assert not figures(page(model, ROWS[:1]))
    assert "Convergence" in figures(
        page(model.set_params(solver="gd", learning_rate=0.1, tol=0, max_iter=5).fit(ROWS))
    )
    model = dgd.LogisticRegression(formula="I(y > 0) ~ z").fit(ROWS)
    assert "ROC curve" not in figures(page(model, ROWS[ROWS.y > 0]))


def test_text_stays_text_and_nothing_is_loaded(page):
    bad = '<script src="http://example.test/a.js">&amp;'
    rows = ROWS.assign(shop=ROWS.shop + bad).rename(columns={"y": f"y{bad}", "x": f"x{bad}"})
    text = page(dgd.Ridge(formula=f"`y{bad}` ~ shop * bs(`x{bad}`, df=3)").fit(rows), rows)
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(text)
    assert {"script", "src", "href", "link"}.isdisjoint(tags)
    assert f"shop[a{bad}]" in texts


def test_thousands_of_terms_make_a_short_page(page):
    shop = np.arange(10_000) % 5000
    rows = pd.DataFrame({"shop": shop, "y": np.where(shop == 4321, 9.0, np.cos(shop))})
    text = page(dgd.Ridge(formula="y ~ C(shop)").fit(rows), rows)
    assert figures(text)["Coefficients"].count("<circle") == 30
    assert "shop[4321]" in figures(text)["Coefficients"]
    assert text.partition("<details>")[2].count("<td>shop[") == 5000

"""The options that choose, split and fill rows."""

import json

import pytest
from houses import FLAGS, HOUSES, command, i, opened

import dgd

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")

GAPPY = HOUSES.assign(area=HOUSES.area.mask(i % 7 == 0), town=HOUSES.town.mask(i % 9 == 1))


@pytest.fixture
def fit(capsys):
    def run(frame, *arguments):
        frame.to_csv("h.csv", index=False)
        return json.loads(command(capsys, "fit", "h.csv", *FLAGS, *arguments, "--json").out)

    return run


def coefficients(data):
    model = dgd.LinearRegression().fit(data)
    return pytest.approx(dict(zip(model.term_names_, model.coef_, strict=True)))


@pytest.mark.parametrize(
    ("name", "option", "terms"),
    [
        ("town", "town=Oslo", ["Bergen", "Tromsø"]),
        ("a=b", "a=b", ["Oslo", "Tromsø"]),
        ("a=b", '"a=b"=Tromsø', ["Bergen", "Oslo"]),
    ],
)
def test_a_reference_level(fit, name, option, terms):
    result = fit(HOUSES.rename(columns={"town": name}), "--categorical", option)
    assert set(result["coef"]) == {"rooms", "area", *(f"{name}[{level}]" for level in terms)}


def test_split_by(fit, capsys):
    result = fit(HOUSES, "--split-by", "date", "--test-size", "0.3")
    assert result["n_samples"] == opened().split(0.3, by="date")[0].n_samples
    assert "--test-size" in command(capsys, "fit", "h.csv", "--split-by", "id", status=1).err


@pytest.mark.parametrize(
    ("options", "view"),
    [
        ("--fillna mean --dropna", lambda data: data.fillna("mean").dropna()),
        ("--fillna -1 --fillna town=007", lambda data: data.fillna(-1).fillna({"town": "007"})),
        ("--fillna area=9 --fillna 0 --dropna", lambda data: data.fillna({"area": 9}).dropna()),
        ("--dropna-in town --fillna area=mean", lambda data: data.dropna("town").fillna("mean")),
    ],
)
def test_gaps(fit, options, view):
    result = fit(GAPPY, *options.split())
    assert result["coef"] == coefficients(view(opened(GAPPY.to_csv(index=False))))


def test_held_out_rows_add_nothing_to_a_mean(fit):
    result = fit(GAPPY, "--fillna", "mean", "--fillna", "town=x", "--test-where", "rooms > 4")
    train, test = opened(GAPPY.to_csv(index=False)).split(test_where="rooms > 4")
    model = dgd.LinearRegression().fit(train.fillna({"town": "x"}).fillna("mean"))
    assert result["score"] == pytest.approx(model.score(test))


def test_ingest_score_and_predict(fit, capsys):
    fit(HOUSES, "--out", "m.npz")
    GAPPY.to_csv("g.csv", index=False)
    gaps = "--fillna", "area=1000", "--dropna-in", "town"
    assert "35 rows" in command(capsys, "ingest", "g.csv", "g.zarr", *FLAGS, *gaps).out
    assert "5 of 40" in command(capsys, "score", "m.npz", "g.csv", *gaps).err
    said = command(capsys, "predict", "m.npz", "g.csv", *gaps, "--out", "p.csv").err
    assert "wrote 35 rows" in said
    assert "missing feature" not in said


def test_groups_are_no_feature(fit):
    assert "shop" not in fit(HOUSES.assign(shop=i % 8), "--groups", "shop")["coef"]

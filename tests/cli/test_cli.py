"""The `dgd` command."""

import json
import os
import subprocess
import sys

import pytest
from cases import SOLVERS, case_b

import dgd
from dgd.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    dgd.Dataset(*case_b(), feature_names=["a", "b"]).to_zarr("b.zarr")

    def command(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return command


def test_generate_fit_and_info(run):
    run("generate d.zarr --rows 1e4 --features 3 --seed 0")
    assert "10,000 rows × 3 features" in run("info d.zarr").out
    assert "held-out rows: R² 0." in run("fit d.zarr --test-size 0.2 --memory 64MB --out m.npz").out
    assert "LinearRegression" in run("info m.npz").out


@pytest.mark.parametrize("solver", SOLVERS)
def test_json(run, solver):
    result = json.loads(run(f"fit b.zarr --solver {solver} --json").out)
    assert result["coef"] == pytest.approx({"a": 2, "b": -1}, rel=1e-5)
    assert [result[key] for key in ("intercept", "n_samples", "score")] == pytest.approx(
        [3, 60, 1], rel=1e-5
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit typo.zarr", "Check the path"),
        ("fit b.zarr --set learning_rate=5", "too large"),
        ("fit b.zarr --set speed=5", "speed"),
        ("fit b.zarr --set max_itr=5", "Did you mean 'max_iter'"),
        ("fit b.zarr --by a --cluster b", "--cluster is not for"),
        ("fit b.zarr --set max_iter=many", "max_iter must be"),
        ("fit b.zarr --solver fast", "solver must be"),
        ("fit b.zarr --test-size 1.5", "test_size"),
        ("fit b.zarr --memory much", "dgd.memory"),
        ("fit b.zarr --target c", "There is no 'c'"),
        ("fit nowhere://b.zarr", "nowhere"),
        ("info b.zarr/zarr.json", "dgd reads CSV"),
        ("generate b.zarr --rows 5 --features 2", "exists"),
    ],
)
def test_a_mistake_gives_a_message(run, line, message):
    out, err = run(line, status=1)
    assert not out
    assert err.startswith("dgd: error: ")
    assert message in err


@pytest.mark.slow
def test_the_demo_cleans_up(tmp_path):
    command = [sys.executable, "-m", "dgd", "demo", "--rows", "100000"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    rows = [line.split() for line in done.stdout.splitlines()[2:]]
    assert [row[0] for row in rows] == SOLVERS
    assert all(float(row[-1]) < 0.1 for row in rows)
    assert not list(tmp_path.iterdir())


def test_info_suggests_a_fit_with_the_offset_that_it_was_given(run, tmp_path):
    rows = (f"{x / 3},{x * x / 7},{2 * x / 3 + x * x / 7}" for x in range(40))
    (tmp_path / "t.csv").write_text("\n".join(["x,base,y", *rows]))
    suggested = run("info t.csv --target y --offset base").out.rpartition("dgd ")[2]
    assert json.loads(run(f"{suggested} --json").out)["coef"] == pytest.approx({"x": 2})


def test_a_name_in_the_data_cannot_act_on_the_terminal(run, tmp_path):
    (tmp_path / "t.csv").write_text("a\x1b[2J,y\n1,2\n,3\n2,5\n3,5\n")
    out, err = run("ingest t.csv t.zarr --target y --dropna")
    assert "dropped" in err
    assert "\x1b" not in out + err


@pytest.mark.parametrize(
    ("options", "text", "penalty"),
    [
        ("--model ridge", "L2, alpha=1\n", [1, 0, False, False]),
        ("--model lasso --set standardize=true", "L1, alpha=1, on stand", [1, 1, True, False]),
        ("--model ridge-cv", "L2, alpha=0.1 by cross-validation", [0.1, 0, False, False]),
        ("--set positive=true", "no negative coefficient", [0, 0, False, True]),
        (
            "--model elastic-net --set alpha=0.3 --set l1_ratio=0.1",
            "elastic net, l1_ratio=0.1, alpha=0.3",
            [0.3, 0.1, False, False],
        ),
    ],
)
def test_a_penalty_is_printed(run, tmp_path, options, text, penalty):
    assert text in run(f"fit b.zarr {options} --out m.npz --report r.html").out
    assert text.strip() in (tmp_path / "r.html").read_text()
    assert text.strip() in dgd.load("m.npz")._repr_html_inner()
    assert list(json.loads(run(f"fit b.zarr {options} --json").out)["penalty"].values()) == penalty


@pytest.mark.parametrize("option", ["--out", "--report"])
@pytest.mark.parametrize("path", ["b.zarr/X", "b.zarr/zarr.json/new/m", "m" * 300])
def test_an_output_that_cannot_be_written_is_refused_first(run, monkeypatch, option, path):
    monkeypatch.delattr("dgd.estimators.base.LinearModel.fit")
    assert "cannot be written" in run(f"fit b.zarr {option} {path}", status=1).err

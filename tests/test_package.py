"""What the package shows to type checkers and to numba's cache, and what `run` installs."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from cases import ROOT

from dgd import jit


def test_a_comment_recompiles_nothing_and_code_only_the_kernels_that_may_call_it(
    tmp_path, monkeypatch
):
    package = shutil.copytree(
        ROOT / "dgd", tmp_path / "dgd", ignore=shutil.ignore_patterns("__py*")
    )
    monkeypatch.setattr(jit, "_PACKAGE", package)
    edited, files = package / "rows/products.py", ["stats/gradient.py", "families/elementary.py"]

    def digests():
        jit._code.cache_clear()
        return [jit._digest.__wrapped__(str(package / file)) for file in files]

    before, text = digests(), edited.read_text()
    edited.write_text(text.replace('"""', '"""More. ', 1) + "\n# A comment.\n")
    assert digests() == before
    edited.write_text(text + "\nCODE = 1\n")
    assert [now == then for now, then in zip(digests(), before, strict=True)] == [False, True]


@pytest.mark.slow
def test_a_type_checker_sees_names_and_parameters(tmp_path):
    pytest.importorskip("mypy")
    wrong = "dgd.Nope", "dgd.Ridge(alpah=1)", "dgd.Lasso(alpha='1')", "dgd.Ridge().coeff_"
    right = "dgd.LogisticRegression(C=2, tol=0.1).fit([[0]], [1]).classes_", "dgd.Ridge(2).coef_"
    (script := tmp_path / "script.py").write_text("\n".join(["import dgd", *wrong, *right]))
    command = [sys.executable, "-m", "mypy", script]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    assert {line.split(":")[1] for line in lines if ": error:" in line} == set("2345")


@pytest.mark.parametrize(
    ("commands", "extras", "expected"),
    [
        (["dgd", "dgd", "pytest", "pytest"], "", ["", "[test]"]),
        (["pytest", "dgd", "dgd demo"], "", ["[test]"]),
        (["dgd demo", "dgd demo", "dgd"], "", ["/.venv/demo.txt", "", ""]),
        (["dgd", "pytest"], "s3", ["[s3]", "[test,s3]"]),
    ],
)
def test_run_installs_what_a_command_needs_once(tmp_path, commands, extras, expected):
    for name in "run", "pyproject.toml":
        shutil.copy(ROOT / name, tmp_path)
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in "pip", "python", "dgd", "pytest":  # each only notes its arguments
        (programs / name).write_text(f'#!/bin/sh\necho "$@" >>{name}.log\n')
        (programs / name).chmod(0o755)
    for command in commands:
        environment = {**os.environ, "EXTRAS": extras}
        subprocess.run(["./run", *command.split()], cwd=tmp_path, env=environment, check=True)
    calls = (tmp_path / "python.log").read_text().splitlines()
    installs = [line for line in calls if line.startswith("-m pip install")]
    assert [line.partition(tmp_path.name)[2] for line in installs] == expected


@pytest.mark.slow
def test_the_demo_needs_no_library_that_run_leaves_out(tmp_path):
    marked = re.findall(r'"([\w-]+)>.*# not for the demo', (ROOT / "pyproject.toml").read_text())
    assert marked
    for name in marked:
        module = {"scikit-learn": "sklearn"}.get(name, name)
        (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    command = [sys.executable, "-m", "dgd", "demo", "--rows", "50000"]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tmp_path)}, check=True)

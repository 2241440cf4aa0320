"""What each command does not import. Imports are most of a run on a million rows."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import dgd
from dgd.cli import main
from dgd.jobs.folder import Folder
from dgd.storage.location import Location

SCRIPT = """
import atexit, sys
atexit.register(lambda: open("modules", "w").write(" ".join(sys.modules)))
from dgd.__main__ import run
run()
"""
NEVER = "distributed dask.array dask.dataframe formulaic sqlglot pyarrow.dataset tqdm"
COMPILER = "numba.np.random.generator_methods"  # numba imports it only to compile


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)), columns=list("aby"))
    table.to_csv("t.csv", index=False)
    table.to_parquet("t.parquet")
    data = dgd.open_dataset(table, target="y").to_zarr("t.zarr")
    dgd.Ridge().fit(data).save("m.npz")


def loaded(line, names):
    """Run a command as a process of its own, and return which of these modules it imported."""
    subprocess.run([sys.executable, "-c", SCRIPT, *line.split()], check=True, capture_output=True)
    with open("modules") as modules:  # noqa: PTH123
        return set(modules.read().split()) & set(names.split())


def test_help_loads_no_library():
    assert not loaded("--help", f"numpy dask fsspec threadpoolctl {NEVER}")


@pytest.mark.parametrize("line", ["status jobs/a", "logs jobs/a", "jobs jobs"])
def test_a_look_at_a_job_loads_nothing_that_fits(line):
    Folder(Location.of("jobs/a")).create({"data": {"views": []}})
    assert not loaded(line, f"numba dask scipy pandas pyarrow zarr sklearn {NEVER}")


@pytest.mark.parametrize(
    ("line", "unneeded"),
    [
        ("ingest t.parquet new.zarr --target y", "scipy.special"),
        ("fit t.csv --target y --out new.npz", "zarr pyarrow.parquet"),
        ("fit t.zarr --model ridge-cv", "pandas pyarrow.parquet"),
        ("predict m.npz t.parquet --out new.parquet", "zarr"),
        ("predict m.npz t.zarr --out new.csv", "pyarrow.parquet"),
        ("score m.npz t.parquet", "zarr"),
        ("score m.npz t.zarr", "pandas"),
    ],
)
@pytest.mark.slow
def test_a_command_loads_only_what_it_needs(line, unneeded):
    assert main(line.replace("new.", "first.").split()) == 0  # so that its kernels are compiled
    assert not loaded(line, f"{unneeded} {COMPILER} sklearn scipy.stats {NEVER}")


@pytest.mark.slow
def test_without_scikit_learn_estimators_have_the_same_parameters_and_names():
    script = """
import dgd
from dgd.cli.options import MODELS
for name in MODELS.values():
    for given in {}, {"tol": 0, "formula": "y ~ a", "bounds": {"a": [0, None]}}:
        model = getattr(dgd, name)(**given)
        print(*repr(model).split(), model.get_params())
"""
    ours, theirs = (
        subprocess.check_output([sys.executable, "-c", first + script], text=True)
        for first in ("import dgd.process; dgd.process.is_command = True", "")
    )
    assert ours == theirs
    assert "Ridge(bounds={'a': [0, None]}, formula='y ~ a', tol=0)" in ours

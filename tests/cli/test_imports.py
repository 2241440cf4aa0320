"""What each command does not import. Imports are most of a run on a million rows."""

import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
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
SOLVERS = "dgd.solvers.solve scipy.linalg scipy.special"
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
        ("ingest t.parquet new.zarr --target y", f"pandas {SOLVERS}"),
        ("fit t.csv --target y --out new.npz", "pandas zarr pyarrow.parquet scipy.sparse"),
        ("fit t.zarr --model ridge-cv", "pandas pyarrow.parquet"),
        ("predict m.npz t.parquet --out new.parquet", f"pandas zarr {SOLVERS}"),
        ("predict m.npz t.zarr --out new.csv", f"pyarrow.parquet {SOLVERS}"),
        ("score m.npz t.parquet", f"pandas zarr {SOLVERS}"),
        ("score m.npz t.zarr", "pandas"),
    ],
)
@pytest.mark.slow
def test_a_command_loads_only_what_it_needs(line, unneeded):
    assert main(line.replace("new.", "first.").split()) == 0  # so that its kernels are compiled
    assert not loaded(line, f"{unneeded} {COMPILER} sklearn scipy.stats {NEVER}")


@pytest.mark.slow
def test_whatever_a_model_file_holds_is_known_without_the_solvers():
    script = """
import dgd.estimators.loading
from dgd.storage.records import _KINDS
known = set(_KINDS)
import dgd.estimators.per_group
print(*(tag for tag, kind in _KINDS.items() if tag not in known and "solvers" not in str(kind)))
"""
    later = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert set(later.split()) == {"Checkpoint", "GroupFits"}
    table = pd.read_csv("t.csv").assign(g=lambda rows: rows.index % 2)
    table.to_csv("t.csv", index=False)
    dgd.PerGroup(dgd.Ridge(), by="g").fit(table, "y").save("m.npz")
    assert loaded("predict m.npz t.csv --out new.csv", "dgd.fitting.per_group")


@pytest.mark.slow
def test_blas_that_is_loaded_during_a_pass_keeps_to_one_thread_in_the_next():
    script = """
import os
os.environ["OPENBLAS_NUM_THREADS"] = "2"
import numpy
from threadpoolctl import threadpool_info
from dgd.process import one_blas_thread
with one_blas_thread:
    import scipy.linalg
    with one_blas_thread:
        print(max(library["num_threads"] for library in threadpool_info()))
print(min(library["num_threads"] for library in threadpool_info()))
"""
    during, after = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert (during, after) == (1, min(2, psutil.cpu_count()))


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

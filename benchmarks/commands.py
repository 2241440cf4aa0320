"""Whole commands, beside scripts that read with pandas and pyarrow and fit with scikit-learn."""

import compileall
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import dgd
from benchmarks.harness import heading, row, timed

SHAPES = (1_000_000, 10), (1_000_000, 100), (10_000_000, 3)
READERS = {"csv": "pd.read_csv(path, engine='pyarrow')", "parquet": "pd.read_parquet(path)"}
LOAD = "import pickle; model = pickle.load(open('peer.pkl', 'rb'))"
SCRIPTS = {
    "fit": "import pickle; from sklearn.linear_model import LinearRegression; "
    "pickle.dump(LinearRegression().fit(X, y), open('peer.pkl', 'wb'))",
    "score": f"{LOAD}; print(model.score(X, y))",
    "predict": f"{LOAD}; pd.DataFrame({{'p': model.predict(X)}}).to_parquet('peer.parquet')",
    "ingest": "import zarr; group = zarr.open_group('peer.zarr', mode='w'); "
    "group.create_array('X', data=X.to_numpy(), compressors=None); "
    "group.create_array('y', data=y.to_numpy(), compressors=None)",
}
COMMANDS = {
    "fit": "{} --target y --out model.npz",
    "score": "model.npz {}",
    "predict": "model.npz {} --out predictions.parquet",
    "ingest": "{} rows.zarr --target y --replace",
}


def run(folder, only):
    compileall.compile_dir(Path(dgd.__file__).parent, quiet=1)  # as an installer does
    print("Each cell has the script's time over the command's, and the command's seconds.")
    heading("rows", *(f"`dgd {name}`" for name in COMMANDS))
    for n, p in SHAPES:
        X = np.random.default_rng(0).normal(size=(n, p + 1)).round(5)
        frame = pd.DataFrame(X[:, 1:]).add_prefix("x").assign(y=X.sum(axis=1).round(5))
        for kind in READERS:
            if only in (name := f"{n:,} × {p}, {kind}"):
                save(frame, folder / f"rows.{kind}")
                row(name, *(cell(folder, kind, command) for command in COMMANDS))


def save(frame, path):
    import polars as pl

    frame.to_parquet(path) if path.suffix == ".parquet" else pl.from_pandas(frame).write_csv(path)


def cell(folder, kind, command):
    python = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    read = f"import pandas as pd; path = 'rows.{kind}'; X = {READERS[kind]}; y = X.pop('y'); "
    line = "-m", "dgd", command, *COMMANDS[command].format(f"rows.{kind}").split()
    peer, ours = (
        timed(partial(python, [sys.executable, *arguments]), most=1)[0]
        for arguments in (["-c", read + SCRIPTS[command]], line)
    )
    return f"{peer / ours:.1f}× ({ours:.2g} s)"

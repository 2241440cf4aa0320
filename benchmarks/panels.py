"""Absorbed effects. Each side is a process that starts from one Parquet file, and clusters errors.

Times leave out imports and a warm-up on a small file. Memory is the process's peak.
`--only capped` fits 200,000,000 rows instead. hdfe-stream needs an older pyfixest than the one that
is timed, so DGD_HDFE_PATH may name a folder that has it.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

N_ROWS, N_YEARS, PEOPLE_PER_FIRM = 10_000_000, 10, 23
FORMULAS = {
    "least squares": "y ~ x1 + x2 | person + firm + year",
    "Poisson": "n ~ x1 + x2 | person + firm",
}
PATIENCE = 60  # seconds that a peer gets
FIXEST = """
given <- commandArgs(TRUE)
fit <- function(path) (if (startsWith(given[1], "n")) fixest::fepois else fixest::feols)(
    as.formula(given[1]), arrow::read_parquet(path), cluster = ~firm, nthreads = 0, notes = FALSE)
invisible(fit(given[2]))
cat("warm\\n")
flush(stdout())
seconds <- system.time(found <- fit(given[3]))[["elapsed"]]
peak <- grep("VmHWM", readLines("/proc/self/status"), value = TRUE)
peak <- 1024 * as.numeric(gsub("[^0-9]", "", peak))
numbers <- c(seconds, peak, coef(found)[1], fixest::se(found)[1])
cat("[", paste(format(numbers, digits = 17), collapse = ","), "]")
"""


def run(folder, only):
    from benchmarks.harness import heading, row

    heading("work", "peer", "peer s", "dgd s", "ratio", "peer GB", "dgd GB", "target")
    pq.write_table(panel("random", 20_000), folder / "small.parquet")
    for kind in "random", "ring", "local":
        for order in "sorted", "shuffled", "text":
            works = FORMULAS if order == "sorted" or kind == "local" else ["least squares"]
            names = {work: f"{work}, {kind}, {order}" for work in works}
            if order == "text":
                names = {"least squares": names["least squares"]} if kind == "local" else {}
            if not any(only in name for name in names.values()):
                continue
            pq.write_table(panel(kind, N_ROWS, order), folder / "rows.parquet")
            for work, name in names.items():
                if only in name:
                    for cells in compared(
                        folder, work, (work, order) == ("least squares", "sorted")
                    ):
                        row(name, *cells)
    if only == "capped":
        capped(folder)


def capped(folder, n_files=20):
    """Fit 200,000,000 rows of 20,000,000 people, with the budget of a machine that has 4 GB."""
    from benchmarks.capped import measure

    (lake := folder / "lake").mkdir()
    for at in range(n_files):
        rows = panel("local", N_ROWS, "shuffled", at * N_ROWS // N_YEARS, n_files * 43_478)
        pq.write_table(rows.drop_columns("n"), lake / f"{at:02}.parquet")
    model = f"dgd.LinearRegression(formula={FORMULAS['least squares']!r})"
    call = f"assert {model}.fit(path).summary(path, groups='firm').model.solution.converged"
    seconds, peak = measure(call, lake, budget=1e9, cap=4e9)
    print(f"\n{n_files * N_ROWS:,} rows took {seconds:.0f} s and {peak / 1e9:.2f} GB, of 4 GB.")


def compared(folder, work, streaming):
    """Yield a row for the fastest peer in memory, and perhaps one for hdfe-stream.

    A peer is stopped once it is slower than one before it.
    """
    seconds, peak, *ours = measured("dgd", folder, FORMULAS[work], 600)
    best, name = [PATIENCE], ""
    for peer in "fereg", "fixest", "pyfixest":
        found = measured(peer, folder, FORMULAS[work], best[0])
        best, name = (found, peer) if found and found[0] < best[0] else (best, name)
    peers = [(name or "all three", best, 2)]
    if streaming:
        peers += [("hdfe-stream", measured("hdfe_stream", folder, FORMULAS[work], PATIENCE), 5)]
    for peer, found, target in peers:
        if not found or len(found) == 1:
            yield peer, f"over {PATIENCE}", f"{seconds:.3g}", "", "", f"{peak / 1e9:.2f}", ""
            continue
        gap, ratio = np.abs(np.divide(found[2:], ours) - 1).max(), found[0] / seconds
        times = (
            f"{found[0]:.3g}",
            f"{seconds:.3g}",
            f"{ratio:.1f}×" + f" (off by {gap:.0e})" * int(gap > 1e-4),
        )
        sizes = (f"{each / 1e9:.2f}" for each in (found[1], peak))
        yield peer, *times, *sizes, f"{target}×" + " **missed**" * (ratio < target)


def panel(kind, n_rows, order="sorted", first=0, n_firms=None):
    """People over ten years. `first` numbers them, so that a larger panel can be made in parts.

    A row's firm is "random"; or the next in a "ring"; or "local": people move in a tenth of the
    years, and 99% of the moves are to one of the nearest 60 firms.
    """
    random, n_people = np.random.default_rng(first), n_rows // N_YEARS
    n_firms, shape = n_firms or n_people // PEOPLE_PER_FIRM, (n_people, N_YEARS)
    person, year = np.divmod(np.arange(n_rows), N_YEARS)
    firm = (
        random.integers(n_firms, size=n_rows) if kind == "random" else np.arange(n_rows) % n_firms
    )
    if kind == "local":
        far = random.random(shape) < 0.01
        moves = np.where(far, random.integers(n_firms, size=shape), random.integers(-30, 31, shape))
        moves *= random.random(shape) < 0.1
        moves[:, 0] = random.integers(n_firms, size=n_people)
        firm = moves.cumsum(axis=1).ravel() % n_firms
    effects = (
        random.normal(size=n_people)[person],
        np.random.default_rng(1).normal(size=n_firms)[firm],
    )
    x1, x2 = (random.normal(size=n_rows) + each / 2 for each in effects)
    margin = x1 + x2 / 20 + sum(effects)
    columns = {"person": person + first, "firm": firm, "year": year + 2010, "x1": x1, "x2": x2}
    columns["y"] = margin + np.sin(year) + random.normal(size=n_rows)
    columns["n"] = random.poisson(np.exp(margin / 3))
    table = pa.table(columns)
    if order == "text":
        for at, name in enumerate(("person", "firm")):
            labels = pa.array([f"{name[0]}{each:09}" for each in range(columns[name].max() + 1)])
            table = table.set_column(at, name, labels.take(table[name]))
    return table if order == "sorted" else table.take(random.permutation(n_rows))


def measured(tool, folder, formula, patience):
    """Return the seconds, the peak bytes, and the first coefficient with its error; or None."""
    arguments = [formula, folder / "small.parquet", folder / "rows.parquet"]
    command = [sys.executable, "-m", "benchmarks.panels", tool, *arguments]
    if tool == "fixest":
        (script := folder / "fixest.R").write_text(FIXEST)
        command = [shutil.which("Rscript") or "Rscript", script, *arguments]
    env = dict(os.environ)
    if tool == "hdfe_stream" and "DGD_HDFE_PATH" in env:
        env["PYTHONPATH"] = os.pathsep.join([env["DGD_HDFE_PATH"], env.get("PYTHONPATH", "")])
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as child:
        if not any(line.strip() == "warm" for line in child.stdout):
            raise RuntimeError(f"{tool} failed on a small file.")
        try:
            child.wait(patience + 1)
        except subprocess.TimeoutExpired:
            child.kill()
            return None
        return json.loads(child.stdout.read().splitlines()[-1])


def fitted(tool, formula, path):
    counts = formula.startswith("n")
    if tool == "dgd":
        import dgd

        model = (dgd.PoissonRegressor if counts else dgd.LinearRegression)(formula=formula)
        summary = model.fit(data := dgd.open_dataset(path)).summary(data, groups="firm")
        return summary.coef[0], summary.stderr[0]
    peer, vcov = __import__(tool), {"CRV1": "firm"}
    if tool == "hdfe_stream":
        fit = peer.feols_stream(formula, path, workdir=str(Path(path).parent), vcov=vcov)
        return fit.beta[0], fit.se[0]
    import pandas as pd

    columns = [word for word in formula.split() if word.isalnum()]
    rows = pd.read_parquet(path, columns=columns)
    rows = rows.astype(dict.fromkeys(rows.select_dtypes(object), "string"))  # for pyfixest
    fit = (peer.fepois if counts else peer.feols)(formula, rows, vcov=vcov)
    return fit.coef()["x1"], fit.se()["x1"]


if __name__ == "__main__":
    tool, formula, small, large = sys.argv[1:]
    fitted(tool, formula, small)
    print("warm", flush=True)
    started = time.perf_counter()
    answer = fitted(tool, formula, large)
    seconds = time.perf_counter() - started
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(json.dumps([seconds, 1024 * peak, *map(float, answer)]))

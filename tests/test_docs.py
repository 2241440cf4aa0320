"""The examples run, and so does every Python block in the docs."""

import os
import re
import shlex
import subprocess
import sys

import pandas as pd
import pytest
from cases import ROOT

import dgd
from dgd.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block that needs a real cluster or bucket is marked with this comment, and is only compiled.
ELSEWHERE = "<!-- needs a cluster -->\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(ROOT / "data")
    text, names = page.read_text(), {"__name__": "docs"}
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for mark, language, code in re.findall(rf"({ELSEWHERE})?```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            compiled = compile(code, page.name, "exec")
            if not mark:
                exec(compiled, names)
        elif language == "sh" and not mark:
            for line in code.replace("\\\n", "").splitlines():
                if line.startswith("dgd "):
                    assert main(shlex.split(line, comments=True)[1:]) == 0


@pytest.mark.slow
def test_the_whole_job_runs_on_the_lake_of_the_manual(tmp_path, monkeypatch):
    """The README's first example, with a folder in place of S3."""
    monkeypatch.chdir(tmp_path)
    write_lake, job = (
        re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
        for page in ("docs/clicks.md", "README.md")
    )
    exec(write_lake, names := {})
    job = job.replace("s3://lake/", "").replace("s3://", "")
    with dgd.local_cluster(1) as cluster:
        try:
            exec(job.replace("tcp://127.0.0.1:8786", cluster.scheduler_address), names)
        finally:
            names["client"].close()
    log = names["log"]
    held_out = log.id[log.ts >= "2026-03-08"]
    assert sorted(pd.read_parquet("out/scores").id) == held_out.tolist()
    assert names["model"].converged_


@pytest.mark.parametrize(
    ("name", "expected"),
    [("scaling", "0.7542932582"), ("three_descents", "batches of 20"), ("wide", "1.000000000")],
)
@pytest.mark.slow
def test_an_example_prints_its_table_and_plots(name, expected, tmp_path):
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    environment = {**os.environ, "PYTHONUTF8": "1"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert expected in output
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000

"""The examples in the public docstrings run, and leave no files."""

import doctest

import pytest

from dgd.data import dataset, opening


@pytest.mark.parametrize("module", [dataset, opening])
def test_the_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed
    assert not list(tmp_path.iterdir())

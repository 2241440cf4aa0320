"""What a `Runner` puts off: dask's machinery, and the parsing of files."""

import math
import pickle
from dataclasses import dataclass

import dask
import numpy as np
import pytest

import dgd
from dgd.data.steps import DropMissing, Filter, RowRange
from dgd.engine.assignment import Session
from dgd.engine.runner import Runner
from dgd.rows.reduction import Reduction
from dgd.rows.source import Source
from dgd.rows.views import View, parts_of


@dataclass
class Sum:
    value: float = 0.0

    def add(self, tile):
        self.value += tile.active(tile.X).sum()

    def merge(self, other):
        self.value += other.value


SUM = Reduction("sum", Sum, Sum.add, finalize=lambda total: total.value)


def test_few_rows_need_nothing_of_dask(monkeypatch):
    source = dgd.Dataset(np.ones((100, 10), order="F")).source
    monkeypatch.setattr(dask.config, "get", None)
    monkeypatch.setattr(Session, "of", None)
    with Runner(source) as runner:
        assert runner.reduce(SUM) == 1000
        assert runner.reduce(SUM, range(50)) == 500
        assert runner.n_passes == 1.5


class Unparsed(Source):
    """Stands for files whose x is 0 to 999. `indexed` parses them."""

    def __init__(self):
        self.rows = dgd.Dataset(np.arange(1000.0)[:, None]).source
        self.schema, self.parsed = self.rows.schema, False

    def layout(self):
        return self.indexed().layout()

    def reader(self, reading):
        return self.indexed().reader(reading)

    def indexed(self):
        self.parsed = True
        return self.rows

    def unindexed(self):
        return None if self.parsed else self.rows


@pytest.fixture(params=[[], [DropMissing()]], ids=["plain", "view"])
def source(request):
    return View.of(Unparsed(), *request.param)


def parsed(source):
    return parts_of(source)[0].parsed


def test_the_first_pass_is_made_while_parsing(source):
    heard = []
    with Runner(source) as runner:
        runner.observe(heard.append, None)
        runner.through([Filter(lambda X, y: X[:, 0] < 900)])
        assert (runner.n_rows, runner.resident(), runner.schema.n_features) == (math.inf, None, 1)
        assert runner.memory > 0
        assert runner.reduce(SUM) == sum(range(900))
        assert (runner.n_passes, runner.n_rows, parsed(source)) == (1, math.inf, False)
        assert heard[-1] == 1
        assert runner.reduce(SUM) == sum(range(900))
        assert (runner.n_passes, runner.n_rows, parsed(source)) == (2, 1000, True)


@pytest.mark.parametrize(
    "need",
    [
        lambda runner: runner.layout,
        lambda runner: runner.keep_rows(resident=True),
        lambda runner: runner.reduce(SUM, range(10)),
        lambda runner: runner.walk("sum", Sum.add, Sum(), [0]),
        lambda runner: (runner.through([RowRange(0, 1000)]), runner.reduce(SUM)),
    ],
    ids=["layout", "keep_rows", "some rows", "walk", "row numbers"],
)
def test_anything_else_parses_first(source, need):
    with Runner(source) as runner:
        need(runner)
        assert (runner.n_rows, parsed(source)) == (1000, True)
        assert runner.reduce(SUM) == sum(range(1000))


def test_parsed_rows_are_not_streamed(source):
    source.indexed()
    for each in source, dgd.Dataset(np.arange(1000.0)[:, None]).source:
        with Runner(each) as runner:
            assert (runner.n_rows, runner.reduce(SUM)) == (1000, sum(range(1000)))


def test_an_observer_stops_the_parsing(source):
    def stop(n_passes):
        raise KeyboardInterrupt

    with Runner(source) as runner:
        runner.observe(stop, None)
        with pytest.raises(KeyboardInterrupt):
            runner.reduce(SUM)
    assert not parsed(source)


def test_a_reduction_pickles():
    assert pickle.loads(pickle.dumps(Reduction("sum", Sum, Sum.add))).finalize(Sum(2)) == Sum(2)

"""Every pair of features meets in some case, whose answer is compared with an independent one.

To add a value to an axis, add it to the table that `AXES` names. To see more combinations, set
DGD_CONFORMANCE_DRAWS to the number of differently seeded draws.
"""

import os
import tempfile
from contextlib import ExitStack
from unittest import mock
from uuid import uuid4

import pytest
from calls import CALLS, Trial
from distributed import Client, get_task_stream
from formulas import FORMULAS
from inputs import COLUMNS, SOURCES, VIEWS, Place
from oracles import MODELS
from pairwise import all_pairs, draw
from refusals import NOT_OFFERED, meeting

import dgd
from dgd import thresholds

AXES = {
    "source": list(SOURCES),
    "place": ["disk", "s3"],  # of the files that a case reads, and of all that it writes
    "run": ["threads", "workers", "job"],
    "model": list(MODELS),
    "columns": list(COLUMNS),
    "formula": list(FORMULAS),
    "view": list(VIEWS),
    "call": list(CALLS),
}

# With these thresholds, the small table takes the paths of a large one.
SMALL = {
    "TILE_ROWS": 64,
    "BLOCK_BYTES": 2**13,
    "CHUNK_BYTES": 2**15,
    "CSV_PIECE_BYTES": 2**14,
    "PARQUET_PIECE_BYTES": 2**13,
    "SPILL_BYTES": 2**13,
    "STREAM_BYTES": 2**13,
    "LOCAL_MERGE_BYTES": 0,
    "MANY_LEVELS": 16,
    "UNASKED_SUMMARY_TERMS": 16,
}


def plain(**values):
    """Return the plainest case that has these values."""
    return {axis: each[0] for axis, each in AXES.items()} | {"source": "zarr"} | values


def name_of(case):
    return "-".join(case.values())


def examples(refusal):
    """Yield plain cases that have each of the refusal's values at least once."""
    for i in range(max(map(len, refusal.values.values()))):
        yield plain(**{axis: each[i % len(each)] for axis, each in refusal.values.items()})


def slowness(case):
    """Return a cost that keeps slow values apart, so that the first draw is quick."""
    s3, cluster = case.get("place") == "s3", case.get("run") in ("workers", "job")
    many_requests = s3 and case.get("source") == "zarr"
    many_tasks = cluster and case.get("source", "").startswith("dask")
    return 0.4 * (s3 + cluster) + 3 * (many_requests + many_tasks)


# These are in every draw, because they need more than two values to meet.
CORNERS = [
    plain(run="workers", columns="many_levels"),
    plain(run="job", columns="sparse"),
    plain(run="workers", model="poisson_lbfgs", columns="many_levels", call="evaluate"),
    plain(run="job", model="logistic_newton", columns="many_levels", view="scaler", call="summary"),
    plain(run="job", columns="few_levels", view="fillna"),
    plain(
        source="parquet_folder",
        place="s3",
        run="job",
        model="logistic_newton",
        columns="many_levels",
    ),
    plain(source="parquet_folder", place="s3", run="job", columns="many_levels", formula="terms"),
    plain(source="csv", place="s3", view="dropna"),  # fitted as it is parsed
]
SEEDS = range(int(os.environ.get("DGD_CONFORMANCE_DRAWS", 1)))
DRAWS = [draw(AXES, meeting, 0, CORNERS, slowness), *(draw(AXES, meeting, s) for s in SEEDS[1:])]
CASES = {name_of(case): case for cases in DRAWS for case in cases}
REFUSED = {name_of(case): (case, each) for each in NOT_OFFERED for case in examples(each)}


@pytest.fixture
def small():
    with mock.patch.multiple(thresholds, **SMALL):
        yield


@pytest.fixture(scope="module")
def small_workers(two_workers):
    def swap(values):  # nested, so that it is sent whole
        before = {name: getattr(thresholds, name) for name in values}
        vars(thresholds).update(values)
        return before

    before, *_ = two_workers.run(swap, SMALL).values()
    yield two_workers
    two_workers.run(swap, before)


@pytest.fixture(scope="module")
def disk_folder(tmp_path_factory):
    return Place(str(tmp_path_factory.mktemp("conformance")))


@pytest.fixture(scope="module")
def s3_folder(s3):
    return Place("s3://test/conformance", s3)


@pytest.fixture
def prepare(request, small):
    """Return a function that makes a case ready, with a default client if it needs one."""

    def prepare(case):
        folder = request.getfixturevalue(f"{case['place']}_folder")
        if case["run"] != "threads":
            workers = request.getfixturevalue("small_workers")
            stack.enter_context(Client(workers.scheduler.address))
        return Trial(case, folder / "inputs", folder / uuid4().hex)

    with ExitStack() as stack:
        yield prepare


# The cases


@pytest.mark.parametrize("name", CASES)
def test_answer(name, prepare):
    prepare(CASES[name]).run()


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name, prepare):
    case, refusal = REFUSED[name]
    with pytest.raises(refusal.error, match=refusal.message):
        prepare(case).run()


# What the cases cover


@pytest.mark.parametrize("seed", SEEDS)
def test_every_pair_meets_or_is_refused(seed):
    refused = set()
    for refusal in NOT_OFFERED:
        if len(refusal.values) == 2:
            refused |= all_pairs(refusal.values)
    assert set().union(*map(meeting, DRAWS[seed])) == all_pairs(AXES) - refused


def test_every_estimator_and_threshold_takes_part():
    estimators = {name for name in dgd.__all__ if hasattr(getattr(dgd, name), "predict")}
    tried = {type(model.estimator).__name__ for model in MODELS.values()}
    assert estimators == {*tried, "PerGroup"}  # which is a call
    assert set(SMALL) == set(filter(str.isupper, vars(thresholds)))


@pytest.mark.parametrize("source", SOURCES)
def test_rows_come_in_several_blocks(source, prepare):
    X, _ = prepare(plain(source=source)).data.to_dask()
    assert X.numblocks[0] >= 3


@pytest.mark.parametrize("run", ["workers", "job"])
def test_totals_are_merged_on_the_workers(run, prepare):
    trial = prepare(plain(run=run))
    with get_task_stream() as tasks:
        trial.run()
    assert any("merge" in str(task["key"]) for task in tasks.data)


@pytest.mark.parametrize(("model", "spills"), [("linear_gd", True), ("linear", False)])
def test_parsed_text_spills_unless_one_pass_will_do(model, spills, prepare):
    with mock.patch("tempfile.TemporaryFile", wraps=tempfile.TemporaryFile) as spill_file:
        prepare(plain(source="csv", model=model)).run()
    assert spill_file.called == spills

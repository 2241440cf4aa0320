"""Every pair of features meets in some case, whose answer is compared with an independent one.

To add a value to an axis, add it to the table that `AXES` names. To see more combinations, set
DGD_CONFORMANCE_DRAWS to the number of differently seeded draws.
"""

import os
from contextlib import ExitStack
from itertools import combinations, product

import pytest
from calls import CALLS, Trial
from distributed import Client
from inputs import COLUMNS, SOURCES, VIEWS, Place
from oracles import MODELS
from pairwise import draw
from refusals import NOT_OFFERED, excluded

import dgd
from dgd import thresholds

AXES = {
    "source": list(SOURCES),
    "place": ["disk", "s3"],  # of the files that a case reads, and of all that it writes
    "run": ["threads", "workers", "job"],
    "model": list(MODELS),
    "columns": list(COLUMNS),
    "view": list(VIEWS),
    "call": list(CALLS),
}

# Cases in every draw, because they need more than two values to meet.
CORNERS = [
    "parquet_folder-s3-job-logistic_newton-many_levels-none-to_zarr",
    "zarr-disk-workers-linear-many_levels-none-fit",
    "zarr-disk-job-linear-sparse-none-fit",
    "csv-s3-threads-linear-dense-dropna-fit",  # fitted as it is parsed
]

# With these, the small table takes the paths of a large one.
SMALL = {
    "TILE_ROWS": 64,
    "BLOCK_BYTES": 2**13,
    "CHUNK_BYTES": 2**13,
    "CSV_PIECE_BYTES": 2**14,
    "PARQUET_PIECE_BYTES": 2**13,
    "SPILL_BYTES": 2**13,
    "STREAM_BYTES": 2**13,
    "LOCAL_MERGE_BYTES": 0,
    "MANY_LEVELS": 16,
}


def name_of(case):
    return "-".join(case.values())


def drawn(seed):
    corners = [dict(zip(AXES, name.split("-"), strict=True)) for name in CORNERS]
    return draw(AXES, excluded, seed, corners)


def refused_cases(combination):
    """Yield plain cases that have each of the combination's values at least once."""
    plain = {axis: values[0] for axis, values in AXES.items()}
    for i in range(max(map(len, combination.values.values()))):
        yield plain | {axis: each[i % len(each)] for axis, each in combination.values.items()}


DRAWS = [drawn(seed) for seed in range(int(os.environ.get("DGD_CONFORMANCE_DRAWS", 1)))]
CASES = {name_of(case): case for cases in DRAWS for case in cases}
REFUSED = {name_of(case): (case, each) for each in NOT_OFFERED for case in refused_cases(each)}


@pytest.fixture(scope="module")
def small():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SMALL.items():
            patch.setattr(thresholds, name, value)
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
def run(request, small):
    """Return a function that runs a case in its place, with a default client if it needs one."""

    def run(case):
        folder = request.getfixturevalue(f"{case['place']}_folder")
        with ExitStack() as stack:
            if case["run"] != "threads":
                workers = request.getfixturevalue("small_workers")
                stack.enter_context(Client(workers.scheduler.address))
            CALLS[case["call"]](Trial(case, folder / "inputs", folder / name_of(case)))

    return run


@pytest.mark.parametrize("name", CASES)
def test_answer(name, run):
    run(CASES[name])


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name, run):
    case, combination = REFUSED[name]
    with pytest.raises(combination.error, match=combination.words):
        run(case)


@pytest.mark.parametrize("seed", range(len(DRAWS)))
def test_every_pair_that_is_offered_meets(seed):
    assert not any(map(excluded, DRAWS[seed]))
    for a, b in combinations(AXES, 2):
        met = {(case[a], case[b]) for case in DRAWS[seed]}
        for x, y in set(product(AXES[a], AXES[b])) - met:
            with_pair = product(*(AXES | {a: [x], b: [y]}).values())
            assert all(excluded(dict(zip(AXES, case, strict=True))) for case in with_pair), (x, y)


def test_every_estimator_and_threshold_takes_part():
    estimators = {name for name in dgd.__all__ if hasattr(getattr(dgd, name), "predict")}
    assert estimators == {type(model.estimator).__name__ for model in MODELS.values()}
    assert set(SMALL) == set(filter(str.isupper, vars(thresholds)))

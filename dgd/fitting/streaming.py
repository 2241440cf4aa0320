"""Fit large files as they are parsed, without a temporary file, if one pass will do."""

import time
from typing import Any

from dgd import config, thresholds
from dgd.data import census
from dgd.data.census import in_sequence
from dgd.data.dataset import Dataset
from dgd.data.steps import DropMissing
from dgd.formats.files.stream import NamedColumns
from dgd.process import one_blas_thread
from dgd.rows.views import parts_of
from dgd.solvers.direct import normal
from dgd.solvers.solution import Solution
from dgd.stats.moments import Moments

_MOST_FEATURES = 1000
_ROWS_TO_JUDGE_BY = 20  # for each feature


def applies(data: Dataset) -> bool:
    """Not with categories, whose levels are unknown yet, or a view that leaves rows for later."""
    files, steps = parts_of(data.unread)
    if not isinstance(files, NamedColumns) or set(map(type, steps)) - {DropMissing}:
        return False
    p = data.n_features
    fits = p <= _MOST_FEATURES and 32 * p**2 <= config.memory()
    return (
        fits
        and not data.schema.levels
        and not files.parsed
        and files.size >= thresholds.STREAM_BYTES
    )


def in_one_pass(model: Any, data: Dataset) -> tuple[Solution, float] | None:
    """The solution and its seconds. None for hard data, which mostly shows in its first rows."""
    started, source = time.perf_counter(), data.unread
    p, size = source.schema.n_features, source.schema.n_features + source.schema.n_targets
    moments, judged = Moments.zero(size), False
    problem = p, bool(model.fit_intercept), model._penalty()
    with one_blas_thread:
        for tile in in_sequence(census.weighed(source), lambda tile: tile):
            moments.add(tile)
            if not judged and moments.means.count >= _ROWS_TO_JUDGE_BY * p:
                if normal.without_rows(moments, *problem) is None:
                    return None
                judged = True
        solution = normal.without_rows(moments, *problem) if judged else None
    return None if solution is None else (solution, time.perf_counter() - started)

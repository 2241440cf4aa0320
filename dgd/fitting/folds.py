"""The folds of a dataset that the parameter `cv` asks for."""

from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from dgd.data import census
from dgd.data.dataset import Dataset
from dgd.errors import DataError, require
from dgd.rows.reduction import require_rows
from dgd.solvers.validation.folds import Fold


def folds_of(data: Dataset, cv: Any) -> list[Fold]:
    """Return the folds of `cv`, or none for None. A number is as in scikit-learn's KFold."""
    if cv is None:
        return []
    if type(cv).__name__ == "KFold" and not cv.shuffle:
        cv = cv.n_splits
    source = data.source.keeping(())
    counts = census.count_rows(source)
    n, stop = int(counts.sum()), source.layout().n_rows
    require_rows(n)
    if isinstance(cv, Integral):
        require((k := int(cv)) >= 2, "cv", "at least 2", cv)
        if n < k:
            raise DataError(f"{k} folds need as many rows, but n_samples={n}. Use fewer folds.")
        size, longer = divmod(n, k)
        firsts = (i * size + min(i, longer) for i in range(1, k))
        starts = (census.number_of_row(source, first, counts) for first in firsts)
        return [Fold(range(*ends)) for ends in pairwise([0, *starts, stop])]
    valid = hasattr(cv, "get_n_splits") or (np.iterable(cv) and not isinstance(cv, str))
    require(valid, "cv", "a number of folds, a splitter or a list of splits", cv)
    if n != stop:
        raise DataError("A splitter numbers rows, which a view does not. Give cv as a number.")
    folds = []
    for train, test in cv.split(np.empty((n, 0))) if hasattr(cv, "split") else cv:
        held_out, fitted = np.zeros((2, n), bool)
        held_out[test] = fitted[train] = True
        folds.append(Fold(held_out, fitted))
    require(folds, "cv", "at least one split", cv)
    return folds

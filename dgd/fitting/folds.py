"""The folds of a dataset that the parameter `cv` asks for."""

import inspect
from collections.abc import Iterable, Iterator
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np

from dgd.data import census
from dgd.data.dataset import Dataset
from dgd.data.fold_groups import has_fold_groups
from dgd.errors import DataError, require
from dgd.rows import Array, Floats, Tile
from dgd.rows.reduction import require_rows
from dgd.rows.tile import GROUP
from dgd.solvers.objective import Objective
from dgd.solvers.validation.balancing import Grouped, Stratified
from dgd.solvers.validation.partitions import REST, Consecutive, Labelled, Partition, Resampled


def folds_for(data: Dataset, objective: Objective, cv: Any) -> Iterator[Partition] | None:
    """Return the folds of `cv`. A number of them keeps groups whole, or else balances classes."""
    grouped = has_fold_groups(data)
    if _is_scikit_learns(cv, "GroupKFold" if grouped else "StratifiedKFold") and not cv.shuffle:
        cv = cv.n_splits if grouped or objective.family.has_classes else cv
    cv = 5 if grouped and cv is None else cv
    if not (isinstance(cv, Integral) and (grouped or objective.family.has_classes)):
        return folds_of(data, cv)
    require(int(cv) >= 2, "cv", "at least 2", cv)
    return iter([(Grouped if grouped else Stratified).of(objective, int(cv))])


def folds_of(data: Dataset, cv: Any) -> Iterator[Partition] | None:
    """Return the folds of `cv`, or None for None. A number is as in scikit-learn's KFold."""
    if cv is None:
        return None
    source = data.source
    counts = census.count_rows(source)
    n, stop = int(counts.sum()), source.layout().n_rows
    require_rows(n)
    if _is_scikit_learns(cv, "KFold") and not cv.shuffle:
        cv = cv.n_splits
    elif _is_scikit_learns(cv, "LeaveOneOut"):
        cv = max(n, 2)
    if isinstance(cv, Integral):
        require((k := int(cv)) >= 2, "cv", "at least 2", cv)
        if n < k:
            raise DataError(f"{k} folds need as many rows, but n_samples={n}. Use fewer folds.")
        size, longer = divmod(n, k)
        firsts = (i * size + min(i, longer) for i in range(1, k))
        starts = (census.number_of_row(source, first, counts) for first in firsts)
        return iter([Consecutive([0, *starts, stop])])
    valid = hasattr(cv, "get_n_splits") or (np.iterable(cv) and not isinstance(cv, str))
    require(valid, "cv", "a number of folds, a splitter or a list of splits", cv)
    if n != stop:
        raise DataError("A splitter numbers rows, which a view does not. Give cv as a number.")
    partitions = _partitions(_splits(cv, data, n) if hasattr(cv, "split") else cv, n)
    first = next(partitions, None)
    require(first, "cv", "at least one split", cv)
    return chain(filter(None, [first]), partitions)


def _is_scikit_learns(cv: Any, name: str = "") -> bool:
    return type(cv).__module__.startswith("sklearn.") and name in ("", type(cv).__name__)


def _splits(splitter: Any, data: Dataset, n: int) -> Iterator[Any]:
    """Yield a splitter's splits. It gets y, which takes a pass, unless it is known to ignore it."""
    y = inspect.signature(splitter.split).parameters.get("y")
    source, arguments, groups = data.source, [np.empty((n, 0))], {}
    if has_fold_groups(data):
        groups["groups"] = np.concatenate(list(census.in_sequence(source, _groups)))
    if y and (y.default is y.empty or not _is_scikit_learns(splitter)):
        targets = np.concatenate(list(census.in_sequence(source, _targets)))
        arguments.append(targets[:, 0] if targets.shape[1] == 1 else targets)
    try:
        yield from splitter.split(*arguments, **groups)
    except (TypeError, ValueError) as error:
        if groups or "groups" not in str(error):
            raise
        raise ValueError(f"cv={splitter!r} needs groups. Give them as fit(groups=).") from None


def _targets(tile: Tile) -> Floats:
    return tile.active(tile.y).copy()  # a reader may use its buffer again


def _groups(tile: Tile) -> Array:
    return tile.active(tile.extras[GROUP])


def _partitions(splits: Iterable[Any], n: int) -> Iterator[Partition]:
    """Gather splits into partitions, one at a time, so that memory does not grow with them."""
    labels, n_folds = np.full(n, REST, np.int32), 0
    for train, test in splits:
        trained, tested = _counts(train, n), _counts(test, n)
        complementary = (trained == (tested == 0)).all() and tested.max() <= 1
        if n_folds and not (complementary and (labels[tested > 0] == REST).all()):
            yield _labelled(labels, n_folds)
            labels[:], n_folds = REST, 0
        if complementary:
            labels[tested > 0] = n_folds
            n_folds += 1
        else:
            yield Resampled(tested, trained)
    if n_folds:
        yield _labelled(labels, n_folds)


def _labelled(labels: Array, n_folds: int) -> Labelled:
    return Labelled(labels.astype(np.min_scalar_type(-n_folds)), n_folds)  # every task gets them


def _counts(rows: Any, n: int) -> Array:
    """Return how often an index, of any kind that numpy takes, has each of `n` rows."""
    try:
        counts = np.bincount(np.arange(n)[rows], minlength=n)
    except IndexError as error:
        raise ValueError(f"A split in cv is not an index of {n:,} rows: {error}.") from None
    return counts.astype(np.min_scalar_type(counts.max()))

"""Fit a least-squares model for each group, in one pass, and keep them all in one `FittedModel`."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dgd import config, thresholds
from dgd.data.dataset import Dataset
from dgd.data.steps import PositiveWeights
from dgd.design.learning import Design
from dgd.design.variables import FUNCTIONS
from dgd.engine.leases import one_call
from dgd.engine.runner import Runner
from dgd.errors import DataError
from dgd.expressions.formula import parse_formula
from dgd.expressions.tree import columns_in
from dgd.fitting.binding import bind
from dgd.fitting.by_term import with_references
from dgd.fitting.fit import learn_design
from dgd.fitting.group_column import GroupColumn, Ids
from dgd.fitting.grouping import Labelling
from dgd.fitting.model import FittedModel, Specification
from dgd.rows import Floats, Indices, Reduction, Tile
from dgd.rows.reduction import require_rows
from dgd.rows.schema import category_terms, plain_name
from dgd.solvers.direct.equations import Equations
from dgd.solvers.direct.per_group import solve_each
from dgd.solvers.monitor import Monitor
from dgd.solvers.progress import Progress, ProgressBar
from dgd.stats.group_factors import GroupFactors, record_length, require_room
from dgd.storage.records import record
from dgd.values.keys import keys_of
from dgd.values.labels import in_order

_ATTRIBUTE = "group_fits_"  # a frozen tag: where a model and its file have them


@record("GroupFits", "by by_value labelling labels theta stderr counts too_small")
@dataclass(frozen=True, eq=False)
class GroupFits:
    """Each group's fit, in the order of levels. θ and its errors are in the solver's order."""

    by: str
    by_value: bool
    labelling: Labelling
    labels: list[str]
    theta: Floats
    stderr: Floats
    counts: Indices
    too_small: NDArray[np.bool_]

    @staticmethod
    def of(model: FittedModel) -> "GroupFits":
        return model.solution.chosen[_ATTRIBUTE]

    @cached_property
    def values(self) -> Any:
        """The groups as a pandas index, with the type that their column had."""
        import pandas as pd

        return pd.Index(list(self.labelling.values(tuple(self.labels))), name=self.by)

    @cached_property
    def lookup(self) -> tuple[NDArray[np.uint64], Indices]:
        """The groups' keys in order, and which group has each."""
        keys = keys_of(pa.array(self.labels, pa.large_string()))
        return keys[order := keys.argsort()], order


def require_sound(model: FittedModel) -> None:
    """Check groups that were read from a file, because kernels do not check bounds."""
    fits = model.solution.chosen.get(_ATTRIBUTE)
    if not (
        isinstance(fits, GroupFits)
        and set(map(type, fits.labels)) == {str}
        and np.shape(fits.counts) == np.shape(fits.too_small) == (n := len(fits.labels),)
        and np.shape(fits.theta) == np.shape(fits.stderr) == (n, model.theta.size)
    ):
        raise DataError("The model's groups are damaged. Restore it from a copy, or fit again.")


def names_column(formula: str | None, by: str) -> bool:
    """Tell whether a formula's terms use a column by its name, which "." does not."""
    if formula is None:
        return False
    terms = parse_formula(formula, FUNCTIONS, lambda _: [f"not {by}"], lambda name: [name]).terms
    names = columns_in(*(node for term in terms for node in term))
    return plain_name(by) in map(plain_name, names)


def bound(
    specification: Specification, formula: str | None, column: GroupColumn, data: Dataset
) -> tuple[Specification, Dataset]:
    """Return what is to be fitted, and the view whose tiles carry the column."""
    data = column.kept(data)
    # A table that carries a column can no longer be opened for just the formula's.
    first = formula is None or column.is_feature(data)
    data = column.view(data) if first else data
    if formula is not None:
        specification, data = bind(formula, specification, data)
    if specification.absorbs:
        raise ValueError("PerGroup takes no absorbed effects and no instruments. Leave them out.")
    specification.require_target(data.schema)
    return specification, data if first else column.view(data)


@one_call()
def fit_each(
    specification: Specification,
    column: GroupColumn,
    data: Dataset,
    watch: Callable[[Progress], None] | None = None,
) -> FittedModel:
    """Return the fit on all rows of a view from `bound`, with each group's as its `GroupFits`."""
    rows = data.through(PositiveWeights()) if data.schema.weighted else data
    with ExitStack() as stack:
        if watch is None and config.progress_enabled():
            watch = stack.enter_context(closing(ProgressBar()))
        passes = stack.enter_context(Runner(rows.source if rows.schema.levels else rows.unread))
        monitor = Monitor(passes, watch)
        design = learn_design(specification, passes)
        design.require_references()
        penalty, p, ids = specification.penalty_for(design), design.terms.count, column.ids()
        require_room(1, p + 1, passes.memory)
        start = partial(GroupFactors.zero, p + 1, passes.memory)
        # The groups are not known yet. This guess keeps merges rare if there are many.
        nbytes = max(2 * thresholds.BLOCK_BYTES, 8 * record_length(p + 1))
        groups = passes.reduce(Reduction("groups", start, partial(_add, ids), nbytes))
        require_rows(groups.count)
        intercept = specification.fit_intercept
        pooled = Equations(groups.pooled(), p, intercept).solve(penalty)
        theta, stderr, df = solve_each(groups, penalty, intercept, _referenced(design, intercept))
        monitor.record_direct(pooled)
    labels, order = _in_order(groups, column.grouping.field.order)
    arrays = theta[order], stderr[order], groups.counts[order], df[order] <= 0
    fits = GroupFits(ids.by, ids.by_value, Labelling.of(column.grouping.field), labels, *arrays)
    pooled = with_references(pooled, design, penalty, intercept)
    solution = replace(pooled, moments=None, chosen={_ATTRIBUTE: fits})
    history = monitor.history(), round(passes.n_passes), data.lineage.fill_values
    return FittedModel(specification, design, solution, *history)


def _add(ids: Ids, total: GroupFactors, tile: Tile) -> None:
    total.add(tile, *ids(tile))


def _referenced(design: Design, intercept: bool) -> list[slice]:
    """Return the terms of the categories that need no term for one level."""
    categories = design.terms.categories
    spans = category_terms(design.terms.count, [len(each.terms) for each in categories])
    return [s for s, each in zip(spans, categories, strict=True) if intercept or each.has_reference]


def _in_order(groups: GroupFactors, first: tuple[str, ...]) -> tuple[list[str], Indices]:
    """Return the labels in the order of levels, and which group has each."""
    labels = pa.concat_arrays(groups.labels)
    # This is the order of whole numbers, which spares `in_order` its sort.
    table = pa.table({"length": pc.binary_length(labels), "label": labels})
    nearly = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
    ordered = list(in_order(labels.take(nearly).to_pylist(), first))
    return ordered, pc.index_in(pa.array(ordered, labels.type), labels).to_numpy()

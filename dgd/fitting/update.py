"""`partial_fit` and `merge`: the fit on all rows, from moments, without reading old rows again."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array

from dgd import config
from dgd.data import matching
from dgd.data.dataset import Dataset
from dgd.design.learning import Design
from dgd.design.terms import Terms
from dgd.errors import DataError, format_bytes, listing
from dgd.fitting.fit import learn_design
from dgd.fitting.model import FittedModel, Specification
from dgd.rows import Schema
from dgd.rows.schema import plain_name
from dgd.solvers.direct import normal
from dgd.solvers.direct.equations import Equations
from dgd.solvers.monitor import direct_history
from dgd.solvers.objective import Solution
from dgd.solvers.plan import merging_bytes
from dgd.stats.moments import Moments, Scatter, Triangle

Part = tuple[Design, Scatter]  # what is known of some rows


def partial_fit(
    specification: Specification, earlier: FittedModel | None, data: Dataset, batch_id: object
) -> FittedModel:
    """Return the exact fit on `data` and on the rows of `earlier`."""
    started, known = time.perf_counter(), earlier and _part(earlier)
    batch_id = batch_id if isinstance(batch_id, str | int | None) else str(batch_id)
    ids = _joined(earlier.batch_ids if earlier else (), [] if batch_id is None else [batch_id])
    with matching.passes_over(data) as passes:
        design = learn_design(specification, passes, refuse_ids=not earlier)
        objective = specification.objective(passes)
        equations = normal.gather(objective)
        if not known:
            solution = normal.from_equations(objective, equations)
        else:
            if objective.penalty.smooth:
                ridge = equations.strengths(objective.penalty).l2
                equations = normal.trusted_factor(objective, equations, ridge)[0]
            design, solution = _solve_jointly(specification, known, (design, equations.moments))
    history = direct_history(solution, time.perf_counter() - started)
    n_passes = max(round(passes.n_passes), earlier.n_passes if earlier else 0)
    fill_values = (earlier or data.lineage).fill_values
    return FittedModel(specification, design, solution, history, n_passes, fill_values, ids)


def merge(specification: Specification, first: FittedModel, second: FittedModel) -> FittedModel:
    """Return the exact fit on the rows of both models."""
    started, ids = time.perf_counter(), _joined(first.batch_ids, second.batch_ids)
    design, solution = _solve_jointly(specification, _part(first), _part(second))
    history = direct_history(solution, time.perf_counter() - started)
    n_passes = max(first.n_passes, second.n_passes)
    return FittedModel(specification, design, solution, history, n_passes, first.fill_values, ids)


def _part(model: FittedModel) -> Part:
    if model.solution.moments is None:
        raise ValueError(
            f"This model was fitted by solver='{model.solution.solver}' without XᵀX, so it cannot "
            "be updated or merged. Fit it with partial_fit from the start."
        )
    return model.design, model.solution.moments


def _solve_jointly(
    specification: Specification, first: Part, second: Part
) -> tuple[Design, Solution]:
    own, theirs, terms = first[0].columns, second[0].columns, first[0].terms
    columns = _matching_columns(own, theirs)
    if levels := {j: {*each, *theirs.levels[columns[j]]} for j, each in own.levels.items()}:
        every_level = specification.keeps_every_level
        terms = Terms.of_levels(terms.n_features, levels, specification.fit_intercept, every_level)
    if (needed := merging_bytes(terms.count)) > config.memory():
        raise DataError(
            f"Merging the moments of {terms.count:,} terms needs {format_bytes(needed)}. "
            "Raise dgd.memory, or fit on all rows."
        )
    total = _restated(*first, terms, range(terms.n_features))
    other = _restated(*second, terms, columns)
    if type(total) is not type(other):  # if one needed the digits of a triangle, so may the whole
        total, other = total.triangle(), other.triangle()
    total.merge(other)  # type: ignore[arg-type]
    equations = Equations(total, terms.count, specification.fit_intercept)
    return Design.of(specification.family, own, terms), equations.solve(specification.penalty)


def _restated(
    design: Design, moments: Scatter, new: Terms, columns: Sequence[int]
) -> Moments | Triangle:
    """Return a part's moments for the terms `new`. `columns` says where it has each feature.

    A level that its rows lack is zero in them, and their reference is 1 − their other levels.
    """
    old, means, n_targets = design.terms, moments.means, design.columns.n_targets
    index = {key: at for at, key in enumerate(old.keys())}
    references = {(c.position, c.levels[0]): c.terms for c in old.categories if c.has_reference}
    entries = [(old.count + k, new.count + k, 1) for k in range(n_targets)]
    constant = np.zeros(new.count + n_targets)
    for at, (position, level) in enumerate(new.keys()):
        j = columns[position]
        if (j, level) in index:
            entries.append((index[j, level], at, 1))
        elif level is not None and (j, level) in references:
            entries += [(index[j, other], at, -1) for other in references[j, level]]
            constant[at] = 1.0
    sources, places, signs = np.transpose(entries)
    T = coo_array((signs * 1.0, (sources, places)), (old.count + n_targets, len(constant))).tocsr()
    means = replace(means, shift=means.shift @ T + constant, remainder=means.remainder @ T)
    return moments.transformed(means, T)


def _joined(these: Sequence[str | int], those: Sequence[str | int]) -> list[str | int]:
    if repeated := set(these) & set(those):
        raise DataError(
            f"The batch {listing(repeated)} is in the model already, and would count twice."
        )
    return [*these, *those]


def _matching_columns(first: Schema, second: Schema) -> list[int]:
    """Return where each of the first's features is in the second."""
    columns = list(range(first.n_features))
    if first.names and second.names:
        columns = second.positions(first.names)
    targets = {tuple(map(plain_name, s.target_names)) for s in (first, second) if s.target_names}
    same = (
        (first.n_features, first.n_targets, first.first_index)
        == (second.n_features, second.n_targets, second.first_index)
        and {columns[j] for j in first.levels} == set(second.levels)
        and len(targets) <= 1
    )
    if not same:
        raise DataError(
            "The two fits differ in their features, in which of them are categorical, or in their "
            "targets. Fit both on the same columns."
        )
    return columns

"""`partial_fit` and `merge`: the fit on all rows, from moments, without reading old rows again."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import numpy as np
from scipy.sparse import coo_array

from dgd import config
from dgd.data import matching
from dgd.data.dataset import Dataset
from dgd.design.frame import ModelFrame
from dgd.design.frame_learning import joined
from dgd.design.learning import Design
from dgd.design.terms import Terms
from dgd.errors import DataError, format_bytes, listing
from dgd.fitting.by_term import with_references
from dgd.fitting.fit import learn_design
from dgd.fitting.model import FittedModel, Specification
from dgd.rows import Schema
from dgd.rows.schema import plain_name
from dgd.solvers.direct import joining, normal
from dgd.solvers.direct.equations import Equations
from dgd.solvers.monitor import direct_history
from dgd.solvers.objective import Solution
from dgd.solvers.plan import merging_bytes
from dgd.stats.moments import Scatter
from dgd.values.vocabulary import Known

Part = tuple[Design, Scatter]  # what is known of some rows


def partial_fit(
    specification: Specification, earlier: FittedModel | None, data: Dataset, batch_id: object
) -> FittedModel:
    """Return the exact fit on `data` and on the rows of `earlier`."""
    _require_no_effects(specification)
    started, known = time.perf_counter(), earlier and _part(earlier)
    ids = _joined(
        earlier.batch_ids if earlier else (), [] if batch_id is None else [_plain(batch_id)]
    )
    with matching.passes_over(data) as passes:
        design = learn_design(specification, passes, earlier.design if earlier else None)
        objective = specification.objective(passes, design)
        equations = joining.gather(objective)
        if not known:
            solution = normal.from_equations(objective, equations)
            solution = with_references(solution, design, objective.penalty, objective.fit_intercept)
        else:
            design, solution = _solve_jointly(specification, known, (design, equations.moments))
    history = direct_history(solution, time.perf_counter() - started)
    n_passes = max(round(passes.n_passes), earlier.n_passes if earlier else 0)
    fill_values = (earlier or data.lineage).fill_values
    return FittedModel(specification, design, solution, history, n_passes, fill_values, ids)


def merge(specification: Specification, first: FittedModel, second: FittedModel) -> FittedModel:
    """Return the exact fit on the rows of both models."""
    _require_no_effects(specification)
    started, ids = time.perf_counter(), _joined(first.batch_ids, second.batch_ids)
    first.columns.require_same_units(second.columns)
    second.columns.require_same_units(first.columns)
    transforms = first.columns.transforms.merged(second.columns.transforms)
    design, solution = _solve_jointly(specification, _part(first), _part(second))
    design = replace(design, columns=design.columns.changed(transforms=transforms))
    history = direct_history(solution, time.perf_counter() - started)
    n_passes = max(first.n_passes, second.n_passes)
    return FittedModel(specification, design, solution, history, n_passes, first.fill_values, ids)


def _require_no_effects(specification: Specification) -> None:
    if specification.absorbs:
        raise ValueError(
            "A fit with absorbed effects or instruments cannot take in more rows. Fit all at once."
        )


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
    own, terms, formula = first[0].columns, first[0].terms, first[0].formula
    if bool(own.offset) != bool(second[0].columns.offset):
        raise DataError("Only some of the rows have an offset. Give the others one of 0.")
    if first[0].frame or second[0].frame:
        formula = _joint_frame(first[0], second[0])
        terms, columns = formula.terms, list(range(len(formula.columns)))
    else:
        columns = _matching_columns(own, second[0].columns)
        second = _spelt_like(own, second[0], columns), second[1]
        theirs = second[0].columns
        if levels := {j: {*each, *theirs.levels[columns[j]]} for j, each in own.levels.items()}:
            every_level = specification.keeps_every_level
            terms = Terms.of_levels(own, levels, specification.fit_intercept, every_level)
    if (needed := merging_bytes(terms.count, own.n_targets)) > config.memory():
        raise DataError(
            f"Merging the moments of {terms.count:,} terms needs {format_bytes(needed)}. "
            "Raise dgd.memory, or fit on all rows."
        )
    parts = [
        joining.Part(moments, design.terms.count, partial(_restated, design, terms, places))
        for (design, moments), places in ((first, range(terms.n_features)), (second, columns))
    ]
    equations_of = partial(
        Equations,
        n_features=terms.count,
        fit_intercept=specification.fit_intercept,
        category_sizes=tuple(len(category.terms) for category in terms.categories),
    )
    design = Design.of(specification.family, own, terms, formula=formula)
    solution = joining.solve(parts, equations_of, penalty := specification.penalty_for(design))
    return design, with_references(solution, design, penalty, specification.fit_intercept)


def _joint_frame(first: Design, second: Design) -> ModelFrame:
    if not (first.frame and second.frame):
        raise DataError("The two fits differ in their formulas. Fit both alike.")
    frame = joined(first.frame, second.frame)
    for at in first.frame.interacting:
        own, theirs = (each.variables[at].levels[0] for each in (frame, second.frame))  # type: ignore[attr-defined]
        if own != theirs:
            raise DataError(
                f"The interactions of {frame.names[at]!r} have the reference {own!r} in one fit "
                f"and {theirs!r} in the other, so their terms differ. Use partial_fit, or name a "
                "level that both have with C(column, reference=)."
            )
    return frame


def _spelt_like(first: Schema, second: Design, columns: Sequence[int]) -> Design:
    """Return the second design with the first's names for the levels that both have."""
    known = {columns[j]: Known(levels) for j, levels in first.levels.items()}
    categories = [
        replace(c, levels=list(known[c.position].spell(c.levels))) for c in second.terms.categories
    ]
    return Design.of(second.family, second.columns, replace(second.terms, categories=categories))


def _restated(
    design: Design, new: Terms, columns: Sequence[int], moments: joining.Summed
) -> joining.Summed:
    """Return a part's moments for the terms `new`. `columns` says where it has each feature.

    A level that its rows lack is zero in them, and their reference is 1 − their other levels.
    """
    old, means = design.terms, moments.means
    index = {key: at for at, key in enumerate(old.keys())}
    references = {(c.position, c.levels[0]): c.terms for c in old.categories if c.has_reference}
    entries, constant = [], np.zeros(new.count)
    for at, (position, level) in enumerate(new.keys()):
        j = columns[position]
        if (j, level) in index:
            entries.append((index[j, level], at, 1))
        elif level is not None and (j, level) in references:
            entries += [(index[j, other], at, -1) for other in references[j, level]]
            constant[at] = 1.0
    sources, places, signs = np.array(entries, np.intp).reshape(-1, 3).T
    T = coo_array((signs * 1.0, (sources, places)), (old.count, new.count)).tocsr()
    shift = np.append(means.shift[: old.count] @ T + constant, means.shift[old.count :])
    remainder = np.append(means.remainder[: old.count] @ T, means.remainder[old.count :])
    return moments.transformed(replace(means, shift=shift, remainder=remainder), T)


def _plain(batch_id: object) -> str | int:
    """Return an id as the text or integer that all types of the same value share."""
    if isinstance(batch_id, np.datetime64):
        batch_id = batch_id.astype("datetime64[us]").item()
    if isinstance(batch_id, np.floating):
        batch_id = float(str(batch_id))  # float32's 0.1 is 0.1
    match batch_id.item() if isinstance(batch_id, np.generic) else batch_id:
        case int() | float() | Decimal() as number if math.isfinite(number):
            return int(number) if number == int(number) else str(float(number))
        case datetime(tzinfo=None) as moment:
            return str(moment).removesuffix(" 00:00:00")
        case datetime() as moment:
            return str(moment.astimezone(UTC))
        case bytes() as text:
            return text.decode(errors="backslashreplace")
        case tuple() | list() as items:
            return str(tuple(map(_plain, items)))
        case other:
            return str(other)


def _joined(these: Sequence[str | int], those: Sequence[str | int]) -> list[str | int]:
    known = set(map(str, these))  # version 1 saved numpy's 5 as "5"
    if repeated := [each for each in those if str(each) in known]:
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

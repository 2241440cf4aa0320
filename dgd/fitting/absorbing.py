"""Fit a formula with absorbed effects or instruments, and see its rows again as that fit did."""

from dataclasses import dataclass, replace

import numpy as np

from dgd.design.effect_learning import find_effects
from dgd.design.effects import Effects, IdReader, Levels, NumberLevels
from dgd.design.frame import ModelFrame
from dgd.design.learning import Design
from dgd.design.peeling import KeepLevels, Peeling
from dgd.errors import DataError, listing
from dgd.fitting.model import FittedModel, Specification
from dgd.formats.tables.spill import SpillFile
from dgd.rows import Array, Indices, Passes, Schema, Step, Tile
from dgd.rows.schema import DOUBLE
from dgd.solvers.absorbed.newton import AbsorbedNewton
from dgd.solvers.absorbed.projection import Partialled, Projection, require_room
from dgd.solvers.absorbed.table import Panel
from dgd.solvers.direct import normal
from dgd.solvers.direct.instruments import TooFewInstruments, TwoStages
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.settings import Settings, Solver
from dgd.stats.moments import Triangle
from dgd.stats.sparse_moments import triangle_reduction

Counted = tuple[Levels, Array]  # with the rows of each


def require_fittable(specification: Specification, n_targets: int) -> None:
    """Raise unless the model can take the effects and the instruments of its formula."""
    formula, family, name = specification.formula, specification.family, specification.name
    if not (formula and specification.absorbs):
        return
    if formula.n_instruments and (specification.penalty or not family.constant_hessian):
        raise ValueError(
            f"Instruments are for LinearRegression without bounds, not for this {name}."
        )
    what = "absorbed effects" if formula.absorbed else "instruments"
    own = Solver.NORMAL if family.constant_hessian else Solver.NEWTON
    as_terms = "Write them as terms, as in + C(firm)."
    if specification.search:
        raise ValueError(f"{name} cannot cross-validate absorbed effects. {as_terms}")
    bounded = family.has_classes or family.lowest_y >= 0  # so that each row's own y is a start
    if not (family.constant_hessian or (bounded and not family.identity_link)):
        raise ValueError(f"This {name} cannot absorb effects. {as_terms}")
    if specification.settings.solver not in (Solver.AUTO, own):
        raise ValueError(f"A formula with {what} needs solver='auto', and no learning_rate.")
    if n_targets > 1:
        raise DataError(f"A formula with {what} takes one target. Fit each alone.")


def number_levels(formula: ModelFrame | None, passes: Passes, monitor: Monitor) -> Counted | None:
    """Find the levels of a formula's effects, if it has any, and make `passes` yield them."""
    if not (formula and formula.absorbed):
        return None
    with monitor.aside():  # a checkpoint would be as slow to read as the rows are
        levels, counts = find_effects(formula, passes)
    passes.through([NumberLevels(levels, IdReader(formula))])
    return levels, counts


def solve(
    specification: Specification,
    passes: Passes,
    design: Design,
    levels: Counted | None,
    monitor: Monitor,
) -> tuple[Design, Solution]:
    """Return the design with its effects, and the solution. `passes` yield its terms."""
    if design.family.n_margins > 1:
        raise DataError(
            "Effects are absorbed for two classes, and y has more. Write them as terms."
        )
    _require_enough_instruments(design)
    passes.through(_dense(passes.schema))
    objective, settings = specification.objective(passes, design), specification.settings
    monitor.begin(Solver.NORMAL if design.family.constant_hessian else Solver.NEWTON, False)
    with monitor.aside():
        if levels:
            return _absorb(objective, settings, design, *levels, monitor)
        objective.shape.require(objective.shape.qr_bytes)
        triangle = objective.reduce(triangle_reduction(objective.schema))
        return design, monitor.record_direct(
            _instrumented(design, triangle, objective.fit_intercept)
        )


def as_solved(model: FittedModel, passes: Passes) -> None:
    """Make `passes` yield the training rows' terms, less what the model's effects explain."""
    design, effects = model.design, model.design.effects
    if design.formula and effects:
        passes.through([NumberLevels(effects, IdReader(design.formula))])
    design.apply(passes)
    passes.through(_dense(passes.schema) if effects or model.solution.unstaged else [])
    if effects:
        partialled = Partialled(effects.explained, effects.dropped, not design.family.residual_loss)
        passes.through([KeepLevels.of(effects.kept), partialled])


def stages_of(design: Design, triangle: Triangle, fit_intercept: bool) -> TwoStages:
    return TwoStages(triangle, design.roles[1], design.roles[2], fit_intercept)


def _absorb(
    objective: Objective,
    settings: Settings,
    design: Design,
    levels: Levels,
    counts: Array,
    monitor: Monitor,
) -> tuple[Design, Solution]:
    passes, family, p = objective.data, objective.family, objective.n_features
    require_room(int(levels.starts[-1]), p, passes.memory)
    peeling = Peeling.of_nothing(levels.starts, counts)
    if not family.constant_hessian or (counts == 1).any():  # else one more pass will do
        row_bytes = passes.schema.row_bytes + 4 * len(levels.effects)
        if passes.n_rows * row_bytes <= passes.memory // 2:
            passes.keep_rows(resident=False)
        peeling = Peeling.of(passes, family, levels.starts)
    if not peeling.n_rows:
        raise DataError(
            f"The effects fit every row perfectly: {peeling.n_singletons:,} are singletons, and "
            f"{peeling.n_separated:,} are in separated levels. Absorb fewer, or coarser ones."
        )
    panel = Panel(levels.starts, peeling.counts, peeling.n_rows, passes.memory, SpillFile)
    objective, y_squares = objective.through(KeepLevels.of(kept := peeling.counts > 0)), 0.0
    orders = [] if objective.penalty.l1 or objective.penalty.l2 else _orders(design)
    if family.constant_hessian:
        found = Projection.of(objective, panel, settings.tol, settings.max_iter, orders)
        solution = monitor.record_direct(_least_squares(design, found))
        explained, dropped, schur = found.step.effects, found.step.dropped, found.schur
        y_squares = float(found.raw.squares[-1])
        if not schur.converged:
            solution = replace(solution, converged=False)
            monitor.warnings.append(
                f"The effects did not reach tol={settings.tol:g} in {schur.n_iter:,} iterations. "
                "Use a larger max_iter."
            )
    else:
        descent = AbsorbedNewton(objective, panel, settings, orders)
        converged = monitor.descend(descent, replace(settings, solver=Solver.NEWTON))
        explained, dropped, schur = descent.state.effects, descent.dropped, descent.schur
        theta = descent.iterate().theta
        solution = Solution(Solver.NEWTON, theta, peeling.n_rows, converged, aliased=dropped)
    values = Partialled(explained, dropped).values(solution.theta[0, :-1])
    schur.normalise(values)
    limits = peeling.completed(passes, family, solution.theta, values)
    lost = peeling.n_singletons, peeling.n_separated
    effects = Effects(levels.effects, values, limits, kept, explained, dropped, y_squares, *lost)
    return replace(design, effects=effects), solution


def _least_squares(design: Design, found: Projection) -> Solution:
    objective, equations = found.objective, found.equations
    if design.roles[2].any():
        triangle = normal.by_qr(objective, equations).moments
        assert isinstance(triangle, Triangle)
        return _instrumented(design, triangle, False)
    spread = found.raw.means.spread(found.raw.squares)[:-1]
    return normal.from_equations(
        replace(objective, penalty=replace(objective.penalty, spread=spread)), equations
    )


def _instrumented(design: Design, triangle: Triangle, fit_intercept: bool) -> Solution:
    try:
        return replace(stages_of(design, triangle, fit_intercept).second()[1], unstaged=triangle)
    except TooFewInstruments:
        endogenous, instruments = (listing(design.names_of(own)) for own in design.roles[1:])
        raise DataError(
            f"There are too few instruments for {endogenous}, once the other terms and any effects "
            f"are taken from {instruments}. Add instruments that vary apart from those."
        ) from None


def _require_enough_instruments(design: Design) -> None:
    endogenous, instruments = map(design.names_of, design.roles[1:])
    if len(instruments) < len(endogenous):
        raise DataError(
            f"There are too few instruments: {len(instruments):,} for the {len(endogenous):,} "
            f"endogenous term(s) {listing(endogenous)}. Each needs one, which is not also a term."
        )


def _orders(design: Design) -> list[Indices]:
    """Return the terms of each stage in the user's order, in which the later ones are dropped."""
    order = np.arange(design.terms.count)[design.terms.order]
    return [order[~others[order]] for others in design.roles[1:]]


def _dense(schema: Schema) -> list[Step]:
    return [_Dense()] if schema.n_sparse else []


@dataclass(frozen=True)
class _Dense(Step):
    def __call__(self, tile: Tile) -> Tile:
        return tile.with_matrix(self.schema_after(tile.schema), tile.matrix())

    def schema_after(self, schema: Schema) -> Schema:
        return schema.changed(n_sparse=0, row_entries=0, category_sizes=(), dtype=DOUBLE)

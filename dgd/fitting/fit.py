"""The one route from a specification and a dataset to a `FittedModel`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dgd import config
from dgd.data import census, matching
from dgd.data.dataset import Dataset
from dgd.design.frame_learning import learn_frame
from dgd.design.framing import Framing
from dgd.design.learning import Design, find_classes, find_levels, find_separation, find_terms
from dgd.design.terms import Terms
from dgd.engine.leases import one_call
from dgd.engine.runner import Runner
from dgd.errors import DataError, UnseenClass, listing
from dgd.families.base import Family
from dgd.fitting import absorbing
from dgd.fitting.by_term import with_references
from dgd.fitting.checkpoint import Checkpoint, CheckpointFile
from dgd.fitting.folds import folds_for, folds_of
from dgd.fitting.identity import Identity
from dgd.fitting.model import FittedModel, Specification
from dgd.fitting.model_file import require_savable
from dgd.fitting.start import Start
from dgd.formats.tables.spill import SpillFile
from dgd.rows import Passes, Reduction, Tile
from dgd.rows.reduction import require_rows
from dgd.solvers.absorbed.categories import absorbed_optimum
from dgd.solvers.descent.separation import NoOptimum
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective
from dgd.solvers.plan import may_absorb, streams
from dgd.solvers.progress import Progress, ProgressBar
from dgd.solvers.settings import Iterate, Settings, Solver
from dgd.solvers.solve import solve
from dgd.solvers.validation.likelihood import ClassOnlyInFold
from dgd.solvers.validation.search import search_and_solve
from dgd.stats.means import Centring
from dgd.stats.moments import DiagonalMoments

_LARGEST_MEAN = 1e100


@dataclass(frozen=True)
class Training:
    """The circumstances of a fit, as opposed to the model's parameters."""

    coef_init: ArrayLike | Start | None = None
    intercept_init: ArrayLike | None = None
    checkpoint: CheckpointFile | None = None
    watch: Callable[[Progress], None] | None = None  # by default, a bar if a person is watching


@one_call()
def fit(
    specification: Specification, data: Dataset, training: Training, parameters: Mapping[str, Any]
) -> FittedModel:
    """Learn the design from `data`, and minimise the objective.

    A checkpoint is tied to `parameters`, which are the estimator's own.
    """
    if training.checkpoint and isinstance(specification.cv, Iterator):  # it is read twice
        specification = replace(specification, cv=list(specification.cv))
    if specification.family.has_classes:
        data = matching.with_exact_classes(data)
    saved = training.checkpoint.read() if training.checkpoint else None
    attempt = partial(_fit, specification, data, training, parameters)
    if saved and saved.many_classes:
        return attempt(saved, many_classes=True)
    with suppress(UnseenClass):
        return attempt(saved, many_classes=False)
    return attempt(None, many_classes=True)


def _fit(
    specification: Specification,
    data: Dataset,
    training: Training,
    parameters: Mapping[str, Any],
    saved: Checkpoint | None,
    many_classes: bool,
) -> FittedModel:
    session = _session(specification, data, training, parameters, saved, many_classes)
    with session as (passes, settings, monitor):
        levels = absorbing.number_levels(specification.formula, passes, monitor)
        design = learn_design(specification, passes, many_classes=many_classes)
        design.require_references()
        try:
            if specification.absorbs:
                design, solution = absorbing.solve(specification, passes, design, levels, monitor)
            else:
                objective = specification.objective(passes, design)
                settings = _with_start(settings, training, design, objective, monitor)
                if search := specification.search:
                    folds = folds_for(data, objective, specification.cv)
                    solution = search_and_solve(objective, search, folds, settings, monitor)
                else:
                    solution = solve(objective, settings, monitor)
                solution = with_references(
                    solution, design, objective.penalty, objective.fit_intercept
                )
        except ClassOnlyInFold as error:
            assert design.classes
            label = design.classes.labels.tolist()[error.number]
            raise DataError(
                f"One fold holds all rows of the class {label!r}, so its fit would not know that "
                "class. Leave the class out, or use other folds."
            ) from None
        except NoOptimum as error:
            names = design.names_of(error.terms)
            raise DataError(design.family.separation_message.format(terms=listing(names))) from None
    record = monitor.history(), round(passes.n_passes), data.lineage.fill_values
    model = FittedModel(specification, design, solution, *record, warnings=monitor.warnings)
    return model.without_instruments()


def learn_design(
    specification: Specification,
    passes: Passes,
    earlier: Design | None = None,
    many_classes: bool = False,
) -> Design:
    """Find the classes, the separated levels and the terms, and make `passes` yield them.

    A formula keeps what an `earlier` design has learned, and adds only levels to that.
    """
    family, formula, columns = specification.family, specification.formula, passes.schema
    frame, refuse_ids = formula if formula and not formula.is_plain else None, earlier is None
    if frame:
        frame = learn_frame(frame, passes, earlier.frame if earlier else None)
        passes.through([Framing(frame)])
    classes = None
    if family.has_classes:
        classes = find_classes(passes, specification.class_weight, many=many_classes)
    if (softmax := classes and len(classes.labels) > 2) and passes.schema.offset:
        raise DataError("An offset has no meaning for more than two classes. Leave it out.")
    if (
        passes.schema.levels
        and family.separation_message
        and not (specification.penalty or softmax)
    ):
        levels, separation = find_separation(passes, family, classes, refuse_ids, frame)
    else:
        levels, separation = find_levels(passes, refuse_ids), None
    if separation and specification.class_weight == "balanced":
        classes = find_classes(passes, "balanced", separation)
    if frame:
        terms: Terms = (formula := frame.having(levels)).terms
    else:
        every_level = specification.keeps_every_level
        terms = find_terms(
            passes,
            levels,
            formula.intercept if formula else specification.fit_intercept,
            every_level,
        )
    if not (terms.count or separation or specification.absorbs):
        raise DataError("Every feature is a category with one level, so there is nothing to fit.")
    design = Design.of(family, columns, terms, classes, separation, formula)
    require_savable(design)
    design.encode(passes)
    return design


@contextmanager
def _session(
    specification: Specification,
    data: Dataset,
    training: Training,
    parameters: Mapping[str, Any],
    saved: Checkpoint | None,
    many_classes: bool,
) -> Iterator[tuple[Passes, Settings, Monitor]]:
    """Yield the passes over the data, the settings as a checkpoint has them, and the monitor."""
    settings, file, watch = specification.settings, training.checkpoint, training.watch
    size = (
        0
        if file or specification.search or specification.absorbs
        else matching.unindexed_bytes(data)
    )
    asked = specification.family, settings.solver
    stream = size > 0 and streams(data.schema, size, config.memory(), *asked)
    source = census.weighed(data.unread if stream else data.source)
    memory, cache = (saved.memory, saved.cache) if saved else (None, None)
    with ExitStack() as stack:
        if watch is None and config.progress_enabled():
            watch = stack.enter_context(closing(ProgressBar()))
        passes = stack.enter_context(Runner(source, memory=memory, cache=cache))
        monitor = Monitor(passes, watch)
        if file:
            identity = _identity(specification, data, training, parameters)
            fixed = settings.seed, passes.memory, config.cache_enabled()
            fresh = Checkpoint(
                {}, census.fingerprint(data.source), *fixed, many_classes=many_classes
            )
            saved = file.begin(saved, fresh, identity, census.is_typed(data.unread))
            settings = replace(settings, seed=saved.seed)
            monitor.keep_checkpoints(
                saved.snapshot, saved.replay, partial(file.write, saved, identity)
            )
        try:
            yield passes, settings, monitor
        except (ValueError, ArithmeticError):  # the data or the settings: no use going on
            raise
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                monitor.save_checkpoint()
            raise
        monitor.save_checkpoint()


def _identity(
    specification: Specification, data: Dataset, training: Training, parameters: Mapping[str, Any]
) -> Identity:
    cv, starts = specification.cv, ("coef_init", "intercept_init")
    given = {"model": specification.name, **parameters, **{n: getattr(training, n) for n in starts}}
    # A copy, so that a splitter's generator gives the fit the folds that it gives here.
    folds = None if isinstance(cv, Integral | None) else folds_of(data, deepcopy(cv))
    updates = data.source.layout().n_rows if specification.settings.stochastic else 1
    return Identity(given, folds, updates)


def _with_start(
    settings: Settings, training: Training, design: Design, objective: Objective, monitor: Monitor
) -> Settings:
    terms = design.terms
    start = monitor.origin or _given_start(training, design, objective)
    shape, penalty = objective.shape, objective.penalty
    if objective.fit_intercept and may_absorb(shape, objective.family, penalty, settings):
        settings = replace(settings, shortcut=partial(_absorbed, objective, settings, monitor))
    if objective.schema.offset and not (start or settings.rate):
        if not objective.family.constant_hessian:  # as each of its solvers would, a pass later
            objective.data.keep_rows(resident=False)
        start = _start_beside_offsets(objective)
    if start and start.theta.shape != (objective.shape.schema.n_targets, terms.count + 1):
        raise DataError(
            "The checkpoint has other terms than this fit: an earlier dgd wrote it, which did "
            "not set separated levels aside. Delete it, or submit the job anew."
        )
    if start and start.centred:
        means = objective.statistics().diagonal.means
        theta = Centring.of(means, terms.count, objective.fit_intercept).uncentred(start.theta)
        start = replace(start, theta=theta, centred=False)
    if not terms.count:  # only the intercept is left, and descents need a column to scale by
        settings = Settings(Solver.NEWTON)
    return replace(settings, start=start)


def _absorbed(objective: Objective, settings: Settings, monitor: Monitor) -> Iterate:
    with monitor.aside():
        return absorbed_optimum(objective, settings, SpillFile)


def _given_start(training: Training, design: Design, objective: Objective) -> Iterate | None:
    if training.coef_init is None and training.intercept_init is None:
        return None
    k, terms, first = objective.shape.schema.n_targets, design.terms, training.coef_init
    coef, intercept = np.zeros((k, terms.count)), np.zeros(k)
    if isinstance(first, Start):
        first, intercept = first.matched(design, objective.fit_intercept)
    starts = ("coef", first, coef), ("intercept", training.intercept_init, intercept)
    for name, given, part in starts:
        if given is not None:
            if np.size(given) != part.size or not np.isfinite(given).all():
                raise ValueError(f"{name}_init must hold {part.size} finite numbers.")
            part[...] = np.reshape(given, part.shape)
    if intercept.any() and not objective.fit_intercept:
        raise ValueError("intercept_init needs fit_intercept=True.")
    return Iterate(terms.theta(coef, intercept))


def _start_beside_offsets(objective: Objective) -> Iterate:
    """Start with the intercept that makes up for the offsets: for counts, the null model's."""
    family, theta = objective.family, np.zeros((1, objective.n_features + 1))
    add = partial(_add_offsets, family)
    means = objective.reduce(Reduction("offsets", partial(DiagonalMoments.zero, 2, 1), add)).means
    require_rows(means.count)
    offset, alone, y = means.values.tolist()
    if objective.fit_intercept:
        shift = family.link(alone)
        theta[0, -1] = family.link(y) - (shift if np.isfinite(shift) else offset)
    return Iterate(np.nan_to_num(theta, posinf=0.0, neginf=0.0))


def _add_offsets(family: Family, total: DiagonalMoments, tile: Tile) -> None:
    """Add each row's offset, the mean that this alone would give, and y."""
    tile = tile.compact()
    assert tile.offset is not None
    with np.errstate(over="ignore"):
        alone = family.mean(tile.offset)
    if not (alone < _LARGEST_MEAN).all():
        tile.require_finite()
        raise DataError(
            f"The offset is {tile.offset.max():g} at "
            f"{tile.schema.place(tile.row_numbers()[tile.offset.argmax()])}, which is added to the "
            "logarithm of the mean. For an exposure, give its logarithm as the offset."
        )
    total.add(tile.with_features(tile.schema, np.column_stack([tile.offset, alone])))

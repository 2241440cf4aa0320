"""The model file: an estimator's parameters and fitted attributes, without pickle."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np

from dgd import __version__
from dgd.design.frame import ModelFrame
from dgd.design.learning import Design
from dgd.design.separation import Separation
from dgd.design.target import Classes
from dgd.errors import DataError, format_bytes
from dgd.fitting.model import FittedModel, Specification
from dgd.rows import Schema
from dgd.rows.transforms import Transforms
from dgd.solvers.objective import Solution
from dgd.solvers.settings import Solver
from dgd.storage import archive, texts
from dgd.storage.location import Location
from dgd.storage.records import Arrays, decode, encode, record
from dgd.values.labels import label_of

FORMAT_VERSION = 2
_OTHER_HEADER_BYTES = 2**15  # enough for all but the categories
_ATTRIBUTE = re.compile(r"[a-z][a-z0-9_]*_")
# The names in these three are tags in the file, so they never change.
_COLUMNS = "types", "leading", "fills", "mapped_levels", "decoded_times", "offset"
_INPUTS = "levels", "n_targets", "target_names", "target_levels", "flat_target"
_PRIVATE = "_terms", "_first_index", "_moments", "_residual_squares"


@record("SavedSchedule", "name")
@dataclass(frozen=True)
class SavedSchedule:
    """Stands for a learning-rate function, of which a file holds only the name."""

    name: str

    def __call__(self, update: int) -> float:
        raise ValueError(
            f"The schedule {self.name!r} was not saved with the model. "
            "Give it again with set_params(learning_rate=...)."
        )


@record("SavedSplitter", "text")
@dataclass(frozen=True)
class SavedSplitter:
    """Stands for a `cv` object, of which a file holds only how it printed."""

    text: str


def storable(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return parameters as values that `encode` takes, with a stand-in for any code."""
    stored = {name: _storable(value) for name, value in parameters.items() if name != "cv"}
    if "cv" in parameters:
        plain = isinstance(cv := parameters["cv"], Integral | SavedSplitter | None)
        stored["cv"] = cv if plain else SavedSplitter(f"{cv!r:.200}")
    return stored


def _storable(value: Any) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if callable(value) and not isinstance(value, SavedSchedule):
        return SavedSchedule(getattr(value, "__name__", type(value).__name__))
    if isinstance(value, Real | Decimal) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):  # its keys are labels, which are matched by `label_of`
        keys = (_storable(k) if isinstance(k, Real | np.bool_) else label_of(k) for k in value)
        return dict(zip(keys, map(_storable, value.values()), strict=True))
    if isinstance(value, str | SavedSchedule | np.bool_ | bool | None):
        return value
    if (
        isinstance(value, list | tuple | range)
        or (values := np.asarray(value)).dtype.kind not in "biuf"
    ):
        return list(map(_storable, value))
    return values.astype(np.float64) if values.dtype.kind == "f" else values


def require_savable(design: Design) -> None:
    """Raise if a model of this design could not be written, before work goes into fitting it."""
    if categories := design.terms.categories:
        stored = encode(design.frame or design.terms, {})
        size = len(json.dumps(texts.extract(stored, []))) + _OTHER_HEADER_BYTES
        if size > archive.MAX_HEADER_BYTES:
            raise DataError(
                f"A model of these {len(categories):,} categorical columns could not be saved: its "
                f"file's header would take {format_bytes(size)}, and the limit is "
                f"{format_bytes(archive.MAX_HEADER_BYTES)}. Use fewer of them, or shorter labels."
            )


def write(
    model: FittedModel, parameters: Mapping[str, Any], location: Location, once: bool = False
) -> None:
    """Write a model with its estimator's parameters. With `once`, an existing file stays."""
    arrays: Arrays = {}
    names: list[str] = []
    solution = (model := model.with_instruments()).solution
    terms = None if model.design.frame else model.terms  # a model frame makes its own
    private = terms, model.columns.first_index, solution.moments, solution.residual_squares
    fitted = model.attributes() | dict(zip(_PRIVATE, private, strict=True))
    fitted["separated_"] = model.design.separation or None
    fitted["fixed_effects_"], fitted["unstaged_"] = model.design.effects, solution.unstaged
    header = {
        "dgd_version": __version__,
        "transforms": model.columns.transforms.as_json(),
        "model": model.specification.name,
        "parameters": encode(storable(parameters), arrays, "parameters"),
        "fitted": texts.extract(encode(fitted, arrays), names),
        "columns": texts.extract(
            encode({name: getattr(model.columns, name) for name in _COLUMNS}), names
        ),
    }
    if formula := model.design.formula:
        header["formula"] = texts.extract(
            encode(_formula_part(model.design, formula), arrays, "formula"), names
        )
    arrays |= texts.as_arrays(names)
    archive.write_archive(location, "model", FORMAT_VERSION, header, arrays, once)


def read(
    location: Location, specify: Callable[[str, dict[str, Any]], Specification]
) -> tuple[FittedModel, dict[str, Any]]:
    """Return the model and its parameters. `specify` takes its estimator's name and parameters."""
    with archive.read_archive(location, "model", FORMAT_VERSION) as (header, arrays):
        parameters = decode(header["parameters"], arrays)
        specification = specify(header["model"], parameters)
        names = texts.from_arrays(arrays)
        fitted = decode(texts.restore(header["fitted"], names), arrays)
        stored = decode(texts.restore(header.get("columns"), names)) or {"types": None}
        columns = {name: stored[name] for name in _COLUMNS if name in stored}
        columns["transforms"] = Transforms.from_json(header.get("transforms"))
        if "formula" in header:
            formula, more = _formula(decode(texts.restore(header["formula"], names), arrays))
            specification = replace(
                specification, formula=formula, fit_intercept=formula.fits_intercept
            )
            columns |= more
        return _model(specification, fitted, columns).without_instruments(), parameters


def _formula_part(design: Design, formula: ModelFrame) -> dict[str, Any]:
    """Return a formula, with what the fitted attributes do not say of the columns that it reads."""
    named = {name: getattr(design.columns, name) for name in _INPUTS if design.frame}
    return {"frame": formula, **named}


def _formula(stored: dict[str, Any]) -> tuple[ModelFrame, dict[str, Any]]:
    """Undo `_formula_part`."""
    formula: ModelFrame = stored["frame"]
    for variable in (
        *formula.variables,
        *formula.response,
        *formula.offsets,
        *chain(*formula.absorbed),
    ):
        variable.check()
    named = {name: stored[name] for name in _INPUTS if not formula.is_plain}
    return formula, {name: tuple(v) if isinstance(v, list) else v for name, v in named.items()}


def _model(
    specification: Specification, fitted: dict[str, Any], columns: dict[str, Any]
) -> FittedModel:
    """Undo `FittedModel.attributes`. Kernels do not check bounds, so this checks every size."""
    if {name for name in fitted if not _ATTRIBUTE.fullmatch(name)} != set(_PRIVATE):
        raise ValueError("its attributes are not those of a fitted model")
    terms, first_index, moments, squares = map(fitted.pop, _PRIVATE)
    take, family = fitted.pop, specification.family
    coef, intercept, aliased = take("coef_"), take("intercept_"), take("aliased_")
    formula, n_features = specification.formula, take("n_features_in_")
    if formula and not formula.is_plain:
        terms, sound = formula.terms, formula.is_sound(n_features)
    else:
        sound = terms.is_sound() and terms.n_features == n_features
    if not sound:
        raise ValueError("its terms are not of its features")
    if coef.ndim not in (1, 2) or coef.shape[-1] != terms.count:
        raise ValueError("its coefficients are not one for each term")
    if not np.isfinite(theta := terms.theta(coef, intercept)).all():
        raise ValueError("its coefficients are not finite")
    if moments is not None and not moments.has_shape(terms.count, terms.count + len(theta)):
        raise ValueError("its moments have the wrong shape")
    effects, unstaged = take("fixed_effects_", None), take("unstaged_", None)
    if formula and formula.absorbed and not (effects and effects.is_sound(formula, terms.count)):
        raise ValueError("its absorbed effects are not those of its formula")
    if (
        formula
        and formula.n_instruments
        and not (unstaged and unstaged.has_shape(terms.count, terms.count + 1))
    ):
        raise ValueError("its first stage has the wrong shape")
    names, fill = take("feature_names_in_", None), take("fill_values_")
    classes = Classes(take("classes_"), take("class_weight_")) if family.has_classes else None
    n_classes = {1: 2, 2: -1}.get(len(theta), len(theta))  # two classes have one margin
    lengths = [(names, n_features), (fill, n_features), (aliased, terms.count)]
    lengths += [(classes.labels, n_classes), (classes.weights, n_classes)] if classes else []
    if any(values is not None and values.shape != (length,) for values, length in lengths):
        raise ValueError("one of its attributes has the wrong length")
    separation: Separation | None = take("separated_", None)
    if separation is not None and not separation.is_sound([c.position for c in terms.categories]):
        raise ValueError("its separated levels are not of its categories")
    if columns["types"] is None:  # version 1 has empty text as a level, which is read as a gap
        columns["fills"] = {c.position: "" for c in terms.categories if "" in c.levels}
    schema = (
        Schema(n_features)
        .changed(
            names=None if names is None else tuple(names),
            n_targets=1 if classes else len(theta),
            target_names=tuple(take("target_names_") or ()) or None,
            flat_target=(coef.ndim, np.ndim(intercept)) == (1, 0) or family.has_classes,
            first_index=first_index,
        )
        .changed(**columns)
    )
    history, n_passes, batch_ids, _ = map(take, ("history_", "n_passes_", "batch_ids_", "n_iter_"))
    solver, n_rows, converged = Solver(take("solver_")), take("n_samples_"), take("converged_")
    aliased = None if aliased is None else terms.theta(aliased, 0)[0, :-1] > 0
    solution = Solution(
        solver, theta, n_rows, converged, fitted, moments, aliased, squares, unstaged=unstaged
    )
    design = replace(
        Design.of(family, schema, terms, classes, separation, formula), effects=effects
    )
    return FittedModel(specification, design, solution, history, n_passes, fill, batch_ids)

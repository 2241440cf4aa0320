"""The model file: an estimator's parameters and fitted attributes, without pickle."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgd import __version__
from dgd.design.learning import Design
from dgd.design.separation import Separation
from dgd.design.target import Classes
from dgd.fitting.model import FittedModel, Specification
from dgd.rows import Schema
from dgd.rows.transforms import Transforms
from dgd.solvers.objective import Solution
from dgd.solvers.settings import Solver
from dgd.storage.archive import read_archive, write_archive
from dgd.storage.location import Location
from dgd.storage.records import Arrays, decode, encode, record

FORMAT_VERSION = 2
_ATTRIBUTE = re.compile(r"[a-z][a-z0-9_]*_")
_PRIVATE = "_terms", "_first_index", "_moments", "_residual_squares"  # frozen tags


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


def storable(parameter: Any) -> Any:
    """Return a parameter with a stand-in for any code that it holds."""
    if isinstance(parameter, np.random.RandomState | np.random.Generator):
        return None
    if callable(parameter) and not isinstance(parameter, SavedSchedule):
        return SavedSchedule(getattr(parameter, "__name__", type(parameter).__name__))
    items = parameter if isinstance(parameter, list | tuple) else ()
    indices = any(isinstance(item, list | tuple) for item in items)
    if indices or hasattr(parameter, "get_n_splits") or isinstance(parameter, Iterator):
        return SavedSplitter(f"{parameter!r:.200}")
    return list(parameter) if isinstance(parameter, range) else parameter


def write(
    model: FittedModel, parameters: Mapping[str, Any], location: Location, once: bool = False
) -> None:
    """Write a model with its estimator's parameters. With `once`, an existing file stays."""
    arrays: Arrays = {}
    solution = model.solution
    private = model.terms, model.columns.first_index, solution.moments, solution.residual_squares
    fitted = model.attributes() | dict(zip(_PRIVATE, private, strict=True))
    fitted["separated_"] = model.design.separation or None
    header = {
        "transforms": model.columns.transforms.as_json(),
        "dgd_version": __version__,
        "model": model.specification.name,
        "parameters": encode({k: storable(v) for k, v in parameters.items()}, arrays, "parameters"),
        "fitted": encode(fitted, arrays),
    }
    write_archive(location, "model", FORMAT_VERSION, header, arrays, once)


def read(
    location: Location, specify: Callable[[str, dict[str, Any]], Specification]
) -> tuple[FittedModel, dict[str, Any]]:
    """Return the model and its parameters. `specify` takes its estimator's name and parameters."""
    with read_archive(location, "model", FORMAT_VERSION) as (header, arrays):
        parameters = decode(header["parameters"], arrays)
        specification = specify(header["model"], parameters)
        transforms = Transforms.from_json(header.get("transforms"))
        return _model(specification, decode(header["fitted"], arrays), transforms), parameters


def _model(
    specification: Specification, fitted: dict[str, Any], transforms: Transforms
) -> FittedModel:
    """Undo `FittedModel.attributes`. Kernels do not check bounds, so this checks every size."""
    if {name for name in fitted if not _ATTRIBUTE.fullmatch(name)} != set(_PRIVATE):
        raise ValueError("its attributes are not those of a fitted model")
    terms, first_index, moments, squares = map(fitted.pop, _PRIVATE)
    take, family = fitted.pop, specification.family
    coef, intercept, aliased = take("coef_"), take("intercept_"), take("aliased_")
    if not terms.is_sound() or terms.n_features != take("n_features_in_"):
        raise ValueError("its terms are not of its features")
    if coef.ndim not in (1, 2) or coef.shape[-1] != terms.count:
        raise ValueError("its coefficients are not one for each term")
    if not np.isfinite(theta := terms.theta(coef, intercept)).all():
        raise ValueError("its coefficients are not finite")
    if moments is not None and not moments.has_shape(terms.count, terms.count + len(theta)):
        raise ValueError("its moments have the wrong shape")
    names, fill = take("feature_names_in_", None), take("fill_values_")
    classes = Classes(take("classes_"), take("class_weight_")) if family.has_classes else None
    lengths = [(names, terms.n_features), (fill, terms.n_features), (aliased, terms.count)]
    lengths += [(classes.labels, 2), (classes.weights, 2)] if classes else []
    if any(values is not None and values.shape != (length,) for values, length in lengths):
        raise ValueError("one of its attributes has the wrong length")
    separation: Separation | None = take("separated_", None)
    if separation is not None and not separation.is_sound([c.position for c in terms.categories]):
        raise ValueError("its separated levels are not of its categories")
    schema = Schema(terms.n_features).changed(
        names=None if names is None else tuple(names),
        n_targets=len(theta),
        target_names=tuple(take("target_names_") or ()) or None,
        flat_target=(coef.ndim, np.ndim(intercept)) == (1, 0) or family.has_classes,
        first_index=first_index,
        transforms=transforms,
    )
    history, n_passes, batch_ids, _ = map(take, ("history_", "n_passes_", "batch_ids_", "n_iter_"))
    solver, n_rows, converged = Solver(take("solver_")), take("n_samples_"), take("converged_")
    aliased = None if aliased is None else terms.theta(aliased, 0)[0, :-1] > 0
    solution = Solution(solver, theta, n_rows, converged, fitted, moments, aliased, squares)
    design = Design.of(family, schema, terms, classes, separation)
    return FittedModel(specification, design, solution, history, n_passes, fill, batch_ids)

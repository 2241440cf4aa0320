"""The model file: an estimator's parameters and fitted attributes, without pickle."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgd import __version__
from dgd.rows.randomness import as_seed
from dgd.stats.moments import Arrowhead, Triangle
from dgd.storage.archive import read_archive, write_archive
from dgd.storage.location import Location
from dgd.storage.records import Arrays, decode, encode, record

FORMAT_VERSION = 1
_PUBLIC_FITTED = re.compile(r"[a-z][a-z0-9_]*_")
_PRIVATE_FITTED = "_moments", "_residual_squares", "_terms", "_first_index"
_REQUIRED = (
    "coef_",
    "intercept_",
    "solver_",
    "n_iter_",
    "history_",
    "fill_values_",
    *_PRIVATE_FITTED,
)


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


def describe(model: Any) -> dict[str, Any]:
    """An estimator's class and parameters, as plain JSON."""
    parameters = {}
    for name, value in model.get_params().items():
        if isinstance(_storable(value), SavedSchedule | SavedSplitter):
            raise ValueError(
                f"A job holds no code, so {name} cannot be a function or a splitter. Use a number."
            )
        if isinstance(value, np.random.RandomState | np.random.Generator):
            value = as_seed(value)
        parameters[name] = encode(value.tolist() if isinstance(value, np.ndarray) else value)
    return {"class": type(model).__name__, "parameters": parameters}


def unfitted(description: Mapping[str, Any], estimators: Mapping[str, type]) -> Any:
    parameters = {name: decode(value) for name, value in description["parameters"].items()}
    return estimators[description["class"]](**parameters)


def write(model: Any, location: Location, once: bool = False) -> None:
    arrays: Arrays = {}
    parameters = {name: _storable(value) for name, value in model.get_params().items()}
    fitted = {name: value for name, value in vars(model).items() if _is_fitted(name)}
    header = {
        "dgd_version": __version__,
        "model": type(model).__name__,
        "parameters": encode(parameters, arrays, "parameters"),
        "fitted": encode(fitted, arrays),
    }
    write_archive(location, "model", FORMAT_VERSION, header, arrays, once)


def read(location: Location, estimators: Mapping[str, type]) -> Any:
    with read_archive(location, "model", FORMAT_VERSION) as (header, arrays):
        model = estimators[header["model"]](**decode(header["parameters"], arrays))
        fitted = decode(header["fitted"], arrays)
        if not all(map(_is_fitted, fitted)) or not fitted.keys() >= set(_REQUIRED):
            raise ValueError("its attributes are not those of a fitted model")
        vars(model).update(fitted)
        _require_consistent(model)
    return model


def _is_fitted(name: str) -> bool:
    return name in _PRIVATE_FITTED or bool(_PUBLIC_FITTED.fullmatch(name))


def _storable(parameter: Any) -> Any:
    if isinstance(parameter, np.random.RandomState | np.random.Generator):
        return None
    if callable(parameter) and not isinstance(parameter, SavedSchedule):
        return SavedSchedule(getattr(parameter, "__name__", type(parameter).__name__))
    indices = isinstance(parameter, list | tuple) and any(
        isinstance(p, list | tuple) for p in parameter
    )
    if indices or hasattr(parameter, "get_n_splits") or isinstance(parameter, Iterator):
        return SavedSplitter(f"{parameter!r:.200}")
    return list(parameter) if isinstance(parameter, range) else parameter


def _require_consistent(model: Any) -> None:
    """Kernels do not check bounds, so every size that reaches one is checked here."""
    terms, p = model._terms, model.n_features_in_
    special = [*(c.position for c in terms.categories), *(terms.full or ())]
    placed = len(set(special)) == len(special) and all(
        type(j) is int and 0 <= j < p for j in special
    )
    if terms.n_features != p or not placed or (terms.categories and terms.full is not None):
        raise ValueError("its terms are not of its features")
    coef = model.coef_
    if (
        coef.ndim not in (1, 2)
        or coef.shape[-1] != terms.count
        or not all(c.levels for c in terms.categories)
    ):
        raise ValueError("its coefficients are not one for each term")
    if not np.isfinite(theta := model._theta()).all():
        raise ValueError("its coefficients are not finite")
    sizes = {"feature_names_in_": p, "fill_values_": p, "aliased_": terms.count, "classes_": 2}
    for name, size in sizes.items():
        if (values := getattr(model, name, None)) is not None and values.shape != (size,):
            raise ValueError(f"its {name} has the wrong length")
    if model._moments is not None:
        _require_shapes(model._moments, terms.count + len(theta), terms.count)


def _require_shapes(moments: Any, size: int, n_terms: int) -> None:
    wanted: list[tuple[Any, tuple[int, ...]]] = [
        (moments.means.shift, (size,)),
        (moments.means.remainder, (size,)),
    ]
    if isinstance(moments, Arrowhead):
        n_levels = len(moments.weights)
        _require_shapes(moments.head, size - n_levels, n_terms - n_levels)
        wanted.append((moments.cross, (n_levels, size - n_levels)))
    else:
        name = "factor" if isinstance(moments, Triangle) else "scatter"
        setattr(moments, name, matrix := np.asfortranarray(getattr(moments, name), np.float64))
        wanted.append((matrix, (size, size)))
    if (
        any(array.shape != shape for array, shape in wanted)
        or getattr(moments, "stop", n_terms) != n_terms
    ):
        raise ValueError("its moments have the wrong shape")

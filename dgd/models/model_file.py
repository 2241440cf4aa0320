"""The model file: an estimator's parameters and fitted attributes, without pickle."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgd import __version__
from dgd.core.means import Means
from dgd.core.moments import Moments
from dgd.core.randomness import as_seed
from dgd.core.records import flatten, restore
from dgd.data import access

FORMAT_VERSION = 1
_PUBLIC_FITTED = re.compile(r"[a-z][a-z0-9_]*_")
_PRIVATE_FITTED = "_moments", "_residual_squares"
_REQUIRED = "coef_", "intercept_", "solver_", "n_iter_", "history_", "fill_values_"


@dataclass(frozen=True)
class SavedSchedule:
    """Stands for a learning-rate function, of which a file holds only the name."""

    name: str

    def __call__(self, update: int) -> float:
        raise ValueError(
            f"The schedule {self.name!r} was not saved with the model. "
            "Give it again with set_params(learning_rate=...)."
        )


def describe(model: Any) -> dict[str, Any]:
    """An estimator's class and parameters, as plain JSON."""
    parameters = {}
    for name, value in model.get_params().items():
        if callable(value):
            raise ValueError(
                f"A job holds no code, so {name} cannot be a function. Use a number or 'auto'."
            )
        if isinstance(value, np.random.RandomState | np.random.Generator):
            value = as_seed(value)
        parameters[name] = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return {"class": type(model).__name__, "parameters": parameters}


def unfitted(description: Mapping[str, Any], estimators: Mapping[str, type]) -> Any:
    return estimators[description["class"]](**description["parameters"])


def write(model: Any, location: access.Location, once: bool = False) -> None:
    arrays: access.Arrays = {}
    parameters = {name: _storable(value) for name, value in model.get_params().items()}
    fitted = {name: value for name, value in vars(model).items() if _is_fitted(name)}
    header = {
        "dgd_version": __version__,
        "model": type(model).__name__,
        "parameters": flatten(parameters, "parameters", arrays),
        "fitted": flatten(fitted, "", arrays),
    }
    access.write_archive(location, "model", FORMAT_VERSION, header, arrays, once)


def read(location: access.Location, estimators: Mapping[str, type]) -> Any:
    with access.read_archive(location, "model", FORMAT_VERSION) as (header, arrays):
        model = estimators[header["model"]](
            **restore(header["parameters"], arrays, [SavedSchedule])
        )
        fitted = restore(header["fitted"], arrays, [Means, Moments])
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
    return parameter


def _require_consistent(model: Any) -> None:
    """Kernels do not check bounds, so every size that reaches one is checked here."""
    p, theta = model.n_features_in_, model._theta
    if model.coef_.ndim not in (1, 2) or theta.shape[1] != p + 1 or not np.isfinite(theta).all():
        raise ValueError("its coefficients are not one finite number per feature")
    for name in "feature_names_in_", "fill_values_", "aliased_":
        if (values := getattr(model, name, None)) is not None and values.shape != (p,):
            raise ValueError(f"its {name} has the wrong length")
    if (moments := model._moments) is not None:
        q = p + len(theta)
        shapes = moments.scatter.shape, moments.means.shift.shape, moments.means.remainder.shape
        if shapes != ((q, q), (q,), (q,)):
            raise ValueError("its moments have the wrong shape")
        moments.scatter = np.asfortranarray(moments.scatter, np.float64)

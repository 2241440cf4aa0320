"""Estimators from their stored forms: a model file, or a job's description."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import dgd
from dgd.estimators.base import LinearModel
from dgd.fitting import model_file
from dgd.fitting.model_file import SavedSchedule, SavedSplitter
from dgd.rows.randomness import as_seed
from dgd.storage.location import Location, PathLike, StorageOptions
from dgd.storage.records import decode, encode

if TYPE_CHECKING:
    from dgd.estimators.per_group import PerGroup


def load(path: PathLike, *, storage_options: StorageOptions = None) -> Any:
    """Read a model that `save` wrote. No code in the file is ever run.

    Parameters
    ----------
    path : str or path
        A local path or a URL.
    storage_options : dict, default=None
        For a URL, as fsspec takes them.

    Returns
    -------
    estimator
        The fitted model, of the class that was saved.

    Examples
    --------
    >>> import dgd, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dgd.Ridge(alpha=2).fit([[0], [2]], [0, 4]).save(f"{folder}/model.npz")
    ...     dgd.load(f"{folder}/model.npz").predict([[3]]).round(6).tolist()
    [4.0]
    """
    location = Location.of(path, storage_options)
    model, parameters = model_file.read(location, lambda *given: _named(*given).specification())
    return _named(model.specification.name, parameters).adopt(model)


def stored_parameters(estimator: "LinearModel | PerGroup") -> dict[str, Any]:
    """Return an estimator's parameters as a model file and a job have them."""
    if isinstance(estimator, LinearModel):
        return estimator.get_params()
    return estimator.stored_parameters()


def describe(estimator: "LinearModel | PerGroup") -> dict[str, Any]:
    """Return an estimator's class and parameters as plain JSON, for a job."""
    kind, given, parameters = type(estimator), stored_parameters(estimator), {}
    if getattr(dgd, kind.__name__, None) is not kind:
        raise ValueError(f"A job holds no code, so it cannot fit a {kind.__name__}. Use dgd's own.")
    for name, value in model_file.storable(given).items():
        if isinstance(value, SavedSchedule | SavedSplitter):
            raise ValueError(
                f"A job holds no code, so {name} cannot be a function or a splitter. Use a number."
            )
        if isinstance(given[name], np.random.RandomState | np.random.Generator):
            value = as_seed(given[name])
        parameters[name] = encode(value.tolist() if isinstance(value, np.ndarray) else value)
    return {"class": kind.__name__, "parameters": parameters}


def unfitted(description: Mapping[str, Any]) -> "LinearModel | PerGroup":
    """Undo `describe`."""
    parameters = {name: decode(value) for name, value in description["parameters"].items()}
    return _named(description["class"], parameters)


def _named(name: str, parameters: Mapping[str, Any]) -> "LinearModel | PerGroup":
    """Return the unfitted estimator of this class name, which must be one of dgd's."""
    if name == "PerGroup":
        own = dict(parameters)
        inner, by = own.pop("estimator"), own.pop("by")
        return dgd.PerGroup(cast(Any, _named(inner, own)), by=by)
    kind = getattr(dgd, name, None) if name in dgd.__all__ else None
    if not (isinstance(kind, type) and issubclass(kind, LinearModel)):
        raise ValueError(f"{name!r} is none of dgd's models")
    return kind(**parameters)

"""The errors that users are meant to catch, and the wording they share."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Real


class DataError(ValueError):
    """The data cannot be used as it is. The message says where, and what to do.

    Examples
    --------
    >>> import dgd
    >>> dgd.Dataset([[1], [2]], feature_names=["rooms"]).where("room > 1")
    Traceback (most recent call last):
    dgd.errors.DataError: There is no 'room' in ... Did you mean 'rooms'?...
    """


class DivergenceError(ArithmeticError):
    """The learning rate is too large.

    Parameters
    ----------
    message : str
        What happened, and what to do.
    learning_rate : float, default=None
        A rate that works.

    Attributes
    ----------
    learning_rate : float or None
        That rate, if one is known.

    Examples
    --------
    >>> import dgd
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 5, 7]
    >>> try:
    ...     dgd.LinearRegression(learning_rate=5).fit(X, y)
    ... except dgd.DivergenceError as error:
    ...     model = dgd.LinearRegression(learning_rate=error.learning_rate).fit(X, y)
    >>> model.coef_.round(3).tolist()
    [2.0]
    """

    def __init__(self, message: str, learning_rate: float | None = None) -> None:
        super().__init__(message)
        self.learning_rate = learning_rate


class ClusterError(RuntimeError):
    """The cluster cannot run the job. The message says which process, and why.

    Examples
    --------
    >>> import dgd, distributed
    >>> data, folder = dgd.make_regression(1000, 2), "memory://first"  # which no worker sees
    >>> with dgd.local_cluster(1) as cluster, distributed.Client(cluster):
    ...     dgd.submit(dgd.Ridge(), data, folder)
    Traceback (most recent call last):
    dgd.errors.ClusterError: The job was not started: ...
    """


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote the first few names."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def unknown_name(name: str, known: Iterable[str], place: str) -> DataError:
    """The error for a misspelt column, with the nearest name."""
    known = list(dict.fromkeys(known))
    return DataError(
        f"There is no {name!r} in {place}.{nearest(name, known)} It has {listing(known)}."
    )


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest name, if one is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    found = get_close_matches(str(name).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[found[0]]!r}?" if found else ""


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


class UnseenLevel(DataError):
    def __init__(self, found: str) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        return (
            f"{self.found} unknown='reference' lets such levels add nothing, and unknown='nan' "
            "predicts NaN for them."
        )


class UnseenClass(DataError):
    """y has a label that is none of the model's classes."""


class DoesNotFit(DataError):
    """A direct solve needs more memory than it may use."""


def require(valid: object, name: str, wanted: str, value: object) -> None:
    """Raise the error for a bad parameter, unless it is `valid`."""
    if not valid:
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")


def switch(parameters: Mapping[str, object], name: str) -> bool:
    """Return a parameter that must be True or False. An absent one is False."""
    value = parameters.get(name, False)
    require(value in (True, False), name, "True or False", value)
    return bool(value)


def is_number(value: object) -> bool:
    return isinstance(value, (float, int, Real))  # the first two are quicker to test

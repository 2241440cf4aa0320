"""The errors that users are meant to catch, and the wording they share."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Real


class DataError(ValueError):
    """The data cannot be used as it is. The message says where, and what to do."""


class DivergenceError(ArithmeticError):
    """The learning rate is too large. `learning_rate` holds one that works."""

    def __init__(self, message: str, learning_rate: float | None = None) -> None:
        super().__init__(message)
        self.learning_rate = learning_rate


class ClusterError(RuntimeError):
    """The cluster cannot run the job. The message says which process, and why."""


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

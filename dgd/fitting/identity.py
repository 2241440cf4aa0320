"""A fit's parameters as a checkpoint records and compares them.

A scalar stands for itself. Any other value has a text, for messages, and a digest, because
different values may print alike. Checkpoints of earlier versions have only the text.
"""

import hashlib
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dgd.rows.source import digest_of_array
from dgd.solvers.settings import Schedule, rates
from dgd.values.labels import label_of

_FEWEST_RATES = 1000  # that are compared, however soon a fit stopped
_EVERY_RATE_BELOW, _RATES_PER_DOUBLING = 2**20, 2**16


class Identity:
    """The parameters of one fit.

    Args:
        parameters: By name.
        folds: What a splitter in `cv` makes of the rows.
        updates_per_iteration: The most rates that an unfinished iteration can have used.
    """

    def __init__(
        self, parameters: Mapping[str, Any], folds: Iterable[Any] | None, updates_per_iteration: int
    ) -> None:
        self._ahead = updates_per_iteration
        self._texts = {name: _text(value) for name, value in parameters.items()}
        self._schedules = {name: _Rates(f) for name, f in parameters.items() if callable(f)}
        digests = {name: _digest(value) for name, value in parameters.items() if name != "cv"}
        self._exact = {name: {"digest": digest} for name, digest in digests.items() if digest}
        if folds is not None:  # their form is the solvers' own, so only this code can compare it
            self._exact["cv"] = {"digest": _checksum(map(_members, folds)), "code": code_digest()}

    def recorded(self, n_updates: int) -> dict[str, Any]:
        """Return the parameters as JSON, for a fit whose whole iterations made so many updates."""
        count = max(n_updates + self._ahead, _FEWEST_RATES)
        exact = self._exact | {name: each.up_to(count) for name, each in self._schedules.items()}
        return {
            name: {"printed": text, **exact[name]} if name in exact else text
            for name, text in self._texts.items()
        }

    def difference(self, recorded: Mapping[str, Any]) -> str | None:
        """Describe the first parameter that is not as it was recorded."""
        for name in {**recorded, **self._texts}:
            then, now = recorded.get(name), self._texts.get(name)
            if name not in recorded and not now:  # a newer parameter, which is off
                continue
            same = self._has_digest(name, then) if isinstance(then, dict) else None
            then = then["printed"] if isinstance(then, dict) else then
            if then != now and not same:
                return f"{name}={then!r:.200}, not {now!r:.200}"
            if same is False:
                hint = " (a splitter that shuffles needs a random_state)" if name == "cv" else ""
                return f"another {name}, which only prints the same{hint}"
        return None

    def _has_digest(self, name: str, then: Mapping[str, Any]) -> bool | None:
        """Tell whether a parameter has the recorded digest. None if they cannot be compared."""
        if name in self._schedules and "count" in then:
            return self._schedules[name].up_to(then["count"])["digest"] == then["digest"]
        now = self._exact.get(name)
        return (
            now["digest"] == then["digest"] if now and now.get("code") == then.get("code") else None
        )


class _Rates:
    """A running checksum of a schedule: of each of its first million rates, then of ever fewer."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._done = schedule, (0, 0)

    def up_to(self, count: int) -> dict[str, Any]:
        """Return the checksum of at least `count` rates, and of how many it is."""
        start, checksum = self._done
        with np.errstate(all="ignore"):
            values = np.fromiter(map(self._rate, _sampled(start, count)), np.float64)
        self._done = count, checksum = max(start, count), zlib.crc32(values.tobytes(), checksum)
        return {"digest": checksum, "count": count}

    def _rate(self, update: int) -> float:
        try:
            return float(self._schedule(update))
        except Exception:  # it need not go on beyond the last update, and the solver reports others
            return math.nan


def _sampled(start: int, stop: int) -> Iterator[int]:
    """Yield the updates in a range whose rates are compared."""
    yield from range(start, min(stop, low := _EVERY_RATE_BELOW))
    while low < stop:
        step = low // _RATES_PER_DOUBLING + 1
        first = max(low, start)
        yield from range(first + -first % step, min(2 * low, stop), step)
        low *= 2


@cache
def code_digest() -> str:
    """Return a digest of dgd's own source."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _text(value: Any) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None  # the checkpoint has the seed that it drew
    if callable(value):
        return f"{getattr(value, '__name__', 'a schedule')}, from {rates(value, 0, 3).tolist()}"
    if isinstance(value, np.ndarray | list | tuple):
        with suppress(ValueError, TypeError):
            numbers = np.atleast_1d(np.asarray(value, np.float64))
            return f"an array with checksum {digest_of_array(numbers)}"
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float | None) else repr(value)


def _digest(value: Any) -> str | None:
    """Return the digest of a dict in any order, or of numbers in any container."""
    if isinstance(value, Mapping):
        return _checksum(
            [
                sorted(
                    [label_of(key), *map(label_of, np.ravel(item).tolist())]
                    for key, item in value.items()
                )
            ]
        )
    with suppress(ValueError, TypeError):
        if (numbers := np.asarray(value, np.float64)).ndim:
            return _checksum([numbers.ravel()])
    return None


def _members(fold: Any) -> list[Any]:
    assert is_dataclass(fold)
    return [getattr(fold, field.name) for field in fields(fold)]


def _checksum(values: Iterable[Any]) -> str:
    def plain(value: Any) -> Any:
        return digest_of_array(value) if isinstance(value, np.ndarray) else repr(value)

    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=plain).encode())
    return digest.hexdigest()[:32]

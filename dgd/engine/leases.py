"""Keep on a cluster's workers, until the end of a call, the rows that its passes have decoded."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_held: ContextVar[list[Any] | None] = ContextVar("dgd_leases", default=None)


@contextmanager
def one_call() -> Iterator[None]:
    """Hold the futures that are handed over meanwhile. An outer call holds an inner one's."""
    if _held.get() is not None:
        yield
        return
    token = _held.set(futures := list[Any]())
    try:
        yield
    finally:
        _held.reset(token)
        release(futures)


def hand_over(futures: Iterable[Any]) -> None:
    """Release futures at the end of the call, or now if none is under way."""
    held = _held.get()
    (release if held is None else held.extend)(futures)


def release(futures: Iterable[Any]) -> None:
    for future in futures:
        future.release()

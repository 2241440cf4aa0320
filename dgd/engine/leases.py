"""What lasts until the end of a call: rows on a cluster's workers, and answers from storage."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

Answer = TypeVar("Answer")


@dataclass
class _Call:
    futures: list[Any] = field(default_factory=list)
    answers: dict[Hashable, Any] = field(default_factory=dict)


_call: ContextVar[_Call | None] = ContextVar("dgd_call", default=None)


@contextmanager
def one_call() -> Iterator[None]:
    """Hold the futures that are handed over meanwhile. An outer call holds an inner one's."""
    if _call.get() is not None:
        yield
        return
    token = _call.set(call := _Call())
    try:
        yield
    finally:
        _call.reset(token)
        release(call.futures)


def hand_over(futures: Iterable[Any]) -> None:
    """Release futures at the end of the call, or now if none is under way."""
    call = _call.get()
    (release if call is None else call.futures.extend)(futures)


def once_a_call(question: Callable[[], Answer]) -> Answer:
    """Return what a method first answered in this call. Outside of one, ask it."""
    answers = call.answers if (call := _call.get()) else {}
    if question not in answers:
        answers[question] = question()
    return answers[question]


def release(futures: Iterable[Any]) -> None:
    for future in futures:
        future.release()

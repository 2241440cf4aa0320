"""Objects of which each process has one copy, however many tasks bring them along."""

import secrets
from typing import Any
from weakref import WeakValueDictionary

_alive: WeakValueDictionary[str, Any] = WeakValueDictionary()


class Unique:
    """Unpickles as the copy that the process has already, for as long as something refers to it."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(16)
        _alive[self.token] = self

    def arguments(self) -> tuple[Any, ...]:
        """Return what `__init__` needs in another process."""
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return revive, (type(self), self.token, self.arguments())


def find(token: str) -> Any:
    """Return this process's copy, or None if it has none."""
    return _alive.get(token)


def revive(kind: type[Unique], token: str, arguments: tuple[Any, ...]) -> Unique:
    """Return this process's copy, and make it if there is none."""
    if (known := find(token)) is not None:
        return known
    new = kind(*arguments)
    del _alive[new.token]
    new.token = token
    return _alive.setdefault(token, new)

"""Values that go to each worker once, rather than with each of its tasks."""

import pickle
from dataclasses import dataclass
from typing import Any

from dgd import unique


class Parcel(unique.Unique):
    """A value on a worker. It came pickled, so the scheduler never had to open it."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self._content, self.value = content, pickle.loads(content)

    def arguments(self) -> tuple[Any, ...]:
        return (self._content,)

    @classmethod
    def open(cls, token: str, pieces: list[bytes]) -> Any:
        return unique.revive(cls, token, (b"".join(pieces),))


@dataclass(frozen=True)
class Sent:
    """Stands for a value in a task, which also depends on its parcel."""

    token: str

    @property
    def parcel(self) -> Parcel:
        return unique.find(self.token)

    def __call__(self, *arguments: Any) -> Any:
        """Call the value."""
        return self.parcel.value(*arguments)

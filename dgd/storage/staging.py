"""Replacing a local folder so that a crash at any moment leaves the old or the new one whole.

Beside `name` lies `.name.writing/`, with a lock, the `new` folder while it is being written, and
the `old` one for the instant between two renames.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dgd.errors import DataError
from dgd.storage.location import Location


class Staging:
    """Write into `new` while `locked`, and `commit` to put it in the target's place."""

    def __init__(self, target: Location) -> None:
        self._target = Path(target.path).resolve()
        self._folder = self._target.with_name(f".{self._target.name}.writing")
        self._new, self._old = self._folder / "new", self._folder / "old"
        self.new, self.lock = Location.of(self._new), Location.of(self._folder / "lock")

    @contextmanager
    def locked(self, patience: float = 0) -> Iterator["Staging"]:
        """Hold the writer's lock, which the system frees if its holder dies, and tidy up."""
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.lock.path)
        try:
            lock.acquire(timeout=patience)
        except Timeout:
            raise DataError(
                f"Another writer is writing {self._target}. Wait for it, or use another path."
            ) from None
        try:
            self._tidy()
            yield self
        finally:
            try:
                self._tidy()
                with suppress(OSError):  # some systems cannot remove a file that is open
                    Path(self.lock.path).unlink()
                    self._folder.rmdir()
            finally:
                lock.release()

    def commit(self) -> None:
        if self._target.exists():
            self._target.rename(self._old)
        self._new.rename(self._target)

    @property
    def interrupted(self) -> bool:
        """Whether the target is missing only because a writer is between its two renames."""
        return self._old.exists() and self._new.exists() and not self._target.exists()

    def _tidy(self) -> None:
        if self.interrupted:
            self._old.rename(self._target)
        for leftover in (self._old, self._new):
            shutil.rmtree(leftover, ignore_errors=True)


def recover(target: Location) -> None:
    """Put back a store whose writer died between its two renames."""
    if target.is_local and (staging := Staging(target)).interrupted:
        with staging.locked(patience=60):
            pass

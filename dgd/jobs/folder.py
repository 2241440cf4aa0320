"""The job folder. Each file has one writer, or is created exactly once.

job.json                      what to fit
attempt-N/claim.json          which launch (a submit or a resume) owns attempt N
attempt-N/status.json         that attempt's heartbeat
attempt-N/checkpoint.npz
cancel-LAUNCH                 stops every attempt of that launch
model.npz                     the result
"""

import json
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from dgd.errors import DataError
from dgd.fitting.checkpoint import CheckpointFile
from dgd.jobs.status import Status
from dgd.storage.location import Location
from dgd.storage.records import require_version

FORMAT_VERSION = 2
# The views that version 1 lacks.
_SINCE_VERSION = dict.fromkeys(
    ["as given", "dropna in", "fill labels", "fill outcomes", "lead", "share by"], 2
)
LOST_AFTER_SECONDS = 40.0


@dataclass(frozen=True)
class Attempt:
    """One driver's turn at a job. `launch` names the submit or resume that it belongs to."""

    number: int
    launch: str
    claimed: float


@dataclass(frozen=True)
class Folder:
    """Reads and writes the files of one job."""

    location: Location

    @property
    def model(self) -> Location:
        return self.location / "model.npz"

    def require_unused(self) -> None:
        if not self.location.exists():
            return
        names = [name for name in self.location.names() if not name.startswith(".")]
        if names:
            what = "already holds a job" if "job.json" in names else "is not empty"
            raise FileExistsError(f"{self.location} {what}. Resume that job, or use a new folder.")

    def create(self, description: dict[str, Any]) -> None:
        """Write job.json, in the lowest version that can hold it."""
        views = description["data"]["views"]
        version = max((_SINCE_VERSION.get(view["view"], 1) for view in views), default=1)
        content = {"format": "dgd job", "format_version": version, **description}
        if not (self.location / "job.json").create(_encoded(content)):
            self.require_unused()

    def description(self) -> dict[str, Any]:
        """Return the content of job.json."""
        content = _read(self.location / "job.json")
        if content is None:
            raise FileNotFoundError(f"There is no job at {self.location}. Check the path.")
        if content.get("format") != "dgd job":
            raise DataError(f"{self.location}/job.json does not describe a dgd job.")
        require_version(self.location, content["format_version"], FORMAT_VERSION)
        return content

    def latest(self) -> Attempt | None:
        """Return the attempt with the highest number, if there is one."""
        matches = filter(None, (re.fullmatch(r"attempt-(\d+)", n) for n in self.location.names()))
        for number in sorted((int(match[1]) for match in matches), reverse=True):
            if claim := _read(self._file(number, "claim.json")):
                return Attempt(number, **claim)
        return None

    def claim_after(self, previous: Attempt | None, launch: str) -> Attempt | None:
        """Claim the next attempt. Return None if someone else has just claimed it."""
        claim: dict[str, Any] = {"launch": launch, "claimed": time.time()}
        number = previous.number + 1 if previous else 0
        won = self._file(number, "claim.json").create(_encoded(claim))
        return Attempt(number, **claim) if won else None

    def superseded(self, attempt: Attempt) -> bool:
        return self._file(attempt.number + 1, "claim.json").exists()

    def cancel(self, attempt: Attempt) -> None:
        (self.location / f"cancel-{attempt.launch}").write_bytes(b"")

    def cancelled(self, attempt: Attempt) -> bool:
        return (self.location / f"cancel-{attempt.launch}").exists()

    def revoked(self, attempt: Attempt) -> bool:
        """Return whether `attempt` must stop."""
        return self.superseded(attempt) or self.cancelled(attempt)

    def report(self, attempt: Attempt, status: Status) -> None:
        content = _encoded({"time": time.time(), **asdict(status)})
        self._file(attempt.number, "status.json").write_bytes(content, durable=not status.active)

    def reported(self, attempt: Attempt) -> tuple[Status, float]:
        """Return the attempt's last status, and the time at which it was written."""
        content = _read(self._file(attempt.number, "status.json"))
        if content is None:
            return Status("pending"), attempt.claimed
        when = content.pop("time")
        return Status(**content), when

    def status(self) -> Status:
        """Return the job's state, judged from its files and the age of its last heartbeat."""
        attempt = self.latest()
        status, when = self.reported(attempt) if attempt else (Status("lost"), 0.0)
        if self.model.exists():
            return replace(status.without_error(), state="done")
        if status.state == "done":
            return replace(status, state="lost")  # the model file was removed
        if status.active and attempt and self.cancelled(attempt):
            return replace(status, state="cancelled")
        if status.active and time.time() - when > LOST_AFTER_SECONDS:
            return replace(status, state="lost")
        return status

    def checkpoint(self, attempt: Attempt) -> CheckpointFile:
        """Return the attempt's checkpoint file, which falls back on those of earlier ones."""
        own, *earlier = (self._file(n, "checkpoint.npz") for n in range(attempt.number, -1, -1))
        return CheckpointFile(own, earlier)

    def drop_earlier_checkpoints(self, attempt: Attempt) -> None:
        for location in self.checkpoint(attempt).earlier:
            with suppress(OSError):
                location.remove()

    def _file(self, attempt: int, name: str) -> Location:
        return self.location / f"attempt-{attempt}" / name


def _encoded(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode()


def _read(location: Location) -> dict[str, Any] | None:
    try:
        return dict(json.loads(location.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError) as error:
        raise DataError(f"{location} is damaged: {error}. Submit the job again.") from None

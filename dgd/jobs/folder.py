"""The job folder. Each file has one writer, or is created exactly once.

job.json                      what to fit
start.npz                     the model to start from, if there is one
attempt-N/claim.json          which launch (a submit or a resume) owns attempt N
attempt-N/status.json         that attempt's heartbeat
attempt-N/log.json            its events
attempt-N/checkpoint.npz
cancel-LAUNCH                 stops every attempt of that launch
model.npz                     the result
"""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from dgd.errors import DataError
from dgd.jobs.log import Event
from dgd.jobs.status import Status
from dgd.storage.location import Location
from dgd.storage.records import require_version

if TYPE_CHECKING:
    from dgd.fitting.checkpoint import CheckpointFile
    from dgd.fitting.start import Start

FORMAT_VERSION = 2
# The views that version 1 lacks.
_SINCE_VERSION = dict.fromkeys(
    ["as given", "dropna in", "fill labels", "fill outcomes", "lead", "offset", "share by"], 2
)
LOST_AFTER_SECONDS = 40.0
_MODEL, _START, _CHECKPOINT = "model.npz", "start.npz", "checkpoint.npz"


@dataclass(frozen=True)
class Attempt:
    """One driver's turn at a job. `launch` names the submit or resume that it belongs to."""

    number: int
    launch: str
    claimed: float

    @property
    def cancel_file(self) -> str:
        return f"cancel-{self.launch}"


@dataclass(frozen=True)
class Folder:
    """Reads and writes the files of one job."""

    location: Location

    @property
    def model(self) -> Location:
        return self.location / _MODEL

    def require_unused(self) -> None:
        if not self.location.exists():
            return
        names = [name for name in self.location.names() if not name.startswith(".")]
        if names:
            what = "already holds a job" if "job.json" in names else "is not empty"
            raise FileExistsError(f"{self.location} {what}. Resume that job, or use a new folder.")

    def create(self, description: dict[str, Any], start: "Start | list[Any] | None" = None) -> None:
        """Write job.json, in the lowest version that can hold it."""
        from dgd.fitting.start import Start

        views = description["data"]["views"]
        version = max((_SINCE_VERSION.get(view["view"], 1) for view in views), default=1)
        version = 2 if "files" in description["data"] else version
        content = {"format": "dgd job", "format_version": version, **description}
        if start is not None:
            content |= {"format_version": 2, "start": _START if isinstance(start, Start) else start}
        if not (self.location / "job.json").create(_encoded(content)):
            self.require_unused()
        if isinstance(start, Start):  # only now, so that a submit that lost the race writes nothing
            start.write(self.location / _START)

    def start(self, description: dict[str, Any]) -> "Start | list[Any] | None":
        """Return the job's `coef_init`."""
        from dgd.fitting.start import Start

        given = description.get("start")
        return Start.read(self.location / _START) if given == _START else given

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
        return next(self._attempts(self.location.names()), None)

    def started(self) -> float | None:
        """Return when the job was submitted."""
        first = self._claim(0)
        return first.claimed if first else None

    def claim_after(self, previous: Attempt | None, launch: str) -> Attempt | None:
        """Claim the next attempt. Return None if someone else has just claimed it."""
        claim: dict[str, Any] = {"launch": launch, "claimed": time.time()}
        number = previous.number + 1 if previous else 0
        won = self._file(number, "claim.json").create(_encoded(claim))
        return Attempt(number, **claim) if won else None

    def superseded(self, attempt: Attempt) -> bool:
        return self._file(attempt.number + 1, "claim.json").exists()

    def cancel(self, attempt: Attempt) -> None:
        (self.location / attempt.cancel_file).write_bytes(b"")

    def cancelled(self, attempt: Attempt) -> bool:
        return (self.location / attempt.cancel_file).exists()

    def revoked(self, attempt: Attempt) -> bool:
        """Return whether `attempt` must stop."""
        names = self.location.names()  # one request answers both questions
        later = f"attempt-{attempt.number + 1}" in names
        return attempt.cancel_file in names or (later and self.superseded(attempt))

    def report(self, attempt: Attempt, status: Status) -> None:
        content = _encoded({"time": time.time(), **asdict(status)})
        _write(self._file(attempt.number, "status.json"), content, durable=not status.active)

    def write_log(self, attempt: Attempt, events: Sequence[Event]) -> None:
        content = _encoded({"events": list(map(asdict, events))})
        _write(self._file(attempt.number, "log.json"), content, durable=False)

    def logs(self) -> Iterator[tuple[int, list[Event]]]:
        """Yield each attempt's number and events: its claim, its log and its last report."""
        launch = None
        for attempt in reversed(list(self._attempts(self.location.names()))):
            # A submit or a resume claims an attempt of its own, and its driver takes the next.
            if attempt.launch == launch:
                events = [Event(attempt.claimed, "claimed by a worker")]
            else:
                events = [Event(attempt.claimed, "resumed" if launch else "submitted")]
            log = _read(self._file(attempt.number, "log.json")) or {"events": []}
            events += [Event(**event) for event in log["events"]]
            status, when = self.reported(attempt)
            if status.state != "pending":
                events.append(
                    Event(when, f"last report: {status}" if status.active else str(status))
                )
            launch = attempt.launch
            yield attempt.number, events

    def reported(self, attempt: Attempt) -> tuple[Status, float]:
        """Return the attempt's last status, and the time at which it was written."""
        content = _read(self._file(attempt.number, "status.json"))
        if content is None:
            return Status("pending"), attempt.claimed
        when = content.pop("time")
        return Status(**content), when

    def status(self) -> Status:
        """Return the job's state, judged from its files and the age of its last heartbeat."""
        names = self.location.names()
        attempt = next(self._attempts(names), None)
        status, when = self.reported(attempt) if attempt else (Status("lost"), 0.0)
        state, now = status.state, time.time()
        # The model may have been written since the listing.
        if _MODEL in names or (state == "done" and self.model.exists()):
            status, state = status.without_error(), "done"
        elif state == "done":
            state = "lost"  # the model file was removed
        elif status.active and attempt and attempt.cancel_file in names:
            state = "cancelled"
        elif status.active and now - when > LOST_AFTER_SECONDS:
            state = "lost"
        status = replace(
            status, state=state, converged=status.converged if state == "done" else None
        )
        if (started := status.started or self.started()) is None:
            return status
        elapsed = max((now if status.active else when) - started, 0.0)
        return replace(status, started=started, elapsed=elapsed)

    def checkpoint(self, attempt: Attempt) -> "CheckpointFile":
        """Return the attempt's checkpoint file, which falls back on those of earlier ones."""
        from dgd.fitting.checkpoint import CheckpointFile

        own, *earlier = (self._file(n, _CHECKPOINT) for n in range(attempt.number, -1, -1))
        return CheckpointFile(own, earlier)

    def unsaved_before(self, attempt: Attempt) -> Iterator[Status]:
        """Yield the last reports of the launch's attempts since its latest checkpoint."""
        claims = filter(None, map(self._claim, reversed(range(attempt.number))))
        for earlier, before in pairwise(claims):  # a launch's first attempt has no driver
            if before.launch != attempt.launch or self._file(earlier.number, _CHECKPOINT).exists():
                return
            yield self.reported(earlier)[0]

    def drop_earlier_checkpoints(self, attempt: Attempt) -> None:
        for location in self.checkpoint(attempt).earlier:
            with suppress(OSError):
                location.remove()

    def _attempts(self, names: Sequence[str]) -> Iterator[Attempt]:
        """Yield the claimed attempts among the folder's `names`, the latest first."""
        matches = filter(None, (re.fullmatch(r"attempt-(\d+)", name) for name in names))
        numbers = sorted((int(match[1]) for match in matches), reverse=True)
        return filter(None, map(self._claim, numbers))

    def _claim(self, number: int) -> Attempt | None:
        claim = _read(self._file(number, "claim.json"))
        return Attempt(number, **claim) if claim else None

    def _file(self, attempt: int, name: str) -> Location:
        return self.location / f"attempt-{attempt}" / name


def _encoded(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode()


def _write(location: Location, content: bytes, durable: bool) -> None:
    if location.is_s3:  # one request, where an upload in parts takes three
        location.fs.pipe_file(location.path, content)
    else:
        location.write_bytes(content, durable)


def _read(location: Location) -> dict[str, Any] | None:
    try:
        # Without a start, s3fs first asks for the size.
        content = location.fs.cat_file(location.path, start=0 if location.is_s3 else None)
        return dict(json.loads(content))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError) as error:
        raise DataError(f"{location} is damaged: {error}. Submit the job again.") from None

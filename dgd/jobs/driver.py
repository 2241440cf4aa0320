"""One attempt at a job's fit, from a worker."""

import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any

from distributed import get_worker

from dgd import config
from dgd.data.dataset import Dataset
from dgd.data.recipes import fingerprint_of
from dgd.errors import DataError
from dgd.estimators.loading import stored_parameters, unfitted
from dgd.fitting import model_file
from dgd.fitting.fit import Training
from dgd.jobs import pace
from dgd.jobs.access import Access
from dgd.jobs.folder import Attempt
from dgd.jobs.log import Event
from dgd.jobs.status import Status
from dgd.solvers.progress import Progress

_RETRY_SECONDS = 0.5, 1, 2, 4, 8, 15  # a storage error that outlasts these is a lasting one
_MOST_EVENTS = 100  # in one attempt's log
_NOT_TRANSIENT = ValueError, ArithmeticError, TypeError, LookupError, MemoryError, ImportError


class _Stopped(BaseException):
    """The attempt was cancelled or superseded, or its cluster has gone."""


class Driver:
    """Runs one attempt: the fit, its retries and its heartbeat."""

    def __init__(self, client: Any, access: Access, attempt: Attempt) -> None:
        self._client, self._access, self._attempt = client, access, attempt
        self._folder, self._worker = access.folder, get_worker()
        self._status = Status("pending", worker=self._worker.address)
        self._must_stop, self._ended = threading.Event(), threading.Event()
        self._news, self._reporting = threading.Event(), threading.Lock()
        self._began = self._next_save = time.monotonic()
        self._events: list[Event] = []

    def run(self) -> None:
        heartbeat = threading.Thread(target=self._beat, name="dgd-heartbeat", daemon=True)
        heartbeat.start()
        self._log(f"started on {self._worker.address}")
        try:
            outcome = self._fit_with_retries()
        except _Stopped:
            outcome = None
            self._log(f"stopped at iteration {self._status.iteration:,}")
        finally:
            self._ended.set()
            self._news.set()
            heartbeat.join()
        for delay in _RETRY_SECONDS:
            with suppress(Exception):
                if outcome is None and self._folder.cancelled(self._attempt):
                    outcome = replace(self._status, state="cancelled")
                if outcome is not None:  # else the next attempt reports, or the job is lost
                    self._folder.report(self._attempt, outcome)
                return
            time.sleep(delay)

    def _fit_with_retries(self) -> Status:
        failures, reached = 0, None
        while True:
            try:
                return self._fit()
            except Exception as error:
                self._require_wanted()
                saved = self._saved_at()
                failures, reached = failures + 1 if saved == reached else 1, saved
                self._status = self._status.with_error(error, self._access.without_secrets)
                if isinstance(error, _NOT_TRANSIENT) or failures > len(_RETRY_SECONDS):
                    self._log("gave up after this error:", error)
                    return replace(self._status, state="failed")
                self._log(
                    f"trying again in {_RETRY_SECONDS[failures - 1]:g} s after this error:", error
                )
                self._must_stop.wait(_RETRY_SECONDS[failures - 1])
                self._require_wanted()

    def _fit(self) -> Status:
        folder, description = self._folder, self._folder.description()
        self._status = replace(self._status, started=folder.started())
        checkpoint = replace(folder.checkpoint(self._attempt), is_due=self._save_is_due)
        model = unfitted(description["model"])
        training = Training(folder.start(description), checkpoint=checkpoint, watch=self._watch)
        with config.override(client=self._client, **description["settings"]):
            self._status = replace(self._status, state="running")
            self._news.set()
            data = self._unchanged_data(description)
            try:
                model.train(data, training)
            except DataError:
                self._unchanged_data(description)  # a rewritten store looks like a damaged one
                raise
            self._unchanged_data(description)
        if folder.revoked(self._attempt):
            raise _Stopped
        fitted = model.fitted_model()
        self._status = done = replace(
            self._status.without_error(),
            iteration=len(fitted.history["loss"]),
            loss=float(fitted.history["loss"][-1]),
            converged=bool(fitted.solution.converged),
        )
        self._report()
        model_file.write(fitted, stored_parameters(model), folder.model, once=True)
        folder.drop_earlier_checkpoints(self._attempt)
        return replace(done, state="done")

    def _unchanged_data(self, description: dict[str, Any]) -> Dataset:
        data = self._access.data(description["data"])
        require_same_data(description, data)
        return data

    def _watch(self, progress: Progress) -> None:
        self._require_wanted()
        advanced = progress.iteration > self._status.iteration
        self._status = replace(
            self._status.without_error() if advanced else self._status,
            iteration=progress.iteration,
            loss=progress.loss,
            rows_per_second=progress.rows_per_second,
            seconds_left=progress.seconds_left,
        )

    def _save_is_due(self) -> bool:
        now = time.monotonic()
        if now < self._next_save and not self._must_stop.is_set():
            return False
        self._next_save = now + pace.CHECKPOINT.pause(now - self._began)
        return True

    def _log(self, message: str, error: Exception | None = None) -> None:
        trace = "".join(traceback.format_exception(error)) if error else ""
        self._events.append(Event(time.time(), message, self._access.without_secrets(trace)))
        del self._events[1 : 1 - _MOST_EVENTS]  # the first names the worker
        with suppress(Exception):  # the next event writes this one too
            self._folder.write_log(self._attempt, self._events)

    def _report(self) -> None:
        with self._reporting:  # so that a slow beat cannot overwrite a later status
            self._folder.report(self._attempt, self._status)

    def _saved_at(self) -> object:
        """Return how far the checkpoint is, to tell many transient errors from a lasting one."""
        with suppress(Exception):
            if saved := self._folder.checkpoint(self._attempt).read():
                n_iter, replay = len(saved.snapshot.history["loss"]), saved.replay
                return n_iter, len(replay.finished), [part.stop for part in replay.parts]
        return None

    def _require_wanted(self) -> None:
        closing = self._worker.status.name in ("closing", "closed", "failed")
        if self._must_stop.is_set() or closing or self._client.status != "running":
            raise _Stopped

    def _beat(self) -> None:
        """Report the status now and then, and notice when the attempt must stop."""
        while not (self._must_stop.is_set() or self._ended.is_set()):
            with suppress(Exception):  # a beat that cannot be made is a beat missed
                if self._folder.revoked(self._attempt):
                    self._must_stop.set()
                # A driver that is cut off from its scheduler is not running anything.
                self._client.sync(self._client.scheduler.identity, n_workers=0, callback_timeout=3)
                self._report()
            if self._news.wait(pace.HEARTBEAT.pause(time.monotonic() - self._began)):
                self._news.clear()


def require_same_data(description: dict[str, Any], data: Dataset) -> None:
    """Raise unless `data` has the fingerprint that the job was submitted with."""
    if fingerprint_of(data) != description.get("extent_fingerprint", description["fingerprint"]):
        raise DataError(
            "The data has changed since the job was submitted, so its work is of other rows. "
            "Restore the data, or submit a new job."
        )

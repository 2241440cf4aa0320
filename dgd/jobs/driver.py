"""The task that runs a job's fit from a worker. dask starts it again if that worker dies."""

import secrets
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from distributed import fire_and_forget, get_worker, worker_client

from dgd import config
from dgd.data.dataset import Dataset
from dgd.data.fingerprint import fingerprint
from dgd.errors import DataError
from dgd.estimators.loading import ESTIMATORS
from dgd.fitting import model_file
from dgd.fitting.fit import Training
from dgd.jobs.access import Access
from dgd.jobs.folder import Attempt, Folder
from dgd.jobs.status import Status
from dgd.solvers.progress import Progress

_HEARTBEAT_SECONDS = 1.0
_RETRY_SECONDS = 0.5, 1, 2, 4, 8, 15  # a storage error that outlasts these is a lasting one
_MOST_STILL_ATTEMPTS = 20  # in a row without a checkpoint: the job is what kills its workers
_NOT_TRANSIENT = ValueError, ArithmeticError, TypeError, LookupError, MemoryError, ImportError


def start_driver(client: Any, access: Access, launch: str, after: int) -> Any:
    """Submit a driver that expects attempt `after` to be the latest, and return its future."""
    key = f"dgd-job-{secrets.token_hex(16)}"
    future = client.submit(drive, access, launch, after, key=key, priority=10, retries=5)
    fire_and_forget(future)
    return future


def drive(access: Access, launch: str, after: int) -> None:
    """Claim the next attempt and run it, unless the job is over or belongs to another launch."""
    with worker_client() as client:  # it secedes, so this task takes no thread from the passes
        folder = access.folder
        latest = folder.latest()
        if latest is None or latest.launch != launch or _is_over(folder, latest):
            return
        if latest.number != after:
            # dask gives up on a task after four of its workers have died, so hand on to a new one.
            successor = start_driver(client, access, launch, latest.number)
            while not successor.done() and not folder.superseded(latest):
                time.sleep(0.1)
        elif attempt := folder.claim_after(latest, launch):
            _Driver(client, access, attempt).run()


def _is_over(folder: Folder, attempt: Attempt) -> bool:
    failed = folder.reported(attempt)[0].state == "failed"
    return failed or folder.cancelled(attempt) or folder.model.exists()


class _Stopped(BaseException):
    """The attempt was cancelled or superseded, or its cluster has gone."""


class _Driver:
    """Runs one attempt: the fit, its retries and its heartbeat."""

    def __init__(self, client: Any, access: Access, attempt: Attempt) -> None:
        self._client, self._access, self._attempt = client, access, attempt
        self._folder, self._worker = access.folder, get_worker()
        self._status = Status("pending", worker=self._worker.address)
        self._must_stop, self._ended = threading.Event(), threading.Event()

    def run(self) -> None:
        heartbeat = threading.Thread(target=self._beat, name="dgd-heartbeat", daemon=True)
        heartbeat.start()
        try:
            outcome = self._fit_with_retries()
        except _Stopped:
            outcome = None
        finally:
            self._ended.set()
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
                    return replace(self._status, state="failed")
                self._must_stop.wait(_RETRY_SECONDS[failures - 1])
                self._require_wanted()

    def _fit(self) -> Status:
        folder, description = self._folder, self._folder.description()
        checkpoint = folder.checkpoint(self._attempt)
        recent = checkpoint.earlier[:_MOST_STILL_ATTEMPTS]
        if len(recent) == _MOST_STILL_ATTEMPTS and not any(file.exists() for file in recent):
            raise MemoryError(
                f"The job's worker died {len(recent)} times before it could save. It may be out of "
                "memory: give the workers more, or submit with a smaller dgd.memory."
            )
        model = model_file.unfitted(description["model"], ESTIMATORS)
        with config.override(client=self._client, **description["settings"]):
            data = self._access.data(description["data"])
            require_same_data(description, data)
            self._status = replace(self._status, state="running")
            model.train(data, Training(checkpoint=checkpoint, watch=self._watch))
            require_same_data(description, data)
        if folder.revoked(self._attempt):
            raise _Stopped
        loss = float(model.history_["loss"][-1])
        done = replace(self._status.without_error(), iteration=model.n_iter_, loss=loss)
        self._status = done
        folder.report(self._attempt, done)
        model_file.write(model, folder.model, once=True)
        folder.drop_earlier_checkpoints(self._attempt)
        return replace(done, state="done")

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

    def _saved_at(self) -> object:
        """Return how far the checkpoint is, to tell many transient errors from a lasting one."""
        with suppress(Exception):
            if saved := self._folder.checkpoint(self._attempt).read():
                now = saved.snapshot
                n_iter = now.milestone.n_iter if now.milestone else 0
                return n_iter, len(now.finished), [part.stop for part in now.parts]
        return None

    def _require_wanted(self) -> None:
        closing = self._worker.status.name in ("closing", "closed", "failed")
        if self._must_stop.is_set() or closing or self._client.status != "running":
            raise _Stopped

    def _beat(self) -> None:
        """Report the status each second, and notice when the attempt must stop."""
        while not self._must_stop.is_set():
            with suppress(Exception):  # a beat that cannot be made is a beat missed
                if self._folder.revoked(self._attempt):
                    self._must_stop.set()
                # A driver that is cut off from its scheduler is not running anything.
                self._client.sync(self._client.scheduler.identity, n_workers=0, callback_timeout=3)
                self._folder.report(self._attempt, self._status)
            if self._ended.wait(_HEARTBEAT_SECONDS if self._status.state == "running" else 0.1):
                return


def require_same_data(description: dict[str, Any], data: Dataset) -> None:
    """Raise unless `data` has the fingerprint that the job was submitted with."""
    if fingerprint(data.source) != description["fingerprint"]:
        raise DataError(
            "The data has changed since the job was submitted, so its work is of other rows. "
            "Restore the data, or submit a new job."
        )

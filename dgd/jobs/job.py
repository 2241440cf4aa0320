"""`dgd.submit` and `dgd.Job`."""

import secrets
import time
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from dgd import __version__, config
from dgd.jobs.credentials import Access, require_no_credentials
from dgd.jobs.status import Status
from dgd.rows.tile import Floats
from dgd.storage.location import Location, PathLike, StorageOptions

_POLL_SECONDS = 0.2
_CANCEL_PATIENCE, _START_PATIENCE = 5.0, 30.0


def submit(
    model: Any,
    data: Any,
    job_dir: PathLike,
    *,
    client: Any = None,
    storage_options: StorageOptions = None,
) -> "Job":
    """Start fitting `model` on a cluster. The job goes on after this process exits.

    Args:
        model: An estimator, which is left as it is.
        data: A `Dataset` of stored or generated rows, with any built-in views.
        job_dir: A new folder that the workers can reach. It holds all of the job's state.
        client: A `distributed.Client`. By default, the current one.
        storage_options: For `job_dir`. By default, those of the data if it is on the same storage.
    """
    from dgd.data.fingerprint import fingerprint
    from dgd.data.matching import as_dataset
    from dgd.data.recipes import recipe_of
    from dgd.fitting import model_file
    from dgd.jobs.preflight import check_cluster

    data = as_dataset(data)
    recipe = recipe_of(data)
    require_no_credentials(recipe)
    model.validate(data)
    description = {
        "dgd_version": __version__,
        "model": model_file.describe(model),
        "data": recipe,
        "settings": config.portable(),
    }
    stored = data.lineage.location
    data_options = data.lineage.storage_options
    if storage_options is None and stored and stored.shares_protocol(job_dir):
        storage_options = data_options
    job = Job.__new__(Job)
    job._access = Access(str(Location.of(job_dir, storage_options)), storage_options, data_options)
    job._folder = job._access.folder
    job._folder.require_unused()
    client = _connected(client)
    check_cluster(client, job._access, description)
    with config.override(client=client):
        job._folder.create({**description, "fingerprint": fingerprint(data.source)})
    job._launch(client)
    return job


class Job:
    """A submitted fit, known from its folder alone, so that any process can attach to it.

    `storage_options` are for the folder. `resume` uses them for the data too, unless
    `data_storage_options` are given.
    """

    def __init__(
        self,
        job_dir: PathLike,
        *,
        storage_options: StorageOptions = None,
        data_storage_options: StorageOptions = None,
    ) -> None:
        url = str(Location.of(job_dir, storage_options))
        self._access = Access(url, storage_options, data_storage_options or storage_options)
        self._folder = self._access.folder
        self._folder.description()

    @classmethod
    def list(
        cls, parent_dir: PathLike, *, storage_options: StorageOptions = None
    ) -> "Iterator[Job]":
        """The jobs in the folders of `parent_dir`."""
        parent = Location.of(parent_dir, storage_options)
        if not parent.exists():
            raise FileNotFoundError(f"There is no folder at {parent}. Check the path.")
        folders = (parent / name for name in parent.names())
        return (
            cls(str(f), storage_options=storage_options)
            for f in folders
            if (f / "job.json").exists()
        )

    @property
    def path(self) -> str:
        return self._access.url

    def status(self) -> Status:
        """`state` is "pending", "running", "done", "failed", "cancelled" or "lost"."""
        return self._folder.status()

    def watch(self, timeout: float | None = None) -> Iterator[Status]:
        """The status, a few times a second, up to the first that is not pending or running."""
        deadline = time.monotonic() + (np.inf if timeout is None else timeout)
        while (status := self.status()).active:
            yield status
            if time.monotonic() >= deadline:
                raise TimeoutError(f"The job at {self.path} goes on: {status}.")
            time.sleep(_POLL_SECONDS)
        yield status

    def history(self) -> dict[str, Floats]:
        """As a model's `history_`, up to the last checkpoint."""
        from dgd.solvers.monitor import HISTORY

        if self._folder.model.exists():
            return self._model().history_
        attempt = self._folder.latest()
        saved = self._folder.checkpoint(attempt).read() if attempt else None
        return (saved and saved.snapshot.history) or {name: np.empty(0) for name in HISTORY}

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the fitted model. A failed job raises its own error."""
        from sklearn.exceptions import ConvergenceWarning

        status = next(status for status in self.watch(timeout) if not status.active)
        if status.state == "failed":
            import_module("dgd.estimators.loading")  # and with it every error that a fit raises
            raise status.exception()
        if status.state != "done":
            raise RuntimeError(f"The job at {self.path} is {status.state}. Resume it to go on.")
        model = self._model()
        if not model.converged_ and model.tol != 0:
            message = f"The job ran out of iterations, after {model.n_iter_:,}, before it met tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return model

    def cancel(self) -> None:
        """Stop the work within a few seconds. `resume` goes on from where it stopped."""
        folder = self._folder
        attempt = folder.latest()
        if attempt is None or (before := self.status()).state in ("done", "failed"):
            return
        folder.cancel(attempt)
        deadline = time.monotonic() + _CANCEL_PATIENCE * before.active
        while folder.reported(attempt)[0].active and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def resume(self, client: Any = None) -> "Job":
        """Go on from the last checkpoint, on `client`'s cluster. It takes over a running job."""
        from dgd.jobs.driver import require_same_data
        from dgd.jobs.preflight import check_cluster

        if not self._folder.model.exists():
            client, description = _connected(client), self._folder.description()
            check_cluster(client, self._access, description)
            with config.override(client=client):
                require_same_data(description, self._access.data(description))
            self._launch(client)
        return self

    def __repr__(self) -> str:
        return f"Job({self.path!r})"

    def _model(self) -> Any:
        from dgd.estimators.loading import load

        return load(str(self._folder.model), storage_options=self._access.folder_options)

    def _launch(self, client: Any) -> None:
        """Return once the driver has written, so that a fault in its start reaches the caller."""
        from dgd.jobs.driver import start_driver

        folder, launch = self._folder, secrets.token_hex(8)
        attempt = folder.claim_after(folder.latest(), launch)
        if attempt is None:  # another resume came first, and one is enough
            return
        driver = start_driver(client, self._access, launch, attempt.number)
        client.scheduler_info()  # a round trip: the scheduler now has the task
        deadline = time.monotonic() + _START_PATIENCE
        while self.status().state == "pending" and time.monotonic() < deadline:
            if driver.done():
                driver.result()
            time.sleep(0.05)


def _connected(client: Any) -> Any:
    from distributed import get_client

    if client is not None:
        return client
    try:
        return get_client()
    except ValueError:
        raise ValueError(
            "A job needs a cluster. Pass client=distributed.Client(address), and start one with "
            "`dgd cluster up` if you have none."
        ) from None

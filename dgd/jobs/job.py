"""`dgd.submit` and `dgd.Job`. Imports wait, as a look at a job needs neither dask nor numba."""

import math
import secrets
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from dgd import __version__
from dgd.errors import DataError, require
from dgd.jobs import pace
from dgd.jobs.access import Access, require_no_credentials
from dgd.jobs.log import lines_of
from dgd.jobs.status import Status
from dgd.storage.location import Location, PathLike, StorageOptions

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from dgd.data.dataset import Dataset
    from dgd.estimators.base import LinearModel
    from dgd.estimators.per_group import PerGroup
    from dgd.fitting.start import Start
    from dgd.rows import Floats

_CANCEL_PATIENCE, _START_PATIENCE = 7.0, 30.0


def submit(
    model: "LinearModel | PerGroup",
    data: "Dataset | PathLike",
    job_dir: PathLike,
    *,
    client: Any = None,
    coef_init: "ArrayLike | LinearModel | None" = None,
    groups: str | None = None,
    storage_options: StorageOptions = None,
) -> "Job":
    """Start fitting `model` on a cluster. The job goes on after this process exits.

    Parameters
    ----------
    model : estimator
        An estimator, which is left as it is.
    data : Dataset, str or path
        A `Dataset` of files or of stored or generated rows, with any built-in views; or the path of
        a zarr group. Files and rows that are added later are not fitted.
    job_dir : str or path
        A new folder that the workers can reach. It holds all of the job's state.
    client : distributed.Client or str, default=None
        A `distributed.Client`, or a scheduler's address. By default, the current client.
    coef_init : array-like or fitted model, default=None
        Where a descent starts, as in `fit`: a fitted model, or numbers.
    groups : str, default=None
        For a model that cross-validates, the column whose values stay in one fold.
    storage_options : dict, default=None
        For `job_dir`, and for a path of data on the same storage. By default, those of the data if
        it is on the same storage.

    Returns
    -------
    Job
        The job, once a worker has started it.

    Raises
    ------
    DataError
        The rows are in this process, or use `filter` or `map`.
    ClusterError
        A worker has another dgd, or cannot reach the data or the folder.
    FileExistsError
        `job_dir` is not empty.

    Examples
    --------
    >>> import dgd, distributed
    >>> data = dgd.make_regression(1000, 2).to_zarr("rows.zarr")
    >>> with dgd.local_cluster(1) as cluster, distributed.Client(cluster) as client:
    ...     model = dgd.submit(dgd.Ridge(), data, "jobs/first", client=client).result()
    >>> model.n_samples_
    1000
    """
    from dgd import config
    from dgd.data.arguments import as_dataset
    from dgd.data.opening import open_dataset
    from dgd.data.recipes import fingerprint_of, recipe_of, with_rows_fixed
    from dgd.engine.assignment import require_unchanged
    from dgd.estimators.loading import describe
    from dgd.fitting.id_columns import with_fold_ids
    from dgd.jobs.checks import checked_cluster
    from dgd.rows.views import parts_of

    if isinstance(data, str) and Location.of(job_dir, storage_options).shares_protocol(data):
        data = open_dataset(data, storage_options=storage_options)
    data = as_dataset(data)
    if groups is not None:
        valid = isinstance(groups, str) and hasattr(model, "cv")
        require(valid, "groups", "a column's name, for a model that cross-validates", groups)
        data = with_fold_ids(data, groups)
    recipe, opened = recipe_of(data), data.unread
    require_no_credentials(recipe)
    model.validate(data)
    start = _storable_start(model, coef_init)
    description: dict[str, Any] = {
        "dgd_version": __version__,
        "model": describe(model),
        "settings": config.portable(),
    }
    remote = (each for each in parts_of(opened)[0].locations() if not each.is_local)
    stored = data.lineage.location or next(remote, None)
    data_options = stored.storage_options if stored else None
    if storage_options is None and stored and stored.shares_protocol(job_dir):
        storage_options = data_options
    access = Access(str(Location.of(job_dir, storage_options)), storage_options, data_options)
    access.folder.require_unused()
    description["data"] = recipe = with_rows_fixed(recipe, data_options)
    require_unchanged(opened)  # the arrays' lengths and the levels are of one moment
    with checked_cluster(client, access, recipe) as connected:
        description["fingerprint"] = fingerprint_of(data)
        if "extent" in recipe:
            description["extent_fingerprint"] = fingerprint_of(access.data(recipe))
        access.folder.create(description, start)
        _launch(connected, access)
    return Job(job_dir, storage_options=storage_options, data_storage_options=data_options)


class Job:
    """A submitted fit. It is known from its folder alone, so any process can attach to it.

    Parameters
    ----------
    job_dir : str or path
        The folder that was given to `submit`.
    storage_options : dict, default=None
        Passed to fsspec for the folder.
    data_storage_options : dict, default=None
        Passed to fsspec for the data, by `resume`. By default, `storage_options`.

    Attributes
    ----------
    path : str
        The absolute path or URL of the job's folder.

    Raises
    ------
    FileNotFoundError
        There is no job in `job_dir`.

    Examples
    --------
    >>> import dgd, distributed
    >>> with dgd.local_cluster(1) as cluster, distributed.Client(cluster):
    ...     _ = dgd.submit(dgd.Ridge(), dgd.make_regression(1000, 2), "jobs/first").result()
    >>> job = dgd.Job("jobs/first")  # in any process, at any later time
    >>> job.status().state, job.result().n_samples_
    ('done', 1000)
    """

    def __init__(
        self,
        job_dir: PathLike,
        *,
        storage_options: StorageOptions = None,
        data_storage_options: StorageOptions = None,
    ) -> None:
        url = str(Location.of(job_dir, storage_options))
        data_options = storage_options if data_storage_options is None else data_storage_options
        self._access = Access(url, storage_options, data_options)
        self._folder = self._access.folder
        self._folder.description()

    @classmethod
    def list(
        cls, parent_dir: PathLike, *, storage_options: StorageOptions = None
    ) -> "Iterator[Job]":
        """Return the jobs in the folders of `parent_dir`, in order of name.

        Parameters
        ----------
        parent_dir : str or path
            A folder of job folders. Its other entries are skipped.
        storage_options : dict, default=None
            Passed to fsspec.

        Returns
        -------
        iterator of Job
            One for each folder that holds a job.
        """
        parent = Location.of(parent_dir, storage_options)
        if not parent.exists():
            raise FileNotFoundError(f"There is no folder at {parent}. Check the path.")
        names = (name for name in parent.names() if (parent / name / "job.json").exists())
        return (cls(str(parent / name), storage_options=storage_options) for name in names)

    @property
    def path(self) -> str:
        """The absolute path or URL of the job's folder."""
        return self._access.url

    def status(self) -> Status:
        """Return the job's state and progress, without waiting.

        Returns
        -------
        Status
            `state`, `iteration`, `loss`, `elapsed`, `converged`, `error` and more. It prints as one
            line.
        """
        status = self._folder.status()
        if status.state == "done" and status.converged is None:  # an earlier dgd did not report it
            with suppress(DataError):  # `result` tells of a damaged model
                return replace(status, converged=bool(self._model().converged_))
        return status

    def logs(self) -> str:
        """Return each attempt's events, with the traceback of each error, as lines of text.

        Returns
        -------
        str
            What `dgd logs` prints. Credentials are masked.
        """
        return "\n".join(line for each in self._folder.logs() for line in lines_of(*each))

    def watch(self, timeout: float | None = None) -> Iterator[Status]:
        """Yield the status, up to the first that is not pending or running.

        It looks five times a second at first, and every three seconds after half a minute.

        Parameters
        ----------
        timeout : float, default=None
            Seconds after which to raise `TimeoutError`. The job goes on.

        Yields
        ------
        Status
            The job's state and progress at each look.
        """
        for _ in pace.WATCH.turns(math.inf if timeout is None else timeout):
            yield (status := self.status())
            if not status.active:
                return
        raise TimeoutError(f"The job at {self.path} goes on: {status}.")

    def history(self) -> "dict[str, Floats]":
        """Return the fit's history up to its last checkpoint, as in a model's `history_`.

        Returns
        -------
        dict of str to ndarray
            "loss", "gradient_norm" and "seconds" after each iteration.
        """
        from dgd.solvers.monitor import Snapshot

        if self._folder.model.exists():
            return self._model().fitted_model().history
        attempt = self._folder.latest()
        saved = self._folder.checkpoint(attempt).read(with_replay=False) if attempt else None
        return (saved.snapshot if saved else Snapshot()).history

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the job to end, and return the fitted model.

        Parameters
        ----------
        timeout : float, default=None
            The most seconds to wait. By default there is no limit.

        Returns
        -------
        estimator
            The fitted model, of the class that was submitted.

        Raises
        ------
        TimeoutError
            The time ran out. The job goes on.
        RuntimeError
            The job was cancelled or is lost. Resume it.
        Exception
            The error of a failed job, with its own type if that is dgd's or Python's.
        """
        status = next(status for status in self.watch(timeout) if not status.active)
        if status.state == "failed":
            import_module("dgd.estimators.loading")  # and with it every error that a fit raises
            raise status.exception()
        if status.state != "done":
            raise RuntimeError(f"The job at {self.path} is {status.state}. Resume it to go on.")
        model = self._model()
        if not model.fitted_model().solution.converged and model.tol != 0:
            from sklearn.exceptions import ConvergenceWarning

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
        for _ in pace.WATCH.turns(_CANCEL_PATIENCE):
            if not (before.active and folder.reported(attempt)[0].active):
                return

    def resume(self, client: Any = None) -> "Job":
        """Go on from the last checkpoint. A running job is taken over, and a done one left alone.

        Parameters
        ----------
        client : distributed.Client or str, default=None
            A `distributed.Client` or a scheduler's address, of any cluster. By default, the current
            client.

        Returns
        -------
        Job
            This job.

        Raises
        ------
        DataError
            The job's rows have changed since it was submitted.
        ClusterError
            A worker has another dgd, or cannot reach the data or the folder.
        """
        from dgd.jobs.checks import checked_cluster
        from dgd.jobs.driver import require_same_data

        if not self._folder.model.exists():
            description = self._folder.description()
            data = self._access.data(description["data"])
            if "files" in description["data"]:  # before the workers find fault with them
                require_same_data(description, data)
            with checked_cluster(client, self._access, description["data"]) as connected:
                require_same_data(description, data)
                _launch(connected, self._access)
        return self

    def __repr__(self) -> str:
        return f"Job({self.path!r})"

    def _model(self) -> Any:
        from dgd.estimators.loading import load

        return load(str(self._folder.model), storage_options=self._access.folder_options)


def _storable_start(
    model: "LinearModel | PerGroup", coef_init: Any
) -> "Start | list[float] | None":
    from dgd.fitting.start import Start

    start = model.start_from(coef_init)
    if start is None or isinstance(start, Start):
        return start
    with suppress(TypeError, ValueError):
        if np.isfinite(numbers := np.asarray(start, np.float64)).all():
            return numbers.ravel().tolist()
    raise ValueError(f"coef_init must be a fitted model or finite numbers, not {coef_init!r:.80}.")


def _launch(client: Any, access: Access) -> None:
    """Start a driver, and wait for its first report, so that a fault in its start is raised."""
    from dgd.jobs.task import start_driver

    folder, launch = access.folder, secrets.token_hex(8)
    if not folder.claim_after(folder.latest(), launch):  # another resume came first
        return
    driver = start_driver(client, access, launch)
    for _ in pace.START.turns(_START_PATIENCE):
        if folder.status().state != "pending":
            return
        if driver.done():
            driver.result()

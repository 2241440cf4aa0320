"""A cluster on this machine that is closed to the network unless it has TLS."""

import ipaddress
import logging
from importlib.util import find_spec
from typing import Any

import dask
from distributed import LocalCluster, Security

_WORKER_SILENCE = "30s"  # before the scheduler gives a hung or cut-off worker's tasks to others


def local_cluster(
    n_workers: int = 2,
    *,
    threads_per_worker: int | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
    dashboard_port: int | None = None,
) -> Any:
    """Start a `distributed.LocalCluster` that is closed to the network unless it has TLS.

    Whoever reaches a dask scheduler can run code on it. So a `host` other than loopback needs the
    TLS files in dask's configuration, and dask's web pages, which have no login, stay on loopback.

    Parameters
    ----------
    n_workers : int, default=2
        The number of worker processes.
    threads_per_worker : int, default=None
        By default, the cores are shared among the workers.
    host : str, default="127.0.0.1"
        The address that the scheduler and the workers listen on.
    port : int, default=0
        The scheduler's port. 0 picks a free one.
    dashboard_port : int, default=None
        The port of dask's dashboard, which needs bokeh. By default there is none.

    Returns
    -------
    distributed.LocalCluster
        The cluster. Close it, or use it in a `with` statement.

    Raises
    ------
    ValueError
        `host` is not loopback, and TLS is not configured.

    Examples
    --------
    >>> import dgd, distributed
    >>> with dgd.local_cluster(2) as cluster, distributed.Client(cluster):
    ...     dgd.Ridge().fit(dgd.make_regression(100_000, 10)).n_samples_
    100000
    """
    security = Security()
    tls = all([security.tls_ca_file, security.tls_scheduler_cert, security.tls_worker_cert])
    if not tls and not _is_loopback(host):
        raise ValueError(
            f"Listening on {host} needs TLS, because whoever reaches a scheduler can run code. "
            "Set distributed.comm.tls in dask's configuration, as docs/clusters.md shows."
        )
    with dask.config.set({"distributed.scheduler.worker-ttl": _WORKER_SILENCE}):
        return LocalCluster(
            n_workers=n_workers,
            threads_per_worker=threads_per_worker,
            host=host,
            scheduler_port=port,
            protocol="tls://" if tls else "tcp://",
            security=security if tls else None,
            dashboard_address=f"127.0.0.1:{dashboard_port or 0}",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": dashboard_port is not None and bool(find_spec("bokeh"))},
            silence_logs=logging.ERROR,
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

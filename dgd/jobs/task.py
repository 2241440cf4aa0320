"""The task that drives a job. dask starts it again if its worker dies.

It claims an attempt before it imports the fit, which takes a new worker seconds. A job whose
workers keep dying thus still shows signs of life. So nothing that is imported here may be heavy.
"""

import asyncio
import secrets
from collections import Counter
from typing import Any

from distributed import fire_and_forget, get_worker, worker_client

from dgd.jobs.access import Access
from dgd.jobs.folder import Attempt, Folder
from dgd.jobs.status import Status

# Deaths in a row, without a checkpoint, after which the job is taken for their cause.
_MOST_WHILE_RUNNING, _MOST_WHILE_STARTING = 20, 100
_RETRIES = 5  # after an error in claiming an attempt


def start_driver(client: Any, access: Access, launch: str) -> Any:
    """Submit the task, and return its future once the scheduler has it."""
    key = f"dgd-job-{secrets.token_hex(16)}"
    future = client.submit(drive, access, launch, key=key, priority=10, retries=_RETRIES)
    fire_and_forget(future)
    client.run_on_scheduler(_renew_chances, key)
    return future


def drive(access: Access, launch: str) -> None:
    """Claim the next attempt and run it, unless the job is over or belongs to another launch."""
    with worker_client() as client:  # it secedes, so this task takes no thread from the passes
        folder = access.folder
        latest = folder.latest()
        if latest is None or latest.launch != launch or _is_over(folder, latest):
            return
        if not (attempt := folder.claim_after(latest, launch)):
            return
        client.run_on_scheduler(_renew_chances, get_worker().get_current_task())
        try:
            _require_harmless(folder, attempt)
            driver = client.sync(_import_driver)
        except (MemoryError, ImportError) as error:
            folder.report(attempt, Status("failed").with_error(error, access.without_secrets))
        else:
            driver(client, access, attempt).run()


async def _renew_chances(key: str, dask_scheduler: Any) -> None:
    """Keep dask from giving up on a task after four deaths, which it counts whatever their cause.

    Its `allowed-failures` is for all tasks of a cluster, so this task's count starts below zero.
    """
    for _ in range(3000):  # a task arrives by another connection than this call
        if task := dask_scheduler.tasks.get(key):
            task.suspicious, task.retries = -_MOST_WHILE_STARTING, _RETRIES
            return
        await asyncio.sleep(0.01)


async def _import_driver() -> Any:
    # On the worker's event loop, which unpickles tasks: imports by two threads can deadlock.
    from dgd.jobs.driver import Driver

    return Driver


def _is_over(folder: Folder, attempt: Attempt) -> bool:
    failed = folder.reported(attempt)[0].state == "failed"
    return failed or folder.cancelled(attempt) or folder.model.exists()


def _require_harmless(folder: Folder, attempt: Attempt) -> None:
    """Raise if the job seems to be what kills its workers."""
    deaths = Counter(status.state for status in folder.unsaved_before(attempt))
    if deaths["running"] >= _MOST_WHILE_RUNNING or deaths["pending"] >= _MOST_WHILE_STARTING:
        raise MemoryError(
            f"The job's worker died {deaths.total()} times before it could save. It may be out of "
            "memory: give the workers more, or submit with a smaller dgd.memory."
        )

"""The check that a cluster can run a job."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from dgd import __version__, config
from dgd.data.recipes import Recipe
from dgd.engine.reach import out_of_reach
from dgd.errors import ClusterError, listing
from dgd.jobs.access import Access
from dgd.rows.views import parts_of
from dgd.storage.location import Location

_WORKER_PATIENCE = 60


@contextmanager
def checked_cluster(client: Any, access: Access, recipe: Recipe) -> Iterator[Any]:
    """Yield a client whose cluster can run the job, and keep a worker there meanwhile.

    Args:
        client: A client, a scheduler's address, or None for the current client.
    """
    with _connected(client) as connected:
        # An adaptive cluster grows only for a waiting task, and keeps a worker that holds a result.
        demand = connected.submit(bytes, 1, pure=False)
        try:
            _check_cluster(connected, access, recipe)
            with config.override(client=connected):
                yield connected
        finally:
            demand.release()


def _connected(client: Any) -> AbstractContextManager[Any]:
    from distributed import Client, get_client

    if isinstance(client, str):
        return Client(client, set_as_default=False)
    try:
        return nullcontext(get_client() if client is None else client)
    except ValueError:
        raise ValueError(
            "A job needs a cluster. Pass client=distributed.Client(address), and start one with "
            "`dgd cluster up` if you have none."
        ) from None


def _check_cluster(client: Any, access: Access, recipe: Recipe) -> None:
    """Raise unless each process has this dgd, and each worker reaches the data and the folder."""
    try:
        client.wait_for_workers(1, timeout=_WORKER_PATIENCE)
    except TimeoutError:
        raise ClusterError(
            f"No worker joined the scheduler in {_WORKER_PATIENCE} s. Start one, and try again."
        ) from None

    def wrong_version() -> str | None:  # nested, so that it is sent whole and needs no dgd
        try:
            found = __import__("dgd").__version__
        except ImportError:
            return "no dgd is installed"
        return None if found == wanted else f"dgd is {found}, not {wanted}"

    wanted = __version__
    faults = {"the scheduler": client.run_on_scheduler(wrong_version)}
    _require_none(faults | client.run(wrong_version, on_error="ignore"), f"Install dgd {wanted}.")

    remedy = "Use a shared file system or object storage that all workers can reach."
    if "files" in recipe:
        base = parts_of(access.data(recipe).unread)[0]
        if fault := out_of_reach(client, base.locations(), base.versions()):
            raise ClusterError(f"The job was not started: {fault}. {remedy}")

    location = access.folder.location
    existed, probe = location.exists(), location.write_probe()
    try:
        faults = client.run(_out_of_reach, access, recipe, probe, on_error="ignore")
    finally:
        probe.remove()
        if location.is_local and not existed:
            with suppress(OSError):
                location.fs.rmdir(location.path)
    _require_none(faults, remedy)


async def _out_of_reach(access: Access, recipe: Recipe, probe: Location) -> str | None:
    """Return what this worker cannot reach, if anything."""

    def look() -> str | None:
        place = "the data"
        try:
            access.data(recipe)
            place = f"the job folder {access.url}"
            if not probe.exists():
                return f"{place} is not the folder that the submitter sees"
            access.folder.location.write_probe().remove()
        except Exception as error:
            return access.without_secrets(f"{place} cannot be reached ({error})")
        return None

    return await asyncio.to_thread(look)  # the worker's event loop must stay free


def _require_none(faults: Mapping[str, str | None], remedy: str) -> None:
    places = defaultdict(list)
    for process, fault in faults.items():
        if fault:
            places[fault].append(process)
    if places:
        found = "; ".join(f"on {listing(where)}, {fault}" for fault, where in places.items())
        raise ClusterError(f"The job was not started: {found}. {remedy}")

"""Before a job starts: can every worker run it?"""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dgd import __version__
from dgd.errors import ClusterError, listing
from dgd.jobs.credentials import Access
from dgd.storage.location import Location

_WORKER_PATIENCE = 60


def check_cluster(client: Any, access: Access, description: Mapping[str, Any]) -> None:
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

    location = access.folder.location
    existed, probe = location.exists(), location / f".probe-{secrets.token_hex(8)}"
    probe.write_bytes(b"", durable=False)
    try:
        faults = client.run(_out_of_reach, access, description, probe, on_error="ignore")
    finally:
        probe.remove()
        if location.is_local and not existed:
            with suppress(OSError):
                location.fs.rmdir(location.path)
    _require_none(faults, "Use a shared file system or object storage that all workers can reach.")


async def _out_of_reach(
    access: Access, description: Mapping[str, Any], probe: Location
) -> str | None:
    def look() -> str | None:
        place = "the data"
        try:
            access.data(description)
            place = f"the job folder {access.url}"
            if not probe.exists():
                return f"{place} is not the folder that the submitter sees"
            own = access.folder.location / f".probe-{secrets.token_hex(8)}"
            own.write_bytes(b"", durable=False)
            own.remove()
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

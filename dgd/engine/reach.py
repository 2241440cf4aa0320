"""Find out whether a cluster's workers see the same files as this process."""

import asyncio
import warnings
from collections.abc import Sequence
from typing import Any

from dgd.engine.executors import current_client
from dgd.storage.location import Location
from dgd.storage.staging import Staging
from dgd.storage.versions import Version, version_of

Expected = Sequence[tuple[Location, Version | None]]


def out_of_reach(
    client: Any, locations: Sequence[Location], versions: Sequence[Version | None]
) -> str | None:
    """Describe a file that some worker cannot reach, or sees with another size or time."""
    pairs = list(zip(locations, versions, strict=True))
    # Whoever sees one object of a store sees the others, whereas disks may hold different files.
    one_of_each = {id(pair[0].fs): pair for pair in reversed(pairs) if not pair[0].is_local}
    expected = [*(pair for pair in pairs if pair[0].is_local), *one_of_each.values()]
    faults = client.run(_in_a_thread, expected, on_error="ignore")
    if not faults:  # a task makes an adaptive cluster grow
        faults = {"a worker": client.submit(_fault, expected, pure=False).result()}
    return next((f"{worker} {fault}" for worker, fault in sorted(faults.items()) if fault), None)


def must_write_here(location: Location, staging: Staging | None) -> bool:
    """Tell whether tasks elsewhere would write to another place. If so, a warning says why."""
    if staging is None or (client := current_client()) is None:
        return location.in_process
    if fault := out_of_reach(client, [staging.lock], [version_of(staging.lock)]):
        warnings.warn(
            f"{location} is written by this process, not by the cluster: {fault}. Write to "
            "storage that all workers share.",
            stacklevel=2,
        )
    return bool(fault)


async def _in_a_thread(expected: Expected) -> str | None:
    return await asyncio.to_thread(_fault, expected)  # the worker's event loop must stay free


def _fault(expected: Expected) -> str | None:
    for location, version in expected:
        name = location.shown
        try:
            found = version_of(location)
        except Exception as error:  # each protocol has errors of its own
            return f"cannot reach {name} ({type(error).__name__})"
        if found is None:
            return f"does not find {name}"
        if version and found.portable != version.portable:
            return f"sees {name} with another size or time"
    return None

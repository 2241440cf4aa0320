"""The way to a job's folder and data, and the check that every worker has it."""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from dgd import __version__, config
from dgd.data.dataset import Dataset
from dgd.data.recipes import Recipe, follow
from dgd.engine.reach import out_of_reach
from dgd.errors import ClusterError, listing
from dgd.jobs.folder import Folder
from dgd.rows.views import parts_of
from dgd.storage.location import Location, StorageOptions

_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|connection", re.IGNORECASE)
_STORAGE_VARIABLES = "AWS_", "AZURE_", "FSSPEC_"
_SECRET_IN_URL = re.compile(
    r"(://[^/:@\s]*:(?=[^/@\s]+@)|[?&][\w-]*(?:sig|signature|token|credential|keyid)=)[^&@\s'\"]+",
    re.IGNORECASE,
)
_WORKER_PATIENCE = 60


@dataclass(frozen=True)
class Access:
    """A job's URL and credentials. It travels with the tasks, and is never written down."""

    url: str
    folder_options: StorageOptions = field(repr=False)
    data_options: StorageOptions = field(repr=False)

    @property
    def folder(self) -> Folder:
        return Folder(Location.of(self.url, self.folder_options))

    def data(self, recipe: Recipe) -> Dataset:
        return follow(recipe, self.data_options)

    def without_secrets(self, text: str) -> str:
        """Mask the credentials in `text`: storage libraries sometimes quote one in an error."""
        variables = {k: v for k, v in os.environ.items() if k.startswith(_STORAGE_VARIABLES)}
        options = {"folder": self.folder_options, "data": self.data_options, **variables}
        for secret in sorted(_credentials(options), key=len, reverse=True):  # one may hold another
            text = text.replace(secret, "***")
        return _SECRET_IN_URL.sub(r"\1***", text)


def require_no_credentials(recipe: Recipe) -> None:
    """Raise if a URL in `recipe`, which will be written down, may hold a credential."""
    paths = [recipe.get("open", {}).get("path"), *recipe.get("arrays", {}).get("paths", ())]
    paths += (entry["path"] for entry in recipe.get("files", {}).get("list", ()))
    for parts in (urlsplit(path) for path in paths if path and "://" in path):
        if parts.password or parts.query:
            raise ValueError(
                "The data's URL has a password or a query, and a job folder must not hold "
                "credentials. Pass them as storage_options."
            )


def _credentials(value: Any, sensitive: bool = False) -> Iterator[str]:
    """Yield the strings in nested options whose names suggest a secret."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _credentials(item, sensitive or bool(_SECRET_NAME.search(str(name))))
    elif sensitive and isinstance(value, str) and len(value) > 3:
        yield value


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

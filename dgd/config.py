"""The settings under `dgd.` in dask's configuration, and their defaults."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path, PurePosixPath
from types import MappingProxyType
from typing import Any

import dask
import psutil
from dask.utils import parse_bytes

from dgd.errors import unknown_name

_SETTINGS = "dgd.memory", "dgd.cache", "dgd.progress"
_CONTAINER_LIMITS = "sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes"
_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}  # by file system
_overrides: ContextVar[Mapping[str, Any]] = ContextVar("dgd_settings", default=MappingProxyType({}))


@contextmanager
def override(**values: Any) -> Iterator[None]:
    """Replace settings for this thread alone: dask's are global, and jobs share a process."""
    token = _overrides.set({**_overrides.get(), **values})
    try:
        yield
    finally:
        _overrides.reset(token)


def portable() -> dict[str, Any]:
    """Return the settings that a job takes from its submitter."""
    return {"memory": None if _get("memory") is None else memory(), "cache": cache_enabled()}


def client() -> Any:
    """Return the client that takes the place of dask's current one, if there is one."""
    return _overrides.get().get("client")


def _get(name: str) -> Any:
    given = dask.config.get("dgd", None) or {}
    if not isinstance(given, Mapping):
        raise ValueError(f"dgd must hold settings such as dgd.memory, not {given!r}.")
    for key in given:
        if f"dgd.{key}" not in _SETTINGS:
            raise ValueError(*unknown_name(f"dgd.{key}", _SETTINGS, "dgd's settings").args)
    value = _overrides.get().get(name)
    return given.get(name) if value is None else value


@cache
def machine_memory(root: Path = Path("/")) -> int:
    """Return the bytes of memory that this machine, container or batch job has."""
    limit = psutil.virtual_memory().total
    for path in *(root / path for path in _CONTAINER_LIMITS), *_cgroup_limit_files(root):
        with suppress(OSError, ValueError):  # absent, or "max"
            limit = min(limit, int(path.read_text()))
    return limit


def _cgroup_limit_files(root: Path) -> Iterator[Path]:
    """Yield the files that limit the memory of this process's cgroup and of its ancestors."""
    try:
        groups, mounts = (
            (root / "proc/self" / name).read_text(errors="replace").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return
    own = {}
    for _, controllers, path in (line.split(":", 2) for line in groups):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for fields in map(str.split, mounts):
        top, mount_point, kind = fields[3], fields[4], fields[fields.index("-") + 1]
        # A container mounts only its own part of the hierarchy, from `top` down.
        if kind in own and own[kind].is_relative_to(top):
            group = own[kind].relative_to(top)
            for each in group, *group.parents:
                yield root / mount_point.lstrip("/") / each / _LIMIT_FILES[kind]


def memory(worker_limit: int | None = None) -> int:
    """Return the working memory per process, in bytes: by default a quarter of what there is."""
    setting = _get("memory")
    if setting is None:
        return min(machine_memory(), worker_limit or sys.maxsize) // 4
    with suppress(ValueError, TypeError, AttributeError):
        if (size := parse_bytes(setting)) > 0:
            return size
    raise ValueError(f"dgd.memory must be a size such as '512MB', not {setting!r}.")


def cache_enabled() -> bool:
    return _switch("cache", True)


def progress_enabled() -> bool:
    """Return whether to show progress: by default, in a terminal or a notebook."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return _switch("progress", watched)


def _switch(key: str, default: bool) -> bool:
    setting = _get(key)
    word = str(setting).lower()
    if word in ("none", "auto"):
        return default
    if word not in ("true", "on", "1", "false", "off", "0"):
        raise ValueError(f"dgd.{key} must be True or False, not {setting!r}.")
    return word in ("true", "on", "1")

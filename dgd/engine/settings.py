"""The settings under `dgd.` in dask's configuration, and their defaults."""

import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import dask
import psutil
from dask.utils import parse_bytes

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@cache
def machine_memory() -> int:
    limit = psutil.virtual_memory().total
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limit = min(limit, int(Path(path).read_text()))
    return limit


def memory(worker_limit: int | None = None) -> int:
    """Working memory per process, in bytes: by default a quarter of what there is."""
    setting = dask.config.get("dgd.memory", None)
    if setting is None:
        return min(machine_memory(), worker_limit or sys.maxsize) // 4
    with suppress(ValueError, TypeError, AttributeError):
        if (size := parse_bytes(setting)) > 0:
            return size
    raise ValueError(f"dgd.memory must be a size such as '512MB', not {setting!r}.")


def cache_enabled() -> bool:
    return _switch("dgd.cache", True)


def progress_enabled() -> bool:
    """By default, wherever a person is watching: in a terminal or a notebook."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return _switch("dgd.progress", watched)


def _switch(key: str, default: bool) -> bool:
    setting = dask.config.get(key, None)
    word = str(setting).lower()
    if word in ("none", "auto"):
        return default
    if word not in ("true", "on", "1", "false", "off", "0"):
        raise ValueError(f"{key} must be True or False, not {setting!r}.")
    return word in ("true", "on", "1")

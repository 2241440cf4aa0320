"""Settings of the whole process that passes depend on: Ctrl-C, the allocator and BLAS threads."""

import ctypes
import platform
import signal
import sys
import threading
from functools import cache
from typing import Any

is_command = False  # the process is the `dgd` command, so no user's code runs in it

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def let_ctrl_c_end_waits() -> None:
    """Let SIGINT interrupt system calls, as Python does unless polars is imported."""
    if hasattr(signal, "siginterrupt"):
        signal.siginterrupt(signal.SIGINT, True)


@cache
def reuse_freed_tiles() -> None:
    """Have glibc keep up to 20 MB of freed memory per thread.

    Otherwise it returns each tile to the system and faults the next one in, page by page. On
    dask's workers, which trim at 64 kB, that makes a pass five times slower.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 9 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 20 * 2**20)


class _BlasLimit:
    """Keeps BLAS to one thread while any fit runs: tasks fill the cores, and sums stay ordered."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before: dict[str, tuple[Any, int]] = {}  # by each library's file

    def __enter__(self) -> None:
        libraries = _blas_libraries(with_scipy="scipy.linalg" in sys.modules)
        with self._lock:
            for library in libraries:
                if library.filepath not in self._before:
                    self._before[library.filepath] = library, (n := library.get_num_threads())
                    if n != 1:
                        library.set_num_threads(1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._before and not self._users:
                library, threads = self._before.popitem()[1]
                if threads != 1:
                    library.set_num_threads(threads)


@cache
def _blas_libraries(with_scipy: bool) -> list[Any]:
    """Return those that are loaded. scipy has its own, which only the solvers import."""
    if with_scipy:
        import scipy.linalg  # noqa: F401  waits, if another thread is still importing it
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


one_blas_thread = _BlasLimit()

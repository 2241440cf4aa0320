"""Settings of the whole process that passes depend on: Ctrl-C, the allocator and BLAS threads."""

import ctypes
import platform
import signal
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
        self._before: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                counts = [(library, library.get_num_threads()) for library in _blas_libraries()]
                self._before = [(library, n) for library, n in counts if n != 1]
                for library, _ in self._before:
                    library.set_num_threads(1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for library, threads in self._before:
                    library.set_num_threads(threads)


@cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  it loads a BLAS of its own
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


one_blas_thread = _BlasLimit()

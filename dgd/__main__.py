"""The `dgd` command as a process of its own."""

import atexit
import gc
import sys

from dgd import process
from dgd.cli import main


def run() -> None:
    process.is_command = True
    # Imports make objects that never die. Searching them for garbage is a fifth of a short run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    sys.exit(main())


if __name__ == "__main__":
    run()

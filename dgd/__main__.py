"""The `dgd` command as a process of its own."""

import atexit
import gc
import sys

from dgd.cli import main


def run() -> None:
    # Imports make objects that never die. Searching them for garbage is a fifth of a short run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    sys.exit(main())


if __name__ == "__main__":
    run()

"""The `dgd` command: arguments in, text out. Heavy imports wait until a command runs."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

import dgd
from dgd.cli import data, demo, export, info, jobs, models
from dgd.cli.options import show

_EXPECTED = ValueError, OSError, ImportError, MemoryError, RuntimeError, dgd.DivergenceError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. An expected error becomes one message."""
    parser = argparse.ArgumentParser(prog="dgd", description=dgd.__doc__)
    parser.add_argument("--version", action="version", version=f"dgd {dgd.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in demo, data, info, models, export, jobs:
        module.register(commands)
    args = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a letter gets its code
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"dgd: {message}", file=sys.stderr)
            return args.run(args) or 0
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1
    except _EXPECTED as error:
        show(f"dgd: error: {error}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dgd: interrupted", file=sys.stderr)
        return 130

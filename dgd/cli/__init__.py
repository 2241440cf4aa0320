"""The `dgd` command: arguments in, text out. Heavy imports wait until a command runs."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

import dgd
from dgd.cli import cluster, demo, fit, generate, info, ingest, jobs, predict
from dgd.cli.text import printable

_COMMANDS = demo, generate, ingest, fit, predict, info, jobs, cluster


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dgd", description=dgd.__doc__)
    parser.add_argument("--version", action="version", version=f"dgd {dgd.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        module.register(commands)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a letter gets its code
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"dgd: {message}", file=sys.stderr)
            return options.run(options) or 0
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1
    except (
        ValueError,
        OSError,
        ImportError,
        MemoryError,
        RuntimeError,
        dgd.DivergenceError,
    ) as error:
        print(printable(f"dgd: error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dgd: interrupted", file=sys.stderr)
        return 130

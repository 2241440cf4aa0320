"""`dgd submit`, `status`, `logs`, `wait`, `cancel`, `resume`, `jobs` and `cluster up`."""

import dataclasses
import shutil
import signal
import sys
import time
from argparse import Namespace
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import dgd
from dgd import process
from dgd.cli import options
from dgd.cli.options import add, command, flag, say, show, show_json
from dgd.display import printable

_LOG_SECONDS = 10


def register(commands: Any) -> None:
    parser = command(commands, submit)
    add(parser, "data DATA", f"{options.DATA}, which the workers can reach", nargs="+")
    add(parser, "--job DIR", "a new folder for the job", required=True)
    options.add_scheduler(parser, required=True)
    options.add_data(parser)
    options.add_model(parser)
    add(parser, "--groups COL", "keep each of its values in one fold")

    parsers = {run: command(commands, run) for run in (status, logs, wait, cancel, resume)}
    for parser in parsers.values():
        add(parser, "job DIR", "the job's folder")
    flag(parsers[status], "--json", "print one JSON object")
    add(parsers[wait], "--out MODEL", "save the model to this .npz file")
    add(parsers[wait], "--timeout SECONDS", type=float)
    options.add_scheduler(parsers[resume], required=True)
    add(command(commands, jobs), "parent PARENT_DIR")

    cluster = commands.add_parser("cluster", help="Run a dask cluster on this machine.")
    parser = command(cluster.add_subparsers(metavar="up", required=True), up)
    add(parser, "--workers N", type=int, default=2)
    add(parser, "--threads N", "per worker", type=options.count)
    add(parser, "--host", "any other address needs TLS", default="127.0.0.1")
    add(parser, "--port", "0 picks a free one", type=int, default=8786)
    add(parser, "--dashboard-port PORT", type=int, default=8787)


def submit(args: Namespace) -> None:
    """Start a fit on a cluster, and return while it runs."""
    options.keep_groups(args)
    with options.configured(args):
        model, start = options.make_model(args), options.load_start(args)
        train, _ = options.open_split(args)
        print(dgd.submit(model, train, args.job, coef_init=start, groups=args.groups).path)


def status(args: Namespace) -> None:
    """Show a job's state, progress and error."""
    now = dgd.Job(args.job).status()
    if args.json:
        show_json(dataclasses.asdict(now))
    else:
        show(now)


def logs(args: Namespace) -> None:
    """Show each attempt's events and tracebacks."""
    show(dgd.Job(args.job).logs())


def wait(args: Namespace) -> int:
    """Follow a job until it ends. Exits with 0 only if it is done."""
    options.require_writable(args.out)
    job, live, next_log = dgd.Job(args.job), sys.stderr.isatty(), 0.0
    for now in job.watch(args.timeout):
        if live:
            width = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be erased
            line = printable(str(now))[:width] if now.active else ""
            print(f"\r\x1b[K{line}", end="", file=sys.stderr)
        elif now.active and time.monotonic() > next_log:
            say(now)
            next_log = time.monotonic() + _LOG_SECONDS
    if now.state != "done" or not now.converged:
        say(f"dgd: the job is {now}")
    if now.state != "done":
        return 1
    model = job.result()
    if args.out:
        model.save(args.out)
    print(model)
    return 0


def cancel(args: Namespace) -> None:
    """Stop a job. It can be resumed."""
    job = dgd.Job(args.job)
    job.cancel()
    show(job.status())


def resume(args: Namespace) -> None:
    """Go on with a job from its last checkpoint."""
    job = dgd.Job(args.job)
    with options.configured(args):
        show(job.resume().status())


def jobs(args: Namespace) -> None:
    """List the jobs in a folder."""
    for job in dgd.Job.list(args.parent):
        show(f"{job.path}  {job.status()}")


def up(args: Namespace) -> None:
    """Start a scheduler and workers, print the address, and run until stopped."""
    process.is_command = False  # a scheduler unpickles its clients' estimators
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cluster = dgd.local_cluster(
        args.workers,
        threads_per_worker=args.threads,
        host=args.host,
        port=args.port,
        dashboard_port=args.dashboard_port,
    )
    with cluster, suppress(KeyboardInterrupt):
        print(cluster.scheduler_address, flush=True)
        port = cluster.scheduler.http_server.port
        if find_spec("bokeh"):
            say(f"The dashboard is at http://127.0.0.1:{port}. Ctrl-C stops all.")
        else:
            say("Ctrl-C stops all. For a dashboard, install dgd[cluster].")
        while True:
            time.sleep(3600)

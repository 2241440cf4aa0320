"""`dgd submit`, `status`, `wait`, `cancel`, `resume` and `jobs`."""

import dataclasses
import json
import sys
import time
from typing import Any

import dgd
from dgd.cli import options as shared
from dgd.cli.text import printable

_LOG_SECONDS = 10


def register(commands: Any) -> None:
    parser = shared.command(commands, "submit", submit)
    parser.add_argument("data", metavar="DATA", help="a zarr group that the workers can reach")
    parser.add_argument("--job", metavar="DIR", required=True, help="a new folder for the job")
    shared.add_scheduler(parser, required=True)
    shared.add_data(parser)
    shared.add_model(parser)
    parsers = {
        run: shared.command(commands, run.__name__, run) for run in (status, wait, cancel, resume)
    }
    for parser in parsers.values():
        parser.add_argument("job", metavar="DIR", help="the job's folder")
    parsers[status].add_argument("--json", action="store_true", help="print one JSON object")
    parsers[wait].add_argument("--out", metavar="MODEL", help="save the model to this .npz file")
    parsers[wait].add_argument("--timeout", metavar="SECONDS", type=float)
    shared.add_scheduler(parsers[resume], required=True)
    shared.command(commands, "jobs", jobs).add_argument("parent", metavar="PARENT_DIR")


def submit(options: shared.Options) -> None:
    """Start a fit on a cluster, and return while it runs."""
    with shared.configured(options):
        model = shared.make_model(options)
        train, _ = shared.split(shared.open_data(options), options)
        print(dgd.submit(model, train, options.job).path)


def status(options: shared.Options) -> None:
    """Show a job's state, progress and error."""
    now = dgd.Job(options.job).status()
    print(json.dumps(dataclasses.asdict(now)) if options.json else printable(str(now)))


def wait(options: shared.Options) -> int:
    """Follow a job until it ends. Exits with 0 only if it is done."""
    job, live, next_log = dgd.Job(options.job), sys.stderr.isatty(), 0.0
    for now in job.watch(options.timeout):
        if live:
            print("\r\x1b[K" + printable(str(now))[:200] * now.active, end="", file=sys.stderr)
        elif now.active and time.monotonic() > next_log:
            print(printable(str(now)), file=sys.stderr)
            next_log = time.monotonic() + _LOG_SECONDS
    if now.state != "done":
        print(f"dgd: the job is {printable(str(now))}", file=sys.stderr)
        return 1
    model = job.result()
    if options.out:
        model.save(options.out)
    print(model)
    return 0


def cancel(options: shared.Options) -> None:
    """Stop a job. It can be resumed."""
    dgd.Job(options.job).cancel()
    print(dgd.Job(options.job).status())


def resume(options: shared.Options) -> None:
    """Go on with a job from its last checkpoint."""
    job = dgd.Job(options.job)
    with shared.connected(options.scheduler):
        print(job.resume().status())


def jobs(options: shared.Options) -> None:
    """List the jobs in a folder."""
    for job in dgd.Job.list(options.parent):
        print(f"{printable(job.path)}  {printable(str(job.status()))}")

"""`dgd cluster up`."""

import signal
import sys
import time
from contextlib import suppress
from typing import Any

import dgd
from dgd.cli import options as shared


def register(commands: Any) -> None:
    actions = commands.add_parser("cluster", help="Run a dask cluster on this machine.")
    parser = shared.command(actions.add_subparsers(metavar="up", required=True), "up", up)
    parser.add_argument("--workers", metavar="N", type=int, default=2)
    parser.add_argument("--threads", metavar="N", type=shared.count, help="per worker")
    parser.add_argument("--host", default="127.0.0.1", help="any other address needs TLS")
    parser.add_argument("--port", type=int, default=8786, help="0 picks a free one")
    parser.add_argument("--dashboard-port", metavar="PORT", type=int, default=8787)


def up(options: shared.Options) -> None:
    """Start a scheduler and workers, print the address, and run until stopped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cluster = dgd.local_cluster(
        options.workers,
        threads_per_worker=options.threads,
        host=options.host,
        port=options.port,
        dashboard_port=options.dashboard_port,
    )
    with cluster, suppress(KeyboardInterrupt):
        print(cluster.scheduler_address, flush=True)
        port = cluster.scheduler.http_server.port
        print(f"The dashboard is at http://127.0.0.1:{port}. Ctrl-C stops all.", file=sys.stderr)
        while True:
            time.sleep(3600)

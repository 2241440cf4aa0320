"""`dgd generate`."""

from typing import Any

import dgd
from dgd.cli import options as shared


def register(commands: Any) -> None:
    parser = shared.command(commands, "generate", run)
    parser.add_argument("out", metavar="OUT.zarr")
    parser.add_argument("--rows", metavar="N", type=shared.count, required=True)
    parser.add_argument("--features", metavar="P", type=shared.count, required=True)
    parser.add_argument("--kind", choices=("uniform", "normal", "correlated"), default="uniform")
    parser.add_argument("--noise", metavar="SD", type=float, default=0.1)
    parser.add_argument("--seed", metavar="N", type=int)
    parser.add_argument("--chunk-rows", metavar="N", type=shared.count)
    parser.add_argument("--compress", action="store_true", help="store the chunks with zstd")


def run(options: shared.Options) -> None:
    """Write a synthetic regression dataset."""
    data = dgd.make_regression(
        options.rows,
        options.features,
        noise=options.noise,
        features=options.kind,
        random_state=options.seed,
    )
    print(data.to_zarr(options.out, chunk_rows=options.chunk_rows, compress=options.compress))

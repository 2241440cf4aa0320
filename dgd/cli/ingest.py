"""`dgd ingest`."""

from contextlib import suppress
from typing import Any

import dgd
from dgd.cli import options as shared


def register(commands: Any) -> None:
    parser = shared.command(commands, "ingest", run)
    parser.add_argument("data", metavar="FILE", nargs="+", help=shared.DATA)
    parser.add_argument("out", metavar="OUT.zarr")
    shared.add_data(parser)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--append", action="store_true", help="add the rows to the store")
    mode.add_argument("--replace", action="store_true", help="replace the store")
    parser.add_argument("--chunk-rows", metavar="N", type=shared.count)
    parser.add_argument("--compress", action="store_true", help="store the chunks with zstd")


def run(options: shared.Options) -> None:
    """Write files as a zarr store, which is quick to fit again and which workers can read."""
    store = None
    if options.append:
        with suppress(FileNotFoundError):
            store = dgd.open_dataset(options.out)
    data = shared.open_data(options, like=store)
    mode: Any = "a" if options.append else "w" if options.replace else "w-"
    try:
        written = data.to_zarr(
            options.out, chunk_rows=options.chunk_rows, compress=options.compress, mode=mode
        )
    except FileExistsError as error:
        message = str(error).replace("mode='w'", "--replace").replace("mode='a'", "--append")
        raise FileExistsError(message) from None
    shared.say_dropped(data)
    print(written)

"""`dgd generate` and `ingest`."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

import dgd
from dgd.cli import options
from dgd.cli.options import add, command, count, flag


def register(commands: Any) -> None:
    parser = command(commands, generate)
    add(parser, "--rows N", type=count, required=True)
    add(parser, "--features P", type=count, required=True)
    add(parser, "--kind", choices=("uniform", "normal", "correlated"), default="uniform")
    add(parser, "--noise SD", type=float, default=0.1)
    add(parser, "--seed N", type=int)
    _add_store(parser)

    parser = command(commands, ingest)
    add(parser, "data FILE", options.DATA, nargs="+")
    options.add_data(parser)
    mode = parser.add_mutually_exclusive_group()
    flag(mode, "--append", "add the rows to the store")
    flag(mode, "--replace", "replace the store")
    _add_store(parser)


def _add_store(parser: ArgumentParser) -> None:
    add(parser, "out OUT.zarr")
    add(parser, "--chunk-rows N", type=count)
    flag(parser, "--compress", "store the chunks with zstd")


def generate(args: Namespace) -> None:
    """Write a synthetic regression dataset."""
    data = dgd.make_regression(
        args.rows, args.features, noise=args.noise, features=args.kind, random_state=args.seed
    )
    print(data.to_zarr(args.out, chunk_rows=args.chunk_rows, compress=args.compress))


def ingest(args: Namespace) -> None:
    """Write files as a zarr store, which is quick to fit again and which workers can read."""
    store = None
    if args.append:
        with suppress(FileNotFoundError):
            store = dgd.open_dataset(args.out)
    data = options.open_data(args, like=store)
    mode: Any = "a" if args.append else "w" if args.replace else "w-"
    try:
        written = data.to_zarr(
            args.out, chunk_rows=args.chunk_rows, compress=args.compress, mode=mode
        )
    except FileExistsError as error:
        message = str(error).replace("mode='w'", "--replace").replace("mode='a'", "--append")
        raise FileExistsError(message) from None
    options.say_dropped(data)
    print(written)

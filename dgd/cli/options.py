"""Arguments that several commands take, and what they stand for."""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import dgd

Options = argparse.Namespace
MODELS = {"linear": "LinearRegression"}


def command(commands: Any, name: str, run: Callable[[Options], Any]) -> argparse.ArgumentParser:
    """Add a command, described by the docstring of the function that runs it."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def count(text: str) -> int:
    """A positive whole number, which may be written 1_000_000 or 1e6."""
    value = float(text)
    if not (value >= 1 and value.is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(value)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    words = {"true": True, "false": False, "none": None}
    for parse in (json.loads, float):
        try:
            return name, parse(value)
        except ValueError:
            continue
    return name, words.get(value.lower(), value)


def add_data(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    group.add_argument("--target", metavar="COL", help="what to predict (default: y)")
    group.add_argument("--features", metavar="A,B", type=names, help="what to predict from")
    group.add_argument("--weight", metavar="COL", help="row weights")
    group.add_argument("--dropna", action="store_true", help="leave out rows with missing values")
    group.add_argument(
        "--missing-chunks",
        choices=("error", "fill"),
        default="error",
        help="fill reads an absent zarr chunk as the fill value",
    )


def open_data(options: Options) -> "dgd.Dataset":
    data = dgd.open_dataset(
        options.data,
        target=options.target,
        features=options.features,
        weight=options.weight,
        missing_chunks=options.missing_chunks,
    )
    return data.dropna() if options.dropna else data


def add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", choices=MODELS, default="linear")
    group.add_argument("--solver", default="auto", help="auto, normal, gd, minibatch or sgd")
    group.add_argument(
        "--set",
        metavar="NAME=VALUE",
        type=setting,
        action="append",
        default=[],
        help="any parameter of the model, such as learning_rate=0.1",
    )
    group.add_argument("--test-size", metavar="F", type=float, help="the share of rows to hold out")
    group.add_argument("--seed", metavar="N", type=int, help="for the split and the row order")
    group.add_argument("--memory", metavar="SIZE", help="working memory per process, such as 2GB")


def make_model(options: Options) -> Any:
    model = getattr(dgd, MODELS[options.model])(solver=options.solver, random_state=options.seed)
    return model.set_params(**dict(options.set))


def split(data: "dgd.Dataset", options: Options) -> "tuple[dgd.Dataset, dgd.Dataset | None]":
    if options.test_size is None:
        return data, None
    return data.split(options.test_size, random_state=options.seed)


def add_scheduler(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", required=required, help="a dask scheduler to run on"
    )


def connected(address: str | None) -> AbstractContextManager[Any]:
    """TLS files come from dask's configuration."""
    if address is None:
        return nullcontext()
    from distributed import Client

    return Client(address, timeout=10)


@contextmanager
def configured(options: Options) -> Iterator[None]:
    import dask

    memory = {"dgd.memory": options.memory} if options.memory else {}
    with dask.config.set(memory), connected(options.scheduler):
        yield

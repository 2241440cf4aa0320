"""Arguments that several commands take, and what they stand for."""

import argparse
import csv
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import dgd

Options = argparse.Namespace
MODELS = {
    "linear": "LinearRegression",
    "ridge": "Ridge",
    "lasso": "Lasso",
    "elastic-net": "ElasticNet",
    "ridge-cv": "RidgeCV",
    "lasso-cv": "LassoCV",
    "elastic-net-cv": "ElasticNetCV",
    "logistic": "LogisticRegression",
    "poisson": "PoissonRegressor",
}
DATA = "a zarr group; or CSV, Parquet or svmlight: a file, a folder or a quoted glob"
_TEXT_OPTIONS = "delimiter", "decimal", "thousands", "encoding", "date_format"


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
    """Separated by commas. A name that holds a comma goes in double quotes."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]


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


def read_option(text: str) -> tuple[str, Any]:
    name, value = setting(text)
    given = text.partition("=")[2]
    if name == "na_values" and not isinstance(value, list):
        return name, names(given)
    return name, given if name in _TEXT_OPTIONS else value


def add_data(parser: argparse.ArgumentParser, for_model: bool = False) -> None:
    """`for_model` leaves out what a fitted model knows already."""
    group = parser.add_argument_group("data")
    group.add_argument("--target", metavar="COL", help="what to predict")
    if not for_model:
        group.add_argument(
            "--features", metavar="A,B", type=names, help="default: all other columns"
        )
        group.add_argument("--categorical", metavar="A,B", type=names, help="columns of labels")
    group.add_argument("--weight", metavar="COL", help="row weights")
    group.add_argument(
        "--keep", metavar="A,B", type=names, help="columns to carry along, such as ids"
    )
    group.add_argument("--dropna", action="store_true", help="leave out rows with missing values")
    group.add_argument(
        "--where", metavar="EXPR", help="use only such rows, as in \"town == 'Oslo'\""
    )
    group.add_argument(
        "--read",
        metavar="NAME=VALUE",
        type=read_option,
        action="append",
        default=[],
        help="a read option: delimiter, decimal, thousands, header, skip, total_row, encoding, "
        "na_values, match_case or date_format",
    )
    group.add_argument(
        "--missing-chunks",
        choices=("error", "fill"),
        default="error",
        help="fill reads an absent zarr chunk as the fill value",
    )
    parser.set_defaults(features=None, categorical=None)


def open_data(options: Options, like: Any = None) -> "dgd.Dataset":
    data = dgd.open_dataset(
        options.data,
        target=options.target,
        features=options.features,
        categorical=options.categorical,
        weight=options.weight,
        keep=options.keep,
        missing_chunks=options.missing_chunks,
        read_options=dict(options.read),
        like=like,
    )
    data = data.dropna() if options.dropna else data
    return data if options.where is None else data.where(options.where)


def say(message: object) -> None:
    """To standard error, so that standard output holds only results."""
    sys.stdout.flush()
    print(message, file=sys.stderr)


def say_dropped(data: "dgd.Dataset") -> None:
    if (gaps := data.dropped()).n_incomplete:
        say(f"dgd: {gaps}. They were dropped.")


def evaluate(model: Any, data: "dgd.Dataset", unknown: str) -> dict[str, float]:
    scores = model.evaluate(data, unknown=unknown)
    if unknown == "reference" and (unseen := model.count_unseen(data)):
        say(f"dgd: {unseen:,} scored rows have an unseen level, which counts as the reference.")
    return scores


def add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", choices=MODELS, default="linear")
    group.add_argument(
        "--solver", default="auto", help="auto, normal, gd, minibatch, sgd, newton or lbfgs"
    )
    group.add_argument(
        "--set",
        metavar="NAME=VALUE",
        type=setting,
        action="append",
        default=[],
        help="any parameter of the model, such as learning_rate=0.1",
    )
    held_out = group.add_mutually_exclusive_group()
    held_out.add_argument(
        "--test-size", metavar="F", type=float, help="the share of rows to hold out"
    )
    held_out.add_argument("--test-where", metavar="EXPR", help="the rows to hold out")
    group.add_argument("--seed", metavar="N", type=int, help="for the split and the row order")
    group.add_argument("--memory", metavar="SIZE", help="working memory per process, such as 2GB")


def make_model(options: Options) -> Any:
    model = getattr(dgd, MODELS[options.model])(solver=options.solver, random_state=options.seed)
    return model.set_params(**dict(options.set))


def split(data: "dgd.Dataset", options: Options) -> "tuple[dgd.Dataset, dgd.Dataset | None]":
    if options.test_where is not None:
        return data.split(test_where=options.test_where)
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

    memory = {"dgd.memory": options.memory} if getattr(options, "memory", None) else {}
    with dask.config.set(memory), connected(options.scheduler):
        yield


def require_distinct(output: str | None, *others: str | None) -> None:
    """Before the work, so that a slip of the hand costs neither the input nor the time."""
    paths = [Path(path).resolve() for path in (output, *others) if path and output]
    if paths and paths[0] in paths[1:]:
        raise ValueError(f"{output} is also an input or another output. Write to another path.")

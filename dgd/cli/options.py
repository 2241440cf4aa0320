"""Arguments that several commands take, what they stand for, and how commands print."""

import argparse
import csv
import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

import dgd
from dgd.display import printable
from dgd.errors import unknown_name

if TYPE_CHECKING:
    from dgd.estimators.base import LinearModel
    from dgd.rows import Schema

    Like = LinearModel | dgd.Dataset | Schema | None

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
    "gamma": "GammaRegressor",
    "tweedie": "TweedieRegressor",
    "logistic-cv": "LogisticRegressionCV",
    "tweedie-cv": "TweedieRegressorCV",
    "huber": "HuberRegressor",
    "quantile": "QuantileRegressor",
}
DATA = "a zarr group; or CSV, Parquet or svmlight: a file, a folder or a quoted glob"
_READ = (
    "a read option: delimiter, decimal, thousands, header, skip, total_row, encoding, na_values, "
    "match_case or date_format"
)
_TEXT_OPTIONS = "delimiter", "decimal", "thousands", "encoding", "date_format"
_QUOTED = r'\s*"((?:[^"]|"")*)"\s*'
_PAIR = re.compile(rf"(?:{_QUOTED}|([^,=]*))(?:=(?:{_QUOTED}|([^,]*)))?(?:,|\Z)")


def command(commands: Any, run: Callable[[Namespace], int | None]) -> argparse.ArgumentParser:
    """Add the command that `run` carries out, with that function's name and docstring."""
    parser = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add(parser: Any, usage: str, help: str | None = None, **settings: Any) -> None:
    """Add an argument to a parser or a group. `usage` is its name and placeholder: "--rows N"."""
    name, _, metavar = usage.partition(" ")
    parser.add_argument(name, metavar=metavar or None, help=help, **settings)


def flag(parser: Any, name: str, help: str) -> None:
    """Add an option that takes no value."""
    parser.add_argument(name, action="store_true", help=help)


def count(text: str) -> int:
    """Parse a positive whole number, which may be written 1_000_000 or 1e6."""
    value = float(text)
    if not (value >= 1 and value.is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(value)


def names(text: str) -> list[str]:
    """Split names at commas. A name that holds a comma goes in double quotes."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]


def pairs(text: str) -> dict[str, str | None]:
    """Parse A=X,B. A name with a comma or =, or a value with a comma, goes in double quotes."""

    def word(quoted: str | None, bare: str | None) -> str | None:
        return (bare or "").strip() or None if quoted is None else quoted.replace('""', '"')

    found = ((word(*m.group(1, 2)), word(*m.group(3, 4))) for m in _PAIR.finditer(text))
    return {name: value for name, value in found if name}


def spelt(given: Mapping[str, str | None], pairs: bool = False) -> str:
    """Return the text that `names` reads as these names, or that `pairs` reads as these pairs."""

    def word(text: str, marks: str) -> str:
        plain = text == text.strip() and not set(text) & set(marks)
        return text if plain else '"{}"'.format(text.replace('"', '""'))

    marks = ',"\r\n'
    return ",".join(
        word(name, marks + "=" * pairs) + ("" if value is None else f"={word(value, marks)}")
        for name, value in given.items()
    )


def fills(text: str) -> list[tuple[str | None, str]]:
    """Parse COL=VALUE,... or else one value for all features, whose name is None."""
    if text == "mean" or isinstance(_number_or_text(text), float):
        return [(None, text)]
    found = pairs(text)
    if not found or None in found.values():
        raise argparse.ArgumentTypeError(f"{text!r} is not mean, a number or COL=VALUE")
    return [(name, value) for name, value in found.items() if value is not None]


def setting(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE, where the value is JSON, a number or text."""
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
    """Parse NAME=VALUE, keeping as text the options that are text."""
    name, value = setting(text)
    given = text.partition("=")[2]
    if name == "na_values" and not isinstance(value, list):
        return name, names(given)
    return name, given if name in _TEXT_OPTIONS else value


def add_data(parser: argparse.ArgumentParser, for_model: bool = False) -> None:
    """Add the options of `open_data`. `for_model` leaves out those that a fitted model knows."""
    group = parser.add_argument_group("data")
    add(group, "--target COL", "what to predict")
    if not for_model:
        add(group, "--features A,B", "default: all other columns", type=names)
        add(group, "--categorical A,B", "columns of labels; A=X makes X the reference", type=pairs)
    add(group, "--weight COL", "row weights")
    add(group, "--offset COL", "is added to the linear predictor, such as a log exposure")
    add(group, "--keep A,B", "columns to carry along, such as ids", type=names)
    flag(group, "--dropna", "leave out rows with missing values")
    add(group, "--dropna-in A,B", "leave out rows with missing values in these", type=names)
    filling = "fill gaps, before --dropna: with mean or a number, or as COL=VALUE; may be repeated"
    add(group, "--fillna VALUE", filling, type=fills, action="extend", default=[])
    add(group, "--where EXPR", "use only such rows, as in \"town == 'Oslo'\"")
    flag(group, "--as-given", "the rows have been through the map or scaler that is asked for")
    add(group, "--read NAME=VALUE", _READ, type=read_option, action="append", default=[])
    absent = "fill reads an absent zarr chunk as the fill value"
    add(group, "--missing-chunks", absent, choices=("error", "fill"), default="error")
    parser.set_defaults(features=None, categorical=None)


def open_data(args: Namespace, like: "Like" = None) -> "dgd.Dataset":
    """Open the data, with its rows chosen and its gaps filled as the arguments say."""
    return _filled(_chosen(args, like), args)


def _chosen(args: Namespace, like: "Like" = None) -> "dgd.Dataset":
    data = _opened(args, like)
    data = data.dropna(args.dropna_in) if args.dropna_in else data
    data = data.dropna() if args.dropna and not args.fillna else data
    data = data if args.where is None else data.where(args.where)
    return data.as_given() if args.as_given else data


def _opened(args: Namespace, like: "Like") -> "dgd.Dataset":
    opened = partial(
        dgd.open_dataset,
        args.data,
        target=args.target,
        features=args.features,
        weight=args.weight,
        offset=args.offset,
        keep=args.keep,
        missing_chunks=args.missing_chunks,
        read_options=dict(args.read),
        like=like,
    )
    try:
        return opened(categorical=args.categorical)
    except dgd.DataError:
        if any((given := args.categorical or {}).values()):  # a=b may be a column's whole name
            with suppress(dgd.DataError):
                return opened(categorical=[f"{a}={b}" if b else a for a, b in given.items()])
        raise


def _filled(
    data: "dgd.Dataset", args: Namespace, like: "dgd.Dataset | None" = None
) -> "dgd.Dataset":
    """Apply --fillna, and then --dropna to the gaps that remain. Means are those of `like`."""
    if not args.fillna:
        return data

    from dgd.data.steps import FillMissing
    from dgd.rows.schema import plain_name

    schema, given = data.schema, dict(args.fillna)
    labelled = [*map(schema.name, schema.levels)]
    labelled += () if schema.target_levels is None else schema.target_names or ["y"]
    labelled = list(map(plain_name, labelled))
    everywhere = given.pop(None, None)
    values = {k: v if plain_name(k) in labelled else _number_or_text(v) for k, v in given.items()}
    if like is not None and like.lineage.fill_values is not None:
        data, everywhere = data.through(FillMissing(like.lineage.fill_values)), None
        values = {k: v for k, v in values.items() if v != "mean" or plain_name(k) in labelled}
    data = data.fillna(values) if values else data
    data = data if everywhere is None else data.fillna(_number_or_text(everywhere))
    return data.dropna() if args.dropna else data


def _number_or_text(text: str) -> Any:
    try:
        return float(text)
    except ValueError:
        return text


def add_model(parser: argparse.ArgumentParser) -> None:
    """Add the options of `make_model`, `load_start` and `open_split`."""
    group = parser.add_argument_group("model")
    add(group, "--formula TEXT", 'the response and the terms, such as "log(y) ~ bs(x, df=5) + a*b"')
    add(group, "--model", choices=MODELS, default="linear")
    add(group, "--by COL", "fit a linear or ridge model for each value of this column")
    add(group, "--solver", "auto, normal, gd, minibatch, sgd, newton or lbfgs", default="auto")
    parameter = "any parameter of the model, such as learning_rate=0.1"
    add(group, "--set NAME=VALUE", parameter, type=setting, action="append", default=[])
    add(group, "--coef-init MODEL", "start from this saved model, matched by term name")
    held_out = group.add_mutually_exclusive_group()
    add(held_out, "--test-size F", "the share of rows to hold out", type=float)
    add(held_out, "--test-where EXPR", "the rows to hold out")
    add(group, "--split-by COL", "with --test-size, keep each of its values on one side")
    add(group, "--seed N", "for the split and the row order", type=int)
    add(group, "--memory SIZE", "working memory per process, such as 2GB")


def make_model(args: Namespace) -> Any:
    """Return the estimator that the arguments ask for, not yet fitted."""
    given = {"formula": args.formula, "solver": args.solver, "random_state": args.seed}
    kind = getattr(dgd, MODELS[args.model])
    known = kind().get_params()
    for name, _ in args.set:
        if name not in known:
            raise unknown_name(name, known, f"the parameters of {kind.__name__}")
    model = kind(**given | dict(args.set))
    if args.by is None:
        return model
    refuse_by_group(args, "checkpoint coef_init report")
    refuse_by_group(args, "groups cluster cov_type frequency_weights scale")
    return dgd.PerGroup(model, by=args.by)


def refuse_by_group(args: Namespace, unwanted: str) -> None:
    """Raise if any of these options was given, which a model for each group does not take."""
    for name in unwanted.split():
        if getattr(args, name, None):
            raise ValueError(
                f"--{name.replace('_', '-')} is not for a model that is fitted with --by. Fit one "
                "group alone, with --where, to use it."
            )


def keep_groups(args: Namespace, clusters: Sequence[str] = ()) -> None:
    """Keep the columns of --groups, --by and --cluster out of the features, but for categories."""
    for name in filter(None, [args.groups, args.by, *clusters]):
        if name not in [*(args.categorical or ()), *(args.keep or ())]:
            args.keep = [*(args.keep or ()), name]


def load_start(args: Namespace) -> "LinearModel | None":
    return None if args.coef_init is None else dgd.load(args.coef_init)


def open_split(args: Namespace) -> "tuple[dgd.Dataset, dgd.Dataset | None]":
    """Open the rows to train on, and the rows to hold out, if any. Those add nothing to a mean."""
    if args.split_by is not None and args.test_size is None:
        raise ValueError("--split-by needs --test-size, the share of its values to hold out.")
    if args.fillna and (model := make_model(args)).formula:  # so that it fills only its columns
        own = model.validate(_opened(args, None))[1].schema
        labelled = dict.fromkeys(map(own.name, own.levels)) | (args.categorical or {})
        args.features, args.target, args.categorical = own.names, own.target_names, labelled
    data = _chosen(args)
    if args.test_where is not None:
        train, test = data.split(test_where=args.test_where)
    elif args.test_size is not None:
        train, test = data.split(args.test_size, random_state=args.seed, by=args.split_by)
    else:
        return _filled(data, args), None
    train = _filled(train, args)
    return train, _filled(test, args, like=train)


def add_scheduler(parser: argparse.ArgumentParser, required: bool = False) -> None:
    add(parser, "--scheduler ADDRESS", "a dask scheduler to run on", required=required)


@contextmanager
def configured(args: Namespace) -> Iterator[None]:
    """Apply --memory, and connect to --scheduler with the TLS files in dask's configuration."""
    import dask

    with ExitStack() as stack:
        if memory := getattr(args, "memory", None):
            stack.enter_context(dask.config.set({"dgd.memory": memory}))
        if args.scheduler is not None:
            from distributed import Client

            stack.enter_context(Client(args.scheduler, timeout=10))
        yield


def require_writable(*paths: str | None) -> None:
    """Refuse the outputs that could not be written, before any work is done."""
    from dgd.storage.location import Location

    for path in filter(None, paths):
        Location.of(path).require_writable()


def show(text: object, file: TextIO | None = None) -> None:
    """Print `text`, with any control characters from the data escaped."""
    print(*map(printable, str(text).split("\n")), sep="\n", file=file)


def show_json(result: dict[str, Any]) -> None:
    """Print `result`, with null for the numbers that JSON lacks: NaN and infinity."""
    print(json.dumps(json.loads(json.dumps(result, default=str), parse_constant=lambda _: None)))


def say(message: object) -> None:
    """Print to standard error, so that standard output holds only results."""
    sys.stdout.flush()
    show(message, sys.stderr)


def say_dropped(data: "dgd.Dataset", model: Any = None, y: bool = True) -> None:
    """Say which rows --dropna left out, which with a formula depends on the model."""
    if model is not None and model.formula is not None:
        data = model.fitted_model().prepare(data, target=y)
    if (gaps := data.dropped()).n_incomplete:
        say(f"dgd: {gaps}. They were dropped.")

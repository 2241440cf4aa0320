"""`dgd export`."""

import sys
from argparse import Namespace
from typing import Any

import dgd
from dgd.cli.options import add, command, names, refuse_by_group, show


def register(commands: Any) -> None:
    parser = command(commands, export)
    add(parser, "model MODEL", "a saved model")
    add(parser, "--sql TABLE", "the table or view that the query reads", required=True)
    dialects = "duckdb (the default), sqlite, postgres, spark, bigquery or snowflake"
    add(parser, "--dialect NAME", dialects, default="duckdb")
    add(parser, "--keep A,B", "columns to pass through, such as an id", type=names, default=())


def export(args: Namespace) -> None:
    """Print a SQL query that gives a model's predictions."""
    if isinstance(model := dgd.load(args.model), dgd.PerGroup):
        refuse_by_group(args, "sql")
    query = model.to_sql(args.sql, dialect=args.dialect, keep=args.keep)
    if sys.stdout.isatty():
        show(query)
    else:  # an escaped letter or a translated line end would change a level
        sys.stdout.buffer.write(f"{query}\n".encode())

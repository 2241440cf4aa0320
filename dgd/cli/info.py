"""`dgd info`."""

import zipfile
from typing import Any

import dgd
from dgd.cli import options as shared


def register(commands: Any) -> None:
    parser = shared.command(commands, "info", run)
    parser.add_argument("data", metavar="DATA|MODEL", help=f"a saved model, or {shared.DATA}")
    shared.add_data(parser)


def run(options: shared.Options) -> None:
    """Describe a dataset or a saved model."""
    name = options.data.lower()
    is_model = name.endswith(".npz") or (
        not name.endswith((".zip", ".xlsx")) and zipfile.is_zipfile(options.data)
    )
    print(dgd.load(options.data) if is_model else shared.open_data(options).describe())

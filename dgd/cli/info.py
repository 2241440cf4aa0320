"""`dgd info`."""

from pathlib import Path
from typing import Any

import dgd
from dgd.cli import options as shared
from dgd.cli.text import describe


def register(commands: Any) -> None:
    parser = shared.command(commands, "info", run)
    parser.add_argument("data", metavar="DATA|MODEL", help="a zarr group, or a saved model")
    shared.add_data(parser)


def run(options: shared.Options) -> None:
    """Describe a dataset or a saved model."""
    is_model = options.data.endswith(".npz") or Path(options.data).is_file()
    print(describe(dgd.load(options.data)) if is_model else shared.open_data(options))

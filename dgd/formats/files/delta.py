"""The live files of a Delta table, by its log."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import unquote

from dgd.errors import DataError
from dgd.storage.location import Location

if TYPE_CHECKING:
    import pyarrow as pa

LOG = "_delta_log"
EXPORT = "Export it to a folder of Parquet files, with Spark or DuckDB for example, and open that."


class LiveFile(NamedTuple):
    size: int
    partition: dict[str, str | None]
    has_deleted_rows: bool


@dataclass(frozen=True)
class DeltaTable:
    """The latest version of a table. Its files go by their paths within its folder."""

    schema: "pa.Schema"
    files: dict[str, LiveFile]

    @classmethod
    def at(cls, location: Location) -> Self:
        import pyarrow as pa

        with _opened(location) as table:
            if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
                raise DataError(
                    f"The Delta table {location.shown} uses column mapping, which dgd does not "
                    f"read. {EXPORT}"
                )
            schema = pa.schema(table.schema().to_arrow())
            if not table.file_uris():
                return cls(schema, {})
            actions = pa.table(table.get_add_actions(flatten=True))
            partitioned_by = table.metadata().partition_columns
            may_delete = "deletionVectors" in (table.protocol().reader_features or ())
        values = {k: actions[f"partition.{k}"].cast("string").to_pylist() for k in partitioned_by}
        deleted = [may_delete] * len(actions)  # unless this version of deltalake tells
        if "deletion_vector.cardinality" in actions.column_names:
            deleted = actions["deletion_vector.cardinality"].to_pylist()
        files = {}
        paths, sizes = actions["path"].to_pylist(), actions["size_bytes"].to_pylist()
        for at, (path, size) in enumerate(zip(map(unquote, paths), sizes, strict=True)):
            if re.match(r"(\w+:)?/", path) or ".." in path.split("/"):
                raise DataError(
                    f"The Delta table {location.shown} names files outside its folder, as a "
                    f"shallow clone does. {EXPORT}"
                )
            partition = {name: column[at] for name, column in values.items()}
            files[path] = LiveFile(size, partition, bool(deleted[at]))
        return cls(schema, files)


@contextmanager
def _opened(location: Location) -> Iterator[Any]:
    """Open the table with deltalake, and explain that package's errors."""
    name = location.shown
    try:
        import deltalake
    except ImportError:
        raise DataError(
            f"{name} is a Delta table. To read it, run: pip install dgd[delta]"
        ) from None
    try:
        with _on_disk(location) as folder:
            yield deltalake.DeltaTable(folder)
    except deltalake.exceptions.DeltaError as error:
        raise DataError(f"The Delta table {name} cannot be read ({error}). {EXPORT}") from None
    except BaseException as error:  # a panic in Rust is no Exception, and has no class to import
        if "Forked process" not in str(error):
            raise
        raise RuntimeError(
            f"The Delta table {name} cannot be opened here: deltalake does not work in a process "
            "that was forked after its first use. Open the table before the fork, or start "
            "processes with the method 'spawn'."
        ) from None


@contextmanager
def _on_disk(location: Location) -> Iterator[str]:
    """Yield a local folder with the table's log, from its last checkpoint on.

    deltalake thus never connects to anything, and fsspec's credentials are the only ones.
    """
    if location.is_local:
        yield location.path
        return
    log, first = location / LOG, 0
    with suppress(FileNotFoundError, ValueError, KeyError):  # it is only a hint
        first = json.loads((log / "_last_checkpoint").read_bytes())["version"]
    names = log.names()
    wanted = [n for n in names if re.match(r"\d{20}\.", n) and int(n[:20]) >= first]
    if "_sidecars" in names:
        wanted += [f"_sidecars/{n}" for n in (log / "_sidecars").names() if n.endswith(".parquet")]
    with tempfile.TemporaryDirectory(prefix="dgd-") as folder:
        Path(folder, LOG, "_sidecars").mkdir(parents=True)
        if wanted:
            location.fs.get(
                [(log / n).path for n in wanted], [f"{folder}/{LOG}/{n}" for n in wanted]
            )
        yield folder

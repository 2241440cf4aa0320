"""Files as part of a recipe: which they are, which version of each, and how they are read."""

import base64
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from dgd.data.scanning import Scanned
from dgd.formats.files.csv_options import ReadOptions
from dgd.formats.files.file import File
from dgd.formats.files.file_table import FileTable, changed
from dgd.formats.files.svmlight import Svmlight
from dgd.rows import Schema, Source
from dgd.rows.roles import Roles
from dgd.storage.location import Location, StorageOptions

_ROLES = "target", "features", "weight", "categorical", "keep", "target_is_optional", "untyped"
_SPARSE = "n_features", "n_targets", "n_sparse", "row_entries", "first_index"


def encode(source: Source) -> dict[str, Any]:
    """Describe the files as they are now."""
    schemas = list(dict.fromkeys(file.schema for file in source.files if file.schema is not None))
    entries = []
    for file, version in zip(source.files, source.versions(), strict=True):
        if version is None:
            raise changed(file, None, in_a_job=False)
        facts = {
            "partition": dict(file.partition),
            "inherited": sorted(file.inherited),
            "member": file.member and [file.member, file.listed_size],
            "schema": file.schema is not None and schemas.index(file.schema) + 1,
        }
        entries.append({"path": str(file.location), "version": version.portable})
        entries[-1] |= {name: fact for name, fact in facts.items() if fact}
    if isinstance(source, Svmlight):
        shape = {name: getattr(source.schema, name) for name in _SPARSE}
        return {"list": entries, "read_options": asdict(source.options), "svmlight": shape}
    assert isinstance(source, Scanned) and isinstance(source.table, FileTable)
    table, roles = source.table, source.roles
    return {
        "list": entries,
        "schemas": [base64.b64encode(each.serialize()).decode() for each in schemas],
        "read_options": asdict(table.options),
        "named": list(table.named),
        "roles": {name: getattr(roles, name) for name in _ROLES},
        "like": roles.other and _encode_other(roles.other),
    }


def decode(recipe: Mapping[str, Any], storage_options: StorageOptions) -> Source:
    """Open the files. Reading one that has another version is an error."""
    stored = (pa.py_buffer(base64.b64decode(each)) for each in recipe.get("schemas", ()))
    schemas, files = [None, *map(pa.ipc.read_schema, stored)], []
    for entry in recipe["list"]:
        member, size = entry.get("member", [None, entry["version"][0]])
        partition = entry.get("partition", {}), frozenset(entry.get("inherited", ()))
        location = Location.of(entry["path"], storage_options)
        files.append(File(location, *partition, schemas[entry.get("schema", 0)], size, member))
    fixed = [entry["version"] for entry in recipe["list"]]
    options = ReadOptions.of(recipe["read_options"])
    if "svmlight" in recipe:
        return Svmlight(files, options, fixed, Schema(**recipe["svmlight"]))
    table = FileTable(files, options, recipe["named"], fixed)
    return Scanned(table, Roles(**recipe["roles"], other=recipe["like"] and _other(recipe["like"])))


def _encode_other(schema: Schema) -> dict[str, Any]:
    """Return as much of another's columns as decides how cells are read."""
    return {
        "n_features": schema.n_features,
        "names": schema.names,
        "types": [schema.type_of(j) for j in range(schema.n_features)] if schema.names else [],
        "levels": list(schema.levels.items()),
        "target_levels": schema.target_levels,
    }


def _other(stored: Mapping[str, Any]) -> Schema:
    names, labels = stored["names"], stored["target_levels"]
    return Schema(
        stored["n_features"],
        names and tuple(names),
        types=dict(enumerate(stored["types"])),
        levels={j: tuple(levels) for j, levels in stored["levels"]},
        target_levels=labels and tuple(labels),
    )

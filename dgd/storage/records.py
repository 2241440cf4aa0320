"""The one encoder of stored values: JSON plus named arrays, and never pickle."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError

Arrays = dict[str, NDArray[Any]]
Kind = TypeVar("Kind", bound=type)

_KINDS: dict[str, type] = {}
_TAGS: dict[type, tuple[str, dict[str, str]]] = {}  # its own, and each field's by its Python name


def record(tag: str, field_tags: str = "") -> Callable[[Kind], Kind]:
    """Let a dataclass be stored under `tag`, with its fields, in order, under `field_tags`.

    Tags are part of the file formats, so they never change. The class and its fields may be
    renamed freely.
    """

    def register(kind: Kind) -> Kind:
        names = (field.name for field in fields(kind))
        _KINDS[tag], _TAGS[kind] = kind, (tag, dict(zip(names, field_tags.split(), strict=True)))
        return kind

    return register


def is_record(value: object) -> bool:
    return type(value) in _TAGS


def encode(value: Any, arrays: Arrays | None = None, name: str = "") -> Any:
    """Return `value` as JSON. Numeric arrays move to `arrays`, or stay inline without it."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OUT":
            return {"text": value.tolist()}
        if arrays is None:
            return {"floats": value.tolist()}
        arrays[name] = value
        return {"array": name}
    if is_record(value):
        tag, field_tags = _TAGS[type(value)]
        members = {stored: getattr(value, own) for own, stored in field_tags.items()}
        return {"record": tag, **encode(members, arrays, name)}
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        return {"pairs": encode(list(value.items()), arrays, name)}
    if isinstance(value, Mapping):
        prefix = f"{name}." if name else ""
        return {"fields": {key: encode(item, arrays, prefix + key) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {str, int}:  # such as a million levels
            return list(value)
        return [encode(item, arrays, f"{name}.{index}") for index, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def decode(value: Any, arrays: Arrays | None = None, raw: bool = False) -> Any:
    """Undo `encode`. With `raw`, a record becomes a namespace of its tags, for a migration."""
    if isinstance(value, list):
        return [decode(item, arrays, raw) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return (arrays or {})[value["array"]]
    if "floats" in value:
        return np.array(value["floats"], np.float64)
    if "text" in value:
        return np.array(value["text"], object)
    if "pairs" in value:
        return dict(decode(value["pairs"], arrays, raw))
    members = {key: decode(item, arrays, raw) for key, item in value["fields"].items()}
    if "record" not in value:
        return members
    if raw:
        return SimpleNamespace(record=value["record"], **members)
    kind = _KINDS[value["record"]]
    return kind(**{own: members[tag] for own, tag in _TAGS[kind][1].items() if tag in members})


def require_version(place: object, found: int, newest: int) -> None:
    """Refuse a file that a later dgd wrote."""
    if found > newest:
        raise DataError(
            f"{place} has format version {found}, and this dgd reads up to {newest}. Upgrade dgd."
        )

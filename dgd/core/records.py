"""Nested results as JSON plus named arrays, so that they can be stored without pickle."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


def flatten(value: Any, name: str, arrays: dict[str, NDArray[Any]]) -> Any:
    """`value` as JSON. Its numeric arrays go into `arrays`, under names that start with `name`."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OUT":
            return {"text": value.tolist()}
        arrays[name] = value
        return {"array": name}
    if is_dataclass(value):
        members = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"record": type(value).__name__, **flatten(members, name, arrays)}
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        return {"pairs": flatten(list(value.items()), name, arrays)}
    if isinstance(value, Mapping):
        prefix = f"{name}." if name else ""
        return {"fields": {key: flatten(item, prefix + key, arrays) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {str, int}:  # such as a million levels
            return list(value)
        return [flatten(item, f"{name}.{index}", arrays) for index, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def restore(flat: Any, arrays: Mapping[str, NDArray[Any]], kinds: Iterable[type]) -> Any:
    """Undo `flatten`. Only the dataclasses in `kinds` are ever built."""
    known = {kind.__name__: kind for kind in kinds}

    def build(value: Any) -> Any:
        if isinstance(value, list):
            return [build(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return arrays[value["array"]]
        if "pairs" in value:
            return dict(build(value["pairs"]))
        if "text" in value:
            return np.array(value["text"], object)
        members = {key: build(item) for key, item in value["fields"].items()}
        return known[value["record"]](**members) if "record" in value else members

    return build(flat)

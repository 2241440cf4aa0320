"""Long lists of text as two arrays, so that names and levels do not fill an archive's header."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from dgd.storage.records import Arrays

_MOST_INLINE = 1000  # characters of a list that stays in the header, where it can be read
_CODEC = "utf-8", "surrogatepass"


def extract(value: Any, texts: list[str]) -> Any:
    """Return JSON in which each long list of text is a count. Its items are added to `texts`."""
    if isinstance(value, dict):
        return {key: extract(item, texts) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if set(map(type, value)) == {str} and len(value) + sum(map(len, value)) > _MOST_INLINE:
        texts += value
        return {"texts": len(value)}
    return [extract(item, texts) for item in value]


def restore(value: Any, texts: Iterator[str]) -> Any:
    """Undo `extract`."""
    if isinstance(value, list):
        return [restore(item, texts) for item in value]
    if not isinstance(value, dict):
        return value
    if type(value.get("texts")) is not int:  # a column may have that name
        return {key: restore(item, texts) for key, item in value.items()}
    if len(items := list(islice(texts, value["texts"]))) != value["texts"]:
        raise ValueError("some of its names are missing")
    return items


def as_arrays(texts: list[str]) -> Arrays:
    """Return the texts end to end, and the number of characters in each."""
    if not texts:
        return {}
    return {
        "texts": np.frombuffer("".join(texts).encode(*_CODEC), np.uint8),
        "text_lengths": np.fromiter(map(len, texts), np.uint32, len(texts)),
    }


def from_arrays(arrays: Arrays) -> Iterator[str]:
    """Undo `as_arrays`."""
    joined, lengths = arrays["texts"].tobytes().decode(*_CODEC), arrays["text_lengths"]
    if lengths.dtype.kind != "u" or sum(lengths.tolist()) != len(joined):
        raise ValueError("its names are not of the lengths that it gives")
    for start, stop in pairwise([0, *lengths.cumsum().tolist()]):
        yield joined[start:stop]

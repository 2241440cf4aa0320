"""Take a frame whose target, weights and offset are partly names and partly arrays."""

from collections.abc import Sequence
from typing import Any

from dgd.data.arguments import as_frame
from dgd.formats.libraries import column_names, is_a, is_frame, is_query
from dgd.formats.tables.queries import collected
from dgd.rows import Schema
from dgd.rows.schema import plain_name, positions


def are_names(*arguments: Any) -> bool:
    """Tell whether each is a column's name or None, so that a table can be opened for them."""
    return all(isinstance(each, str | None) for each in arguments)


def unpacked(data: Any) -> tuple[Any, Any, Any]:
    """Return X, y and the weights, where a tuple stands for (X, y) or for all three."""
    if isinstance(data, tuple) and 0 < len(data) <= 3:
        X, y, weight = (*data, None, None)[:3]
        return X, y, weight
    return data, None, None


def names_resolved(
    X: Any, y: Any, weight: Any, offset: Any, like: Schema | None = None
) -> tuple[Any, Any, Any]:
    """Return X, y and the weights. Beside any array, a name becomes that column of the frame.

    X loses such a column, unless the features will be picked by the names that `like` has. That
    also names the target, if none is given.
    """
    if are_names(y, weight, offset):
        return X, y, weight
    X = collected(X) if is_query(X) else as_frame(X)
    if not (is_frame(X) and (own := column_names(X))):
        return X, y, weight
    targets: Sequence[str] = [y] if isinstance(y, str) else ()
    if y is None and like and set(map(plain_name, own)) >= set(map(plain_name, _targets(like))):
        targets = _targets(like)
    weights = [weight] if isinstance(weight, str) else []
    targets, weights = ([own[j] for j in positions(each, own, "X")] for each in (targets, weights))
    if targets:
        y = selected(X, targets) if targets[1:] else X[targets[0]]
    weight = X[weights[0]] if weights else weight
    if (taken := {*targets, *weights}) and not (like and like.names):
        X = selected(X, [name for name in own if name not in taken])
    return X, y, weight


def selected(frame: Any, names: list[str]) -> Any:
    return frame.select(names) if is_a(frame, "pyarrow", "Table") else frame[names]


def _targets(schema: Schema) -> Sequence[str]:
    return schema.target_names or ()

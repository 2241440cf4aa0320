"""Make the partitions of dask data frames line up, in the same order in every pass.

dask optimises each selection from a frame alone, so two selections may get other partitions,
and its usual shuffles give rows in whatever order they arrive.
"""

import secrets
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import dask
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from dgd.errors import DataError
from dgd.formats.libraries import is_dask_frame

_UNORDERED_TASKS = "zpartd-", "shuffle-transfer-", "hash-join-transfer-"  # on disk, or peer to peer
OPTIMISER_FAULTS = ValueError, KeyError  # dask fails to push some selections through categorize


def in_memory(value: Any) -> Any:
    """Return a dask frame as pandas, in the row order that a fit sees. Else return `value`."""
    if not is_dask_frame(value):
        return value
    import pandas as pd

    return pd.concat(apply([lambda partition: partition], *plan([value]))[0])


def require_common_order(arguments: Mapping[str, Any]) -> None:
    """Raise if shuffled rows would be paired with rows that did not take the same shuffle."""
    if all(map(is_dask_frame, arguments.values())):
        return
    shuffles = {label: _shuffles(value) for label, value in arguments.items()}
    if len(set(shuffles.values())) > 1:
        raise DataError(
            f"{next(filter(shuffles.get, shuffles))} comes from a dask merge, sort or shuffle, "
            f"whose rows have no fixed order, so {' and '.join(arguments)} may not line up. Give "
            "each as columns of one dask frame, such as d[['x']] and d.y, or persist() it first."
        )


def _shuffles(value: Any) -> frozenset[str]:
    """Return the names of the shuffles that decide the order of an argument's rows."""
    if is_dask_frame(value):
        from dask.dataframe.dask_expr._shuffle import SimpleShuffle

        nodes, seen = [_ordered(value.expr, {}).lower_completely()], set[str]()
        for node in nodes:
            if isinstance(node, SimpleShuffle):
                return frozenset(["frame"])
            nodes += [d for d in node.dependencies() if d._name not in seen and d.ndim]
            seen.update(d._name for d in node.dependencies())
        return frozenset()
    graph = value.__dask_graph__() if dask.is_dask_collection(value) else ()
    names = (str(key[0] if isinstance(key, tuple) else key) for key in graph)
    return frozenset(name for name in names if name.startswith(_UNORDERED_TASKS))


def plan(frames: Sequence[Any]) -> tuple[dict[Hashable, Any], list[list[Any]]]:
    """Return one graph for all frames, and the keys of each one's partitions.

    Reads are not fused, and no selection is pushed through a shuffle. So the frames share the
    tasks of their common part, and the row order does not depend on the columns selected.
    """
    from dask._expr import _ExprSequence

    def lowered(joint: Any) -> Any:
        joint = joint.lower_completely()
        return dict(joint.__dask_graph__()), [each.__dask_keys__() for each in joint.operands]

    joint = _ExprSequence(*(frame.expr for frame in frames))
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        if _has_shuffle(joint):
            return lowered(_ordered(joint, {}))
        try:
            return lowered(joint.simplify())
        except OPTIMISER_FAULTS:
            return lowered(joint)


def _ordered(node: Any, done: dict[str, Any]) -> Any:
    """Return an expression whose shuffles are all task-based. Their inputs are simplified."""
    if node._name not in done:
        option, operands = _shuffle_option(node), []
        for name, operand in zip_longest(node._parameters, node.operands):
            if option and name == option:
                operand = "tasks"
            elif hasattr(operand, "simplify") and _has_shuffle(operand):
                operand = _ordered(operand, done)
            elif hasattr(operand, "simplify") and option:
                with suppress(*OPTIMISER_FAULTS):
                    operand = operand.simplify()
            operands.append(operand)
        done[node._name] = type(node)(*operands)
    return done[node._name]


def _has_shuffle(expression: Any) -> bool:
    return any(map(_shuffle_option, expression.walk()))


def _shuffle_option(node: Any) -> str | None:
    """Return the name of the parameter that says how `node` shuffles, if it may."""
    if "shuffle_method" in node._parameters:
        return "shuffle_method"
    return "method" if "partitioning_index" in node._parameters else None


def apply(
    functions: Sequence[Any], graph: Mapping[Hashable, Any], partitions: list[list[Any]]
) -> Any:
    """Compute each frame's function of its every partition, in one pass."""
    name, graph, results = f"dgd-partitions-{secrets.token_hex(16)}", dict(graph), []
    for at, (function, keys) in enumerate(zip(functions, partitions, strict=True)):
        own = [(name, at, index) for index in range(len(keys))]
        graph |= {
            new: Task(new, function, TaskRef(key)) for new, key in zip(own, keys, strict=True)
        }
        results.append(List(*map(TaskRef, own)))
    return Delayed(name, graph | {name: Task(name, list, List(*results))}).compute()

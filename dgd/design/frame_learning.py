"""Learn a model frame from the training rows, and join those of two fits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from dgd.design.census import tally
from dgd.design.factors import Cells, Factor
from dgd.design.frame import ModelFrame
from dgd.design.framing import Memo, TileRows
from dgd.design.variables import Learning, Request, Values, learn_mean
from dgd.errors import DataError, listing
from dgd.expressions.evaluation import Rows
from dgd.expressions.functions import FILL
from dgd.expressions.parser import MEAN
from dgd.expressions.tree import (
    Node,
    is_call,
    spelt,
    walk,
)
from dgd.rows import Passes, Reduction, Tile
from dgd.rows.reduction import require_rows
from dgd.rows.tile import clock_of
from dgd.stats.counts import Tally
from dgd.stats.together import Totals

_WAITING: Any = "waiting"  # in place of a request, until others have learned


def learn_frame(frame: ModelFrame, passes: Passes, earlier: ModelFrame | None = None) -> ModelFrame:
    """Learn the means, then the knots and levels that need them, then the cells.

    All that can be learned at once shares a pass. With an `earlier` frame, only levels are new.
    """
    frame = earlier or frame
    schema, means, variables = passes.schema, dict(frame.means), list(frame.variables)
    frame = replace(frame, means=means, variables=variables, cells=[], aside=())
    nothing = np.empty((0, schema.n_features)), np.empty((0, schema.n_targets))
    no_rows = Tile.whole(schema, *nothing, None, 0)
    no_rows = replace(no_rows, extras={clock_of(n): np.empty(0) for n in frame.inputs.clocks})
    memo: Memo = {}
    open_ended = [isinstance(each, Factor) and not each.min_count for each in variables]
    unlearned = {at for at, is_open in enumerate(open_ended) if is_open or not earlier}
    cells = [Cells(each) for each in frame.crossed]

    def mean(node: Node) -> Learning[None]:
        yield from _waiting(lambda: _means_in(node) <= means.keys())
        means[spelt(node)] = yield from learn_mean(node)

    def variable(at: int) -> Learning[None]:
        yield from _waiting(lambda: _means_in(variables[at].argument) <= means.keys())
        variables[at] = yield from variables[at].learn(schema, TileRows(frame, memo, no_rows))
        unlearned.remove(at)

    def crossed(at: int) -> Learning[None]:
        yield from _waiting(lambda: unlearned.isdisjoint(cells[at].factors))
        frame.require_few_terms()
        cells[at] = yield from cells[at].learn(frame.factors_of(cells[at]))

    filled = {
        spelt(n): n
        for each in (*variables, *frame.response, *frame.offsets)
        for n in _filled(each.argument)
    }
    tasks = [mean(node) for text, node in filled.items() if text not in means]
    tasks += [*map(variable, sorted(unlearned)), *map(crossed, range(len(cells)))]
    totals: list[Any] = [None] * len(tasks)
    while tasks:
        requests = list(map(_send, tasks, totals))
        frame.require_few_terms()
        if tasks := list(compress(tasks, requests)):
            totals = _answers(passes, frame, list(filter(None, requests)))
    frame = replace(frame, cells=cells)
    return joined(earlier, frame) if earlier else frame


def _waiting(ready: Callable[[], bool]) -> Learning[None]:
    while not ready():
        yield _WAITING


def _send(task: Learning[None], total: Any) -> Request | None:
    try:
        return task.send(total)
    except StopIteration:
        return None


def _filled(node: Node) -> list[Node]:
    """Return the expressions whose mean a tree needs, the inner ones first."""
    calls = (each for each in walk(node) if is_call(each, FILL))
    return [call.arguments[0] for call in calls if call.arguments[1] == MEAN][::-1]


def _means_in(node: Node) -> set[str]:
    return set(map(spelt, _filled(node)))


def _answers(passes: Passes, frame: ModelFrame, requests: Sequence[Request]) -> list[Any]:
    """Make one pass, or as much of it as is enough, for the requests of all who are not waiting."""
    live, rows = [each for each in requests if each is not _WAITING], partial(TileRows, frame, {})
    parts = [Reduction("", r.start, partial(_add, rows, r.values), r.nbytes) for r in live]
    reduction = Totals.reduction("formula", [*parts, Reduction("", Tally, Tally.add_rows)])

    def enough(found: Totals) -> bool:
        return all(r.enough and r.enough(own) for r, own in zip(live, found.totals, strict=False))

    may_stop = all(each.enough for each in live)
    found = tally(passes, reduction, enough) if may_stop else passes.reduce(reduction)
    *totals, tallied = found.totals
    require_rows(tallied.n_rows)
    return [None if each is _WAITING else totals.pop(0) for each in requests]


def _add(rows: Callable[[Tile], Rows], values: Values, total: Any, tile: Tile) -> None:
    total.add(values(rows(tile)), tile.active(tile.weights))


def joined(first: ModelFrame, second: ModelFrame) -> ModelFrame:
    """Return the frame with the levels of both. Interactions keep the first's references."""
    shape = [
        (f.products, f.intercept, [v.source for v in (*f.response, *f.offsets, *f.variables)])
        for f in (first, second)
    ]
    if shape[0] != shape[1] or first.inputs.zones != second.inputs.zones:
        raise DataError("The two fits differ in their formulas or time zones. Fit both alike.")
    pairs = list(zip(first.variables, second.variables, strict=True))
    unlike = [a.source for a, b in pairs if type(a) is not type(b) or not a.is_like(b)]
    unlike += [
        f"the mean of {text}" for text in first.means if first.means[text] != second.means[text]
    ]
    if unlike:
        raise DataError(
            f"Each fit learned {listing(unlike)} from its own rows, so their terms differ. Use "
            "partial_fit, which keeps what the first rows taught; or leave nothing to learn, with "
            "knots=, lower_bound= and upper_bound=, raw=True, and a number in fill."
        )
    variables, fixed = list(first.variables), first.interacting
    for at, (a, b) in enumerate(pairs):
        if isinstance(a, Factor) and isinstance(b, Factor):
            variables[at] = a.with_levels([*a.levels, *b.levels], a.levels[: at in fixed])
    frame = replace(first, variables=variables)
    cells = [
        a.joined([(a, first.factors_of(a)), (b, second.factors_of(b))], frame.factors_of(a))
        for a, b in zip(first.cells, second.cells, strict=True)
    ]
    return replace(frame, cells=cells)

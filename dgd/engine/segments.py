"""Run a pass in segments, and record each in the journal, so that a fit can resume inside it."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from dgd.engine.dispatch import Dispatcher
from dgd.engine.tree import UNLIMITED_DEPTH, Tree, merge
from dgd.rows.journal import Journal
from dgd.rows.reduction import Reduction, State, Total
from dgd.rows.source import Read, Source
from dgd.rows.tile import Tile


@dataclass(frozen=True)
class Segments:
    """Replays what the journal has of a pass, and dispatches the rest."""

    dispatcher: Dispatcher
    source: Source
    journal: Journal | None

    def reduce(self, reduction: Reduction[Total, Any], rows: range | None) -> Total:
        """Return the total of `rows`, or of all rows. Without a journal it is one segment."""
        dispatcher, source, journal = self.dispatcher, self.source, self.journal
        blocks = source.layout().blocks if rows is None else source.layout().blocks.clip(rows)
        n_bytes = blocks.n_rows * source.schema.row_bytes
        tree = Tree.plan(blocks, n_bytes, reduction.nbytes, dispatcher.memory // 2)
        if source.graph():  # dask holds a task's inputs all at once: one block for each leaf
            tree = Tree(blocks, UNLIMITED_DEPTH)
        if journal is None:
            total = dispatcher.reduce(source, reduction, tree, rows is None)
        elif entry := journal.replay(reduction.name):
            dispatcher.count_rows(blocks.n_rows)
            return entry.result
        else:
            total = self._reduce_subtree(reduction, tree, rows is None, journal)
            journal.note_pass(reduction.name, total)
        if rows is None:
            dispatcher.note_full_pass(source)
        return total

    def walk(
        self, name: str, step: Callable[[State, Tile], None], state: State, order: Sequence[int]
    ) -> State:
        """Carry `state` through the blocks in `order`, with one task for each segment."""
        dispatcher, source, journal = self.dispatcher, self.source, self.journal or Journal()
        blocks, done = source.layout().blocks, 0
        if entry := journal.replay(name):
            dispatcher.count_rows(blocks.n_rows)
            return entry.result
        for part in journal.parts:
            state, done = part.result, part.stop
            dispatcher.count_rows(sum(len(blocks[index]) for index in order[:done]))
        while done < len(order):
            length = dispatcher.pace.segment_rows(name, threads=1) // blocks.longest
            if source.graph():
                block_bytes = blocks.longest * source.schema.row_bytes
                length = min(length, dispatcher.memory // 2 // block_bytes)
            spans = [blocks[index] for index in order[done : done + max(length, 1)]]
            work = partial(_walk, step, state, spans), spans
            (state,) = dispatcher.run(source, name, [work], fill_cache=True)
            done += len(spans)
            journal.note_part(0, done, state)
        journal.note_pass(name, state)
        dispatcher.note_full_pass(source)
        return state

    def _reduce_subtree(
        self, reduction: Reduction[Total, Any], tree: Tree, fill_cache: bool, journal: Journal
    ) -> Total:
        """Halve `tree` until its parts are short enough, and reduce those one after another."""
        dispatcher, stop = self.dispatcher, tree.blocks.stop
        start = stop - tree.blocks.n_rows
        begun = [part for part in journal.parts if start <= part.start < stop]
        if begun and (begun[0].start, begun[0].stop) == (start, stop):
            dispatcher.count_rows(stop - start)
            return begun[0].result
        short = stop - start <= dispatcher.pace.segment_rows(reduction.name, dispatcher.threads)
        if not begun and (short or tree.n_leaves <= 2 * dispatcher.threads):
            total = dispatcher.reduce(self.source, reduction, tree, fill_cache)
        else:
            first, second = (
                self._reduce_subtree(reduction, half, fill_cache, journal) for half in tree.halves()
            )
            journal.forget_parts(start)  # merging changes the first
            total = merge(first, second)
        journal.note_part(start, stop, total)
        return total


def _walk(
    step: Callable[[State, Tile], None], state: State, spans: list[range], read: Read
) -> State:
    state = copy.deepcopy(state)  # dask may run a task twice, and a checkpoint may hold the start
    for tile in _read_ahead(chain.from_iterable(map(read, spans))):
        step(state, tile)
    return state


def _read_ahead(tiles: Iterator[Tile]) -> Iterator[Tile]:
    """Yield `tiles`, while another thread reads the next two."""
    with ThreadPoolExecutor(1, thread_name_prefix="dgd-read") as reader:
        coming = deque(reader.submit(next, tiles, None) for _ in range(2))
        while (tile := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, tiles, None))
            yield tile

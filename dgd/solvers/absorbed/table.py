"""Gather the table of pairs. What passes the budget goes to a temporary file, in parts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import pairwise
from operator import iadd
from typing import Any, Protocol, TypeVar

import numpy as np

from dgd.read_ahead import side_by_side
from dgd.rows import Array, Floats, Indices, Reduction
from dgd.solvers.absorbed.pairs import ENTRY_BYTES, Entries, Pairs, Part, Piece, compressed
from dgd.solvers.objective import Objective
from dgd.stats.together import Totals

Value = TypeVar("Value")

_SHARE = 4  # of the memory, for a table that is held whole
_N_PIECES = 4  # of an effect in memory. It is fixed, since the order of a sum decides its bits
_LEAST_PIECE = 2**18  # entries
_SPILLED_PIECES = 2**14, 2**20  # the least and the most entries. The allocator reuses such arrays


class Shelf(Protocol):
    """Keeps lists of arrays out of memory."""

    def put(self, value: Any) -> Any: ...

    def get(self, stored: Any) -> Any: ...


@dataclass(frozen=True)
class Table:
    """The parts in order. Each is given by its first level and a function that loads it."""

    parts: Sequence[tuple[int, Callable[[], Part]]]

    def map(self, function: Callable[[Part], Value], below: float = np.inf) -> Iterator[Value]:
        """Yield `function` of each part whose levels are `below` one."""
        loads = [load for first, load in self.parts if first < below]
        return side_by_side(lambda load: function(load()), loads)

    def add_to(
        self, total: Floats, add: Callable[[Part, Floats], None], below: float = np.inf
    ) -> Floats:
        """Let each part whose levels are `below` one `add` to a total, and return that."""

        def summed(own: Sequence[Callable[[], Part]]) -> Floats:
            result = np.zeros_like(total)
            for load in own:
                add(load(), result)
            return result

        loads = [load for first, load in self.parts if first < below]
        chains = [loads[at::_N_PIECES] for at in range(min(len(loads), _N_PIECES))]
        return reduce(iadd, side_by_side(summed, chains), total)


@dataclass(frozen=True)
class Panel:
    """How the rows fall into levels, which says how large the table can be."""

    starts: Indices  # of each effect's levels
    counts: Array  # the rows of each level
    n_rows: int
    memory: int
    new_shelf: Callable[[], Shelf]

    @property
    def n_effects(self) -> int:
        return len(self.starts) - 1

    def gather(
        self, objective: Objective, others: Sequence[Reduction[Any, Any]]
    ) -> tuple[Callable[[], Table], list[Any]]:
        """Make a pass with some other reductions. The table may take another, so it comes later."""
        first, bounds = self._first_held, self._bounds
        if in_pass := first < self.n_effects - 1:
            entries, row_entries = sum(bounds[first:]), sum(range(self.n_effects - first))
            most = max(min(4 * entries, self._room // 2) // row_entries, 1)
            start = partial(Pairs, self.starts, first, most, self.n_rows < 2**32)
            # Each total of a table as large as its rows has only its own share of those.
            nbytes = ENTRY_BYTES * min(entries, self.n_rows // 8)
            others = [*others, Reduction("", start, Pairs.add, int(nbytes))]
        totals = objective.reduce(Totals.reduction("pairs", others)).totals
        return partial(self._table, objective, totals.pop() if in_pass else None), totals

    @property
    def _room(self) -> int:
        """The entries that may be held."""
        return self.memory // _SHARE // ENTRY_BYTES

    def _lengths(self, k: int) -> Array:
        """Return the entries of each level of an effect, before those of a pair are summed."""
        return self.counts[self.starts[k] : self.starts[k + 1]] * np.int64(self.n_effects - 1 - k)

    @cached_property
    def _bounds(self) -> list[int]:
        """The most entries that each effect can have."""
        later = self.starts[-1] - self.starts[1:]
        return [int(np.minimum(self._lengths(k), n).sum()) for k, n in enumerate(later)]

    @cached_property
    def _first_held(self) -> int:
        return next(k for k in range(self.n_effects) if sum(self._bounds[k:]) <= self._room)

    def _pieces(self, k: int, size: float) -> list[Piece]:
        """Cut an effect's levels into pieces of about so many entries."""
        ends = self._lengths(k).cumsum()
        n = int(np.ceil(ends[-1] / size))
        cuts = np.unique([0, *ends.searchsorted(ends[-1] * np.arange(1, n) / n), len(ends)])
        return [(range(*own), k) for own in pairwise((cuts + self.starts[k]).tolist())]

    def _table(self, objective: Objective, pairs: Pairs | None) -> Table:
        pieces = list[Piece]()
        for k in range(self._first_held, self.n_effects - 1):
            n = np.clip(self._bounds[k] // _LEAST_PIECE, 1, _N_PIECES)
            pieces += self._pieces(k, self.n_rows * (self.n_effects - 1 - k) / n + 1)
        held = list(side_by_side(pairs.part, pieces)) if pairs else []
        if pairs:
            pairs.waiting, pairs.parts = [], []
        loads = [(part.first, partial(_same, part)) for part in held]
        return Table([*self._spilled(objective), *loads])

    def _spilled(self, objective: Objective) -> Iterator[tuple[int, Callable[[], Part]]]:
        """Read some blocks at a time and deal their rows out by piece. Then sum each piece."""
        if not self._first_held:
            return
        size, dealt = np.clip(self._room // _N_PIECES, *_SPILLED_PIECES), self.new_shelf()
        pieces = [self._pieces(k, size) for k in range(self._first_held)]
        heaps = {piece: list[Any]() for own in pieces for piece in own}
        blocks, start = (
            objective.data.layout.blocks,
            partial(Pairs, self.starts, 0, np.inf, self.n_rows < 2**32),
        )
        for rows in blocks.coarsen(max(self._room // self.n_effects, 1)):
            waiting = objective.reduce(Reduction("pairs", start, Pairs.add), rows).waiting
            for own in pieces if waiting else ():
                for piece, entries in _dealt(waiting, own):
                    heaps[piece].append(dealt.put(list(entries)))

        def summed(piece: Piece) -> Part:
            return compressed(*piece, dealt.get(heaps[piece]), [], self.starts[-1])

        shelf = self.new_shelf()
        for first, *arrays in side_by_side(summed, list(heaps)):
            yield first, partial(_loaded, shelf, first, shelf.put(arrays))


def _dealt(waiting: Sequence[Entries], pieces: Sequence[Piece]) -> Iterable[tuple[Piece, Entries]]:
    numbers = np.concatenate([each for each, _ in waiting])
    weights = None if waiting[0][1] is None else np.concatenate([each for _, each in waiting])
    firsts = np.array([levels.start for levels, _ in pieces[1:]], np.uint32)
    which = firsts.searchsorted(numbers[:, pieces[0][1]], "right")
    order = which.astype(np.min_scalar_type(len(pieces))).argsort(kind="stable")
    ends = np.bincount(which, minlength=len(pieces)).cumsum()
    for piece, rows in zip(pieces, np.split(order, ends[:-1]), strict=True):
        if len(rows):
            yield piece, (numbers.take(rows, 0), None if weights is None else weights[rows])


def _same(part: Part) -> Part:
    return part


def _loaded(shelf: Shelf, first: int, stored: Any) -> Part:
    return Part(first, *shelf.get(stored))

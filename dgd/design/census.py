"""Passes that stop as soon as the rest of the rows can change nothing."""

from collections.abc import Callable

from dgd.rows import Passes, Reduction, Total
from dgd.rows.reduction import require_rows

_GROWTH = 4  # of the rows that are counted, from one look at the counts to the next


def tally(passes: Passes, reduction: Reduction[Total], enough: Callable[[Total], bool]) -> Total:
    """Count in ever more blocks, until that is `enough` or all rows are counted."""
    blocks, found, done = passes.layout.blocks, reduction.start(), 1
    require_rows(len(blocks))
    found.merge(sample(passes, reduction, blocks[0]))
    while done < len(blocks) and not enough(found):
        first, done = done, min(_GROWTH * done, len(blocks))
        found.merge(passes.reduce(reduction, range(blocks[first].start, blocks[done - 1].stop)))
    return found


def sample(passes: Passes, reduction: Reduction[Total], rows: range) -> Total:
    """Count in a few rows, which `n_passes` leaves out."""
    before, found = passes.n_passes, passes.reduce(reduction, rows)
    passes.count_passes(before - passes.n_passes)
    return found

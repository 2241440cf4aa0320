"""Which rows make a batch, and in what order batches come."""

from collections.abc import Sequence

import numpy as np

from dgd.rows.grid import Grid
from dgd.rows.randomness import scramble
from dgd.rows.source import Layout
from dgd.solvers.descent.textbook_kernels import NO_SHUFFLE
from dgd.solvers.settings import Settings

_MOST_BATCHES = 64


def large_batches(layout: Layout, batch_size: int | None) -> Grid | None:
    """The batches, if each is worth a parallel pass of its own."""
    if batch_size is None:
        return layout.chunks.every(-(-len(layout.chunks) // _MOST_BATCHES))
    if batch_size >= layout.blocks.longest and len(layout.blocks) > 1:
        return Grid.even(layout.n_rows, batch_size)
    return None


def epoch_seed(settings: Settings, epoch: int) -> int:
    return scramble(settings.seed, epoch) if settings.shuffle else NO_SHUFFLE


def epoch_order(settings: Settings, epoch: int, count: int) -> Sequence[int]:
    if not settings.shuffle:
        return range(count)
    return np.random.default_rng([settings.seed, epoch]).permutation(count).tolist()

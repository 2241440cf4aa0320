"""The levels of categories, as an encoded tile holds them."""

from itertools import accumulate, pairwise

import numpy as np

from dgd.rows import Indices, Schema, Tile


def category_terms(schema: Schema) -> list[slice]:
    """Return where each category's terms are among all terms. The largest is last."""
    ends = accumulate(schema.category_sizes, initial=schema.n_dense)
    return [slice(*pair) for pair in pairwise(ends)]


def level_numbers(tile: Tile) -> Indices:
    """Return each active row's level, with a row for each category. 0 is the reference."""
    firsts = np.array([terms.start for terms in category_terms(tile.schema)], np.intp)
    numbers = np.zeros((len(firsts), len(tile)), np.intp)
    if len(firsts) and tile.S is not None:
        starts, columns, _ = tile.S.take(tile.rows).compressed()
        category = np.searchsorted(firsts, columns, side="right") - 1
        row = np.repeat(np.arange(len(tile)), np.diff(starts))
        numbers[category, row] = columns - firsts[category] + 1
    return numbers

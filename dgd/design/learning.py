"""Find a model's terms in the rows that it is fitted on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dgd.design.encoding import Encode, Encoder
from dgd.design.terms import Terms
from dgd.errors import DataError
from dgd.rows.reduction import Passes, Reduction, require_rows
from dgd.rows.schema import Schema
from dgd.rows.tile import Tile
from dgd.rows.views import Step
from dgd.stats.counts import Tally

_SAMPLED_ROWS = 256
_FEWEST_IDS, _ID_SHARE = 50, 0.8


def find_terms(
    passes: Passes, fit_intercept: bool, every_level: bool, refuse_ids: bool = True
) -> Terms:
    schema = passes.schema
    if schema.n_sparse:
        return Terms(schema.n_features, full=_with_offsets(passes))
    levels: dict[int, Any] = dict(schema.levels)
    n_rows = passes.layout.n_rows
    if levels and not schema.every_level_occurs:
        found = tally(passes, Tally.add_levels, _settles_levels)
        levels = {
            j: [levels[j][c] for c in np.flatnonzero(found.counts[j]).tolist()] for j in levels
        }
        n_rows = found.n_rows
    for j, own in levels.items():
        require_rows(n_rows)
        if not own:
            raise DataError(f"Column {schema.name(j)!r} has only missing values. Leave it out.")
        if refuse_ids and _looks_like_an_id(len(own), n_rows):
            raise DataError(
                f"Column {schema.name(j)!r} has {len(own):,} levels in {n_rows:,} rows, so it "
                "looks like an id, and each row would get a term of its own. Name it in keep, not "
                "in categorical."
            )
    terms = Terms.of_levels(schema.n_features, levels, fit_intercept, every_level)
    if not terms.count:
        raise DataError("Every feature is a category with one level, so there is nothing to fit.")
    return terms


def encoding(terms: Terms, schema: Schema, allowed: int = 0) -> list[Step]:
    return [] if terms.are_columns_of(schema) else [Encode(Encoder(terms, schema), allowed)]


def tally(
    passes: Passes, add: Callable[[Tally, Tile], None], enough: Callable[[Tally], bool]
) -> Tally:
    """Of the first block, if that is `enough`. Else it takes a pass."""
    blocks, reduction = passes.layout.blocks, Reduction("census", Tally, add)
    require_rows(len(blocks))
    found = _sample(passes, reduction, blocks[0])
    if len(blocks) > 1 and not (found.n_rows and enough(found)):
        found = passes.reduce(reduction)
    require_rows(found.n_rows)
    return found


def _sample(passes: Passes, reduction: Reduction[Tally], rows: range) -> Tally:
    counted, found = passes.n_passes, passes.reduce(reduction, rows)
    passes.count_passes(counted - passes.n_passes)
    return found


def _settles_levels(found: Tally) -> bool:
    return all(
        c.all() and not _looks_like_an_id(len(c), found.n_rows) for c in found.counts.values()
    )


def _looks_like_an_id(n_levels: int, n_rows: int) -> bool:
    return n_levels > max(_FEWEST_IDS, _ID_SHARE * n_rows)


def _with_offsets(passes: Passes) -> list[int]:
    """Any other column varies enough in this sample alone to be centred after it is summed."""
    blocks, reduction = passes.layout.blocks, Reduction("census", Tally, Tally.add_offsets)
    for block in blocks:
        found = _sample(passes, reduction, block[:_SAMPLED_ROWS])
        if found.n_rows:
            return found.offset_columns
    return []

"""Small questions about a source's rows: how many, which first, and the columns' means."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd.data.sequence import in_sequence
from dgd.data.steps import PositiveWeights
from dgd.engine.runner import Runner
from dgd.errors import DataError
from dgd.formats.files.stream import NamedColumns
from dgd.rows.grid import Grid
from dgd.rows.reduction import Reduction, require_rows
from dgd.rows.source import Read, Source
from dgd.rows.tile import Floats, Tile
from dgd.rows.views import View
from dgd.stats.gaps import Gaps


def weighed(source: Source) -> Source:
    """The rows that a fit or a score uses, without kept columns."""
    source = source.keeping(())
    return View.of(source, PositiveWeights()) if source.schema.weighted else source


def count_rows(source: Source) -> NDArray[np.int64]:
    """The number of rows in each block."""
    layout = source.layout()
    if layout.unfiltered:
        return np.fromiter(map(len, layout.blocks), np.int64)
    source = source.keeping(())
    with Runner(source.for_counting() if isinstance(source, View) else source) as runner:
        parts = runner.divide("count", layout.blocks)
        counts = runner.run("count", [(partial(_count, part), part) for part in parts])
    return np.fromiter(chain.from_iterable(counts), np.int64)


def number_of_row(source: Source, position: int, counts: NDArray[np.int64]) -> int:
    """The source's number for the row at `position` among those that a view keeps."""
    layout = source.layout()
    if layout.unfiltered:
        return position
    index = int(np.searchsorted(counts.cumsum(), position, side="right"))
    block = layout.blocks[index]
    with Runner(source) as runner:
        (numbers,) = runner.run("locate", [(partial(_numbers, block), [block])])
    return int(numbers[position - counts[:index].sum()])


def first_rows(source: Source) -> Tile:
    tile = next(in_sequence(source), None)
    require_rows(tile is not None)
    assert tile is not None
    return tile.select(slice(256)).compact()


def gaps(source: Source) -> Gaps:
    known = source.gaps if isinstance(source, NamedColumns) else None  # counted while parsing
    if known is None:
        with Runner(source.refreshed().keeping(())) as runner:
            return runner.reduce(Reduction("gaps", Gaps, Gaps.add))
    return known


def sample_rows(source: Source) -> list[Tile]:
    """A few rows from the first, middle and last block."""
    with Runner(source) as runner:
        blocks = runner.layout.blocks
        chosen = sorted({0, len(blocks) // 2, len(blocks) - 1}) if len(blocks) else []
        works = [(partial(_first, blocks[i]), [blocks[i]]) for i in chosen]
        return [tile for tile in (runner.run("head", works) if works else ()) if tile is not None]


def means_of_present(source: Source) -> Floats:
    """Each feature's weighted mean over the rows where it is not missing. NaN for a category."""
    start = partial(_Present.zero, source.schema.n_features)
    with Runner(weighed(source)) as runner:
        total = runner.reduce(
            Reduction("means", start, _Present.add, 16 * source.schema.n_features)
        )
    categories = list(source.schema.levels)
    total.weight[categories], total.mean[categories] = 1.0, np.nan
    if not total.weight.all():
        name = source.schema.feature_names[int(np.argmin(total.weight))]
        raise DataError(f"Column {name!r} has no values to take a mean of. Leave it out.")
    return total.mean


@dataclass
class _Present:
    mean: Floats
    weight: Floats

    @classmethod
    def zero(cls, n_features: int) -> Self:
        return cls(np.zeros(n_features), np.zeros(n_features))

    def add(self, tile: Tile) -> None:
        X, w = tile.matrix(), tile.active(tile.weights)
        if tile.S is not None:
            gaps, values = X.copy(), X.copy()
            gaps.data = ~np.isfinite(X.data)
            values.data[gaps.data] = 0.0
            weight = np.where(gaps.sum(axis=0) == len(w), 0.0, w.sum() - w @ gaps)
            return self.merge(type(self)(w @ values / np.where(weight, weight, 1), weight))
        present = np.isfinite(X)
        # Differences from a value of the column keep a constant column exactly constant.
        shift = np.nan_to_num(X[present.argmax(axis=0), np.arange(X.shape[1])], posinf=0, neginf=0)
        weight = w @ present
        gaps = np.where(present, X - shift.astype(np.float64), 0.0)
        return self.merge(type(self)(shift + w @ gaps / np.where(weight, weight, 1), weight))

    def merge(self, other: Self) -> None:
        self.weight += other.weight
        self.mean += other.weight / np.where(self.weight, self.weight, 1) * (other.mean - self.mean)


def _count(blocks: Grid, read: Read) -> list[int]:
    return [sum(map(len, read(block))) for block in blocks]


def _numbers(block: range, read: Read) -> NDArray[np.int64]:
    return np.concatenate([tile.row_numbers() for tile in read(block)])


def _first(block: range, read: Read) -> Tile | None:
    tile = next(read(block), None)
    return None if tile is None else tile.select(slice(256)).compact()

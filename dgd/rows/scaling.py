"""The scaling of dense columns, which a gradient can take into θ instead of into each row."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dgd.rows.arrays import Floats
from dgd.rows.products import standardised
from dgd.rows.schema import Schema
from dgd.rows.source import Source
from dgd.rows.tile import Tile, every_row
from dgd.rows.views import Step, View, parts_of


@dataclass(frozen=True)
class Scaling(Step):
    """Subtracts `centre` from dense features, and divides them by `scale`."""

    centre: Floats
    scale: Floats
    changes_values = True

    def __call__(self, tile: Tile) -> Tile:
        X = standardised(tile.X, every_row(len(tile.X)), self.centre, 1 / self.scale)
        return replace(tile, X=X)

    def undone(self, centre: Floats) -> "Unscaled":
        """Return the coordinates in which unscaled rows stand for scaled ones less `centre`."""
        unscaled = self.centre + centre * self.scale
        return Unscaled(unscaled, self.scale, centre - (unscaled - self.centre) / self.scale)


class Unscaled(NamedTuple):
    """A scaled and centred row is (x − centre) / scale − rounding."""

    centre: Floats
    scale: Floats
    rounding: Floats

    def theta(self, theta: Floats) -> Floats:
        """Return the θ that gives x − centre the same margins."""
        coef = theta[:, :-1]
        return np.column_stack([coef / self.scale, theta[:, -1] - coef @ self.rounding])

    def slope(self, slope: Floats) -> Floats:
        """Return the gradient for scaled rows, from that for x − centre."""
        last = slope[:, -1:]
        return np.hstack([slope[:, :-1] / self.scale - last * self.rounding, last])


def without_scaling(source: Source) -> tuple[Source, Scaling | None]:
    """Leave out a view's scaling and return it too, if no later step looks at the features."""
    base, steps = parts_of(source)
    for at, step in reversed(list(enumerate(steps))):
        if isinstance(step, Scaling) and not source.schema.n_sparse:
            others = *steps[:at], _SchemaOf(step), *steps[at + 1 :]
            return View(source.schema, base, others), Scaling(step.centre, step.scale)
        if step.reads_values and step.reads_features:
            break
    return source, None


@dataclass(frozen=True)
class _SchemaOf(Step):
    step: Step
    costly = False

    def __call__(self, tile: Tile) -> Tile:
        return replace(tile, schema=self.schema_after(tile.schema))

    def schema_after(self, schema: Schema) -> Schema:
        return self.step.schema_after(schema)

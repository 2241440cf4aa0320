"""What a dataset remembers of the steps that led to it."""

from dataclasses import dataclass, replace
from typing import Self

from dgd.core.tile import Floats
from dgd.data import steps
from dgd.data.views import Step


@dataclass(frozen=True)
class Lineage:
    random_splits: int = 0
    fill_values: Floats | None = None  # in the units of the current features

    def after(self, step: Step) -> Self:
        match step:
            case steps.RandomShare():
                return replace(self, random_splits=self.random_splits + 1)
            case steps.FillMissing() if self.fill_values is None:
                return replace(self, fill_values=step.values)
            case steps.Standardise() if self.fill_values is not None:
                return replace(self, fill_values=(self.fill_values - step.centre) / step.scale)
            case steps.Reorder() if self.fill_values is not None:
                return replace(self, fill_values=self.fill_values[list(step.positions)])
            case steps.Map():
                return replace(self, fill_values=None)
        return self

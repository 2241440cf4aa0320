"""What a dataset remembers of the steps that led to it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from dgd.data import steps
from dgd.rows.tile import Floats
from dgd.rows.views import Step
from dgd.storage.location import Location, StorageOptions


@dataclass(frozen=True)
class Lineage:
    random_splits: int = 0
    fill_values: Floats | None = None  # in the units of the current features
    origin: Mapping[str, Any] | None = None  # how to open the source again, as JSON
    location: Location | None = None

    @classmethod
    def opened(cls, location: Location, **options: Any) -> Self:
        return cls(origin={"open": {"path": str(location), **options}}, location=location)

    @property
    def storage_options(self) -> StorageOptions:
        return None if self.location is None else self.location.storage_options

    def filled(self, values: Floats | None) -> Self:
        return replace(self, fill_values=values)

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

"""The columns that the user named."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from dgd.rows.schema import Schema, plain_name
from dgd.values.fields import Levels


@dataclass(frozen=True)
class Roles:
    """The names of the columns for each role. None asks for the default."""

    target: Sequence[str] | None = None
    features: Sequence[str] | None = None
    weight: str | None = None
    categorical: Sequence[str] = ()
    keep: Sequence[str] = ()
    target_is_optional: bool = False
    # Values are read as for a model, a store or a job of version 1: a time in zarr is the number
    # stored, and a cell 3.0 is the level 3 also beside text.
    untyped: bool = False
    other: Schema | None = None  # a model's or a store's, by whose levels and types cells are read

    @property
    def named(self) -> list[str]:
        """The names of all columns that have a role."""
        groups = self.target, self.features, self.categorical, self.keep, [self.weight]
        return [name for names in groups for name in names or () if name]

    def like(self, schema: Schema) -> Self:
        """Return the roles with the columns of `schema` in place of the defaults."""
        features = self.features or schema.names
        categorical = [schema.name(j) for j in schema.levels] if features == schema.names else []
        target = self.target or schema.target_names
        if schema.target_levels and target:
            categorical += target
        return replace(
            self,
            target=target,
            features=features,
            weight=self.weight or schema.weight_name,
            categorical=self.categorical or categorical,
            keep=self.keep or list(schema.kept),
            target_is_optional=self.target is None,
            untyped=schema.types is None,
            other=schema,
        )

    def known(self, name: str) -> Levels:
        """Return the levels that the other has in a column."""
        if self.other is None:
            return ()
        for j, levels in self.other.levels.items():
            if plain_name(self.other.name(j)) == plain_name(name):
                return levels
        return (self.other.target_levels or ()) if name in (self.target or ()) else ()

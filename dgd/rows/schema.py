"""What the columns of a dataset are."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from dgd.errors import DataError, listing, unknown_name
from dgd.rows.transforms import RAW, Transforms
from dgd.values.fields import TIMES, Field, Levels, Need

MAX_COLUMNS = 50_000_000
DOUBLE = np.dtype(np.float64)
_KEPT_BYTES = 48
_ENTRY = re.compile(r"(.+)\[\d+\]", re.DOTALL)


@dataclass(frozen=True)
class Schema:
    """The columns of X and y. `names` is None where the user gave none."""

    n_features: int
    names: tuple[str, ...] | None = None
    dtype: np.dtype[Any] = DOUBLE
    n_targets: int = 0
    target_names: tuple[str, ...] | None = None
    flat_target: bool = True  # y is (n,), not (n, 1)
    weighted: bool = False
    # A categorical column, by its position, holds the index of a label in its levels.
    levels: Mapping[int, Levels] = field(default_factory=dict)
    leading: Mapping[int, Levels] = field(default_factory=dict)  # come first: a reference, an order
    fills: Mapping[int, str] = field(default_factory=dict)  # the level that `fillna` gave to gaps
    every_level_occurs: bool = False
    # What each feature was before it became a float, such as "timestamp". None without a record.
    types: Mapping[int, str] | None = field(default_factory=dict)
    # By name, the zone that a typed timestamp had before it became days: empty if it had none.
    zones: Mapping[str, str] = field(default_factory=dict)
    decoded_times: bool = False  # a column in use counts days, where a zarr array counts otherwise
    target_levels: Levels | None = None
    label_type: str | None = None  # the target's numpy type as it was given, if that is known
    # The last `n_sparse` features are stored as CSR, with about `row_entries` values in a row.
    n_sparse: int = 0
    row_entries: int = field(default=0, compare=False)
    category_sizes: tuple[int, ...] = ()  # of the last sparse features, if they are levels
    first_index: int | None = None  # what an svmlight file calls column 0
    kept: Mapping[str, Field] = field(default_factory=dict)  # for stores and predictions
    carried: tuple[Need, ...] = ()  # the other columns that tiles have now
    weight_name: str | None = None
    offset: str | None = None  # the name of what tiles have as their extra `OFFSET`
    transforms: Transforms = RAW
    mapped_levels: Mapping[str, Levels] = field(default_factory=dict)  # whose codes a map was given
    place_of_row: Callable[[int], str] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not 0 < self.n_features <= MAX_COLUMNS:
            raise DataError(
                f"X has {self.n_features:,} feature(s); dgd takes 1 to {MAX_COLUMNS:,} columns."
            )
        if self.names is None:
            return
        if len(self.names) != self.n_features:
            raise DataError(
                f"There are {len(self.names)} feature names for {self.n_features} columns. "
                "Give one name per column."
            )
        if len(set(self.names)) < len(self.names):
            repeated = [name for name, count in Counter(self.names).items() if count > 1]
            raise DataError(f"More than one column is named {listing(repeated)}. Rename them.")

    @property
    def feature_names(self) -> list[str]:
        return list(self.names or (f"x{j}" for j in range(self.n_features)))

    @property
    def n_dense(self) -> int:
        return self.n_features - self.n_sparse

    @property
    def category_terms(self) -> list[slice]:
        return category_terms(self.n_features, self.category_sizes)

    @property
    def row_bytes(self) -> int:
        features = (self.n_dense + self.row_entries) * self.dtype.itemsize + 4 * self.row_entries
        kept = len({need.name for need in self.carried} & self.kept.keys()) if self.carried else 0
        return (
            features + 8 * (self.n_targets + self.weighted + bool(self.offset)) + _KEPT_BYTES * kept
        )

    def name(self, position: int) -> str:
        return self.names[position] if self.names else f"x{position}"

    def level_name(self, position: int, level: str) -> str:
        return f"{self.name(position)}[{level}]"

    def place(self, row: int) -> str:
        return self.place_of_row(row) if self.place_of_row else f"row {row}"

    @property
    def times(self) -> list[str]:
        """The names of the features that are timestamps or durations, and not categories."""
        types = (self.types or {}).items()
        return [self.name(j) for j, type in types if type in TIMES and j not in self.levels]

    def require_same_units(self, rows: "Schema") -> None:
        """Raise if a model or a store of version 1 would get days in place of its units."""
        if self.types is None and (rows.times or rows.decoded_times):
            raise DataError(
                "These times count days since 1970, but the model or store that they are for has "
                "the numbers that a zarr group stores. Open that group with like=, or make it anew."
            )

    def type_of(self, position: int) -> str:
        """Return what a feature was before it became a float."""
        return (self.types or {}).get(position, self.dtype.name)

    def rearranged(self, old_positions: Sequence[int | None]) -> Self:
        """Return the schema with what it knows of each feature in a new place, or none for None."""
        facts = {name: getattr(self, name) for name in ("levels", "leading", "fills", "types")}
        moved = {
            name: {at: own[j] for at, j in enumerate(old_positions) if j in own}
            for name, own in facts.items()
            if own
        }
        return self.changed(**moved)

    def changed(self, **fields: Any) -> Self:
        """Return a copy with other fields. Unlike `dataclasses.replace`, it checks nothing."""
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__, **fields)
        return result

    def positions(self, names: Sequence[str]) -> list[int]:
        """Return the positions of the named features."""
        return positions(names, self.feature_names, "the data's features")


def weight_name(schema: Schema) -> str:
    """Return the name by which the weight is found."""
    return schema.weight_name or "sample_weight"


def positions(names: Iterable[str], known: Sequence[str], place: str) -> list[int]:
    """Find `names` among `known`. Case and padding count only where they tell two apart."""
    exact = {name: j for j, name in enumerate(known)}
    loose: dict[str, list[int]] = {}
    found = []
    for name in names:
        if name not in exact and not loose:
            for j, each in enumerate(known):
                loose.setdefault(plain_name(each), []).append(j)
        matches = [exact[name]] if name in exact else loose.get(plain_name(name), [])
        if len(matches) != 1:
            raise unknown_name(name, known, place)
        found += matches
    return found


def whole_columns(features: Iterable[str], known: Iterable[str]) -> list[str]:
    """Return the columns that features come from: `emb` for `emb[3]`, unless that is `known`."""
    own = set(map(plain_name, known))
    entries = ((name, _ENTRY.fullmatch(name)) for name in features)
    whole = (e[1] if e and plain_name(name) not in own else name for name, e in entries)
    return list(dict.fromkeys(whole))


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def tile_dtype(*stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return the narrowest type that kernels take and that holds these types' values."""
    narrow = all(np.can_cast(dtype, np.float32) for dtype in stored)
    return np.dtype(np.float32 if narrow else np.float64)


def category_terms(n_terms: int, sizes: Sequence[int]) -> list[slice]:
    """Return where each category's terms are. They are the last ones, and the largest is last."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=n_terms - sum(sizes)))]

"""Find what the names in a zarr group stand for, as dgd, xarray and anndata use them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import zarr

from dgd.errors import DataError
from dgd.formats.zarr.array import dimensions_of, is_text, labels_in, open_store
from dgd.formats.zarr.extent import Extent
from dgd.formats.zarr.manifest import Manifest
from dgd.formats.zarr.stores import can_be_listed
from dgd.rows import Levels
from dgd.rows.schema import positions
from dgd.storage.location import Location

PARTS = "indptr", "indices", "data"  # of a sparse matrix
# One of anndata's further matrices, such as "layers/counts", or a column: "layers/counts/CD4".
_FURTHER = re.compile(r"(?P<matrix>(?:layers|obsm)/[^/]+)(?P<column>/.*)?", re.DOTALL)
_NULLABLE = "nullable-integer", "nullable-boolean", "nullable-string-array"


@dataclass(frozen=True)
class Reference:
    """An array or a sparse matrix, or one labelled column of it."""

    name: str
    array_name: str
    column: int | None = None
    axis: int = 1  # along which the label was found


def names_a_matrix(names: Sequence[str]) -> bool:
    """Whether `names` is one whole matrix of anndata's, such as "layers/counts"."""
    match = _FURTHER.fullmatch(names[0]) if len(names) == 1 else None
    return bool(match and not match["column"])


class Members:
    """The arrays and labelled columns of a group. `array` fills the mappings, by the name given."""

    def __init__(self, location: Location, extent: Extent | None = None) -> None:
        self._location, self._extent = location, extent
        try:
            self.group = zarr.open(open_store(location), mode="r", use_consolidated=False)
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(
                f"{location} is not a zarr group, or it was left incomplete. Check the path."
            ) from None
        if isinstance(self.group, zarr.Array):
            raise DataError(
                f"{location} is a single zarr array. Open the group that holds X and y, or pass "
                "the arrays to dgd.Dataset(X, y)."
            )
        self.manifest = Manifest.of(self.group.attrs, location)
        self._committed = self.manifest.rows_before_append if self.manifest else None
        if extent and self.manifest:
            self.manifest = extent.earlier(self.manifest)
        self.is_anndata = _encoding(self.group) == "anndata"
        self.levels: dict[str, Levels] = {}  # of the arrays that hold labels
        self.categories: dict[str, Any] = {}  # the arrays that anndata's codes point into
        self.ordered: set[str] = set()  # the categories whose order means something
        self.masks: dict[str, Any] = {}  # true where a nullable column has a gap
        self._nodes: dict[str, Any] = {}
        self._arrays: dict[str, Any] = {}
        self._labels: dict[tuple[str, int], Levels | None] = {}
        self._columns: dict[tuple[str, int], dict[str, Reference]] = {}

    def node(self, name: str) -> Any:
        """Return the named array or group, or None. For anndata, look under obs too."""
        if name not in self._nodes:
            found = None
            if not {"", ".", ".."} & set(name.replace("\\", "/").split("/")):
                found = self.group.get(name)
                if found is None and self.is_anndata:
                    found = self.group.get(f"obs/{name}")
            self._nodes[name] = found
        return self._nodes[name]

    def array(self, name: str) -> Any:
        """Return the named array, or None. Of a category, that is its codes."""
        if name not in self._arrays:
            found = self.node(name)
            if _encoding(found) == "categorical":
                labels = found["categories"]
                self.categories[name] = labels if _is_array(labels) else labels["values"]
                self.levels[name] = labels_in(labels)
                if found.attrs.get("ordered"):
                    self.ordered.add(name)
                found = found["codes"]
            elif _encoding(found) in _NULLABLE:
                self.masks[name], found = self._fixed(found["mask"]), found["values"]
            self._arrays[name] = self._fixed(found) if _is_array(found) else None
        return self._arrays[name]

    def sparse_rows(self, name: str) -> int:
        """Return the number of rows to read from a sparse matrix."""
        stored = self.node(name).attrs["shape"][0]
        n_rows = stored if self._committed is None else self._committed
        return self._extent.length(name, n_rows) if self._extent else n_rows

    def _fixed(self, array: Any) -> Any:
        """Return the array as far as the extent reaches, if there is one."""
        if self._extent is None:
            return array
        length = self._committed
        if length is not None and array.path.startswith("X/"):
            indptr = self.group["X/indptr"]
            length = length + 1 if array.path == indptr.path else int(indptr[length])
        return self._extent.array(array.path, array, length)

    def is_sparse(self, name: str) -> bool:
        """Whether the name is that of a group which stands for a matrix."""
        node = self.node(name)
        is_group = isinstance(node, zarr.Group)
        return is_group and (name == "X" or _encoding(node) in ("csr_matrix", "csc_matrix"))

    def part(self, matrix: str, part: str) -> Any:
        """Return one of the arrays of a sparse matrix."""
        return self._fixed(self.node(matrix)[part])

    def parts(self, name: str) -> list[Any]:
        """Return every array that holds some of the named values."""
        if self.is_sparse(name):
            return [self.part(name, part) for part in sorted(PARTS)]
        parts = self.array(name), self.masks.get(name), self.categories.get(name)
        return [part for part in parts if part is not None]

    @cached_property
    def array_names(self) -> list[str]:
        """The arrays at the top of the group, as far as they can be told."""
        if can_be_listed(self._location):
            return sorted(self.group.array_keys())
        # Consolidated metadata goes stale when rows are appended, so it gives only the names.
        group = zarr.open_group(self.group.store, mode="r")
        if group.metadata.consolidated_metadata is not None:
            return sorted(group.array_keys())
        return [name for name in ("X", "y") if self.array(name) is not None]

    @property
    def column_names(self) -> list[str]:
        """The names that may stand for a column."""
        return [*self.array_names, *self._obs_columns]

    def has(self, name: str) -> bool:
        return self._look_up(name) is not None

    def lie_outside_x(self, names: Sequence[str] | None) -> bool:
        """Whether the group holds the named features, and not simply as columns of X."""
        if not names or self.manifest or self._are_columns_of("X", names):
            return False
        return all(map(self.has, names)) or (
            self.is_anndata and any(map(_FURTHER.fullmatch, names))
        )

    def features(self, names: Sequence[str] | None) -> list[Reference]:
        """Find the features. A sparse X stands for any choice of its columns."""
        if self.is_sparse("X") and not self.lie_outside_x(names):
            return [Reference("X", "X")]
        if not (names and self.is_anndata):
            return self.resolve(names, default="X")
        further = _FURTHER.fullmatch(names[0])
        matrix = further["matrix"] if further else "X"
        if tuple(names) == self.labels(matrix, 1):
            return [Reference(matrix, matrix)]
        if self._are_columns_of(matrix, names):  # though obs may have a column of such a name
            return [self._columns_of(matrix)[name] for name in names]
        return [self.find(column) for name in names for column in self._spread(name)]

    def resolve(self, names: str | Sequence[str] | None, default: str) -> list[Reference]:
        if names is None:
            return [] if self.array(default) is None else [Reference(default, default)]
        return [self.find(name) for name in ([names] if isinstance(names, str) else names)]

    def find(self, name: str) -> Reference:
        if found := self._look_up(name):
            return found
        known = [*self.array_names, *self._obs_columns, *self.further_matrices(), *self._labelled]
        if further := _FURTHER.fullmatch(name):
            known += self._columns_of(further["matrix"])
        known, place = list(dict.fromkeys(known)), str(self._location)
        if not can_be_listed(self._location):
            place += ", whose arrays are listed only by consolidated metadata"
        nearest = known[positions([name], known, place)[0]]
        if found := self._look_up(nearest):
            return found
        raise DataError(f"{nearest!r} in {self._location} is not an array. Name one that is.")

    def labels(self, name: str, axis: int) -> Levels | None:
        """Return the names of an array's columns: dgd's, anndata's, or a coordinate of text."""
        if (name, axis) not in self._labels:
            self._labels[name, axis] = self._read_labels(name, axis)
        return self._labels[name, axis]

    def _look_up(self, name: str) -> Reference | None:
        # In dgd's own stores the user's names come first: a feature may be called "y".
        if self.manifest and name in self._labelled:
            return self._labelled[name]
        if self.is_anndata and name != "X" and name not in self._obs_columns:
            # This spares a request to the store for each of thousands of genes.
            further = _FURTHER.fullmatch(name)
            if found := self._columns_of(further["matrix"] if further else "X").get(name):
                return found
        if self.array(name) is not None or self.is_sparse(name):
            return Reference(name, name)
        return self._labelled.get(name)

    @cached_property
    def _labelled(self) -> dict[str, Reference]:
        if self.is_anndata:
            return self._columns_of("X")
        return {
            label: reference
            for name in (("X", "y") if self.manifest else self.array_names)
            for axis in (0, 1)
            for label, reference in self._columns_of(name, axis).items()
        }

    def _columns_of(self, name: str, axis: int = 1) -> dict[str, Reference]:
        if (name, axis) not in self._columns:
            labels = enumerate(self.labels(name, axis) or ())
            self._columns[name, axis] = {each: Reference(each, name, j, axis) for j, each in labels}
        return self._columns[name, axis]

    def _are_columns_of(self, matrix: str, names: Sequence[str]) -> bool:
        return any(set(names) <= set(self.labels(matrix, axis) or ()) for axis in (1, 0))

    def _read_labels(self, name: str, axis: int) -> Levels | None:
        if self.manifest:
            names = {"X": self.manifest.feature_names, "y": self.manifest.target_names}.get(name)
            return tuple(names) if names else None
        if self.is_anndata or self.is_sparse(name):
            return self._anndata_labels(name) if axis else None
        array = self.array(name)
        dimensions = None if array is None else dimensions_of(array)
        if not dimensions or len(dimensions) != 2:
            return None
        coordinate = self.array(dimensions[axis])
        if coordinate is None or not is_text(coordinate):
            return None
        return labels_in(coordinate)

    def _anndata_labels(self, name: str) -> Levels | None:
        """Name columns after their matrix too, so that a model tells which one it was fitted on."""
        if name == "X":
            return None if self.node(name) is None else self._genes
        if not names_a_matrix([name]):
            return None
        if self.is_sparse(name):
            shape = self.node(name).attrs["shape"]
        else:
            shape = getattr(self.array(name), "shape", ())
        if len(shape) != 2:
            return None
        genes = self._genes if name.startswith("layers/") else None
        return tuple(f"{name}/{label}" for label in genes or range(shape[1]))

    @cached_property
    def _genes(self) -> Levels | None:
        """The index of anndata's var, unless it repeats a name."""
        columns = self.group.get("var")
        if columns is None or "_index" not in columns.attrs:
            return None
        names = labels_in(columns[columns.attrs["_index"]])
        return names if len(set(names)) == len(names) else None

    @cached_property
    def _obs_columns(self) -> list[str]:
        return _frame_columns(self.node("obs")) if self.is_anndata else []

    def further_matrices(self) -> list[str]:
        if not (self.is_anndata and can_be_listed(self._location)):
            return []
        folders = [folder for folder in ("layers", "obsm") if self.node(folder) is not None]
        return [f"{folder}/{name}" for folder in folders for name in sorted(self.node(folder))]

    def _spread(self, name: str) -> list[str]:
        """Return the columns of a data frame in obsm, or else just the name."""
        columns = _frame_columns(self.node(name)) if names_a_matrix([name]) else []
        return [f"{name}/{column}" for column in columns] or [name]


def _is_array(node: Any) -> bool:
    return isinstance(node, zarr.Array)


def _encoding(node: Any) -> Any:
    return node.attrs.get("encoding-type") if isinstance(node, zarr.Group) else None


def _frame_columns(node: Any) -> list[str]:
    return list(node.attrs.get("column-order", ())) if _encoding(node) == "dataframe" else []

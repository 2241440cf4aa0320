"""What both zarr readers know about an array's chunks, and how they report a bad one."""

from dataclasses import dataclass
from typing import Any

from dgd.errors import DataError

MAX_CHUNK_BYTES = 2**32


@dataclass(frozen=True)
class ChunkPolicy:
    array: str  # for messages
    fill_missing: bool
    fill_value: Any
    written_by_dgd: bool

    def missing(self, key: str) -> DataError:
        if self.written_by_dgd:
            return self.damaged(key, "is missing")
        return DataError(
            f"Chunk {key} of {self.array} is missing. Either it was lost, or its writer left it "
            f"out because it held only the fill value, {self.fill_value}. In that case, pass "
            'missing_chunks="fill". On a cluster, check also that the workers can reach the path.'
        )

    def damaged(self, key: str, fault: str) -> DataError:
        return DataError(
            f"Chunk {key} of {self.array} {fault}. Restore it from a copy, or write the data again."
        )

"""One `.npz` file of numeric arrays and a JSON header: how models and checkpoints are stored.

Nothing in it is unpickled, and nothing read from it can be larger than the file.
"""

import errno
import io
import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dgd.errors import DataError, format_bytes
from dgd.storage.location import Location
from dgd.storage.records import Arrays, require_version

MAX_HEADER_BYTES = 2**26
_MOST_ARRAYS = 10_000


def write_archive(
    location: Location,
    kind: str,
    version: int,
    header: Mapping[str, Any],
    arrays: Arrays,
    once: bool = False,
) -> None:
    """Write `header` and `arrays` as one file. With `once`, a file that is there already stays."""
    text = json.dumps({"format": f"dgd {kind}", "format_version": version, **header}).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise DataError(
            f"The {kind}'s names take {format_bytes(len(text))}; the limit is "
            f"{format_bytes(MAX_HEADER_BYTES)}. Use shorter names, or none."
        )
    members: dict[str, Any] = {"header": np.frombuffer(text, np.uint8), **arrays}
    with io.BytesIO() if once else location.replacing() as file:
        np.savez(file, allow_pickle=False, **members)
        if once:
            location.create(file.getvalue())  # type: ignore[attr-defined]


@contextmanager
def read_archive(
    location: Location, kind: str, newest: int
) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """Yield the header and the arrays. A fault in using them is reported as damage too."""
    if not location.fs.isfile(location.path):
        raise FileNotFoundError(f"There is no {kind} file at {location}. Check the path.")
    with location.fs.open(location.path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _require_modest(archive, location.fs.size(location.path))
                header = json.loads(_read_array(archive, "header.npy").tobytes())
                if header["format"] != f"dgd {kind}":
                    raise ValueError(f"it is a {header['format']!r:.40}")
                require_version(location, header["format_version"], newest)
                names = set(archive.namelist()) - {"header.npy"}
                arrays = {name.removesuffix(".npy"): _read_array(archive, name) for name in names}
            yield header, arrays
        except DataError:
            raise
        except Exception as error:  # zipfile, json and numpy each fail in many ways
            if isinstance(error, OSError) and error.errno != errno.EINVAL:  # not a wild offset
                raise
            raise DataError(
                f"{location} is not a dgd {kind} file, or is damaged: {error!s:.200}. "
                "Restore it from a copy, or fit again."
            ) from error


def _require_modest(archive: zipfile.ZipFile, file_size: int) -> None:
    members = archive.infolist()
    if len(members) > _MOST_ARRAYS:
        raise ValueError(f"it has over {_MOST_ARRAYS:,} arrays")
    if archive.getinfo("header.npy").file_size > MAX_HEADER_BYTES + 1024:
        raise ValueError(f"its header is over {format_bytes(MAX_HEADER_BYTES)}")
    # Allow for a file that was zipped again, but not for one built to fill the memory.
    if sum(member.file_size for member in members) > file_size + 2**24:
        raise ValueError("it unpacks to much more than its size")


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with archive.open(name) as member:
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{name} has an unknown layout")
        shape, _, dtype = npy.read_array_header_1_0(member)
        size = member.tell() + math.prod(shape) * dtype.itemsize
        if dtype.kind not in "biuf" or size != archive.getinfo(name).file_size:
            raise ValueError(f"{name} is not the numeric array that it claims to be")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)

"""Where a group's files are: in a folder, in a zip file, or on a web server."""

from dgd.errors import DataError, listing
from dgd.formats.zarr.zipped import ZipMembers
from dgd.storage.location import Location

METADATA_FILES = "zarr.json", ".zgroup", ".zarray"


def can_be_listed(location: Location) -> bool:
    """Whether a folder's files can be told. A web server's index page may hold anything."""
    protocol = location.fs.protocol  # not the path's, which a zip file's members share
    return not {"http", "https"} & {*([protocol] if isinstance(protocol, str) else protocol)}


def group_folder(location: Location) -> Location:
    """Return the folder of the group at `location`, on a file system that suits its readers."""
    if not can_be_listed(location):
        from dgd.formats.zarr.web import WebFiles

        location = Location(WebFiles(**location.storage_options), location.path)
    if location.path.lower().endswith(".zip") and _is_archive(location):
        return _folder_in(location)
    if not any((location / name).exists() for name in ("", *METADATA_FILES)):
        raise FileNotFoundError(f"There is no dataset at {location}. Check the path.")
    return location


def _is_archive(location: Location) -> bool:
    return location.exists() and location.fs.isfile(location.path)


def _folder_in(archive: Location) -> Location:
    """Return the group at the root of a zip file, or in its one top folder that has any."""
    root = Location(ZipMembers(archive), archive.path)
    for folders in [root], [root / name for name in root.names()]:
        groups = [
            f for f in folders if any(f.fs.isfile((f / name).path) for name in METADATA_FILES)
        ]
        if len(groups) == 1:
            return groups[0]
    raise DataError(
        f"{archive} must hold one zarr group, at its root or in a top folder. It has "
        f"{listing(root.names()) or 'nothing'}. Unpack it, and open what you need."
    )

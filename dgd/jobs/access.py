"""The way to a job's folder and data."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from dgd.jobs.folder import Folder
from dgd.storage.location import Location, StorageOptions

if TYPE_CHECKING:
    from dgd.data.dataset import Dataset
    from dgd.data.recipes import Recipe

_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|connection", re.IGNORECASE)
_STORAGE_VARIABLES = "AWS_", "AZURE_", "FSSPEC_"
_SECRET_IN_URL = re.compile(
    r"(://[^/:@\s]*:(?=[^/@\s]+@)|[?&][\w-]*(?:sig|signature|token|credential|keyid)=)[^&@\s'\"]+",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Access:
    """A job's URL and credentials. It travels with the tasks, and is never written down."""

    url: str
    folder_options: StorageOptions = field(repr=False)
    data_options: StorageOptions = field(repr=False)

    @property
    def folder(self) -> Folder:
        return Folder(Location.of(self.url, self.folder_options))

    def data(self, recipe: "Recipe") -> "Dataset":
        from dgd.data.recipes import follow

        return follow(recipe, self.data_options)

    def without_secrets(self, text: str) -> str:
        """Mask the credentials in `text`: storage libraries sometimes quote one in an error."""
        variables = {k: v for k, v in os.environ.items() if k.startswith(_STORAGE_VARIABLES)}
        options = {"folder": self.folder_options, "data": self.data_options, **variables}
        for secret in sorted(_credentials(options), key=len, reverse=True):  # one may hold another
            text = text.replace(secret, "***")
        return _SECRET_IN_URL.sub(r"\1***", text)


def require_no_credentials(recipe: "Recipe") -> None:
    """Raise if a URL in `recipe`, which will be written down, may hold a credential."""
    paths = [recipe.get("open", {}).get("path"), *recipe.get("arrays", {}).get("paths", ())]
    paths += (entry["path"] for entry in recipe.get("files", {}).get("list", ()))
    for parts in (urlsplit(path) for path in paths if path and "://" in path):
        if parts.password or parts.query:
            raise ValueError(
                "The data's URL has a password or a query, and a job folder must not hold "
                "credentials. Pass them as storage_options."
            )


def _credentials(value: Any, sensitive: bool = False) -> Iterator[str]:
    """Yield the strings in nested options whose names suggest a secret."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _credentials(item, sensitive or bool(_SECRET_NAME.search(str(name))))
    elif sensitive and isinstance(value, str) and len(value) > 3:
        yield value

"""The way to a job's files and data. It travels with the tasks, and is never written down."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from dgd.data import recipes
from dgd.data.dataset import Dataset
from dgd.jobs.folder import Folder
from dgd.storage.location import Location, StorageOptions

_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|connection", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    url: str
    folder_options: StorageOptions = field(repr=False)
    data_options: StorageOptions = field(repr=False)

    @property
    def folder(self) -> Folder:
        return Folder(Location.of(self.url, self.folder_options))

    def data(self, description: Mapping[str, Any]) -> Dataset:
        return recipes.follow(description["data"], self.data_options)

    def without_secrets(self, text: str) -> str:
        """Storage libraries sometimes quote a credential in an error."""
        for secret in _secrets({"folder": self.folder_options, "data": self.data_options}):
            text = text.replace(secret, "***")
        return text


def require_no_credentials(recipe: Mapping[str, Any]) -> None:
    paths = [recipe.get("open", {}).get("path"), *recipe.get("arrays", {}).get("paths", ())]
    for parts in (urlsplit(path) for path in paths if path and "://" in path):
        if parts.password or parts.query:
            raise ValueError(
                "The data's URL has a password or a query, and a job folder must not hold "
                "credentials. Pass them as storage_options."
            )


def _secrets(value: Any, sensitive: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, sensitive or bool(_SECRET_NAME.search(str(name))))
    elif sensitive and isinstance(value, str) and len(value) > 3:
        yield value

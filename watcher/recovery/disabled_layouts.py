"""The layouts of other packages that have failed, left in the store's cache for `status`."""

import os
import sys
from typing import TypedDict

from runstow.store.repository import Cache, Repository
from runstow.store.system.paths import path_key


class _Record(TypedDict):
    """One layout's failure."""

    text: str
    directory: str  # the one that it failed in, or "" if it could not be loaded
    environment: str  # Several may share a store, each with its own packages.


class DisabledLayouts:
    """The owner of these records."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._cache: Cache[_Record] = repository.cache("layouts")

    def problems(self) -> list[str]:
        """A line for each. One that failed in a directory which is gone may work again."""
        records = [record for _, record in self._cache.items()]
        standing = [each for each in records if os.path.isdir(each["directory"] or "/")]
        return sorted({record["text"] for record in standing})

    def update(self, directory: str) -> None:
        """After a look at `directory`: note what has failed, and drop what works or is gone."""
        from runstow.watcher.layouts import registry  # `status` starts faster without it.

        installed = {
            path_key(f"{sys.prefix}:{plugin.package}:{plugin.name}"): plugin.failure
            for plugin in registry.plugins()
        }
        recorded = dict(self._cache.items())
        for key, record in recorded.items():
            if record["environment"] != sys.prefix or installed.get(key):
                continue
            if key not in installed or record["directory"] in ("", directory):
                self._cache.remove(key)
        for key, failure in installed.items():
            if failure is None:
                continue
            record = _Record(text=failure.text, directory=failure.directory, environment=sys.prefix)
            if record != recorded.get(key) and self._repository.exists():
                self._repository.open()
                self._cache.write(record, key)

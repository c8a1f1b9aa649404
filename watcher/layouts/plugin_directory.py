"""The `api.Directory` that another package's layout is given."""

import json
import os
from collections.abc import Callable, Mapping, Set
from types import MappingProxyType
from typing import TypeVar

from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

_T = TypeVar("_T")


class PluginDirectory:
    """A folder of a view, through which the listing that other layouts share can't be changed.

    `owner` names the layout and its version, so that what it remembers is its own.
    """

    def __init__(self, view: View, folder: Folder, owner: str) -> None:
        self._view = view
        self._folder = folder
        self._owner = owner
        self._subfolders: dict[str, PluginDirectory] = {}

    @property
    def path(self) -> str:
        return self._folder.path

    @property
    def files(self) -> Mapping[str, os.stat_result]:
        return MappingProxyType(self._folder.files)

    @property
    def folders(self) -> Set[str]:
        return frozenset(self._folder.dirs)

    def at(self, name: str) -> str:
        return self._folder.at(name)

    def sub(self, name: str) -> "PluginDirectory":
        if name not in self._folder.dirs:
            raise LookupError(f"{self.path} has no folder {name!r}")
        if name not in self._subfolders:
            inner = self._folder.sub(name)
            self._subfolders[name] = PluginDirectory(self._view, inner, self._owner)
        return self._subfolders[name]

    def damage(self, name: str) -> str | None:
        return self._view.damage(self._file(name))

    def once(self, what: str, name: str, work: Callable[[], _T]) -> _T:
        # As text it is known to be JSON, and the caller can't change what is remembered.
        paths = [self._file(name)]
        text = self._view.once(f"{self._owner}:{what}", paths, lambda: json.dumps(work()))
        value: _T = json.loads(text)
        return value

    def _file(self, name: str) -> str:
        if name not in self._folder.files:
            raise LookupError(f"{self.path} has no file {name!r}")
        return self.at(name)

    def has_changed(self) -> bool:
        """Whether it, or a subfolder that was asked for, is no longer as it was listed."""
        inner = self._subfolders.values()
        return self._folder.has_changed() or any(each.has_changed() for each in inner)

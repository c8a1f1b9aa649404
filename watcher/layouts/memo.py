"""What was learnt about one directory's files, kept between looks so that none is read twice."""

import functools
from typing import Any, TypedDict

from runstow.store.repository import Cache, Repository
from runstow.store.system.paths import path_key

# By key: the version that a value holds for, and that value.
_Entries = dict[str, list[Any]]


class _Saved(TypedDict):
    """A memo in the store's cache."""

    path: str
    memo: _Entries


class Memo:
    """JSON values, each of which holds for one version of some files."""

    def __init__(self, repository: Repository, path: str) -> None:
        self._repository = repository
        self._path = path
        self._used: _Entries = {}
        self._must_save = False

    @property
    def _cache(self) -> Cache[_Saved]:
        return self._repository.cache("sites")

    @functools.cached_property
    def _saved(self) -> _Entries:
        saved = self._cache.read(path_key(self._path))
        return saved["memo"] if saved else {}

    def has(self, key: str, version: str) -> bool:
        entry = self._used.get(key) or self._saved.get(key)
        if not entry or entry[0] != version:
            return False
        self._used[key] = entry
        return True

    def recall(self, key: str, version: str) -> Any:
        """The value that was remembered for this version, or None."""
        return self._used[key][1] if self.has(key, version) else None

    def remember(self, key: str, version: str, value: Any) -> None:
        self._used[key] = [version, value]

    def for_next_look(self) -> "Memo":
        """A memo that knows all that this one does, and has used none of it yet."""
        memo = Memo(self._repository, self._path)
        memo._saved = self._saved | self._used
        memo._must_save = True
        return memo

    def save(self) -> None:
        """Keep what this look has used. The rest was about files that have changed or gone."""
        if self._repository.exists() and (self._must_save or self._used != self._saved):
            self._repository.open()
            self._cache.write({"path": self._path, "memo": self._used}, path_key(self._path))

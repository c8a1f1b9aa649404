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

    def __init__(self, repository: Repository, path: str, part_name: str = "") -> None:
        self._repository = repository
        self._path = path
        self._part_name = part_name
        self._parts: dict[str, Memo] = {}
        self._used: _Entries = {}
        self._must_save = False

    @property
    def _cache(self) -> Cache[_Saved]:
        return self._repository.cache("sites")

    @property
    def _key(self) -> str:
        key = path_key(self._path)
        return f"{key}-{self._part_name}" if self._part_name else key

    @functools.cached_property
    def _saved(self) -> _Entries:
        saved = self._cache.read(self._key)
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

    def forget(self, key: str) -> None:
        self._used.pop(key, None)
        if self._saved.pop(key, None):
            self._must_save = True

    def keep_unused(self) -> None:
        """Have `save` drop nothing, as this look has not seen all files."""
        self._used = self._saved | self._used

    def part(self, name: str) -> "Memo":
        """A memo for bulky values. A look that doesn't ask for it neither loads nor saves it."""
        if name not in self._parts:
            self._parts[name] = Memo(self._repository, self._path, name)
        return self._parts[name]

    def for_next_look(self) -> "Memo":
        """A memo that knows all that this one does, and has used none of it yet."""
        memo = Memo(self._repository, self._path, self._part_name)
        memo._parts = {name: part.for_next_look() for name, part in self._parts.items()}
        memo._saved = self._saved | self._used
        memo._must_save = True
        return memo

    def save(self) -> None:
        """Keep what this look has used. The rest was about files that have changed or gone."""
        if self._repository.exists() and (self._must_save or self._used != self._saved):
            self._repository.open()
            self._cache.write({"path": self._path, "memo": self._used}, self._key)
        for part in self._parts.values():
            part.save()

"""All the hashes in some trees. Snapshots share most folders, so each is parsed only once."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.maintenance.expiry.saves import UNREADABLE
from runstow.store.system import progress

# That is 16 MB.
_MAX_REMEMBERED = 2_000_000
# What a folder takes in memory besides its members, counted as so many of those.
_FOLDER_COST = 60


def short(digest: str) -> int:
    """A hash's first 64 bits. If two were ever equal, one more entry would be kept."""
    return int(digest[:16], 16)


class _Folder(NamedTuple):
    """One tree's members."""

    short_hashes: "array[int]"
    subfolders: list[str]


class Contents:
    """Remembers folders from turn to turn."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._folders: dict[str, _Folder] = {}
        self._size = 0

    def short_hashes_in(self, trees: Iterable[str]) -> set[int]:
        """Those of the trees themselves too. What can't be read adds no members."""
        found: set[int] = set()
        seen = set(trees)
        todo = list(seen)
        while todo:
            digest = todo.pop()
            found.add(short(digest))
            folder = self._folders.get(digest) or self._read(digest)
            found.update(folder.short_hashes)
            todo += [subfolder for subfolder in folder.subfolders if subfolder not in seen]
            seen.update(folder.subfolders)
        return found

    def _read(self, digest: str) -> _Folder:
        progress.advance()
        try:
            members = objects.read_tree(self._root, digest)
        except UNREADABLE:
            return _Folder(array("Q"), [])
        folder = _Folder(
            array("Q", [short(node.hash) for node in members if node.kind == "file"]),
            [node.hash for node in members if node.type == "tree"],
        )
        if self._size > _MAX_REMEMBERED:
            self._folders.clear()
            self._size = 0
        self._folders[digest] = folder
        self._size += len(members) + _FOLDER_COST * (1 + len(folder.subfolders))
        return folder

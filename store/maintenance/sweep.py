"""The second half of gc: removing the objects, views and leftovers that are not marked."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from runstow.store.core import file_names, objects, scratch, views
from runstow.store.core.packed import pieces, recipes
from runstow.store.errors import DamageError
from runstow.store.maintenance import quarantine
from runstow.store.maintenance.reachability import Marks, Reachable
from runstow.store.system import disk, progress


@dataclass
class Collected:
    """What gc did, or with `dry_run` would do."""

    entries_expired: int = 0
    objects_removed: int = 0
    leftovers_removed: int = 0
    bytes_freed: int = 0
    # These are not needed any more, but were resolved or written within the grace period.
    bytes_in_grace: int = 0


class Sweep:
    """One sweep of the store. With `dry_run`, it only counts."""

    def __init__(self, marks: Marks, grace_seconds: float, *, dry_run: bool) -> None:
        self._root = marks.root
        self._marks = marks
        self._grace_seconds = grace_seconds
        self._dry_run = dry_run
        self._leased = Reachable(marks.root)
        self._kept_packs: list[str] = []
        self._kept_hashes: set[str] = set()
        self._pieces_of_removed_packs: set[str] = set()
        self._links_removed: Counter[int] = Counter()
        self._result = Collected()

    def run(self) -> Collected:
        leased_views = self._leased.add_leased(self._grace_seconds)
        for name in set(disk.list_names(self._root.at("views"))) - leased_views:
            self._result.bytes_freed -= views.reflinked_bytes(self._root, name)
            self._remove(self._root.at(f"views/{name}"))
        for path in scratch.leftovers(self._root):
            self._result.leftovers_removed += 1
            self._remove(path)
        # What names an object goes before it, so that no crash leaves a name without its object.
        for area in ("trees", "packs", "blobs"):
            self._sweep_area(area)
        self._sweep_pieces()
        return self._result

    def _sweep_area(self, area: str) -> None:
        root = self._root
        for digest in objects.each(root, area):
            path = root.object_path(area, digest)
            if not self._marks.keeps(digest):
                if not self._is_in_grace(path, digest):
                    self._remove_unmarked(area, digest, path)
                    continue
                self._result.bytes_in_grace += os.lstat(path).st_size
            self._kept_hashes.add(digest)
            if area == "packs":
                self._kept_packs.append(digest)

    def _remove_unmarked(self, area: str, digest: str, path: str) -> None:
        if area == "packs":
            self._pieces_of_removed_packs |= recipes.pieces_of(self._root, digest, lenient=True)
        self._remove_object(path)
        if not self._dry_run:
            file_names.forget(self._root, digest)

    def _is_in_grace(self, path: str, digest: str) -> bool:
        if digest in self._leased.hashes:
            return True
        return digest not in self._marks.released.hashes and self._is_young(path)

    def _is_young(self, path: str) -> bool:
        """A pull that was interrupted goes on from what it has, though no log names that yet."""
        return self._root.clock.now() - os.lstat(path).st_mtime < self._grace_seconds

    def _sweep_pieces(self) -> None:
        root = self._root
        try:
            needed = recipes.needed_pieces(root, self._kept_packs)
        except DamageError as error:
            raise DamageError(f"{error}; gc has deleted no piece of any pack") from None
        stored = set(objects.each(root, "pieces"))
        unneeded = stored - needed
        spared = self._pieces_in_grace(unneeded) | self._pieces_of_quarantined_recipes()
        kept = pieces.with_bases(root, spared, lenient=True)
        missing_objects = self._marks.needed.hashes - self._kept_hashes
        missing_pieces = needed - stored
        if missing_objects or missing_pieces:
            kept |= self._possible_remains(unneeded - kept)
        for digest in sorted(unneeded - kept):
            self._remove_object(root.object_path("pieces", digest))

    def _pieces_of_quarantined_recipes(self) -> set[str]:
        """The pieces that quarantined recipes name, for files that are wanted and not healed."""
        found = set()
        for digest, path in quarantine.recipes(self._root):
            if self._marks.keeps(digest) and digest not in self._kept_hashes:
                found |= quarantine.hashes_in(path)
        return found

    def _possible_remains(self, unneeded: set[str]) -> set[str]:
        """The pieces that a missing recipe may name, or that a missing piece may be based on."""
        of_no_recipe = unneeded - self._pieces_of_removed_packs
        if of_no_recipe:
            warnings.warn(
                "gc has kept pieces that may be all that is left of a missing file;"
                " `runstow verify` says what is missing",
                stacklevel=2,
            )
        return pieces.with_bases(self._root, of_no_recipe, lenient=True)

    def _pieces_in_grace(self, unneeded: set[str]) -> set[str]:
        root = self._root
        released = pieces.with_bases(root, self._pieces_of_removed_packs, lenient=True)
        return {
            digest
            for digest in unneeded - released
            if self._is_young(root.object_path("pieces", digest))
        }

    def _remove_object(self, path: str) -> None:
        self._result.objects_removed += 1
        self._remove(path)

    def _remove(self, path: str) -> None:
        progress.advance()
        if not self._dry_run:
            self._result.bytes_freed += disk.remove(path)
            return
        # A file's bytes are freed only with its last hard link.
        for file in _files_at(path):
            status = disk.lstat(file)
            if status is None:
                continue
            self._links_removed[status.st_ino] += 1
            if self._links_removed[status.st_ino] == status.st_nlink:
                self._result.bytes_freed += status.st_size


def _files_at(path: str) -> Iterator[str]:
    """The path itself, or if it is a folder, all files below it."""
    if not os.path.isdir(path):
        yield path
        return
    for folder, _, names in os.walk(path):
        for name in names:
            yield f"{folder}/{name}"

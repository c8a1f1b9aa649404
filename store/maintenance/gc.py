"""gc: mark without a lock, mark again what changed, then sweep while writers wait."""

import functools
import os
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass

from runstow.store.core import caches, file_names, locking, names, objects, reserve, scratch, views
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.root import GRACE_SECONDS, Root
from runstow.store.errors import DamageError
from runstow.store.history import journal, refs
from runstow.store.history.entry import Move
from runstow.store.history.journal import Journal
from runstow.store.history.refs import Ref, Spans
from runstow.store.maintenance import reachability, retention
from runstow.store.maintenance.reachability import Marks
from runstow.store.system import disk, progress
from runstow.store.system.paths import is_within
from runstow.store.system.versions import FileVersion


@dataclass
class Collected:
    """What gc did, or with `dry_run` would do."""

    entries_expired: int = 0
    objects_removed: int = 0
    leftovers_removed: int = 0
    bytes_freed: int = 0
    # Not needed any more, but resolved or written within the grace period.
    bytes_in_grace: int = 0


def collect(
    root: Root,
    rule: retention.Rule | None,
    prefix: str,
    grace_seconds: float,
    dry_run: bool = False,
) -> Collected:
    with locking.lock(root, "gc"):  # another's sweep would look like damage to this one's marking
        return _collect(root, rule, prefix, grace_seconds, dry_run)


def collect_garbage(root: Root) -> Collected:
    """Do what `runstow gc` does without options."""
    rule = retention.by_hand(keep_last=None, keep_within=None, grace_seconds=GRACE_SECONDS)
    return collect(root, rule, "", GRACE_SECONDS)


def _collect(
    root: Root, rule: retention.Rule | None, prefix: str, grace_seconds: float, dry_run: bool
) -> Collected:
    result, marks, is_matched = Collected(), Marks(root), not prefix
    planned: list[tuple[Ref, Spans]] = []
    versions: dict[str, list[object]] = {}
    for ref in refs.each(root, pins=True):
        versions[ref.escaped] = _version(ref.logs())
        is_covered = rule and is_within(ref.name, prefix)
        is_matched |= bool(is_covered)
        spans, number = retention.spans_of(rule(ref) if rule and is_covered else ())
        result.entries_expired += number
        planned += [(ref, spans)] if number else []
        for item in ref.standing():
            if isinstance(item, Move):
                item.expired |= item in spans
                marks.add_move(item)
            else:
                marks.bad_lines[item] = ref
    if not is_matched:
        warnings.warn(f"no ref is at or below {prefix!r}", stacklevel=4)
    _require_readable(marks)
    with ExitStack() as stack:
        if not dry_run:
            for ref, spans in planned:
                reserve.even_if_full(root, functools.partial(ref.expire, spans))
                versions[ref.escaped] = []
            stack.enter_context(locking.sweeping(root))
            for ref in refs.each(root, pins=True):
                if versions.get(ref.escaped) != _version(ref.logs()):
                    marks.add_ref(ref)
                    _sync_logs(ref)
        for path in Journal(root).paths():
            marks.add_journal(path)
        _require_readable(marks)
        _Sweep(root, grace_seconds, dry_run, result).run(marks)
    if not dry_run:
        _tidy_caches(root, grace_seconds)
        reserve.refill(root)
    return result


def _version(paths: list[str]) -> list[object]:
    return [(status := disk.lstat(path)) and FileVersion.of(status) for path in paths]


def _sync_logs(ref: Ref) -> None:
    """An expiry whose writer died before its fsync must not come undone after the sweep."""
    if os.path.exists(ref.path):
        disk.sync_path(ref.path)


def _require_readable(marks: Marks) -> None:
    advice = "gc has deleted nothing. Run `runstow verify --repair`"
    for line in marks.bad_lines:
        raise DamageError(f"{line}; {advice}")
    way_out = "; if that fails, `rm` the refs that it names, and run `gc --grace 0`"
    damaged = {d for d in marks.wanted.unreadable if objects.kind_of(marks.root, d)}
    for digest in sorted(marks.needed.unreadable | damaged):
        raise DamageError(f"the tree {digest[:12]} is missing or damaged; {advice}{way_out}")


class _Sweep:
    def __init__(self, root: Root, grace_seconds: float, dry_run: bool, result: Collected) -> None:
        self._root, self._grace, self._dry_run, self._result = root, grace_seconds, dry_run, result
        self._links_dropped: dict[int, int] = {}

    def run(self, marks: Marks) -> None:
        root, leased = self._root, reachability.Reachable(self._root)
        recent = views.leased(root, self._grace)
        for digest in filter(names.is_hash, recent):
            leased.add(digest, objects.kind_of(root, digest))
        for name in set(disk.list_names(root.at("views"))) - recent:
            self._remove(root.at(f"views/{name}"))
        for path in scratch.leftovers(root):
            self._result.leftovers_removed += 1
            self._remove(path)
        packed, dropped = [], set[str]()
        # What names an object goes before it, so that no crash leaves a name without its object.
        for area in ("trees", "packs", "blobs"):
            for digest in objects.each(root, area):
                path = root.object_path(area, digest)
                if marks.keeps(digest) or self._is_spared(path, digest, marks, leased):
                    packed += [digest] if area == "packs" else []
                    continue
                dropped |= (
                    recipes.pieces_of(root, digest, lenient=True) if area == "packs" else set()
                )
                self._remove_object(path)
                if not self._dry_run:
                    file_names.forget(root, digest)
        self._sweep_pieces(packed, dropped)

    def _is_spared(
        self, path: str, digest: str, marks: Marks, leased: reachability.Reachable
    ) -> bool:
        is_spared = digest in leased.hashes or (
            digest not in marks.released.hashes and self._is_young(path)
        )
        self._result.bytes_in_grace += os.lstat(path).st_size if is_spared else 0
        return is_spared

    def _is_young(self, path: str) -> bool:
        """A pull that was interrupted goes on from what it has, though no log names that yet."""
        return time.time() - os.lstat(path).st_mtime < self._grace

    def _sweep_pieces(self, packed: list[str], dropped: set[str]) -> None:
        root = self._root
        try:
            named = {piece for digest in packed for piece in recipes.pieces_of(root, digest)}
            needed = pieces.with_bases(root, named)
        except DamageError as error:
            raise DamageError(f"{error}; gc has deleted no piece of any pack") from None
        dropped = pieces.with_bases(root, dropped, lenient=True)
        for digest in objects.each(root, "pieces"):
            path = root.object_path("pieces", digest)
            if digest not in needed and (digest in dropped or not self._is_young(path)):
                self._remove_object(path)

    def _remove_object(self, path: str) -> None:
        self._result.objects_removed += 1
        self._remove(path)

    def _remove(self, path: str) -> None:
        progress.advance()
        if not self._dry_run:
            self._result.bytes_freed += disk.remove(path)
            return
        inner = (f"{folder}/{name}" for folder, _, files in os.walk(path) for name in files)
        for status in filter(None, map(disk.lstat, inner if os.path.isdir(path) else [path])):
            links = self._links_dropped[status.st_ino] = (
                self._links_dropped.get(status.st_ino, 0) + 1
            )
            self._result.bytes_freed += status.st_size if links == status.st_nlink else 0


def _tidy_caches(root: Root, grace_seconds: float) -> None:
    """Notes on files and runs that are gone, and what has been in quarantine long enough."""
    caches.tidy(root, older_than_seconds=max(grace_seconds, 60))
    for name in disk.list_names(root.at("quarantine")):
        status = disk.lstat(path := root.at(f"quarantine/{name}"))
        if status and time.time() - status.st_ctime > journal.KEEP_SECONDS:
            disk.remove(path)

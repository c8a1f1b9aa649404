"""gc: mark without a lock, mark again what changed, then sweep while writers wait."""

import os
import warnings
from contextlib import ExitStack

from runstow.store.core import caches, locking, objects, reserve
from runstow.store.core.root import GRACE_SECONDS, Root
from runstow.store.errors import DamageError
from runstow.store.history import refs
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref, Spans
from runstow.store.maintenance import quarantine, retention
from runstow.store.maintenance.reachability import Marks
from runstow.store.maintenance.sweep import Collected, Sweep
from runstow.store.system import disk
from runstow.store.system.paths import is_within
from runstow.store.system.versions import FileVersion

__all__ = ["Collected", "collect", "collect_garbage"]

_LogVersions = list[FileVersion | None]
_LEAST_CACHE_AGE_SECONDS = 60


def collect(
    root: Root, rule: retention.Rule, prefix: str, grace_seconds: float, *, dry_run: bool = False
) -> Collected:
    """Expire what `rule` picks at or below `prefix`, and remove all that nothing needs."""
    # Another gc's sweep would look like damage to this one's marking.
    with locking.lock(root, "gc"):
        marking = _Marking(root)
        marking.mark_all(rule, prefix)
        if prefix and not marking.has_matched:
            warnings.warn(f"no ref is at or below {prefix!r}", stacklevel=3)
        marks = marking.marks
        _require_readable(marks)
        with ExitStack() as stack:
            if not dry_run:
                marking.record_expiries()
                stack.enter_context(locking.sweeping(root))
                marking.mark_changed()
            marks.add_repairs()
            _require_readable(marks)
            result = Sweep(marks, grace_seconds, dry_run=dry_run).run()
        result.entries_expired = marking.entries_expired
        if not dry_run:
            caches.tidy(root, older_than_seconds=max(grace_seconds, _LEAST_CACHE_AGE_SECONDS))
            quarantine.tidy(root)
            reserve.refill(root)
        return result


def collect_garbage(root: Root) -> Collected:
    """Do what `runstow gc` does without options."""
    rule = retention.by_hand(keep_last=None, keep_within=None, grace_seconds=GRACE_SECONDS)
    return collect(root, rule, "", GRACE_SECONDS)


class _Marking:
    """gc's two passes over the refs, and the expiries that it records between them."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._planned: list[tuple[Ref, Spans]] = []
        self._marked_versions: dict[str, _LogVersions] = {}
        self.marks = Marks(root)
        self.entries_expired = 0
        self.has_matched = False

    def mark_all(self, rule: retention.Rule, prefix: str) -> None:
        """Mark every ref, as if the entries that `rule` picks had expired already."""
        for ref in refs.each(self._root, pins=True):
            self._marked_versions[ref.escaped] = _log_versions(ref)
            expiring = Spans()
            if is_within(ref.name, prefix):
                self.has_matched = True
                expiring, number = retention.spans_of(rule(ref))
                self.entries_expired += number
                if number:
                    self._planned.append((ref, expiring))
            for item in ref.standing():
                if isinstance(item, Move):
                    item.expired |= item in expiring
                    self.marks.add_move(item)
                else:
                    self.marks.bad_lines[item] = ref

    def record_expiries(self) -> None:
        for ref, spans in self._planned:
            retention.expire_spans(ref, spans)
            self._marked_versions.pop(ref.escaped, None)

    def mark_changed(self) -> None:
        """Mark the refs that were written to since the first pass. Writers must be waiting."""
        for ref in refs.each(self._root, pins=True):
            if self._marked_versions.get(ref.escaped) == _log_versions(ref):
                continue
            self.marks.add_ref(ref)
            # An expiry whose writer died before its fsync must not come undone after the sweep.
            if os.path.exists(ref.path):
                disk.sync_path(ref.path)


def _log_versions(ref: Ref) -> _LogVersions:
    statuses = map(disk.lstat, ref.logs())
    return [FileVersion.of(status) if status else None for status in statuses]


def _require_readable(marks: Marks) -> None:
    """Refuse to go on if a log or a tree can't be read, since it may name anything."""
    advice = "gc has deleted nothing. Run `runstow verify --repair`"
    if marks.bad_lines:
        raise DamageError(f"{next(iter(marks.bad_lines))}; {advice}")
    damaged = {digest for digest in marks.wanted.unreadable if objects.kind_of(marks.root, digest)}
    unreadable = marks.needed.unreadable | damaged
    if unreadable:
        raise DamageError(
            f"the tree {min(unreadable)[:12]} is missing or damaged; {advice};"
            " if that fails, `rm` the refs that it names, and run `gc --grace 0`"
        )

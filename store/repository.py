"""The store as runstow's own watcher, writers and commands use it. It is not public.

They go through this module, `upkeep`, `pushing` and `resuming`, and never into the store's folders.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from runstow.store import api
from runstow.store.api import Store
from runstow.store.core import locking, names, opening, reserve
from runstow.store.core.batch import Batch, CollectedError
from runstow.store.core.caches import Cache
from runstow.store.core.checksums import Record
from runstow.store.core.ingest import ChangedError, Member, Plan
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.history import (
    checkpoint_names,
    meta,
    metrics,
    overview,
    publishing,
    refs,
    restores,
    snapshot_draft,
    snapshots,
)
from runstow.store.history.checkpoint_names import Checkpoint
from runstow.store.history.entry import Move
from runstow.store.history.journal import Begin, End, FileState, Journal, Step, repairs_in
from runstow.store.history.metrics import Metrics, ReadMetrics
from runstow.store.history.overview import Overview
from runstow.store.history.publishing import NewEntry, NewFile, Published
from runstow.store.history.refs import Ref
from runstow.store.history.refs import note as entry_fields
from runstow.store.history.runs import StoredRun
from runstow.store.history.snapshot_draft import Draft
from runstow.store.history.snapshots import SERIES, Item, Listing, Scope, Snapshot, SnapshotField
from runstow.store.repairs.content import Content
from runstow.store.system import disk, locks
from runstow.store.system.clock import SYSTEM_CLOCK, Clock

__all__ = [
    "SERIES",
    "Batch",
    "Begin",
    "Cache",
    "ChangedError",
    "Checkpoint",
    "CollectedError",
    "Content",
    "Draft",
    "End",
    "FileState",
    "Item",
    "Journal",
    "Listing",
    "Member",
    "Metrics",
    "Move",
    "NewEntry",
    "NewFile",
    "Node",
    "Overview",
    "Plan",
    "Published",
    "ReadMetrics",
    "Record",
    "Ref",
    "Repository",
    "Scope",
    "Snapshot",
    "SnapshotField",
    "Step",
    "StoredRun",
    "checkpoint_names",
    "entry_fields",
    "meta",
    "metrics",
    "names",
    "repairs_in",
    "root_of",
]
_T = TypeVar("_T")


class Repository:
    """One store: its refs, content, repair journal, caches, settings and locks."""

    def __init__(self, path: str | None = None, clock: Clock = SYSTEM_CLOCK) -> None:
        self._root = Root(path, clock)
        self.path = self._root.path
        self.clock = clock
        self.content = Content(self._root)
        self.journal = Journal(self._root)

    @classmethod
    def of(cls, store: Store) -> "Repository":
        """The inner interface of a `Store` that a program has passed in."""
        root = api.root_of(store)
        return cls(None if root.is_default else root.path, root.clock)

    def exists(self) -> bool:
        return opening.exists(self._root)

    def open(self) -> "Repository":
        opening.open_store(self._root)
        return self

    def create(self) -> "Repository":
        """Open the store, making it first if it isn't there."""
        opening.create(self._root)
        return self

    def ref(self, name: str) -> Ref:
        """A ref, which need not exist yet. Reading it needs an open store."""
        return Ref(self._root, name)

    def refs(self, prefix: str = "") -> Iterator[Ref]:
        return refs.each(self._root, prefix)

    def overview(self, pick: Callable[[list[Move]], list[Move]]) -> Overview:
        return overview.read(self._root, pick)

    def snapshots(self, run: str) -> Iterator[Snapshot]:
        """A run's snapshots, newest first."""
        return snapshots.of_run(self._root, run)

    def listing(self, snapshot: Snapshot) -> Listing:
        """All that a snapshot holds. It raises NotFoundError rather than fetch anything."""
        return snapshots.read(self._root, snapshot.move)

    def base_of(self, run: str, folder: str) -> Snapshot | None:
        """The snapshot that `folder` carries on from."""
        return restores.base_of(self._root, run, folder)

    def note_base(self, folder: str, snapshot: Snapshot) -> None:
        """Remember that `folder` has what `snapshot` has, though it was not taken there."""
        restores.note(self._root, folder, snapshot)

    def snapshot_refs(self, run: str) -> tuple[Ref, Ref]:
        """The ref of a run's own name, and the spare one."""
        return snapshots.refs_of(self._root, run)

    def drafting(self, margin_bytes: int) -> AbstractContextManager[Draft]:
        return snapshot_draft.drafting(self._root, margin_bytes)

    def publish(
        self,
        path: str,
        entry: NewEntry,
        plan: Member | Plan | None = None,
        margin_bytes: int | None = None,
    ) -> Published:
        """Store a file or a folder durably, and move a ref to it."""
        return publishing.publish(self._root, path, entry, plan, margin_bytes)

    def publish_files(
        self, folder: str, files: Mapping[str, NewFile], margin_bytes: int
    ) -> dict[str, Published]:
        """Store many small files of one folder, and return those for which that has worked."""
        return publishing.publish_files(self._root, folder, files, margin_bytes)

    def publish_built(self, build: Callable[[Batch], Node], entry: NewEntry) -> Published:
        return publishing.publish_built(self._root, build, entry)

    def retire(self, head: Move, message: str) -> None:
        """Remove the ref of `head`, unless it has moved on to other content."""
        with locking.keeping(self._root):
            self.ref(head.ref).move("rm", None, entry_fields(message, None), expect=head.hash)

    def cache(self, name: str) -> Cache[Any]:
        """A cache, for the one module that owns it and gives it a type."""
        return Cache(self._root, name)

    def setting_path(self, name: str) -> str:
        return self._root.at(name)

    def write_setting(self, name: str, data: bytes) -> None:
        """Replace a small file in the store durably, also on a full disk."""

        def write() -> None:
            with disk.replacing(self._root.at(name), self._root.log_mode) as sink:
                sink.write(data)

        self.even_if_full(write)

    def lock(self, name: str, *, wait: float | None = None) -> AbstractContextManager[object]:
        return locking.lock(self._root, name, wait=wait)

    def is_locked(self, name: str) -> bool:
        return locks.is_locked(self._root.at(f"locks/{name}"))

    def remove_lock(self, name: str) -> None:
        """Delete the file of a lock that nobody will take again."""
        disk.remove(self._root.at(f"locks/{name}"))

    def even_if_full(self, write: Callable[[], _T]) -> _T:
        """Run a small, repeatable write; on a full disk, give up the store's reserve for it."""
        return reserve.even_if_full(self._root, write)

    def refill_reserve(self) -> None:
        reserve.refill(self._root)


def root_of(repository: Repository) -> Root:
    """For `upkeep`, `pushing` and `resuming`, the store's other entry points."""
    return repository._root

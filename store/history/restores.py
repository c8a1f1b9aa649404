"""The cache `restores`: which snapshot each directory was last restored from.

Without it, a restored directory counts as a new experiment, which only makes retention keep more.
"""

from typing import TypedDict

from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.history import records, snapshots
from runstow.store.history.snapshots import Snapshot
from runstow.store.system import disk
from runstow.store.system.paths import path_key


class _Restore(TypedDict):
    """One directory's last restore."""

    path: str
    directory: str  # its identity
    entry: str  # the id of the snapshot's record
    time: str


def _cache(root: Root) -> Cache[_Restore]:
    return Cache(root, "restores")


def note(root: Root, folder: str, snapshot: Snapshot) -> None:
    """Remember that the real path `folder` now has what `snapshot` has."""
    newest = next(snapshots.of_run(root, snapshot.run), snapshot)
    restore = _Restore(
        path=folder,
        directory=disk.identity_of(folder),
        entry=snapshot.move.record["id"],
        time=records.now(root.clock, after=newest.time),
    )
    _cache(root).write(restore, path_key(folder))


def base_of(root: Root, run: str, folder: str) -> Snapshot | None:
    """The snapshot that `folder` carries on from: the last one taken of it, or restored into it."""
    identity = disk.identity_of(folder)
    restore = _cache(root).read(path_key(folder))
    if restore and restore["directory"] != identity:
        restore = None
    for snapshot in snapshots.of_run(root, run):
        if restore and snapshot.move.record["id"] == restore["entry"]:
            return snapshot
        is_since_restore = restore is None or snapshot.time >= restore["time"]
        if is_since_restore and _was_taken_of(root, snapshot, folder, identity):
            return snapshot
    return None


def _was_taken_of(root: Root, snapshot: Snapshot, folder: str, identity: str) -> bool:
    if identity or snapshot.directory:
        return snapshot.directory == identity
    # The filesystem gives no identities, so only this store's own word on the path counts.
    return snapshot.source == folder and snapshot.move.store == root.id

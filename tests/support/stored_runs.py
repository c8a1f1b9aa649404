"""Runs in a store, put there entry by entry, so that a test says exactly what each has."""

import os
import stat
from pathlib import Path

from helpers import repository

from runstow.store.core.trees import Node
from runstow.store.history import snapshots
from runstow.store.history.snapshots import Item
from runstow.store.repository import NewEntry
from runstow.store.system import disk
from runstow.store.system.clock import SYSTEM_CLOCK
from runstow.store.system.paths import is_within


def snapshot(folder, name, store=None, scope="job", apart=(), clock=SYSTEM_CLOCK, **fields):
    """Store all of `folder` but the subfolders in `apart`. Returns the entry's time."""
    root = repository(store, clock).create()
    field = {"scope": scope, "apart": list(apart), "directory": disk.identity_of(str(folder))}
    fields = {"source": str(folder), "snapshot": field} | fields

    def build(batch):
        listing = {}
        for path in [Path(folder), *Path(folder).rglob("*")]:
            inner = "" if path == Path(folder) else str(path.relative_to(folder))
            if not any(is_within(inner, each) for each in apart):
                listing[inner] = _item(batch, path)
        tree, field["attributes"] = snapshots.build(batch, Path(folder).name, listing)
        return tree

    root.publish_built(build, NewEntry(root.ref(name), fields, "agent", differs_in=["snapshot"]))
    return next(root.ref(name).moves()).record["time"]


def _item(batch, path):
    status = path.lstat()
    if path.is_symlink():
        node = Node("", "link", target=os.readlink(path))
    elif path.is_dir():
        node = Node("", "tree")
    else:
        kind = "exec" if status.st_mode & stat.S_IXUSR else "file"
        node = Node("", kind, batch.add_bytes(path.read_bytes()), status.st_size)
    return Item(node, status.st_mtime_ns, status.st_mode & 0o777)


def artifact(path, name, store=None, **meta):
    """Store a file or a folder as the first release's agent did."""
    root = repository(store).create()
    fields = {"source": str(path), "mtime_ns": path.stat().st_mtime_ns, "meta": meta}
    root.publish(str(path), NewEntry(root.ref(name), fields, "agent"))


def attributes(folder):
    """The mode and the mtime of `folder`, and of each path below it."""
    statuses = {path: path.lstat() for path in [folder, *folder.rglob("*")]}
    return {
        str(path.relative_to(folder)): (status.st_mode, status.st_mtime_ns)
        for path, status in statuses.items()
    }

"""Storing content and moving a ref to it: the one way by which new content gets an entry."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from runstow.store.core import ingest, locking, opening
from runstow.store.core.batch import Batch
from runstow.store.core.checksums import Record
from runstow.store.core.ingest import Member, Plan
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.history.refs import Ref
from runstow.store.system import disk


@dataclass
class NewEntry:
    """The entry that content is to get. A head that already has that content stays."""

    ref: Ref | None  # None keeps the content under its hash alone
    fields: Record
    op: str = "put"
    name: str = ""  # its file name, if not the one that it is read under
    # Fields that make it news even if the head has the same content.
    differs_in: Iterable[str] = ()
    # Asked just before the ref moves, by one process at a time. True adds no entry.
    unless: Callable[[Node], bool] | None = None


class Published(NamedTuple):
    """Content that is now durable, and whether an entry was added for it."""

    node: Node
    ref: Ref
    is_new: bool


def publish(
    root: Root,
    path: str,
    entry: NewEntry,
    plan: Member | Plan | None = None,
    margin_bytes: int | None = None,
) -> Published:
    """Store the file or folder at the real path `path`, or only its parts in `plan`.

    With `margin_bytes`, it stops rather than leave less than that free on the disk.
    """
    opening.create(root)
    guard = None
    if margin_bytes is not None:
        guard = functools.partial(disk.require_space, root.path, margin_bytes=margin_bytes)
    return ingest.take(root, path, functools.partial(add_entry, root, entry), plan, guard)


def publish_built(root: Root, build: Callable[[Batch], Node], entry: NewEntry) -> Published:
    """Like `publish`, for content that is not a file: `build` adds it to a batch."""
    with Batch(opening.create(root)) as batch:
        node = build(batch)
        with batch.committed():
            return add_entry(root, entry, node)


def add_entry(root: Root, entry: NewEntry, node: Node) -> Published:
    """Give durable content its entry. The caller keeps gc away."""
    node = node._replace(name=entry.name or node.name)
    ref = entry.ref or Ref.pin(root, node.hash)
    move = functools.partial(ref.move, entry.op, node, entry.fields, differs_in=entry.differs_in)
    if entry.unless is None:
        return Published(node, ref, is_new=move())
    with locking.lock(root, "agent-entry"):
        return Published(node, ref, is_new=not entry.unless(node) and move())

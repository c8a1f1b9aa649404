"""Storing content and moving a ref to it: the one way by which new content gets an entry."""

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from runstow.store.core import ingest, locking, opening
from runstow.store.core.batch import Batch
from runstow.store.core.checksums import Record
from runstow.store.core.ingest import Member, Plan
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import RunstowError
from runstow.store.history import records
from runstow.store.history.refs import Ref
from runstow.store.system import disk, progress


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


class NewFile(NamedTuple):
    """One version of a file, and the entry that it is to get."""

    member: Member
    entry: NewEntry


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


def publish_files(
    root: Root, folder: str, files: Mapping[str, NewFile], margin_bytes: int
) -> dict[str, Published]:
    """Like `publish` for each of these files of one folder, by name, but with shared syncs.

    The result lacks each file that has met an error: `publish` tells what is wrong with it. Only
    a failure to make the new entries durable is raised.
    """
    guard = functools.partial(disk.require_space, root.path, margin_bytes=margin_bytes)
    members = {name: file.member for name, file in files.items()}
    with Batch(opening.create(root), guard) as batch:
        intake = ingest.Intake(batch)
        with ExitStack() as until_named:
            try:
                nodes = intake.add_unchanged_files(folder, members)
                until_named.enter_context(batch.committed())
            except (OSError, RunstowError):
                return {}
            published = _add_entries(root, files, nodes)
        intake.remember()
    return published


def _add_entries(
    root: Root, files: Mapping[str, NewFile], nodes: Mapping[str, Node]
) -> dict[str, Published]:
    logs = [_ref_for(root, files[name].entry, node).path for name, node in nodes.items()]
    published = {}
    with ExitStack() as until_synced:
        try:
            until_synced.enter_context(records.syncing_together(root, logs))
        except OSError:
            return {}
        for name, node in nodes.items():
            with suppress(OSError, RunstowError):
                published[name] = add_entry(root, files[name].entry, node, sync=False)
            progress.advance()
    return published


def publish_built(root: Root, build: Callable[[Batch], Node], entry: NewEntry) -> Published:
    """Like `publish`, for content that is not a file: `build` adds it to a batch."""
    with Batch(opening.create(root)) as batch:
        node = build(batch)
        with batch.committed():
            return add_entry(root, entry, node)


def add_entry(root: Root, entry: NewEntry, node: Node, *, sync: bool = True) -> Published:
    """Give durable content its entry. The caller keeps gc away."""
    node = node._replace(name=entry.name or node.name)
    ref = _ref_for(root, entry, node)
    move = functools.partial(
        ref.move,
        entry.op,
        node,
        entry.fields,
        differs_in=entry.differs_in,
        sync=sync,
    )
    if entry.unless is None:
        return Published(node, ref, is_new=move())
    with locking.lock(root, "agent-entry"):
        return Published(node, ref, is_new=not entry.unless(node) and move())


def _ref_for(root: Root, entry: NewEntry, node: Node) -> Ref:
    return entry.ref or Ref.pin(root, node.hash)

"""A snapshot on its way into the store. Its files are read first, and chosen afterwards."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from runstow.store.core import objects, opening
from runstow.store.core.batch import Batch
from runstow.store.core.ingest import Intake, Member
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.history import metrics, publishing, snapshots
from runstow.store.history.publishing import NewEntry, Published
from runstow.store.history.snapshots import CheckpointField, Listing
from runstow.store.system import disk


class Draft:
    """Files that were read for one snapshot. A job may change some, and they are read again."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._intake = Intake(batch)

    def read(self, folder: str, members: Mapping[str, Member]) -> dict[str, Node]:
        """The nodes of those files in `folder` that are still as they were listed."""
        return self._intake.add_unchanged_files(folder, members)

    def reuse(self, node: Node) -> bool:
        """Count on a file that an earlier snapshot has. False if the store lacks it."""
        if not objects.kind_of(self._batch.root, node.hash):
            return False
        self._batch.count_on("blobs", node.hash)
        return True

    def remember(self) -> None:
        """Note the hashes of files that the store had already, if no snapshot is published."""
        self._intake.remember()

    def publish(self, listing: Listing, entry: NewEntry) -> Published:
        """Make `listing` durable, and add `entry`, whose field `snapshot` gets its hashes."""
        self._batch.keep_only_blobs({item.node.hash for item in listing.values()})
        tree, attributes = snapshots.build(self._batch, entry.name, listing)
        entry.fields["snapshot"]["attributes"] = attributes
        path = entry.fields["meta"].get(metrics.CHECKPOINT)
        if path in listing:
            node = self._node_at(listing, path)
            checkpoint = CheckpointField(hash=node.hash, kind=node.kind, size=node.size)
            entry.fields["snapshot"]["checkpoint"] = checkpoint
        with self._batch.committed():
            published = publishing.add_entry(self._batch.root, entry, tree)
        self.remember()
        return published

    def _node_at(self, listing: Listing, top: str) -> Node:
        """A listing has no hashes for its folders, so a folder's tree is built."""
        node = listing[top].node
        if node.type != "tree":
            return node
        tree, _ = snapshots.build(self._batch, node.name, snapshots.part_of(listing, top))
        return tree


@contextmanager
def drafting(root: Root, margin_bytes: int) -> Iterator[Draft]:
    """A draft that stops rather than leave less than `margin_bytes` free on the disk."""
    opening.create(root)
    guard = functools.partial(disk.require_space, root.path, margin_bytes=margin_bytes)
    with Batch(root, guard) as batch:
        yield Draft(batch)

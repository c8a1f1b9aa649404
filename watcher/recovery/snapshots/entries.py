"""A snapshot's entry: its ref, its fields, and the line that tells of it."""

import functools
import os
from typing import Any

from runstow.store.repository import (
    Listing,
    NewEntry,
    Node,
    Published,
    Ref,
    Repository,
    Snapshot,
    SnapshotField,
    entry_fields,
)
from runstow.store.system import disk
from runstow.store.system.text import count, show_size
from runstow.watcher.recovery.outcomes import SNAPSHOT, Outcome
from runstow.watcher.recovery.runs import Run
from runstow.watcher.recovery.snapshots.inventory import Inventory


def new_entry(
    repository: Repository, inventory: Inventory, experiment: str, meta: dict[str, Any]
) -> NewEntry:
    walk = inventory.walk
    fields = entry_fields("", meta)
    fields["source"] = walk.run.path
    fields["snapshot"] = SnapshotField(
        scope=walk.scope,
        apart=walk.apart,
        attributes="",  # known once its trees are built
        directory=disk.identity_of(walk.run.path),
        experiment=experiment,
    )
    ref = _ref(repository, inventory)
    return NewEntry(
        ref,
        fields,
        op="agent",
        name=os.path.basename(walk.run.path) or "root",
        differs_in=["snapshot"],
        unless=functools.partial(_was_overruled, ref),
    )


def _ref(repository: Repository, inventory: Inventory) -> Ref:
    """The run's own name, unless that is or was the ref of something else."""
    own, spare = repository.snapshot_refs(inventory.walk.run.name)
    heads = [head for head in own.tips(despite_damage=True) if head.hash]
    is_taken = inventory.is_name_taken or not all(map(Snapshot.of, heads))
    is_spare_in_use = any(head.hash for head in spare.tips(despite_damage=True))
    return spare if is_taken or is_spare_in_use else own


def _was_overruled(ref: Ref, tree: Node) -> bool:
    """Whether the agent has stored this before, and a person's `rm` or `tag` came after."""
    for index, move in enumerate(ref.moves()):
        if move.op == "agent":
            return index > 0 and move.hash == tree.hash
    return False


def outcome_of(run: Run, published: Published, listing: Listing, step: int | None) -> Outcome:
    what = "snapshot" if step is None else f"snapshot at step {step}"
    files = count(sum(item.node.type != "tree" for item in listing.values()), "file")
    text = f"{run.name} ({what}: {files}, {show_size(published.node.size)})"
    return Outcome("stored", run.path, text, SNAPSHOT, published.node.hash, ref=published.ref.name)

"""Refs for folders that were set aside as half-written, but may be a run's final model.

A repair holds what it sets aside for 30 days. Such a ref holds it until the run has a whole
checkpoint of that step or a later one.
"""

import os
from collections.abc import Iterator

from runstow.store.core import locking
from runstow.store.core.batch import Batch
from runstow.store.core.trees import Node
from runstow.store.history import refs
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.repository import Repository
from runstow.watcher.recovery.repair_history import Repair

# The key in a finding's details that names the ref.
KEPT_AS = "kept_as"


def keep_under_ref(root: Repository, repair: Repair) -> None:
    """Give the folder that a repair has set aside its ref, if the repair asks for one.

    Its files are in the store already, so this takes no space. Until the repair is closed, gc
    keeps them however long that takes.
    """
    details = repair.record["details"]
    if KEPT_AS not in details:
        return
    fields = refs.note("", {"step": details["step"], "repair": repair.id})
    fields["source"] = repair.record["path"]

    ref = Ref(root, details[KEPT_AS])
    head = next(ref.moves(), None)
    # Where a person has named the same bytes, their entry stays the head, and is never retired.
    differs_in = ["meta"] if head and _is_agents(head) else []

    def write() -> None:
        with Batch(root) as batch:
            node = _tree_of(batch, repair)
            with batch.committed():
                ref.move("agent", node, fields, differs_in=differs_in)

    root.even_if_full(write)


def _tree_of(batch: Batch, repair: Repair) -> Node:
    """The steps of a folder come after those of all that is in it."""
    members: dict[str, list[Node]] = {}
    for step in repair.steps:
        parent, name = os.path.split(step["path"])
        before = step["before"]
        if before["type"] == "dir":
            node = batch.add_tree(name, members.pop(step["path"], []))
        elif before["type"] == "link":
            node = Node(name, "link", target=before["target"])
        else:
            batch.count_on("blobs", before["hash"])
            kind = "exec" if before["mode"] & 0o100 else "file"
            node = Node(name, kind, before["hash"], before["size"])
        members.setdefault(parent, []).append(node)
    return members[os.path.dirname(repair.record["path"])][0]


def retire_superseded(root: Repository, history: list[Repair], whole_step: int) -> None:
    """Retire these refs, where the run now has a whole checkpoint of their step or a later one."""
    for ref, head in _standing(root, history):
        if head.meta["step"] <= whole_step:
            fields = refs.note(f"the run has a whole checkpoint of step {whole_step}", None)
            with locking.keeping(root):
                ref.move("rm", None, fields, expect=head.hash)


def _standing(root: Repository, history: list[Repair]) -> Iterator[tuple[Ref, Move]]:
    """The refs that still are as their repair made them, and that no person has named since."""
    for repair in history:
        name = repair.record["details"].get(KEPT_AS)
        if name is None or repair.state != "done":
            continue
        ref = Ref(root, name)
        head = next(ref.moves(), None)
        if head and _is_agents(head) and head.meta.get("repair") == repair.id:
            yield ref, head


def _is_agents(entry: Move) -> bool:
    return entry.op == "agent" and not entry.kept

"""Refs for folders that were set aside as half-written, but may be a run's final model.

A repair holds what it sets aside for 30 days. Such a ref holds it until the run has a whole
checkpoint of that step or a later one.
"""

import functools
import os
from typing import Any

from runstow.store.repository import Batch, Move, NewEntry, Node, Repository, entry_fields
from runstow.watcher.layouts.findings import Finding
from runstow.watcher.recovery.repair_history import Repair

_KEPT_AS = "kept_as"


def details_for(finding: Finding) -> dict[str, Any]:
    """How the journal records that a finding asks for such a ref."""
    if finding.keep_as is None:
        return {}
    return {_KEPT_AS: finding.keep_as.ref, "step": finding.keep_as.step}


def keep_under_ref(repository: Repository, repair: Repair) -> None:
    """Give the folder that a repair has set aside its ref, if the repair asks for one.

    Its files are in the store already, so this takes no space. Until the repair is closed, gc
    keeps them however long that takes.
    """
    details = repair.record["details"]
    if _KEPT_AS not in details:
        return
    fields = entry_fields("", {"step": details["step"], "repair": repair.id})
    fields["source"] = repair.record["path"]
    ref = repository.ref(details[_KEPT_AS])
    entry = NewEntry(ref, fields, op="agent")
    head = next(ref.moves(), None)
    # Where a person has named the same bytes, their entry stays the head, and is never retired.
    if head and _is_agents(head):
        entry.differs_in = ["meta"]
    build = functools.partial(_tree_of, repair)
    repository.even_if_full(lambda: repository.publish_built(build, entry))


def _tree_of(repair: Repair, batch: Batch) -> Node:
    """The steps of a folder come after those of all that is in it."""
    members: dict[str, list[Node]] = {}
    for step in repair.steps:
        parent, name = os.path.split(step["path"])
        before = step["before"]
        if before is None:
            continue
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


def retire_superseded(repository: Repository, history: list[Repair], whole_step: int) -> None:
    """Retire these refs, where the run now has a whole checkpoint of their step or a later one."""
    for repair in history:
        details = repair.record["details"]
        if _KEPT_AS not in details or repair.state != "done" or details["step"] > whole_step:
            continue
        head = next(repository.ref(details[_KEPT_AS]).moves(), None)
        if head and _is_agents(head) and head.meta.get("repair") == repair.id:
            repository.retire(head, f"the run has a whole checkpoint of step {whole_step}")


def _is_agents(entry: Move) -> bool:
    return entry.op == "agent" and not entry.kept

"""Entries for the deleted files that only a snapshot has, so that they outlast its expiry.

People delete layers and shards once they are stored. The entries need no new content.
"""

import functools
import os
from collections.abc import Iterator

from runstow.store.core import locking, objects, reserve
from runstow.store.core.batch import Batch
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import InputError
from runstow.store.history import publishing, snapshots
from runstow.store.history.publishing import NewEntry
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import Item, Listing, Snapshot
from runstow.store.maintenance.expiry.runs import RunHistory
from runstow.store.maintenance.expiry.saves import Save
from runstow.store.system import disk, progress

# Each ref costs a file, syncs and uploads. More files than this at once share one ref.
MAX_REFS_AT_ONCE = 1000
SHARED_NAME = ".deleted"

_Nodes = dict[str, Node]  # by path within the run


def preserve(run: RunHistory, snapshot: Snapshot, *, keep_rotated: bool) -> set[str]:
    """Add entries for what would be lost with a snapshot, and return their refs' names.

    It raises one of `saves.UNREADABLE` if that can't be told.
    """
    root = run.root
    later = run.after(snapshot)
    successor = next((each for each in later if objects.kind_of(root, each.node.hash)), None)
    if successor is None:
        raise objects.missing(later[0].node.hash)
    missing = _missing_from(root, snapshot.node, successor.node)
    lost: _Nodes = {}
    for path, node in missing.items():
        save = run.saves_in(snapshot).around(path)
        if save and not keep_rotated and _is_rotated(save, run, later):
            continue
        if not _is_on_disk(successor, path, node, snapshot) and objects.kind_of(root, node.hash):
            lost[path] = node
    lost = _in_whole_checkpoints(lost, run, snapshot, successor)

    refs = {}
    shared: _Nodes = {}
    for path, node in lost.items():
        try:
            ref = Ref(root, f"{run.name}/{path}")
        except InputError:
            shared[path] = node
            continue
        if _needs_entry(ref, node, snapshot):
            refs[path] = ref
    if len(refs) > MAX_REFS_AT_ONCE:
        shared |= {path: lost[path] for path in refs}
        refs = {}
    for path, ref in refs.items():
        reserve.even_if_full(root, functools.partial(_add_entry, ref, path, lost[path], snapshot))
    names = {ref.name for ref in refs.values()}
    if shared:
        shared_ref = Ref(root, f"{run.name}/{SHARED_NAME}")
        reserve.even_if_full(root, lambda: _add_to_shared(shared_ref, shared, snapshot))
        names.add(shared_ref.name)
    return names


def _missing_from(root: Root, old: Node, new: Node) -> _Nodes:
    """The files of `old` that `new` has neither replaced nor moved. Equal folders are not read."""
    missing: _Nodes = {}
    arrived: list[Node] = []
    todo = [("", old, new)]
    while todo:
        prefix, old_folder, new_folder = todo.pop()
        progress.advance()
        before = {node.name: node for node in objects.read_tree(root, old_folder.hash)}
        for node in objects.read_tree(root, new_folder.hash):
            earlier = before.get(node.name)
            if earlier and earlier.kind == node.kind:
                del before[node.name]
            if earlier == node:
                continue
            if earlier and earlier.type == node.type == "tree":
                todo.append((f"{prefix}{node.name}/", earlier, node))
            else:
                arrived.append(node)
        for name, node in before.items():
            missing.update(_files_in(root, prefix + name, node))
    if not missing:
        return missing
    moved = {file.hash for node in arrived for _, file in _files_in(root, "", node)}
    return {path: node for path, node in missing.items() if node.size and node.hash not in moved}


def _files_in(root: Root, path: str, node: Node) -> Iterator[tuple[str, Node]]:
    for inner, member in objects.with_members(root, node):
        if member.kind == "file":
            yield f"{path}/{inner}" if inner else path, member


def _is_rotated(save: Save, run: RunHistory, later: list[Snapshot]) -> bool:
    if save.step is None:
        return False
    steps = (run.saves_in(snapshot).highest_steps.get(save.family, -1) for snapshot in later)
    return any(step > save.step for step in steps)


def _is_on_disk(successor: Snapshot, path: str, node: Node, snapshot: Snapshot) -> bool:
    """Whether it was only left out, by `ignore` or because it is now in a run of its own."""
    try:
        status = disk.lstat(f"{successor.source}/{path}")
    except (OSError, ValueError):
        return False
    if status is None or status.st_size != node.size:
        return False
    return status.st_mtime <= snapshot.move.time.timestamp()


def _in_whole_checkpoints(
    lost: _Nodes, run: RunHistory, snapshot: Snapshot, successor: Snapshot
) -> _Nodes:
    """The same content, but a checkpoint folder that is gone stands for all of its files."""
    saves = run.saves_in(snapshot)
    successor_saves = run.saves_in(successor)
    result = {}
    for path, node in lost.items():
        save = saves.around(path)
        if save and save.kind == "tree" and not successor_saves.around(save.path):
            if save.path not in result:
                folder = objects.node_of(run.root, save.hash) or save.node
                result[save.path] = folder._replace(name=save.node.name)
        else:
            result[path] = node
    return result


def _needs_entry(ref: Ref, node: Node, snapshot: Snapshot) -> bool:
    """Not if its own ref has it, has a later version, or was removed."""
    head = next(ref.moves(), None)
    if head is None:
        return True
    is_later = head.record["time"] > snapshot.time
    if head.hash is None or (is_later and not head.record.get("deleted")):
        return False
    return head.expired or head.hash != node.hash


def _fields(path: str, snapshot: Snapshot) -> dict[str, object]:
    """There is no `mtime_ns`, so that `restore` does not take the file for a part of the run."""
    return {"source": os.path.join(snapshot.source, path), "run": snapshot.run, "deleted": True}


def _add_entry(ref: Ref, path: str, node: Node, snapshot: Snapshot) -> None:
    with locking.keeping(ref.root):
        # Another process may have expired the snapshot, and collected it.
        for _, member in objects.with_members(ref.root, node):
            if member.hash and not objects.kind_of(ref.root, member.hash):
                raise objects.missing(member.hash)
        ref.move("agent", node, _fields(path, snapshot))


def _add_to_shared(ref: Ref, nodes: _Nodes, snapshot: Snapshot) -> None:
    """Give the run's shared ref a head that has these as well as all that it had."""
    root = ref.root
    listing: Listing = {"": Item(Node(SHARED_NAME, "tree"))}
    # Two processes that each added to the same head would lose one's files.
    with locking.lock(root, "deleted"):
        own = (move for move in ref.moves() if move.store == root.id)
        head = next(own, None)
        if head and head.kind == "tree" and not head.expired:
            listing = snapshots.read(root, head)
        for path, node in nodes.items():
            for file_path, file in _files_in(root, path, node):
                _place(listing, file_path, file)

        def build(batch: Batch) -> Node:
            for item in listing.values():
                if item.node.kind == "file":
                    batch.count_on("blobs", item.node.hash)
            return snapshots.build(batch, SHARED_NAME, listing)[0]

        fields = _fields(SHARED_NAME, snapshot)
        publishing.publish_built(root, build, NewEntry(ref, fields, op="agent"))


def _place(listing: Listing, path: str, file: Node) -> None:
    """Put a file in a listing. A name that is a file once and a folder later gets a `~`."""
    *folders, name = path.split("/")
    prefix = ""
    for folder in folders:
        while listing.get(prefix + folder, listing[""]).node.type != "tree":
            folder += "~"
        listing.setdefault(prefix + folder, Item(Node(folder, "tree")))
        prefix += f"{folder}/"
    while prefix + name in listing and listing[prefix + name].node.type == "tree":
        name += "~"
    listing[prefix + name] = Item(file._replace(name=name))

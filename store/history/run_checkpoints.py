"""The entries of a run's checkpoints, and the snapshots that have the same files."""

import functools
import os
from contextlib import suppress

from runstow.store.core import names, objects
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import NotFoundError
from runstow.store.history import checkpoint_names, metrics, moving, refs, runs, snapshots
from runstow.store.history.elsewhere import Elsewhere
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import SERIES, Listing, Snapshot
from runstow.store.system.paths import is_within


class PartOfSnapshot(Move):
    """A checkpoint in a snapshot, as an entry. It has the snapshot's id, and is in no log."""

    @property
    def spec(self) -> str:
        """Its ref had some other entry at its time, so only its hash means it."""
        return f"blake3:{self.hash}"


def since_removal(ref: Ref) -> list[Move]:
    """A ref's entries back to its last `rm`, newest first. A damaged line may have been any."""
    moves = []
    for item in ref.standing():
        if isinstance(item, BadLine):
            raise ref.damage(item)
        if item.hash is None:
            break
        _expire_if_released(ref.root, item)
        moves.append(item)
    return moves


def _expire_if_released(root: Root, move: Move) -> None:
    """What another store has expired, and is not here, may never have been sent."""
    if move.released_by_peer and not objects.kind_of(root, str(move.hash)):
        move.expired = True


def of_run(root: Root, newest: Snapshot, remote: Elsewhere | None) -> list[Move]:
    """The entries in a run's series and in its checkpoint files' own refs, newest first."""
    series = Ref(root, f"{newest.run}/{SERIES}")
    if remote and newest.move.store != root.id and not series.exists():
        remote.fetch_refs(newest.run, [])
    below = {ref.name[len(newest.run) + 1 :]: ref for ref in refs.each(root, f"{newest.run}/")}
    named_like_one = checkpoint_names.checkpoints_among(below)
    moves = []
    for path, ref in below.items():
        is_series = os.path.basename(path) == SERIES
        if (is_series or path in named_like_one) and newest.covers(path, is_folder=False):
            moves += since_removal(ref)
    checkpoints = [move for move in moves if not Snapshot.of(move)]
    return sorted(checkpoints, key=lambda move: move.record["time"], reverse=True)


def in_subfolders(series: Ref, newest: Move) -> list[Move]:
    """The same run's entries below a series' folder, where a slash in their names puts them."""
    moves = []
    for ref in refs.each(series.root, f"{series.name}/"):
        if os.path.basename(ref.name) == SERIES:
            moves += since_removal(ref)
    return [move for move in moves if move.record.get("run") == newest.record.get("run")]


def snapshots_around(ref: Ref) -> list[Snapshot]:
    """Those of the run that a checkpoint's ref is in, newest first."""
    around = runs.newest_around(ref.root, ref.name)
    found = list(snapshots.of_run(ref.root, around[0].run)) if around else []
    for snapshot in found:
        _expire_if_released(ref.root, snapshot.move)
    return found


def fetch_snapshots_around(ref: Ref, newest: Move, remote: Elsewhere) -> None:
    """Another store's ref may have been fetched alone, without the logs of its run."""
    run = newest.record.get("run")
    if newest.store == ref.root.id or not isinstance(run, str):
        return
    if runs.newest_around(ref.root, ref.name) is None:
        for each in snapshots.refs_of(ref.root, run):
            remote.fetch_ref(each.name)


def snapshots_taken_with(ref: Ref) -> list[Move]:
    """The run's snapshots whose metrics are of a checkpoint that belongs in `ref`.

    The snapshot is taken first, and the job may rotate the checkpoint before it gets its entry.
    """
    removed = next((move.record["time"] for move in ref.moves() if move.hash is None), "")
    found = []
    for snapshot in snapshots_around(ref):
        path = ref.name.removeprefix(f"{snapshot.run}/")
        checkpoint = snapshot.move.meta.get(metrics.CHECKPOINT)
        if snapshot.time > removed and isinstance(checkpoint, str) and _belongs(checkpoint, path):
            found.append(snapshot.move)
    return found


def _belongs(checkpoint: str, ref_path: str) -> bool:
    if os.path.basename(ref_path) != SERIES:
        return checkpoint == ref_path
    folder = os.path.dirname(checkpoint)
    return is_within(folder, ref_path) or folder == os.path.dirname(ref_path)


def as_entry_of(ref: Ref, snapshot: Snapshot, path: str, remote: Elsewhere | None) -> Move | None:
    """What a snapshot has at `path`, as if it were an entry of `ref`."""
    is_described = snapshot.move.meta.get(metrics.CHECKPOINT) == path
    node = _recorded_checkpoint(snapshot, path) if is_described else None
    node = node or node_at(ref.root, snapshot, path, remote)
    if node is None:
        return None
    record = snapshot.move.record | moving.content_fields(node)
    del record["snapshot"]
    record["ref"] = ref.name
    record["source"] = f"{snapshot.source}/{path}"
    record["meta"] = dict(record["meta"]) if is_described else {}
    record["meta"].pop(metrics.CHECKPOINT, None)
    move = PartOfSnapshot(record)
    move.expired = snapshot.move.expired
    return move


def _recorded_checkpoint(snapshot: Snapshot, path: str) -> Node | None:
    """The record has it, because gc takes the trees of an expired snapshot."""
    match snapshot.move.record["snapshot"].get("checkpoint"):
        case {"hash": digest, "kind": "file" | "tree" as kind, "size": int(size)}:
            if names.is_hash(digest):
                return Node(os.path.basename(path), kind, digest, size)
    return None


def full_name(move: Move) -> str:
    """The name that a checkpoint would have as a ref of its own: `runs/gpt/checkpoint-500`."""
    if os.path.basename(move.ref) == move.name:
        return move.ref
    folder = os.path.basename(os.path.dirname(str(move.record.get("source", ""))))
    is_beside_ref = os.path.basename(move.ref) == SERIES and folder != SERIES
    return os.path.join(os.path.dirname(move.ref) if is_beside_ref else move.ref, move.name or "")


def path_in(snapshot: Snapshot, checkpoint: Move) -> str:
    return full_name(checkpoint).removeprefix(f"{snapshot.run}/")


def listing_of(root: Root, snapshot: Snapshot, remote: Elsewhere | None) -> Listing:
    fetch = functools.partial(remote.fetch, members=False) if remote else None
    return snapshots.read(root, snapshot.move, fetch)


def is_saved_last(root: Root, snapshot: Snapshot, path: str, remote: Elsewhere | None) -> bool:
    """Whether no other checkpoint in a snapshot has a later mtime than the one at `path`."""
    listing = listing_of(root, snapshot, remote)
    files = [each for each, item in listing.items() if item.node.kind == "file"]
    mtimes_ns = {
        each: listing[each].mtime_ns or 0 for each in checkpoint_names.checkpoints_among(files)
    }
    own_ns = [mtime_ns for each, mtime_ns in mtimes_ns.items() if is_within(each, path)]
    return bool(own_ns) and max(own_ns) == max(mtimes_ns.values())


def node_at(root: Root, snapshot: Snapshot, path: str, remote: Elsewhere | None) -> Node | None:
    """What a snapshot has at `path`, if it has anything."""
    node = snapshot.node
    with suppress(NotFoundError, KeyError):
        for part in path.split("/"):
            if node.type != "tree":
                return None
            if remote:
                remote.fetch(node.hash, members=False)
            node = {each.name: each for each in objects.read_tree(root, node.hash)}[part]
        return node
    return None

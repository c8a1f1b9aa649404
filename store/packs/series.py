"""What `pack` takes in which order, and what it leaves plain.

A series is the hashes that one file has had, newest first. Each is packed with the one before it
as its base, and the first series to have a file chooses its base.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from runstow.store.core import objects, trees
from runstow.store.core.root import GRACE_SECONDS, Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.history.checkpoint_names import checkpoints_among, is_marker
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import Snapshot
from runstow.store.maintenance.reachability import Reachable
from runstow.store.system import progress

LEAST_FILE_BYTES = 16 << 10

# Dicts serve as sets that keep their order.
_Hashes = dict[str, None]


class _Place(NamedTuple):
    """Where a file stands among a run's checkpoints that have steps."""

    family: str
    member: str  # its path within its checkpoint, or "" if it is all of it
    step: int


class Series:
    """The series in some refs: first their own, then families of checkpoints, then snapshots."""

    def __init__(self, refs: Iterable[Ref]) -> None:
        self._of_refs: list[_Hashes] = []
        self._of_snapshots: list[_Hashes] = []
        # By run, family and member, the step and hash of each version, the newest entry first.
        self._of_families: dict[tuple[str, str, str], dict[tuple[int, str], None]]
        self._of_families = defaultdict(dict)
        for ref in refs:
            self._add_ref(ref)

    def __iter__(self) -> Iterator[list[str]]:
        yield from map(list, self._of_refs)
        yield from map(_in_order_of_steps, self._of_families.values())
        yield from map(list, self._of_snapshots)

    def hashes_of_refs(self) -> set[str]:
        """The files whose history is that of a ref, so that its head says which one is in use."""
        return {digest for hashes in self._of_refs for digest in hashes}

    def _add_ref(self, ref: Ref) -> None:
        in_entries: dict[str, _Hashes] = defaultdict(dict)
        in_snapshots: dict[str, _Hashes] = defaultdict(dict)
        seen_folders: set[tuple[str, str]] = set()
        for move in ref.moves():
            if move.expired:
                continue
            snapshot = Snapshot.of(move)
            files = _files_in(ref.root, move, seen_folders)
            places = _places(files) if snapshot else {"": _place_of_ref(move)}
            by_path = in_snapshots if snapshot else in_entries
            for path, node in files.items():
                if node.size < LEAST_FILE_BYTES:
                    continue
                place = places.get(path)
                if place:
                    run = snapshot.run if snapshot else move.record["run"]
                    self._of_families[run, place.family, place.member][place.step, node.hash] = None
                else:
                    by_path[path][node.hash] = None
        self._of_refs += in_entries.values()
        self._of_snapshots += in_snapshots.values()


def _in_order_of_steps(versions: Iterable[tuple[int, str]]) -> list[str]:
    """The highest step first. Of a run that was done twice, all of the second time comes first."""
    times_seen: Counter[int] = Counter()
    ranked = []
    for step, digest in versions:
        ranked.append((times_seen[step], -step, digest))
        times_seen[step] += 1
    return list(dict.fromkeys(digest for _, _, digest in sorted(ranked)))


def in_use(root: Root, all_refs: Iterable[Ref], series: Series) -> set[str]:
    """The hashes in heads, less a run's older checkpoints, and in what was resolved of late."""
    in_heads = Reachable(root)
    in_snapshots: set[str] = set()
    checkpoint_refs: dict[str, list[tuple[_Place | None, str]]] = defaultdict(list)
    for ref in all_refs:
        for tip in ref.tips(despite_damage=True):
            if not tip.hash:
                continue
            place = _place_of_ref(tip)
            if place:
                checkpoint_refs[tip.record["run"]].append((place, tip.hash))
            elif Snapshot.of(tip):
                in_snapshots |= _newest_in_snapshot(root, tip)
            else:
                in_heads.add(tip.hash, tip.kind)
    in_heads.add_leased(GRACE_SECONDS)

    hashes = in_heads.hashes | (in_snapshots - series.hashes_of_refs())
    for files in checkpoint_refs.values():
        hashes |= _without_older_steps(files)
    return hashes


def _newest_in_snapshot(root: Root, move: Move) -> set[str]:
    files = _files_in(root, move, set())
    places = _places(files)
    return _without_older_steps([(places.get(path), node.hash) for path, node in files.items()])


def _without_older_steps(files: list[tuple[_Place | None, str]]) -> set[str]:
    last_steps: dict[str, int] = defaultdict(int)
    for place, _ in files:
        if place:
            last_steps[place.family] = max(last_steps[place.family], place.step)
    return {
        digest for place, digest in files if not place or place.step == last_steps[place.family]
    }


def _places(paths: Iterable[str]) -> dict[str, _Place]:
    return {
        path: _Place(checkpoint.family, path.removeprefix(checkpoint.path), checkpoint.step)
        for path, checkpoint in checkpoints_among(list(paths)).items()
        if checkpoint.step is not None
    }


def _place_of_ref(move: Move) -> _Place | None:
    """The place of a file that the agent stored under its own path, as `gpt/epoch_7.pt`."""
    run = move.record.get("run")
    if move.op != "agent" or move.kind != "file" or not isinstance(run, str):
        return None
    path = move.ref.removeprefix(f"{run}/")
    return _places([path]).get(path)


def _files_in(root: Root, move: Move, seen_folders: set[tuple[str, str]]) -> dict[str, Node]:
    """An entry's files by path, less those in the folders that a newer entry has as they are.

    Of the small files in a tree it has only those that tell a checkpoint's folder.
    """
    node = move.node
    if node is None:
        return {}
    if node.kind == "file":
        return {"": node}
    files: dict[str, Node] = {}
    todo = [("", node.hash)]
    total = 0
    while todo:
        prefix, digest = todo.pop()
        if (prefix, digest) in seen_folders:
            continue
        seen_folders.add((prefix, digest))
        if total > trees.MAX_ENTRIES or prefix.count("/") > trees.MAX_DEPTH:
            raise InputError(f"tree {node.hash[:12]} is past the limits of size or depth")
        progress.advance()
        with suppress(NotFoundError, DamageError):
            for member in objects.read_tree(root, digest):
                total += 1
                if member.kind == "tree":
                    todo.append((f"{prefix}{member.name}/", member.hash))
                elif member.kind == "file" and _matters(member):
                    files[prefix + member.name] = member
    return files


def _matters(file: Node) -> bool:
    return file.size >= LEAST_FILE_BYTES or is_marker(file.name)

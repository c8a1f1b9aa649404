"""The checkpoints in a snapshot. The cache `checkpoints` has them, so each is listed only once."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict

from blake3 import blake3

from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.history import checkpoint_names, snapshots
from runstow.store.history.checkpoint_names import Checkpoint
from runstow.store.history.snapshots import Item, Listing, Snapshot

# A tree may have been left on the remote, and `verify` reports one that is damaged.
UNREADABLE = (NotFoundError, DamageError, InputError)


class Save(NamedTuple):
    """One checkpoint, as one snapshot has it."""

    path: str
    family: str
    step: int | None
    version: str  # changes with its content, but not with a log that grows in its folder
    kind: str
    hash: str

    @property
    def node(self) -> Node:
        return Node(self.path.rpartition("/")[2], self.kind, self.hash)


class Saves:
    """A snapshot's checkpoints. Each family's are in the order in which they were written."""

    def __init__(self, saves: Iterable[Save]) -> None:
        self.families: dict[str, list[Save]] = {}
        self._by_path: dict[str, Save] = {}
        self.highest_steps: dict[str, int] = {}
        for save in saves:
            self.families.setdefault(save.family, []).append(save)
            self._by_path[save.path] = save
            if save.step is not None:
                highest = self.highest_steps.get(save.family, 0)
                self.highest_steps[save.family] = max(highest, save.step)

    def newest(self, family: str) -> Save | None:
        saves = self.families.get(family)
        return saves[-1] if saves else None

    def around(self, path: str) -> Save | None:
        """The checkpoint that a path is, or is in."""
        while path and path not in self._by_path:
            path = path.rpartition("/")[0]
        return self._by_path.get(path)


class _Cached(TypedDict):
    """One snapshot's checkpoints. gc drops them when the tree at `path` is gone."""

    path: str
    saves: list[Any]
    # The hashes of the folders that have no checkpoint, by path.
    barren: dict[str, str]


def of(root: Root, snapshot: Snapshot, neighbours: Iterable[Snapshot]) -> Saves:
    """One that can't be read has none. Folders that had none in a neighbour are not read."""
    cache = Cache[_Cached](root, "checkpoints")
    key = snapshot.node.hash
    cached = cache.read(key)
    if cached:
        return Saves(map(Save._make, cached["saves"]))
    known = next(filter(None, (cache.read(other.node.hash) for other in neighbours)), None)
    unread = known["barren"] if known else {}
    try:
        listing = snapshots.read(root, snapshot.move, unread=unread)
    except UNREADABLE:
        return Saves([])
    files = [path for path, item in listing.items() if item.node.kind == "file"]
    checkpoints = checkpoint_names.checkpoints_among(files)
    saves = _saves_in(listing, checkpoints)
    barren = _barren_folders(listing, checkpoints)
    # What is inside an unread folder is as it was. A folder comes before those in it.
    for path, digest in unread.items():
        parent = path.rpartition("/")[0]
        if parent in barren and barren[parent] == unread.get(parent):
            barren[path] = digest
    cache.write(_Cached(path=root.object_path("trees", key), saves=saves, barren=barren), key)
    return Saves(saves)


def _barren_folders(listing: Listing, checkpoint_files: Iterable[str]) -> dict[str, str]:
    with_checkpoints = {""}
    for path in checkpoint_files:
        folder = path.rpartition("/")[0]
        while folder not in with_checkpoints:
            with_checkpoints.add(folder)
            folder = folder.rpartition("/")[0]
    folders = [path for path, item in listing.items() if item.node.type == "tree"]
    return {path: listing[path].node.hash for path in folders if path not in with_checkpoints}


def _saves_in(listing: Listing, checkpoints: dict[str, Checkpoint]) -> list[Save]:
    members: dict[Checkpoint, list[Item]] = defaultdict(list)
    for path, checkpoint in checkpoints.items():
        members[checkpoint].append(listing[path])

    ranked = []
    for checkpoint, items in members.items():
        saved = [item for item in items if not checkpoint_names.is_setting_or_log(item.node.name)]
        saved = saved or items
        version = blake3("".join(item.node.hash for item in saved).encode()).hexdigest(12)
        node = listing[checkpoint.path].node
        # A run that began again may have left its higher steps behind, so times come first.
        rank = (max(item.mtime_ns or 0 for item in saved), checkpoint.step or 0, checkpoint.path)
        ranked.append((rank, Save(*checkpoint, version, node.kind, node.hash)))
    return [save for _, save in sorted(ranked)]

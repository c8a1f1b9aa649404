"""Snapshots: the entries that hold a whole run.

A snapshot's content is an ordinary tree. Its mtimes and modes are in a second tree, so that they
change no hash of the content. docs/format.md has the record's fields.
"""

import heapq
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, NotRequired, TypedDict

from runstow.store.core import objects, trees
from runstow.store.core.batch import Batch
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.system import progress
from runstow.store.system.paths import is_within

# Where a run's own name is the ref of something else, such as a dataset, its snapshots go here.
SPARE_NAME = ".snapshot"
ATTRIBUTES_FILE = ".runstow-attributes"
# The last part of the ref whose history is a run's checkpoints.
SERIES = "checkpoints"

# A "job" is the DIR of `runstow run`, with all below it. A "run" leaves out the runs inside it.
# A "folder" is in no run, and has only its own files.
Scope = Literal["job", "run", "folder"]


class CheckpointField(TypedDict):
    """The content of the checkpoint that a snapshot's metrics are of."""

    hash: str
    kind: str
    size: int


class SnapshotField(TypedDict):
    """The field `snapshot` of a record."""

    scope: Scope
    apart: list[str]  # subfolders that have snapshots of their own
    attributes: str  # the hash of the tree of mtimes and modes
    directory: str  # the identity of the directory that was read, or "" if it has none
    experiment: str  # shared by the snapshots that carry on from one another
    checkpoint: NotRequired[CheckpointField]


class Item(NamedTuple):
    """A file, a symlink or a folder of a run. Its attributes are None where they are not known."""

    node: Node
    mtime_ns: int | None = None
    mode: int | None = None


# All of a run, by relative path. The run's own directory is "".
Listing = dict[str, Item]


class Snapshot:
    """An entry that is a snapshot. A record may come from anywhere, so each field has a default."""

    def __init__(self, move: Move, node: Node) -> None:
        field = move.record["snapshot"]
        self.move = move
        self.node = node
        self.run = run_name_of(move.ref)
        self.source = str(move.record.get("source", ""))
        self.scope = str(field.get("scope", "run"))
        self.directory = str(field.get("directory", ""))
        self.experiment = str(field.get("experiment", ""))
        apart = field.get("apart")
        self.apart = [str(path) for path in apart] if isinstance(apart, list) else []

    @classmethod
    def of(cls, move: Move) -> "Snapshot | None":
        node = move.node
        if node and node.type == "tree" and isinstance(move.record.get("snapshot"), dict):
            return cls(move, node)
        return None

    @property
    def time(self) -> str:
        """As records write it, so that later times sort after earlier ones."""
        return str(self.move.record["time"])

    def covers(self, path: str, *, is_folder: bool) -> bool:
        """Whether it would have the relative `path`, if that had existed."""
        if self.scope == "folder":
            return not path or ("/" not in path and not is_folder)
        return not any(is_within(path, folder) for folder in self.apart)


def run_name_of(ref_name: str) -> str:
    return ref_name.removesuffix(f"/{SPARE_NAME}")


def refs_of(root: Root, run: str) -> tuple[Ref, Ref]:
    """The two refs that may have a run's snapshots: its own name, and the spare one."""
    return Ref(root, run), Ref(root, f"{run}/{SPARE_NAME}")


def of_run(root: Root, run: str, *, until: str = "") -> Iterator[Snapshot]:
    """A run's snapshots, expired or not, newest first, back to its last `rm`.

    With `until`, a time as records write it, later entries are passed over.
    """
    histories = [_of_ref(ref, until) for ref in refs_of(root, run)]
    return heapq.merge(*histories, key=lambda snapshot: snapshot.time, reverse=True)


def _of_ref(ref: Ref, until: str) -> Iterator[Snapshot]:
    for move in ref.moves():
        if until and move.record["time"] > until:
            continue
        if move.hash is None:
            return
        snapshot = Snapshot.of(move)
        if snapshot:
            yield snapshot


def runs_around(name: str) -> Iterator[tuple[str, str]]:
    """Each shorter name that a run could have, nearest first, and the path of `name` within it."""
    run = name.rpartition("/")[0]
    while run:
        yield run, name[len(run) + 1 :]
        run = run.rpartition("/")[0]


def part_of(listing: Listing, top: str) -> Listing:
    """The items at or below `top`, by their paths from there."""
    return {
        path.removeprefix(top).removeprefix("/"): item
        for path, item in listing.items()
        if is_within(path, top)
    }


def build(batch: Batch, name: str, listing: Mapping[str, Item]) -> tuple[Node, str]:
    """Add a listing's trees to a batch. Returns its tree, and the hash of its attributes.

    The listing has every folder that is above one of its paths. Its folders' hashes are not read.
    """
    folders = [path for path, item in listing.items() if item.node.type == "tree"]
    nodes: dict[str, list[Node]] = {folder: [] for folder in folders}
    inner_attributes: dict[str, list[Node]] = {folder: [] for folder in folders}
    attributes = {folder: {".": _attributes_of(listing[folder])} for folder in folders}
    for path, item in listing.items():
        if item.node.type != "tree":
            folder, _, file_name = path.rpartition("/")
            nodes[folder].append(item.node._replace(name=file_name))
            attributes[folder][file_name] = _attributes_of(item)

    def add_folder(folder: str, folder_name: str) -> tuple[Node, Node]:
        data = json.dumps(attributes[folder], sort_keys=True, separators=(",", ":")).encode()
        own_attributes = Node(ATTRIBUTES_FILE, "file", batch.add_bytes(data), len(data))
        return (
            batch.add_tree(folder_name, nodes[folder]),
            batch.add_tree(folder_name, [own_attributes, *inner_attributes[folder]]),
        )

    # The longest path first, so that each folder comes after all that is in it.
    for folder in sorted(filter(None, folders), key=len, reverse=True):
        parent, _, folder_name = folder.rpartition("/")
        tree, attributes_tree = add_folder(folder, folder_name)
        nodes[parent].append(tree)
        inner_attributes[parent].append(attributes_tree)
    tree, attributes_tree = add_folder("", name)
    return tree, attributes_tree.hash


def _attributes_of(item: Item) -> list[int | None]:
    return [item.mtime_ns, item.mode]


def read(
    root: Root,
    move: Move,
    fetch: Callable[[str], object] | None = None,
    *,
    unread: Mapping[str, str] | None = None,
) -> Listing:
    """All that an entry holds, which need not be a snapshot.

    `fetch` is asked for each listing and each file of attributes that the store lacks. Missing
    content raises NotFoundError. Missing attributes don't, and are None in the result.
    A folder is listed without its members if `unread` has its hash under its path.
    """
    node = move.node
    if node is None:
        raise InputError(f"{move.ref} was removed")
    reader = _Reader(root, fetch)
    listing: Listing = {"": Item(node)}
    attributes_tree = move.attributes
    todo = []
    if node.type == "tree":
        todo.append(("", node, attributes_tree.hash if attributes_tree else ""))
    while todo:
        folder, tree, attributes_hash = todo.pop()
        if len(listing) > trees.MAX_ENTRIES or folder.count("/") > trees.MAX_DEPTH:
            raise InputError(f"tree {node.hash[:12]} is past the limits of size or depth")
        attributes, inner_hashes = reader.attributes(attributes_hash)
        listing[folder] = _item(tree, attributes.get("."))
        for member in reader.members(tree.hash):
            path = f"{folder}/{member.name}" if folder else member.name
            listing[path] = _item(member, attributes.get(member.name))
            if member.type == "tree" and not (unread and unread.get(path) == member.hash):
                todo.append((path, member, inner_hashes.get(member.name, "")))
    return listing


def _item(node: Node, attributes: object) -> Item:
    match attributes:
        case [int(mtime_ns), int(mode)] if abs(mtime_ns) < 1 << 63:
            return Item(node, mtime_ns, mode & 0o777)
    return Item(node)


class _Reader:
    """Reads the trees of one entry, and fetches those that the store lacks."""

    def __init__(self, root: Root, fetch: Callable[[str], object] | None) -> None:
        self._root = root
        self._fetch = fetch

    def _have(self, digest: str) -> None:
        if self._fetch and not objects.kind_of(self._root, digest):
            self._fetch(digest)

    def members(self, digest: str) -> list[Node]:
        progress.advance()
        self._have(digest)
        return objects.read_tree(self._root, digest)

    def attributes(self, digest: str) -> tuple[dict[str, object], dict[str, str]]:
        """A folder's attributes by name, and the hashes of its subfolders' attributes."""
        if not digest:
            return {}, {}
        try:
            members = {node.name: node for node in self.members(digest)}
            own = members.pop(ATTRIBUTES_FILE)
            if own.size > trees.MAX_LISTING_BYTES:
                return {}, {}
            self._have(own.hash)
            attributes = dict(json.loads(b"".join(objects.read_blob(self._root, own.hash))))
        except (NotFoundError, DamageError, KeyError, ValueError, TypeError, RecursionError):
            return {}, {}  # Version 0.1 neither keeps nor copies them, and `verify` names damage.
        return attributes, {name: node.hash for name, node in members.items()}

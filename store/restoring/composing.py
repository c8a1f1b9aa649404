"""From the entries that bear on a name to one listing: the newest that covers a path decides it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import NotFoundError
from runstow.store.history import checkpoint_names, snapshots
from runstow.store.history.snapshots import Item, Listing, Snapshot
from runstow.store.remotes.fetching import Fetcher
from runstow.store.repairs import file_states
from runstow.store.restoring import late, layers
from runstow.store.restoring.layers import Entries, Layer
from runstow.store.system.paths import is_within

_FOLDER = Item(Node("", "tree"))


class MissingContentError(NotFoundError):
    """Neither the store nor its remote has some content of `layer`."""

    def __init__(self, layer: Layer, path: str = "") -> None:
        super().__init__(f"{layer.move.ref} is not whole")
        self.layer = layer
        self.path = path


@dataclass
class Composition:
    """All that is at or below a name, by relative path. The name itself is ""."""

    name: str
    listing: Listing = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)  # those that gave something, newest first
    givers: dict[str, Layer] = field(default_factory=dict)  # by path, for each file
    late: list[Layer] = field(default_factory=list)  # results that are newer than their snapshots
    left_out: list[Layer] = field(default_factory=list)  # refs below the name that it lacks
    was_deleted: bool = False  # from the run around it, so an older snapshot of that is used
    is_partial: bool = False  # the listing has been cut down to some paths

    @property
    def is_folder(self) -> bool:
        return self.listing[""].node.type == "tree"


def read(root: Root, layer: Layer, remote: Fetcher | None) -> Listing:
    """All that a layer holds. Listings that the store lacks are fetched, and files are not."""
    move = layer.move
    try:
        if remote:
            remote.fetch_listings(node for node in (move.node, move.attributes) if node)
            remote.fetch_all([move.attributes] if move.attributes else [])
        listing = snapshots.read(root, move)
    except NotFoundError as error:
        if type(error) is not NotFoundError:  # The remote itself is missing.
            raise
        raise MissingContentError(layer) from None
    mtime_ns = move.record.get("mtime_ns")
    if layer.snapshot or type(mtime_ns) is not int or abs(mtime_ns) >= 1 << 63:
        return listing
    return {path: item._replace(mtime_ns=mtime_ns) for path, item in listing.items()}


def compose(
    root: Root, name: str, remote: Fetcher | None, until: str = "", chosen: Snapshot | None = None
) -> Composition:
    """What `name` has, which may be nothing. `chosen` stands in for its newest snapshot."""
    entries = Entries(root, name, until)
    within = entries.snapshots_within()
    if chosen:
        within = [Layer.of(chosen), *(layer for layer in within if layer.name != name)]
    histories = entries.histories_around()
    around = [Layer.of(newest) for history in histories for newest in _first(history)]
    artifacts = entries.artifacts()

    composer = _Composer(root, name, remote)
    composer.add_all(_newest_first(within + around))
    composer.add_all(_newest_first(artifacts))
    if not composer.result.listing:
        last_seen = [layer for history in histories for layer in composer.first_with_name(history)]
        composer = _Composer(root, name, remote)
        composer.add_all(_newest_first(within + last_seen))
        composer.add_all(_newest_first(artifacts))
        composer.result.was_deleted = bool(composer.result.listing)

    result = composer.result
    if not result.listing:
        composer.add_all(_newest_first(entries.named_by_people()))
    elif chosen is None:
        for layer in late.results_among(artifacts, _newest_first(within + around)):
            composer.add_on_top(layer)
    families = _families_in(result.listing)
    result.left_out = [layer for layer in artifacts if _is_worth_naming(layer, result, families)]
    return result


def _first(history: Iterator[Snapshot]) -> list[Snapshot]:
    newest = next(history, None)
    return [newest] if newest else []


def _newest_first(found: list[Layer]) -> list[Layer]:
    return sorted(found, key=lambda layer: layer.time, reverse=True)


def _is_worth_naming(layer: Layer, result: Composition, families: set[str]) -> bool:
    """Whether a ref has what the result lacks, unless that is a checkpoint that was rotated."""
    if not is_within(layer.name, result.name) or layers.is_released(layer.move):
        return False
    if not result.layers or layers.relative(layer.name, result.name) in result.listing:
        return False
    if _has_step(layers.relative(layer.name, result.name), families) or layers.is_in_series(
        layer.move
    ):
        return layer.time > result.layers[0].time
    return True


def _families_in(listing: Listing) -> set[str]:
    files = [path for path, item in listing.items() if item.node.kind == "file"]
    return {each.family for each in checkpoint_names.checkpoints_among(files).values()}


def _has_step(path: str, families: set[str]) -> bool:
    """Whether a file has a step in its own name or in a folder's."""
    folder, name = os.path.split(path)
    while folder:
        if checkpoint_names.is_step_folder(folder, families):
            return True
        folder = os.path.dirname(folder)
    return checkpoint_names.step_in(name) is not None


class _Composer:
    """Adds layers to a composition. Those that come first decide."""

    def __init__(self, root: Root, name: str, remote: Fetcher | None) -> None:
        self._root = root
        self._name = name
        self._remote = remote
        self._deciding: dict[str, list[Layer]] = {}  # by their names
        self.result = Composition(name)

    def add_all(self, found: list[Layer]) -> None:
        for layer in found:
            if self._may_give(layer):
                self._add(layer)
            self._deciding.setdefault(layer.name, []).append(layer)

    def _may_give(self, layer: Layer) -> bool:
        """This spares reading a layer that can't matter, whose content may well have expired."""
        top = max(layer.name, self._name, key=len)
        is_folder = layer.move.kind == "tree"
        if layer.snapshot is None:
            return not self._is_decided(top, is_folder=is_folder)
        if not layer.covers(top, is_folder=False):
            return False
        for newer in self._deciding_around(top):
            if newer.snapshot is None or not newer.covers(top, is_folder=True):
                continue
            apart = (layers.joined(newer.name, folder) for folder in newer.snapshot.apart)
            if newer.snapshot.scope != "folder" and not any(is_within(a, top) for a in apart):
                return False
        return True

    def _deciding_around(self, path: str) -> Iterator[Layer]:
        while path:
            yield from self._deciding.get(path, ())
            path = path.rpartition("/")[0]

    def _is_decided(self, path: str, *, is_folder: bool) -> bool:
        return any(layer.covers(path, is_folder=is_folder) for layer in self._deciding_around(path))

    def _add(self, layer: Layer) -> None:
        has_given = False
        for inner, item in sorted(read(self._root, layer, self._remote).items()):
            path = layers.joined(layer.name, inner)
            if not is_within(path, self._name):
                continue
            if not self._is_decided(path, is_folder=item.node.type == "tree"):
                has_given |= self._place(layers.relative(path, self._name), item, layer)
        if has_given:
            self.result.layers.append(layer)

    def add_on_top(self, layer: Layer) -> None:
        """Add a layer's files, in place of their older versions. All others stay."""
        listing = self.result.listing
        has_given = False
        for inner, item in sorted(read(self._root, layer, self._remote).items()):
            whole_path = layers.joined(layer.name, inner)
            if item.node.kind != "file" or not is_within(whole_path, self._name):
                continue
            path = layers.relative(whole_path, self._name)
            older = listing.get(path)
            if older is None:
                has_given |= self._place(path, item, layer)
            elif older.node.kind == "file" and older.node.hash != item.node.hash:
                listing[path] = item._replace(mode=older.mode)
                self.result.givers[path] = layer
                has_given = True
        if has_given:
            self.result.late.append(layer)

    def _place(self, path: str, item: Item, layer: Layer) -> bool:
        """Add an item, unless that would put it below a file or a symlink."""
        listing = self.result.listing
        if path in listing:
            is_same_folder = listing[path] is _FOLDER and item.node.type == "tree"
            if is_same_folder:
                listing[path] = item
            return is_same_folder
        # These would pass for runstow's own locks and temps.
        if any(map(file_states.is_own, path.split("/"))):
            return False
        missing_folders = []
        folder = path
        while folder and folder not in listing:
            folder = folder.rpartition("/")[0]
            missing_folders.append(folder)
        if listing.get(folder, _FOLDER).node.type != "tree":
            return False
        for folder in missing_folders:
            listing.setdefault(folder, _FOLDER)
        listing[path] = item
        if item.node.kind == "file":
            self.result.givers[path] = layer
        return True

    def first_with_name(self, history: Iterator[Snapshot]) -> list[Layer]:
        """The newest of a run's snapshots that has the name, as far as they are kept."""
        for snapshot in history:
            if not layers.is_released(snapshot.move) and self._has_name(snapshot):
                return [Layer.of(snapshot)]
        return []

    def _has_name(self, snapshot: Snapshot) -> bool:
        node: Node | None = snapshot.node
        for part in layers.relative(self._name, snapshot.run).split("/"):
            if node is None or node.type != "tree":
                return False
            try:
                if self._remote:
                    self._remote.fetch(node.hash, members=False)
                members = objects.read_tree(self._root, node.hash)
            except NotFoundError:
                return False
            node = next((member for member in members if member.name == part), None)
        return node is not None

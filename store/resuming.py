"""Restoring as `run --restore` and `undo` use it. It is not public."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from runstow.store.core import opening
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError
from runstow.store.history import snapshots
from runstow.store.history.snapshots import Item, Listing, Snapshot
from runstow.store.remotes import setting
from runstow.store.remotes.fetching import Fetcher
from runstow.store.repository import Repository, root_of
from runstow.store.restoring import composing, destination, lineage
from runstow.store.restoring.composing import Composition, MissingContentError
from runstow.store.restoring.layers import Layer
from runstow.store.restoring.planning import Directory
from runstow.store.restoring.replacing import Replacer
from runstow.store.restoring.restorer import Restorer
from runstow.store.restoring.results import Restored
from runstow.store.restoring.staging import Staging
from runstow.store.system import holds

__all__ = ["Composition", "Restored", "StoredRun", "drop_undone_restore"]


def drop_undone_restore(repository: Repository, folder: str, pass_id: str) -> None:
    """Once a killed restore has been taken back, its directory is no longer half restored."""
    with holds.gate(folder):
        staging = Staging(root_of(repository), folder, None)
        begun = staging.begun()
        if begun and begun[1] == pass_id:
            staging.remove()


class StoredRun:
    """What a store and its remote have of the run `name`, for the directory `folder`.

    The caller holds the directory's gate.
    """

    def __init__(self, repository: Repository, name: str, folder: str) -> None:
        self._root = opening.create(root_of(repository))
        self._name = name
        self._folder = folder
        self.remote_url = setting.configured(self._root)
        self._remote = Fetcher(self._root, self.remote_url) if self.remote_url else None
        self._restorer = Restorer(self._root, self._remote, name)
        self._directory = Directory(self._root, folder)
        self._listings: dict[str, Listing] = {}

    def fetch_refs(self) -> None:
        self._restorer.fetch_refs()

    def history(self) -> list[Snapshot]:
        """Its snapshots from all nodes, newest first. A damaged line may hide one, so it raises."""
        for ref in snapshots.refs_of(self._root, self._name):
            ref.tips()
        return list(snapshots.of_run(self._root, self._name))

    def tips(self) -> list[Snapshot]:
        """The snapshots that no other follows. More than one is a fork."""
        return lineage.tips_of(self.history())

    def ancestors(self, snapshot: Snapshot) -> Iterator[Snapshot]:
        """A snapshot, and then those that it follows, newest first."""
        yield snapshot
        yield from (each for each in self.history() if lineage.follows(snapshot, each))

    def listing(self, snapshot: Snapshot) -> Listing:
        """All that a snapshot holds, or nothing if its listings are gone."""
        key = snapshot.move.record["id"]
        if key not in self._listings:
            try:
                self._listings[key] = composing.read(self._root, Layer.of(snapshot), self._remote)
            except (MissingContentError, DamageError):
                self._listings[key] = {}
        return self._listings[key]

    def compose(self, chosen: Snapshot | None) -> Composition:
        """All that the directory is to have, with the runs inside it."""
        return self._restorer.compose(chosen=chosen)

    def folder_has(self, path: str, node: Node) -> bool:
        return self._directory.has(path, node)

    def take_over_from_killed_restore(self) -> bool:
        """Put back what such a restore had in its hands. Returns whether there was one."""
        if not Staging(self._root, self._folder, None).exists():
            return False
        Replacer(self._root, self._folder).give_up_interrupted()
        return True

    def restore(
        self, composition: Composition, unwanted: Collection[str], spared: Collection[str]
    ) -> Restored:
        """Give the directory all of `composition` but the files in `spared`."""
        listing = {path: item for path, item in composition.listing.items() if path not in spared}
        destination.require_no_job(self._folder)
        return self._restorer.place(
            replace(composition, listing=listing), self._folder, force=True, unwanted=unwanted
        )

    def mend(
        self, composition: Composition, paths: Collection[str], unwanted: Collection[str]
    ) -> Restored:
        """Restore only these paths. The directory goes on from the snapshot that it had."""
        listing = {path: composition.listing[path] for path in paths}
        for path in paths:
            while path:
                path = path.rpartition("/")[0]
                listing.setdefault(path, Item(Node("", "tree")))
        listing[""] = Item(Node("", "tree"))
        part = replace(composition, listing=listing, left_out=[], is_partial=True)
        destination.require_no_job(self._folder)
        return self._restorer.place(part, self._folder, force=True, unwanted=unwanted)

    def settle_forks(self, chosen: Snapshot) -> None:
        lineage.settle_forks(self._root, self._remote, chosen)

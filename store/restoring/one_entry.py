"""Restoring one entry alone: a checkpoint out of a series, say, without the run around it."""

import os

from runstow.store.core.root import Root
from runstow.store.history.entry import Move
from runstow.store.remotes.fetching import Fetcher
from runstow.store.restoring import composing, destination, layers
from runstow.store.restoring.layers import Layer
from runstow.store.restoring.restorer import Restorer
from runstow.store.restoring.results import Restored
from runstow.store.system import disk, holds

_SECONDS_FOR_GATE = 30


def restore(
    root: Root, remote: Fetcher | None, move: Move, typed: str | None, *, force: bool
) -> Restored:
    """Bring back an entry's content, to the path `typed` or else to where it was read from."""
    # The last part of the name is what a file is called in a folder that `typed` names.
    name = layers.joined(os.path.dirname(move.ref).strip("/"), move.name or str(move.hash))
    layer = Layer(name, move)
    listing = composing.read(root, layer, remote)
    composition = composing.Composition(name, listing, [layer], dict.fromkeys(listing, layer))
    path = destination.choose(root, composition, typed)
    top = path if composition.is_folder else os.path.dirname(path)
    destination.require_no_job(path)
    disk.make_dirs(top)
    with holds.gate(top, wait=_SECONDS_FOR_GATE):
        if holds.is_held(top):  # A job may have started since the first look.
            destination.require_no_job(path)
        result = Restorer(root, remote, name).place(composition, path, force=force)
    result.name = move.ref
    result.notes.clear()  # They are about a run's missing snapshots, and no run was asked for.
    return result

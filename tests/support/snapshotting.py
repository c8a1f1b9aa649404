"""Looking at a run's snapshots."""

from helpers import read, repository


def snapshots_of(name):
    """Newest first."""
    opened = repository()
    return list(opened.open().snapshots(name)) if opened.exists() else []


def listing_of(name):
    return repository().open().listing(snapshots_of(name)[0])


def files_in(store, name):
    """The newest snapshot's files with their bytes, and its symlinks with their targets."""
    return {
        path: item.node.target or read(store, item.node.hash)
        for path, item in listing_of(name).items()
        if item.node.type != "tree"
    }

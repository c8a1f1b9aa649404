"""Orbax: it renames a save into place once it is whole, and clears its own temp folders."""

from runstow.watcher.layouts.findings import Unit
from runstow.watcher.layouts.view import View


def claim(view: View, free: set[str]) -> set[str]:
    """The temp folders, so that no other layout repairs or stores anything in them."""
    return {name for name in free & view.folder.dirs if ".orbax-checkpoint-tmp" in name}


def look(view: View, names: set[str]) -> list[Unit]:
    return []

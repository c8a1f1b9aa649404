"""The folder `quarantine/`: damaged objects that `verify --repair` has taken out of use."""

import re
from collections.abc import Iterator

from runstow.store.core import checksums
from runstow.store.core.root import Root
from runstow.store.errors import InputError
from runstow.store.history import journal
from runstow.store.system import disk
from runstow.store.system.source import read_small

_HASH = re.compile(rb"[0-9a-f]{64}")


def add(root: Root, area: str, digest: str) -> None:
    root.make_dirs(root.at("quarantine"))
    target = root.at(f"quarantine/{digest}.{area}.{disk.random_id()}")
    disk.rename(root.object_path(area, digest), target)


def recipes(root: Root) -> Iterator[tuple[str, str]]:
    """Each quarantined recipe: the hash of its file, and its path."""
    for name in disk.list_names(root.at("quarantine")):
        digest, _, rest = name.partition(".")
        if rest.startswith("packs."):
            yield digest, root.at(f"quarantine/{name}")


def hashes_in(path: str) -> set[str]:
    """The hashes that can still be made out in a damaged recipe."""
    try:
        recipe = read_small(path, checksums.MAX_LINE_BYTES)
    except (InputError, OSError):  # It may be here because the disk can't read it.
        return set()
    return {match.decode() for match in _HASH.findall(recipe)}


def tidy(root: Root) -> None:
    """Remove what has been in quarantine long enough."""
    for name in disk.list_names(root.at("quarantine")):
        path = root.at(f"quarantine/{name}")
        status = disk.lstat(path)
        if status and root.clock.now() - status.st_ctime > journal.KEEP_SECONDS:
            disk.remove(path)

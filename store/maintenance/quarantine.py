"""The folder `quarantine/`: damaged objects that `verify --repair` has taken out of use."""

import re
from collections.abc import Container
from contextlib import suppress

from runstow.store.core import checksums
from runstow.store.core.root import Root
from runstow.store.errors import InputError
from runstow.store.history import journal
from runstow.store.system import disk
from runstow.store.system.source import open_file

_HASH = re.compile(rb"[0-9a-f]{64}")


def add(root: Root, area: str, digest: str) -> None:
    root.make_dirs(root.at("quarantine"))
    target = root.at(f"quarantine/{digest}.{area}.{disk.random_id()}")
    disk.rename(root.object_path(area, digest), target)


def hashes_in_recipes(root: Root, files: Container[str]) -> set[str]:
    """The hashes that can still be made out in the quarantined recipes of these files."""
    found: set[str] = set()
    for name in disk.list_names(root.at("quarantine")):
        digest, _, rest = name.partition(".")
        if digest in files and rest.startswith("packs."):
            # It may be here because the disk can't read it.
            with suppress(OSError, InputError), open_file(root.at(f"quarantine/{name}")) as file:
                recipe = file.read(0, min(file.size, checksums.MAX_LINE_BYTES))
                found.update(match.decode() for match in _HASH.findall(recipe))
    return found


def tidy(root: Root) -> None:
    """Remove what has been in quarantine long enough."""
    for name in disk.list_names(root.at("quarantine")):
        path = root.at(f"quarantine/{name}")
        status = disk.lstat(path)
        if status and root.clock.now() - status.st_ctime > journal.KEEP_SECONDS:
            disk.remove(path)

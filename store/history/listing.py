"""Finding which refs have logs. They go by their escaped names here; see `core.names`."""

import os
from collections.abc import Iterator

from runstow.store.core.root import Root
from runstow.store.system import disk, progress

# The folder for what was put without a ref. No ref's name escapes to it.
PINS = "%pins"
# The version of a ref that has no log.
NO_LOGS = 0
_SUFFIX = ".jsonl"


def escaped_names(root: Root, folder: str, *, pins: bool) -> list[str]:
    """The refs below `folder`, which is "" or ends in a slash, whichever store moved them."""
    found = set(_walk(root, "refs", folder, pins=pins))
    found.update(_walk(root, "peers", folder, pins=pins))
    return sorted(found)


def escaped_name_of(root: Root, log_path: str) -> str | None:
    """The ref whose log this is. None for another file of records, such as a repair's."""
    area, _, below = log_path.removeprefix(f"{root.path}/").partition("/")
    if area == "refs":
        return below.removesuffix(_SUFFIX)
    if area == "peers":
        return os.path.dirname(below).removesuffix(_SUFFIX)
    return None


def versions(root: Root) -> dict[str, int]:
    """For each ref and pin, a number that changes whenever one of its logs does."""
    found = {}
    for escaped in _walk(root, "refs", "", pins=True):
        found[escaped] = _own_version(root, escaped)
    for escaped in _walk(root, "peers", "", pins=True):
        found[escaped] = found.get(escaped, NO_LOGS) + _peers_version(root, escaped)
    return found


def version_of(root: Root, escaped: str) -> int:
    """What `versions` has for one ref."""
    return _own_version(root, escaped) + _peers_version(root, escaped)


def _own_version(root: Root, escaped: str) -> int:
    return _file_version(f"{root.path}/refs/{escaped}{_SUFFIX}")


def _peers_version(root: Root, escaped: str) -> int:
    folder = f"{root.path}/peers/{escaped}{_SUFFIX}"
    return sum(_file_version(f"{folder}/{name}") for name in disk.list_names(folder))


def _file_version(path: str) -> int:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return NO_LOGS
    return hash((status.st_ino, status.st_size, status.st_ctime_ns))


def _walk(root: Root, area: str, top: str, *, pins: bool) -> Iterator[str]:
    # In refs/ a ref is one file. In peers/ it is a folder, with a file for each peer.
    ref_is_folder = area == "peers"
    stack = [top]
    while stack:
        progress.advance()
        folder = stack.pop()
        try:
            entries = list(os.scandir(root.at(f"{area}/{folder}")))
        except FileNotFoundError:
            continue
        for entry in entries:
            if entry.name.endswith(_SUFFIX) and entry.is_dir() == ref_is_folder:
                yield folder + entry.name.removesuffix(_SUFFIX)
            elif entry.is_dir() and (pins or entry.name != PINS):
                stack.append(f"{folder}{entry.name}/")

"""Finding which refs have logs. They go by their escaped names here; see `core.names`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from runstow.store.core.root import Root
from runstow.store.system import disk, progress

# The folder for what was put without a ref. No ref's name escapes to it.
PINS = "%pins"
# The version of a ref that has no log.
NO_LOGS = 0
_SUFFIX = ".jsonl"
# A log's ref, by the file name that it has in its folder, and the log's inode, size and ctime.
# It is a plain tuple, because there may be 100,000.
LogState = tuple[str, int, int, int]


class Folder(NamedTuple):
    """The refs directly in one folder, by their file names."""

    escaped: str  # "", or it ends in a slash
    own: list[str]  # each is a log in refs/
    of_peers: list[str]  # each is a folder in peers/, with a log for each peer


def folders(root: Root, top: str, *, pins: bool) -> list[Folder]:
    """Those with refs, at or below `top`, which is "" or ends in a slash."""
    own = dict(_walk(root, "refs", top, pins=pins))
    of_peers = dict(_walk(root, "peers", top, pins=pins))
    names = sorted(own.keys() | of_peers.keys())
    return [Folder(name, own.get(name, []), of_peers.get(name, [])) for name in names]


def escaped_name(folder: str, file_name: str) -> str:
    return folder + file_name.removesuffix(_SUFFIX)


def names_in(folder: Folder) -> set[str]:
    """The escaped names of its refs, whichever store moved them."""
    return {escaped_name(folder.escaped, name) for name in (*folder.own, *folder.of_peers)}


def escaped_names(root: Root, top: str, *, pins: bool) -> list[str]:
    """All refs below `top`, in order."""
    return sorted(name for folder in folders(root, top, pins=pins) for name in names_in(folder))


def escaped_name_of(root: Root, log_path: str) -> str | None:
    """The ref whose log this is. None for another file of records, such as a repair's."""
    area, _, below = log_path.removeprefix(f"{root.path}/").partition("/")
    if area == "refs":
        return below.removesuffix(_SUFFIX)
    if area == "peers":
        return os.path.dirname(below).removesuffix(_SUFFIX)
    return None


def states(root: Root, folder: Folder) -> list[LogState]:
    """The state of each log of a folder's refs."""
    progress.advance()
    found = _states_in(root.at(f"refs/{folder.escaped}"), folder.own)
    for name in folder.of_peers:
        path = root.at(f"peers/{folder.escaped}{name}")
        for _, inode, size_bytes, ctime_ns in _states_in(path, disk.list_names(path)):
            found.append((name, inode, size_bytes, ctime_ns))
    return found


def _states_in(path: str, names: list[str]) -> list[LogState]:
    found: list[LogState] = []
    if not names:
        return found
    with suppress(FileNotFoundError), disk.opened(path, os.O_RDONLY | os.O_DIRECTORY) as fd:
        for name in names:
            try:
                status = os.stat(name, dir_fd=fd)
            except FileNotFoundError:
                continue
            found.append((name, status.st_ino, status.st_size, status.st_ctime_ns))
    return found


def versions(root: Root) -> dict[str, int]:
    """For each ref and pin, a number that changes whenever one of its logs does."""
    found: dict[str, int] = {}
    for folder in folders(root, "", pins=True):
        for log in states(root, folder):
            escaped = escaped_name(folder.escaped, log[0])
            found[escaped] = found.get(escaped, NO_LOGS) + hash(log[1:])
    return found


def version_of(root: Root, escaped: str) -> int:
    """What `versions` has for one ref."""
    above, slash, last = escaped.rpartition("/")
    names = [last + _SUFFIX]
    return sum(hash(log[1:]) for log in states(root, Folder(above + slash, names, names)))


def _walk(root: Root, area: str, top: str, *, pins: bool) -> Iterator[tuple[str, list[str]]]:
    """Each folder that has refs, and their file names."""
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
        names = []
        for entry in entries:
            name = entry.name
            if entry.is_dir() == ref_is_folder and name.endswith(_SUFFIX):
                names.append(name)
            elif entry.is_dir() and (pins or name != PINS):
                stack.append(f"{folder}{name}/")
        if names:
            yield folder, names

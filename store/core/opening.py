"""Opening a store and creating one. The header is written last, and is put back if it is lost."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

from runstow.store.core import checksums, features, file_names, locking, reserve
from runstow.store.core.caches import Cache
from runstow.store.core.root import FORMAT, HEADER, Root, is_store_id
from runstow.store.errors import InputError
from runstow.store.system import disk, mounts

_FOLDERS = ("blobs", "trees", "refs", "repairs", "views", "cache", "tmp", "locks")
_FILES = ("reserve", "watches.json", "remote.json", "remotes.json", "dismissed.json", "partial")
# Each folder that a store may have, and a pattern for the names directly inside it.
_NAMES_INSIDE = {
    **dict.fromkeys(["blobs", "trees", "packs", "pieces"], "[0-9a-f]{2}"),
    **dict.fromkeys(["refs", "peers", "cache", "locks", "quarantine"], ".+"),
    "repairs": r"([0-9a-f]{32}|feature-.+)\.jsonl",
    "views": "[0-9a-f]{64}.*",
    "tmp": "[0-9a-f]{16}",
}
_SHARED_BITS = 0o2070


def exists(root: Root) -> bool:
    return bool(root.id) or root.has_header() or _lacks_only_header(root)


def open_store(root: Root) -> Root:
    """Read the header of a store that must exist. Returns `root`."""
    if root.id:
        return root
    if has_lost_header(root):
        return restore_header(root, id_in_logs(root) or disk.random_id())
    root.read_header()
    return root


def create(root: Root, *, shared: bool = False) -> Root:
    """Open the store, making it first if it isn't there. Returns `root`."""
    if root.has_header():
        return open_store(root)
    draft = _draft(root, disk.random_id(), shared=shared)
    disk.make_dirs(os.path.dirname(root.path))
    disk.make_dir(root.path, draft.dir_mode)
    if _holds_no_data(root):
        _set_mode(draft)
        if _build(draft):
            file_names.mark_complete(root)
            _warn_if_fleeting(root)
    elif _lacks_only_header(root):
        _build(_draft(root, id_in_logs(root) or draft.id, shared=_was_shared(root)))
    elif not root.has_header():  # else another process was quicker, and has written since
        raise InputError(f"{root.path} is not a store and not empty; name another directory")
    root.read_header()
    return root


def has_lost_header(root: Root) -> bool:
    return not root.has_header() and _lacks_only_header(root)


def restore_header(root: Root, identity: str) -> Root:
    """Open a store that has lost its header, under the id that it is known to have had."""
    shared = _was_shared(root)
    try:
        _build(_draft(root, identity, shared=shared))
    except OSError:
        if not root.has_header():  # a reader may have no right to write, or no space
            root.shared = shared
            root.id = identity
            return root
    root.read_header()
    return root


def _draft(root: Root, identity: str, *, shared: bool) -> Root:
    """The store as it will be. `root` itself must not change yet: other threads are reading it."""
    draft = Root(root.path)
    draft.id = identity
    draft.shared = shared
    return draft


def _set_mode(draft: Root) -> None:
    status = os.stat(draft.path)
    if status.st_uid == os.geteuid():
        os.chmod(draft.path, draft.dir_mode)
    elif draft.shared and status.st_mode & _SHARED_BITS != _SHARED_BITS:
        if os.geteuid():
            raise InputError(f"to share {draft.path}, its owner must first run `chmod 2770` on it")
        os.chmod(draft.path, draft.dir_mode)


def _build(draft: Root) -> bool:
    """Make what the store lacks, the header last. Returns whether this call made the header.

    It needs no lock: each step can be repeated, and only one header gets its name.
    """
    for name in _FOLDERS:
        disk.make_dir(draft.at(name), draft.dir_mode)
    for name in locking.MADE_AT_CREATION:
        os.close(disk.open_or_create(draft.at(f"locks/{name}"), draft.log_mode))
    reserve.refill(draft)
    needed = features.noticed(draft)
    header = {"format": FORMAT, "id": draft.id, "features": needed, "shared": draft.shared}
    temp = disk.temp_beside(draft.at(HEADER))
    with disk.new_file(temp) as sink:
        os.fchmod(sink.fd, draft.log_mode)
        disk.hand_over(sink.fd, draft.path)
        # Not sink.write, whose listeners could stop the work one step before its end.
        disk.write_all(sink.fd, json.dumps(header).encode() + b"\n", 0)
    is_first = True
    try:
        disk.rename_new(temp, draft.at(HEADER))
    except FileExistsError:
        os.unlink(temp)
        is_first = False
    draft.sync_upwards(draft.path)
    return is_first


def _warn_if_fleeting(root: Root) -> None:
    kind = mounts.mount_of(root.path).type
    if root.is_default and kind in ("tmpfs", "overlay"):
        warnings.warn(
            f"the store at {root.path} is on {kind} and won't outlive this machine or"
            " container; set RUNSTOW_STORE to a lasting disk",
            stacklevel=3,
        )


def _names_in(root: Root, folder: str) -> set[str]:
    names = disk.list_names(root.at(folder))
    return {name for name in names if disk.TEMP_PREFIX not in name} - {"lost+found"}


def _holds_no_data(root: Root) -> bool:
    """Whether the directory is empty, but for what an interrupted `create` leaves."""
    allowed = {"cache": {file_names.COMPLETE}, "locks": set(locking.MADE_AT_CREATION)}
    for name in _names_in(root, "") - {"reserve"}:
        if name not in _FOLDERS or not os.path.isdir(root.at(name)):
            return False
        if _names_in(root, name) - allowed.get(name, set()):
            return False
    return True


def _lacks_only_header(root: Root) -> bool:
    """Whether runstow has written here, and nobody else: gc would delete their files."""
    try:
        for name in _names_in(root, "") - {*_FILES, HEADER}:
            if name not in _NAMES_INSIDE or not os.path.isdir(root.at(name)):
                return False
            pattern = re.compile(_NAMES_INSIDE[name], re.DOTALL)
            if not all(map(pattern.fullmatch, _names_in(root, name))):
                return False
        if _names_in(root, "locks").issuperset(locking.MADE_AT_CREATION) or id_in_logs(root):
            return True
        caches = [Cache[Any](root, name) for name in _names_in(root, "cache")]
        return bool(caches) and all(cache.read() is not None for cache in caches)
    except PermissionError:
        return False


def _was_shared(root: Root) -> bool:
    statuses = filter(None, (disk.lstat(root.at(name)) for name in _FOLDERS))
    return any(status.st_mode & _SHARED_BITS == _SHARED_BITS for status in statuses)


def id_in_logs(root: Root) -> str | None:
    """The id that a store has written into its own logs, if it has any."""
    for line in _lines_of_logs(root):
        record = checksums.decode(line.removesuffix(b"\n")) or {}
        if is_store_id(record.get("store")):
            return str(record["store"])
    return None


def _lines_of_logs(root: Root) -> Iterator[bytes]:
    for folder, _, names in os.walk(root.at("refs")):
        for name in names:
            if name.endswith(".jsonl") and os.path.isfile(f"{folder}/{name}"):
                with open(f"{folder}/{name}", "rb") as log:
                    while line := log.readline(checksums.MAX_LINE_BYTES):
                        yield line

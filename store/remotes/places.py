"""Where a remote is, and which store was there.

An unmounted disk leaves an empty mount point, which looks like a place for a new store. So
remotes.json remembers the id of the store at each path, and only a person can make it forget.
"""

import json
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runstow.store.core import locking, opening, reserve
from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, InputError, NotFoundError, RemoteError
from runstow.store.remotes import disks
from runstow.store.system import disk
from runstow.store.system.text import shell_word

_FILE = "remotes.json"
# By path: the store's "id", the "folders" that lead to it on its disk, and whether the path has
# been "configured" as the remote. Where only an older version has used the path, the id is null,
# and "was" is "pushed" or "recorded".
_Known = dict[str, dict[str, Any]]


class WrongStoreError(RemoteError, NotFoundError):
    """The store that a remote's path should hold is not there."""


def is_path(url: str) -> bool:
    """Whether `url` names another store, rather than object storage."""
    return url.startswith("file://") or not re.match("[A-Za-z][A-Za-z0-9+]*://", url)


def local_path(url: str) -> str:
    if not url.startswith("file://"):
        return url
    from urllib.parse import unquote, urlsplit

    if urlsplit(url).netloc not in ("", "localhost"):
        raise InputError(
            f"{url} names a host; a local path takes three slashes, as in file:///mnt/x"
        )
    return unquote(url[url.index("/", 7) :] if "/" in url[7:] else "/", errors="surrogateescape")


def is_same(one: str | None, other: str | None) -> bool:
    """Whether two URLs spell one place. It never touches the remote, whose disk may hang."""
    if one is None or other is None:
        return False
    try:
        return _spelled_out(one) == _spelled_out(other)
    except InputError:
        return one == other


def _spelled_out(url: str) -> str:
    if is_path(url):
        return os.path.abspath(os.path.expanduser(local_path(url)))
    return url.rstrip("/")


def _paths(url: str) -> list[str]:
    """The path as written and with its symlinks followed: a link may be on the missing disk."""
    return [_spelled_out(url), Root(local_path(url)).path]


def names_remote(local: Root, url: str, configured: str) -> bool:
    """Whether the path `url` leads to the remote `configured`, perhaps through a symlink."""
    if not is_path(configured):
        return False
    if any(is_same(path, configured) for path in _paths(url)):
        return True
    # The remote's disk may hang, so follow its symlinks only if one store was seen at both.
    with suppress(InputError):
        memory = _read(local).get(_spelled_out(configured), {})
        if memory.get("id") in _expected_ids(_memories(local, url)):
            return Root(local_path(configured)).path in _paths(url)
    return False


def open_store(local: Root, url: str, *, is_one_off: bool = False) -> Root | None:
    """The store at the path `url`, or None if there is none and a new one may be made.

    A one-off path was given by hand, and is not the configured remote. Its store may be replaced.
    """
    remote, memories = Root(local_path(url)), _memories(local, url)
    ids = _expected_ids(memories)
    is_mounted = all(disks.is_still_mounted(remote.path, m.get("folders", {})) for m in memories)
    if is_one_off:
        accept = f"`runstow --store {shell_word(remote.path)} init`"
    else:
        accept = f"`runstow remote {shell_word(url)}`"
    if not opening.exists(remote):
        was_there = bool(ids) or any(memory.get("was") == "pushed" for memory in memories)
        if was_there and not (is_one_off and is_mounted):
            raise WrongStoreError(
                f"the store that was at {remote.path} is missing; mount its disk,"
                f" or run {accept} to accept a new store there"
            )
        return None
    # Opening a store without a header writes one, so find out first which id it would get.
    identity = (
        opening.id_in_logs(remote)
        if opening.has_lost_header(remote)
        else opening.open_store(remote).id
    )
    if identity is None and ids:
        lost = f"the store at {remote.path} has lost its store.json"
        if len(ids) > 1 or not is_mounted:
            raise WrongStoreError(
                f"{lost}, and may not be the one with the id {min(ids)};"
                f" mount the right disk, or run {accept} to accept this store"
            )
        identity = opening.restore_header(remote, min(ids)).id
        warnings.warn(f"{lost}; it keeps the id {identity}", stacklevel=5)
    if expected := ids - {identity}:
        other = f"the store at {remote.path} has the id {identity}, not {min(expected)} as before"
        if not is_one_off:
            raise WrongStoreError(
                f"{other}; mount the right disk, or run {accept} to accept this store"
            )
        warnings.warn(f"{other}; going on with this one", stacklevel=5)
    return opening.open_store(remote)


def _expected_ids(memories: list[dict[str, Any]]) -> set[str]:
    return {memory["id"] for memory in memories if memory["id"]}


def may_have_held_store(local: Root, url: str) -> bool:
    """Whether a store was seen at `url`, or an older version recorded it as the remote."""
    return bool(_memories(local, url))


def remember(local: Root, url: str, remote: Root) -> None:
    """Note which store is at the configured remote `url`, durably."""
    memory = {"id": remote.id, "folders": disks.folders_above(remote.path), "configured": True}
    _update(local, dict.fromkeys(_paths(url), memory))


def remember_one_off(local: Root, url: str, remote: Root) -> None:
    """Note which store is at a path that was given by hand."""
    # An agent may have this path in its own $RUNSTOW_REMOTE, and must go on expecting its store.
    if any(memory.get("configured") for memory in _memories(local, url)):
        return
    memory = {"id": remote.id, "folders": disks.folders_above(remote.path)}
    _update(local, dict.fromkeys(_paths(url), memory))


def accept(local: Root, url: str) -> bool:
    """Expect at `url` whatever is there now. Returns whether another store was expected."""
    try:
        _read(local)
    except DamageError:
        disk.remove(local.at(_FILE))
    if not is_path(url):
        return False
    try:
        open_store(local, url)
        is_replaced = False
    except WrongStoreError:
        is_replaced = True
    remote = Root(local_path(url))
    if opening.exists(remote):
        remember(local, url, opening.open_store(remote))
    else:
        _update(local, dict.fromkeys(_paths(url)))
    return is_replaced


def carry_over(local: Root) -> None:
    """Make what an older version knew durable, before remote.json or its push cache changes."""
    if not os.path.exists(local.at(_FILE)):
        _update(local, {})


def _memories(local: Root, url: str) -> list[dict[str, Any]]:
    known = _read(local)
    return [known[path] for path in _paths(url) if path in known]


def _read(local: Root) -> _Known:
    path = local.at(_FILE)
    try:
        with open(path, "rb") as file:
            known: _Known = json.load(file)
        is_sound = all(isinstance(memory["id"], str | None) for memory in known.values())
    except (FileNotFoundError, NotADirectoryError):
        return _known_to_older_version(local)
    except (ValueError, KeyError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise DamageError(f"{path} is damaged; `runstow remote URL` writes it anew")
    return known


def _known_to_older_version(local: Root) -> _Known:
    uses: list[tuple[str, str]] = []
    with suppress(OSError, ValueError, KeyError, TypeError), open(local.at("remote.json")) as file:
        uses.append((str(json.load(file)["url"]), "recorded"))
    last_push = Cache[Any](local, "push").read() or {}
    if last_push.get("pushed") and last_push.get("url"):
        uses.append((last_push["url"], "pushed"))
    known: _Known = {}
    for url, use in uses:
        if is_path(url):
            with suppress(InputError):
                known |= {path: {"id": None, "was": use} for path in _paths(url)}
    return known


def _update(local: Root, changes: Mapping[str, dict[str, Any] | None]) -> None:
    """Set each path's memory, or forget it where the change is None."""

    def changed(known: _Known) -> _Known:
        merged = {**known, **changes}
        return {path: memory for path, memory in merged.items() if memory}

    def write() -> None:
        with locking.lock(local, "remotes"):
            text = json.dumps(changed(_read(local)), indent=1)
            with disk.replacing(local.at(_FILE), local.log_mode) as sink:
                sink.write(text.encode() + b"\n")

    known = _read(local)
    if changed(known) != known or not os.path.exists(local.at(_FILE)):
        reserve.even_if_full(local, write)

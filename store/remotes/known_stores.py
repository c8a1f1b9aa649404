"""remotes.json: which store was last seen at each path that was used as a remote."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, TypedDict

from runstow.store.core import locking, reserve
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, InputError
from runstow.store.remotes import disks, push_state, setting, urls
from runstow.store.system import disk

_FILE = "remotes.json"
_OlderUse = Literal["pushed", "recorded"]


class KnownStore(TypedDict, total=False):
    """What remotes.json says of one path."""

    # None where only an older version has used the path. Then `was` says how it did.
    id: str | None
    was: _OlderUse
    # The directories that lead to the store on its disk.
    folders: disks.Folders
    # Whether the path has been the configured remote.
    configured: bool


_ByPath = dict[str, KnownStore]


def paths_of(url: str) -> list[str]:
    """The path as written and with its symlinks followed: a link may be on the missing disk."""
    return [urls.normalized(url), Root(urls.local_path(url)).path]


def at(local: Root, url: str) -> list[KnownStore]:
    """What is known of the path `url`, under either of its spellings."""
    known = _read(local)
    return [known[path] for path in paths_of(url) if path in known]


def ids_of(stores: list[KnownStore]) -> set[str]:
    return {store["id"] for store in stores if store["id"]}


def id_as_written(local: Root, url: str) -> str | None:
    """The id of the store seen at `url`, found without following symlinks on its disk."""
    return _read(local).get(urls.normalized(url), {}).get("id")


def may_have_held_store(local: Root, url: str) -> bool:
    """Whether a store was seen at `url`, or an older version recorded it as the remote."""
    return bool(at(local, url))


def remember(local: Root, url: str, remote: Root) -> None:
    """Note which store is at the configured remote `url`, durably."""
    store = KnownStore(id=remote.id, folders=disks.folders_above(remote.path), configured=True)
    _update(local, dict.fromkeys(paths_of(url), store))


def remember_one_off(local: Root, url: str, remote: Root) -> None:
    """Note which store is at a path that was given by hand."""
    # An agent may have this path in its own $RUNSTOW_REMOTE, and must go on expecting its store.
    if any(known.get("configured") for known in at(local, url)):
        return
    store = KnownStore(id=remote.id, folders=disks.folders_above(remote.path))
    _update(local, dict.fromkeys(paths_of(url), store))


def forget(local: Root, url: str) -> None:
    _update(local, dict.fromkeys(paths_of(url), None))


def discard_if_damaged(local: Root) -> None:
    try:
        _read(local)
    except DamageError:
        disk.remove(local.at(_FILE))


def carry_over(local: Root) -> None:
    """Make what an older version knew durable, before remote.json or the push state changes."""
    if not os.path.exists(local.at(_FILE)):
        _update(local, {})


def _read(local: Root) -> _ByPath:
    path = local.at(_FILE)
    try:
        with open(path, "rb") as file:
            known: _ByPath = json.load(file)
        is_sound = all(isinstance(store["id"], str | None) for store in known.values())
    except (FileNotFoundError, NotADirectoryError):
        return _known_to_older_version(local)
    except (ValueError, KeyError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise DamageError(f"{path} is damaged; run `runstow remote URL` to write it again")
    return known


def _known_to_older_version(local: Root) -> _ByPath:
    """The paths that a version without remotes.json has recorded or pushed to."""
    uses: list[tuple[str, _OlderUse]] = []
    with suppress(OSError):
        recorded = setting.recorded_if_sound(local)
        if recorded:
            uses.append((recorded.url, "recorded"))
    pushed_url = push_state.url_of_last_complete_push(local)
    if pushed_url:
        uses.append((pushed_url, "pushed"))
    known: _ByPath = {}
    for url, use in uses:
        if not urls.is_path(url):
            continue
        with suppress(InputError):
            for path in paths_of(url):
                known[path] = KnownStore(id=None, was=use)
    return known


def _update(local: Root, changes: Mapping[str, KnownStore | None]) -> None:
    """Set what is known of each path, or forget the path where the change is None."""

    def with_changes(known: _ByPath) -> _ByPath:
        merged = {**known, **changes}
        return {path: store for path, store in merged.items() if store}

    def write() -> None:
        with locking.lock(local, "remotes"):
            text = json.dumps(with_changes(_read(local)), indent=1)
            with disk.replacing(local.at(_FILE), local.log_mode) as sink:
                sink.write(text.encode() + b"\n")

    known = _read(local)
    if with_changes(known) != known or not os.path.exists(local.at(_FILE)):
        reserve.even_if_full(local, write)

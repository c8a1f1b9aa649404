"""How far the configured remote is behind, for `status`. Retention doesn't rely on it."""

import time
from contextlib import suppress
from typing import Any

from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.errors import DamageError
from runstow.store.remotes import origin, places
from runstow.store.system import disk


def read(root: Root) -> dict[str, Any]:
    """`url`, `behind_since`, `error`, and `pushed`: when the last complete push began.

    It is empty before the first push to a remote, and after that remote was unset.
    """
    state = dict(Cache[Any](root, "push").read() or {})
    was_recorded = state.pop("is_recorded", False)
    if was_recorded and not _is_recorded(root, state["url"]):
        return {}
    return state


def begin(root: Root, url: str) -> float:
    origin.require_no_secret(url)
    state, now = read(root), time.time()
    if not places.is_same(state.get("url"), url):
        state = {"url": url}
    _write(root, state | {"behind_since": state.get("behind_since") or now})
    return now


def end(root: Root, url: str, started: float, problem: str | None) -> None:
    state = read(root)
    if not places.is_same(state.get("url"), url):
        return  # the remote was changed meanwhile
    state["error"] = problem
    if not problem:
        state |= {"behind_since": None, "pushed": started}
    _write(root, state)


def forget(root: Root, url: str) -> None:
    """Drop the state of pushes to `url`, which is no longer the remote."""
    if places.is_same(read(root).get("url"), url):
        with suppress(OSError):
            disk.remove(root.at("cache/push"))


def _write(root: Root, state: dict[str, Any]) -> None:
    Cache[Any](root, "push").write(state | {"is_recorded": _is_recorded(root, state["url"])})


def _is_recorded(root: Root, url: str) -> bool:
    with suppress(DamageError):
        setting = origin.recorded(root)
        return setting is not None and places.is_same(setting.url, url)
    return False

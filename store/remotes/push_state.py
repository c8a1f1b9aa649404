"""How far the configured remote is behind, for `status`. Retention doesn't rely on it.

This module owns the cache `push`.
"""

from contextlib import suppress
from typing import TypedDict

from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.remotes import setting, urls


class PushState(TypedDict, total=False):
    """The outcome of the pushes to one remote. Times are seconds since 1970."""

    url: str
    # When the first push since the last complete one began. None if the last one was complete.
    behind_since: float | None
    error: str | None
    # When the last complete push began.
    pushed: float
    # Only in the cache: whether the store recorded this remote at the time of writing.
    is_recorded: bool


def _cache(root: Root) -> Cache[PushState]:
    return Cache(root, "push")


def read(root: Root) -> PushState | None:
    """None before the first push to a remote, and after that remote was unset."""
    state = _cache(root).read()
    if not state:
        return None
    was_recorded = state.pop("is_recorded", False)
    if was_recorded and not _is_recorded(root, state["url"]):
        return None
    return state


def _read_for(root: Root, url: str) -> PushState | None:
    """The state, if it is about `url`."""
    state = read(root)
    if state and urls.is_same(state.get("url"), url):
        return state
    return None


def begin(root: Root, url: str) -> float:
    """Note that a push to `url` begins. Returns the time, to be passed to `end`."""
    urls.require_no_secret(url)
    state = _read_for(root, url) or PushState(url=url)
    now = root.clock.now()
    state["behind_since"] = state.get("behind_since") or now
    _write(root, state)
    return now


def end(root: Root, url: str, started: float, problem: str | None) -> None:
    """Note how a push has ended, unless the remote was changed meanwhile."""
    state = _read_for(root, url)
    if state is None:
        return
    state["error"] = problem
    if not problem:
        state["behind_since"] = None
        state["pushed"] = started
    _write(root, state)


def forget(root: Root, url: str) -> None:
    """Drop the state of pushes to `url`, which is no longer the remote."""
    if _read_for(root, url):
        with suppress(OSError):
            clear(root)


def clear(root: Root) -> None:
    """Drop the state, whichever remote it is about."""
    _cache(root).remove()


def clear_unless_about(root: Root, url: str) -> None:
    state = _cache(root).read() or {}
    if not urls.is_same(state.get("url"), url):
        clear(root)


def url_of_last_complete_push(root: Root) -> str | None:
    """Where it went, even if that remote has been unset since."""
    state = _cache(root).read() or {}
    return state.get("url") if state.get("pushed") else None


def _write(root: Root, state: PushState) -> None:
    state["is_recorded"] = _is_recorded(root, state["url"])
    _cache(root).write(state)


def _is_recorded(root: Root, url: str) -> bool:
    recorded = setting.recorded_if_sound(root)
    return recorded is not None and urls.is_same(recorded.url, url)

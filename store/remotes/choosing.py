"""Changing the remote that a store records, for a person or for an agent."""

import warnings

from runstow.store.core import opening
from runstow.store.core.root import Root
from runstow.store.remotes import known_stores, places, push_state, setting, urls
from runstow.store.remotes.setting import Setting


def record_agent_key(root: Root, url: str | None, agent_config: str = "") -> None:
    """Record an agent's `remote` key. Without one, take back what that same agent recorded.

    Unlike `choose`, this never accepts another store: an agent may start before a disk is mounted.
    """
    old = setting.recorded_if_sound(root)
    if url is not None:
        record(root, Setting(url, agent_config))
    elif old and old.agent_config == agent_config:
        _unset(root)


def choose(root: Root, url: str | None) -> None:
    """Record a person's choice of remote, or of none, and accept whatever store is there now."""
    old = setting.recorded_if_sound(root)
    if url is None:
        _unset(opening.open_store(root))
    else:
        urls.require_no_secret(url)
        is_replaced = places.accept(opening.create(root), url)
        record(root, Setting(url))
        if is_replaced:
            push_state.clear(root)
            warnings.warn(
                f"the store that was at {url} is forgotten; the next push starts anew there,"
                " and entries that have expired here remain only in the old store",
                stacklevel=2,
            )
    _warn_if_overridden(old, url)


def _warn_if_overridden(old: Setting | None, url: str | None) -> None:
    """Say so if an agent's key or the environment will prevail over a person's choice."""
    if old and old.agent_config is not None and not urls.is_same(old.url, url):
        config = old.agent_config or "the agent's configuration"
        warnings.warn(
            f"{config} sets remote to {old.url}; the agent follows this"
            " change only until its next start or reload, so change that key as well",
            stacklevel=3,
        )
    overriding = setting.from_environment()
    if overriding and not urls.is_same(overriding, url):
        warnings.warn(
            "$RUNSTOW_REMOTE is set, and overrides the recorded remote; unset it", stacklevel=3
        )


def record(root: Root, new: Setting) -> None:
    """Record a remote, and drop the state of pushes to the one that it replaces."""
    urls.require_no_secret(new.url)
    known_stores.carry_over(opening.create(root))
    setting.write(root, new)
    push_state.clear_unless_about(root, new.url)


def _unset(root: Root) -> None:
    known_stores.carry_over(opening.create(root))
    setting.remove(root)
    push_state.clear(root)

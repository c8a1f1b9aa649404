"""Remotes as runstow's own watcher and commands use them. It is not public."""

from contextlib import suppress
from typing import NamedTuple

from runstow.store.errors import RunstowError
from runstow.store.remotes import choosing, push_state, setting, urls
from runstow.store.remotes.backlog import Backlog, Question
from runstow.store.remotes.push_state import PushState
from runstow.store.remotes.results import Pushed, Transferred
from runstow.store.remotes.urls import require_no_secret
from runstow.store.repository import Repository, root_of
from runstow.store.system import progress
from runstow.store.system.versions import FileVersion

__all__ = [
    "Backlog",
    "PushState",
    "Pushed",
    "Question",
    "Remote",
    "RemoteChoice",
    "Transferred",
    "backlog",
    "choose",
    "configured",
    "record_agent_key",
    "require_no_secret",
    "state",
]
_CHECK_CHOICE_EVERY_SECONDS = 0.25


def configured(repository: Repository) -> str | None:
    """The remote's URL: $RUNSTOW_REMOTE, or else the one that the store records."""
    return setting.configured(root_of(repository))


def record_agent_key(repository: Repository, url: str | None, agent_config: str = "") -> None:
    """Record an agent's `remote` key. Without one, take back what that same agent recorded."""
    choosing.record_agent_key(root_of(repository), url, agent_config)


def choose(repository: Repository, url: str | None) -> None:
    """Record a person's choice of remote, or of none, and accept whatever store is there now."""
    choosing.choose(root_of(repository), url)


def state(repository: Repository) -> PushState | None:
    """How far the remote is behind. None before the first push to it, and once it is unset."""
    return push_state.read(root_of(repository))


def backlog(repository: Repository, url: str) -> Backlog:
    """What is yet to be pushed to `url`."""
    return Backlog(root_of(repository), url)


class Remote(NamedTuple):
    """A remote as it was chosen. Choosing the same URL again may accept another store there."""

    url: str
    version: FileVersion | None


class _RemoteChanged(progress.Stopped):
    """Ends a push to a remote that is no longer the chosen one."""


class RemoteChoice:
    """Which remote to push to, as people change it under a running agent or `run`.

    An agent's `remote` key holds from its start or reload until `runstow remote` is next used.
    """

    def __init__(self, repository: Repository, agent_key: str | None) -> None:
        self._root = root_of(repository)
        self._agent_key = agent_key
        self._version_at_start = setting.recorded_version(self._root) if agent_key else None

    def current(self) -> Remote | None:
        """The remote that is chosen now, if any. It raises if the setting can't be used."""
        version = setting.recorded_version(self._root)
        url = self._url(version)
        if url is None:
            return None
        require_no_secret(url)
        return Remote(url, version)

    def _url(self, version: FileVersion | None) -> str | None:
        if not self._agent_key:
            return setting.configured(self._root)
        if version == self._version_at_start:
            return self._agent_key
        recorded = setting.recorded(self._root)
        if recorded is None:
            return None
        is_another_agents = recorded.agent_config is not None
        return self._agent_key if is_another_agents else recorded.url

    def is_still(self, remote: Remote) -> bool:
        """Whether `remote` is the chosen one. It is not if the setting can't be read."""
        with suppress(OSError, RunstowError):
            return self.current() == remote
        return False

    def push(self, remote: Remote, backlog: Backlog, question: Question) -> Pushed | None:
        """Push the backlog unattended, and record the outcome for `status`.

        Returns None, also in the middle of the push, once `remote` is no longer the chosen one.
        """
        from runstow.store.remotes import transfer

        clock = self._root.clock
        next_check = 0.0

        def stop_if_changed(_size_bytes: int) -> None:
            nonlocal next_check
            now = clock.monotonic()
            if now >= next_check:
                next_check = now + _CHECK_CHOICE_EVERY_SECONDS
                if not self.is_still(remote):
                    raise _RemoteChanged

        if not self.is_still(remote):
            return None
        try:
            with progress.listening(stop_if_changed):
                return transfer.reporting(self._root, remote.url, lambda: backlog.push(question))
        except _RemoteChanged:
            self._forget_state_unless_chosen_again(remote.url)
            return None

    def _forget_state_unless_chosen_again(self, url: str) -> None:
        with suppress(OSError, RunstowError):
            chosen = self.current()
            if chosen is None or not urls.is_same(chosen.url, url):
                push_state.forget(self._root, url)

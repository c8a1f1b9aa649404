"""Pushing in the background, on a thread of its own: an outage must not hold up repairs."""

import queue
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from runstow.store.errors import RunstowError, describe
from runstow.store.history import refs
from runstow.store.remotes import origin, places, push_state, transfer
from runstow.store.remotes.transfer import Pushed
from runstow.store.repository import Repository
from runstow.store.system import disk, progress
from runstow.store.system.text import count, show_size
from runstow.store.system.versions import FileVersion
from runstow.watcher.agent.scheduler import log

_LOOK_EVERY_SECONDS = 5
_LONGEST_BACKOFF_SECONDS = 60
_CHECK_REMOTE_EVERY_SECONDS = 0.25


class Remote(NamedTuple):
    """A remote as it was chosen. Choosing the same URL again may accept another store there."""

    url: str
    version: FileVersion | None


class RemoteChoice:
    """Which remote to push to, as people change it under a running agent or `run`.

    An agent's `remote` key holds from its start or reload until `runstow remote` is next used.
    """

    def __init__(self, root: Repository, agent_key: str | None) -> None:
        self._root, self._agent_key = root, agent_key
        self._version_at_start = origin.recorded_version(root) if agent_key else None

    def current(self) -> Remote | None:
        version = origin.recorded_version(self._root)
        url = self._url(version)
        if url is None:
            return None
        origin.require_no_secret(url)
        return Remote(url, version)

    def _url(self, version: FileVersion | None) -> str | None:
        if not self._agent_key:
            return origin.configured(self._root)
        if version == self._version_at_start:
            return self._agent_key
        setting = origin.recorded(self._root)
        if setting is None:
            return None
        is_another_agents = setting.agent_config is not None
        return self._agent_key if is_another_agents else setting.url

    def is_still(self, remote: Remote) -> bool:
        with suppress(OSError, RunstowError):
            return self.current() == remote
        return False


class _RemoteChanged(progress.Stopped):
    """Ends a push to a remote that is no longer the chosen one."""


def push_once(root: Repository, remote: Remote, choice: RemoteChoice) -> Pushed | None:
    """One push, or None if it fails or the remote is changed. A lasting failure is logged once."""
    next_check = 0.0

    def stop_if_changed(_: int) -> None:
        nonlocal next_check
        if time.monotonic() >= next_check:
            next_check = time.monotonic() + _CHECK_REMOTE_EVERY_SECONDS
            if not choice.is_still(remote):
                raise _RemoteChanged

    if not choice.is_still(remote):
        return None
    has_failed = bool(push_state.read(root).get("error"))
    try:
        with progress.listening(stop_if_changed):
            pushed = transfer.push_and_report(root, remote.url, unattended=True)
        sent = pushed.sent
        problem = next(iter(sent.problems), None)
        if sent.objects:
            log.info("pushed %s, %s", count(sent.objects, "object"), show_size(sent.bytes))
    except _RemoteChanged:
        with suppress(OSError, RunstowError):
            new = choice.current()
            if not (new and places.is_same(new.url, remote.url)):
                push_state.forget(root, remote.url)
        return None
    except Exception as error:
        pushed = None
        problem = describe(error)
    if problem and not has_failed:
        log.warning("pushing fails, and will be retried: %s", problem)
    elif has_failed and not problem:
        log.warning("pushing works again")
    return pushed


def _logs_version(root: Repository) -> int:
    statuses = (disk.lstat(ref.path) for ref in refs.each(root, pins=True))
    return hash(tuple((status.st_ino, status.st_size) for status in statuses if status))


class Pusher:
    """A thread that keeps one remote up to date, until it is stopped or the remote is changed."""

    def __init__(self, root: Repository, remote: Remote, choice: RemoteChoice) -> None:
        self._root, self._remote, self._choice = root, remote, choice
        self._wakeup = threading.Event()
        self._must_stop = threading.Event()
        self._must_push = threading.Event()
        self._results: queue.SimpleQueue[Pushed | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def nudge(self) -> None:
        """Look for new entries now."""
        self._wakeup.set()

    def ask_for_result(self) -> None:
        """Push even if nothing is new, to learn what the remote has now."""
        self._must_push.set()
        self._wakeup.set()

    def take_result(self) -> Pushed | None:
        """The last push that has ended since the previous call, unless it failed."""
        result = None
        while not self._results.empty():
            result = self._results.get()
        return result

    def stop(self) -> None:
        self._must_stop.set()
        self._wakeup.set()

    def _stop_if_asked(self, _: int) -> None:
        if self._must_stop.is_set():
            raise progress.Stopped

    def _serve(self) -> None:
        pushed_version, failures = None, 0
        with suppress(progress.Stopped), progress.listening(self._stop_if_asked):
            while True:
                self._wakeup.clear()
                if self._must_stop.is_set() or not self._choice.is_still(self._remote):
                    return
                started, version = time.thread_time(), None
                with suppress(OSError):
                    version = _logs_version(self._root)
                pause = max(_LOOK_EVERY_SECONDS, 400 * (time.thread_time() - started))
                is_new = version is None or version != pushed_version
                if is_new or failures or self._must_push.is_set():
                    failures = 0 if self._push() else failures + 1
                    pushed_version = version
                if failures:
                    self._must_stop.wait(min(2 ** min(failures - 1, 8), _LONGEST_BACKOFF_SECONDS))
                else:
                    self._wakeup.wait(pause)

    def _push(self) -> bool:
        """Returns whether everything has arrived."""
        self._must_push.clear()
        result = push_once(self._root, self._remote, self._choice)
        self._results.put(result)
        return result is not None and not result.sent.problems

"""What each agent last said of itself, left in the store's cache for `status`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib import metadata
from typing import NotRequired, TypedDict

from runstow.store.repository import Cache, Repository


class AgentReport(TypedDict):
    """One agent's state. Times are seconds since 1970."""

    pid: int
    host: str
    started: float
    seen: float  # when it was last known not to hang
    stopped: bool  # it has ended cleanly
    last_scan: float | None  # the oldest of its watches' last scans, once each has had one
    watches: list[str]
    problems: list[str]
    version: NotRequired[str | None]  # version 0.1 did not say


def installed_version() -> str | None:
    """The version of runstow that is on the disk now, or None if it is not installed."""
    try:
        return metadata.version("runstow")
    except metadata.PackageNotFoundError:
        return None


class AgentReports:
    """The owner of these reports, and of the locks that show which agents still live."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._cache: Cache[AgentReport] = repository.cache("agents")

    def items(self) -> Iterator[tuple[str, AgentReport]]:
        """Each agent's name and report."""
        return self._cache.items()

    def write(self, name: str, report: AgentReport) -> None:
        self._cache.write(report, name)

    def alive_as(self, name: str) -> AbstractContextManager[object]:
        """Show that the agent `name` lives, until the block or the process ends."""
        return self._repository.lock(_lock_name(name))

    def is_alive(self, name: str) -> bool:
        return self._repository.is_locked(_lock_name(name))

    def forget_ended(self, prefix: str) -> None:
        """Drop the agents that have ended, of those whose names start with `prefix`."""
        for name, _ in self.items():
            if name.startswith(prefix) and not self.is_alive(name):
                self._repository.remove_lock(_lock_name(name))
                self._cache.remove(name)


def _lock_name(name: str) -> str:
    return f"agent-{name}"

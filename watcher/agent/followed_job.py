"""One job under an agent: a process group, of which some process was seen writing in a run."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from runstow.store.errors import InputError
from runstow.store.system import exits, processes
from runstow.store.system.clock import Clock
from runstow.store.system.paths import is_within
from runstow.store.system.processes import Process
from runstow.store.system.source import open_file
from runstow.store.tensors.formats import detect
from runstow.watcher.agent import job_ends
from runstow.watcher.agent.job_ends import Ending, Member
from runstow.watcher.agent.selector import Selector
from runstow.watcher.recovery import jobs
from runstow.watcher.recovery.jobs import Job
from runstow.watcher.recovery.runs import Run

# The group is searched again when these have ended, so more would only tell more statuses.
_MAX_OTHER_MEMBERS = 8
_MAX_ENDED_MEMBERS = 64
_FILES_CHECKED_FOR_TEARS = 20
_MOVED_ON_AFTER_SECONDS = 1


@dataclass
class Writes:
    """What a job has written in one run. Times are seconds since 1970."""

    run: Run
    record: Job
    paths: dict[str, None] = field(default_factory=dict)  # the latest last
    writers: list[Member] = field(default_factory=list)
    first_seen: float = 0
    last_write: float = 0  # by anyone
    last_save: float = 0  # when anyone last wrote there other than to a log

    def add(self, path: str) -> None:
        self.paths.pop(path, None)
        self.paths[path] = None
        if len(self.paths) > jobs.MAX_PATHS:
            del self.paths[next(iter(self.paths))]

    def add_writer(self, member: Member) -> None:
        if member not in self.writers:
            ended = [each for each in self.writers if each.ended is not None]
            live = [each for each in self.writers if each.ended is None]
            self.writers = [*ended[-_MAX_ENDED_MEMBERS:], *live, member]

    def take_in(self, inner: "Writes") -> None:
        """Add the writes in a folder that has turned out to be a part of this run."""
        for path in inner.paths:
            self.add(path)
        for member in inner.writers:
            self.add_writer(member)
        self.first_seen = min(self.first_seen, inner.first_seen)
        self.last_write = max(self.last_write, inner.last_write)
        self.last_save = max(self.last_save, inner.last_save)

    def is_apart_from(self, other: "Writes") -> bool:
        one, another = self.run.path, other.run.path
        return not (is_within(one, another) or is_within(another, one))


class FollowedJob:
    """Waits on a job's processes, and calls `on_change` when one has ended.

    `find_members` gives those that live, oldest first.
    """

    def __init__(
        self,
        find_members: Callable[[], list[Process]],
        leader_pid: int,
        selector: Selector,
        clock: Clock,
        on_change: Callable[["FollowedJob"], None],
    ) -> None:
        self.writes: dict[str, Writes] = {}  # by the run's path
        self._find_members = find_members
        self._leader_pid = leader_pid
        self._selector = selector
        self._clock = clock
        self._on_change = on_change
        self._members: list[Member] = []
        self._live: dict[int, Member] = {}  # by pidfd

    @property
    def live_members(self) -> list[Member]:
        return list(self._live.values())

    @property
    def has_only_live_writers(self) -> bool:
        return all(member.ended is None for member in self._members if member.is_writer)

    def add_writer(self, process: Process) -> Member | None:
        """None if it can't be waited on."""
        member = self._follow(process)
        if member and not member.is_writer:
            member.is_writer = True
            self.follow_others()
        return member

    def follow_others(self) -> None:
        for process in self._find_members()[:_MAX_OTHER_MEMBERS]:
            self._follow(process)

    def _follow(self, process: Process) -> Member | None:
        for member in self._live.values():
            if member.process.pid == process.pid:
                return member
        pidfd = exits.open_pidfd(process)
        if pidfd is None:
            return None
        is_leader = process.pid == self._leader_pid
        member = Member(process, _command_of(process), is_leader=is_leader)
        self._members.append(member)
        self._live[pidfd] = member
        self._selector.register(pidfd, lambda: self._note_end(pidfd))
        return member

    def _note_end(self, pidfd: int) -> None:
        member = self._live.pop(pidfd)
        member.status = exits.status_of(member.process, pidfd)
        member.ended = self._clock.now()
        self._selector.unregister(pidfd)
        os.close(pidfd)
        self._forget_old_members()
        if not self._live:
            self.follow_others()
        self._on_change(self)

    def _forget_old_members(self) -> None:
        """A script may start a process for each file."""
        ended = [each for each in self._members if each.ended is not None and not each.is_leader]
        writers = [each for each in self._members if each.is_writer]
        if len(ended) > _MAX_ENDED_MEMBERS:
            self._members.remove(next(each for each in ended if [each] != writers))

    def leave_runs_before(self, writes: Writes, writer: Member) -> list[Writes]:
        """End the job in the runs whose writers had all gone when `writer` started.

        A sweep's script is one process group, and each of its trainers has an end of its own.
        """
        left = []
        for other in list(self.writes.values()):
            ends = [member.ended for member in other.writers]
            started = writer.process.started + job_ends.EVENT_DELAY_SECONDS
            if other.is_apart_from(writes) and all(end and end <= started for end in ends):
                left.append(self.writes.pop(other.run.path))
        if not left:
            return []
        ended = [each for each in self._members if each.ended is not None and not each.is_leader]
        for other in left:
            helpers = [member for member in ended if not member.is_writer]
            self._end(other, job_ends.ending_of([*other.writers, *helpers], other.last_save))
            other.record["ended"] = max(member.ended or 0 for member in other.writers)
        self._members = [member for member in self._members if member not in ended]
        return left

    def record_of(self, writes: Writes) -> Job:
        """The job's record in one of its runs, as it stands now."""
        if self._live:
            self._describe(writes, job_ends.main_of(writes.writers))
            live = [member.process for member in self._live.values()]
            writes.record["processes"] = [(each.pid, each.start_ticks) for each in live]
            return writes.record
        ending = job_ends.ending_of(self._members, writes.last_save)
        if ending.state == "died" and self._has_moved_on_from(writes):
            ending = Ending("ended", ending.member)
        self._end(writes, ending)
        return writes.record

    def _has_moved_on_from(self, writes: Writes) -> bool:
        """One process may train run after run. Its death says nothing of the earlier ones."""
        since = writes.last_write + _MOVED_ON_AFTER_SECONDS
        others = (other for other in self.writes.values() if other.is_apart_from(writes))
        later = (other for other in others if other.first_seen > writes.last_write)
        return any(other.last_save > since for other in later)

    def _end(self, writes: Writes, ending: Ending) -> None:
        why = torn_by(list(writes.paths)) if ending.state == "ended" else ""
        if why:
            ending = Ending("died", ending.member, why)
        self._describe(writes, ending.member)
        writes.record["processes"] = []
        writes.record["state"] = ending.state
        writes.record["why"] = ending.why
        writes.record["ended"] = self._clock.now()

    def _describe(self, writes: Writes, member: Member) -> None:
        writes.record["paths"] = list(writes.paths)
        writes.record["command"] = shlex.join(member.command)
        writes.record["pid"] = member.process.pid

    def close(self) -> None:
        for pidfd in self._live:
            self._selector.unregister(pidfd)
            os.close(pidfd)


def _command_of(process: Process) -> list[str]:
    """A process that is dying has lost its arguments already."""
    arguments = processes.command_of(process.pid)
    return arguments if any(arguments) else [f"pid-{process.pid}"]


def torn_by(paths: list[str]) -> str:
    """Says which of the files that a job had open last is torn, or is empty if none is."""
    for path in reversed(paths[-_FILES_CHECKED_FOR_TEARS:]):
        try:
            if _is_torn(path):
                return f"it left {os.path.basename(path)} torn"
        except (OSError, InputError):  # It has been rotated, or is no regular file.
            continue
    return ""


def _is_torn(path: str) -> bool:
    if path.endswith(".jsonl"):
        return _has_torn_line(path)
    return detect.is_sound(path) is False


def _has_torn_line(path: str) -> bool:
    with open_file(path) as source:
        last_byte = source.read(source.size - 1, 1) if source.size else b"\n"
    return last_byte not in b"\n}]"  # A whole record may lack its newline.

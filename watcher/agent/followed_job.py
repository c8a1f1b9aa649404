"""One job under an agent: a process group, of which some process was seen writing in a run."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from runstow.store.errors import InputError
from runstow.store.system import exits, processes
from runstow.store.system.clock import Clock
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


@dataclass
class Writes:
    """What a job has written in one run."""

    run: Run
    record: Job
    paths: dict[str, None] = field(default_factory=dict)  # the latest last
    last_save: float = 0  # when anyone last wrote there other than to a log

    def add(self, path: str) -> None:
        self.paths.pop(path, None)
        self.paths[path] = None
        if len(self.paths) > jobs.MAX_PATHS:
            del self.paths[next(iter(self.paths))]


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

    def add_writer(self, process: Process) -> bool:
        """False if it can't be waited on."""
        member = self._follow(process)
        if member and not member.is_writer:
            member.is_writer = True
            self.follow_others()
        return member is not None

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
        member = Member(process, processes.command_of(process.pid), is_leader=is_leader)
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

    def record_of(self, writes: Writes) -> Job:
        """The job's record in one of its runs, as it stands now."""
        record = writes.record
        record["paths"] = list(writes.paths)
        live = [member.process for member in self._live.values()]
        record["processes"] = [(process.pid, process.start_ticks) for process in live]
        member = job_ends.main_of(self._members)
        if not live:
            ending = self._ending(writes)
            member = ending.member
            record["state"] = ending.state
            record["why"] = ending.why
            record["ended"] = self._clock.now()
        record["command"] = shlex.join(member.command)
        record["pid"] = member.process.pid
        return record

    def _ending(self, writes: Writes) -> Ending:
        ending = job_ends.ending_of(self._members, writes.last_save)
        why = torn_by(list(writes.paths)) if ending.state == "ended" else ""
        return Ending("died", ending.member, why) if why else ending

    def close(self) -> None:
        for pidfd in self._live:
            self._selector.unregister(pidfd)
            os.close(pidfd)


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

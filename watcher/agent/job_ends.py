"""How a job has ended, going by its processes. It depends on its arguments alone."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from runstow.store.system import exits
from runstow.store.system.processes import Process
from runstow.watcher.recovery.jobs import JobState

# A job that has done its work ends its helpers with these.
_DISMISSALS = (-signal.SIGTERM, -signal.SIGPIPE)
_CRASHES = (-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)
# Events about a process's last writes come a little after its end.
EVENT_DELAY_SECONDS = 0.5


@dataclass(eq=False)
class Member:
    """A process of a job."""

    process: Process
    command: list[str]
    is_leader: bool = False
    is_writer: bool = False  # it was seen writing in a run
    ended: float | None = None  # in seconds since 1970
    status: int | None = None  # None if it lives, or if the kernel did not tell


class Ending(NamedTuple):
    """The end of a job, and the process that tells most about it."""

    state: JobState
    member: Member
    why: str = ""


def ending_of(members: list[Member], last_save: float) -> Ending:
    """`last_save` is when a file other than a log was last written in the job's run."""
    failed = [member for member in members if _has_failed(member, members, last_save)]
    if failed:
        # A shell only passes on what its command has died of.
        member = min(failed, key=lambda each: (not each.is_writer, each.is_leader))
        return Ending("died", member, exits.describe(member.status or 0))
    speakers = [member for member in members if member.is_writer or member.is_leader]
    last = max(speakers, key=lambda member: member.ended or 0)
    return Ending("ended" if last.status is None else "finished", main_of(members))


def main_of(members: Iterable[Member]) -> Member:
    """The writer that has lived longest: a trainer, rather than its workers or a `cp`."""
    writers = [member for member in members if member.is_writer]
    return min(writers, key=lambda each: (each.ended is not None, each.process.start_ticks))


def _has_failed(member: Member, members: list[Member], last_save: float) -> bool:
    """A failure does not count if the job has dealt with it."""
    if not member.status:
        return False
    if member.is_leader:
        return True
    if not member.is_writer and member.status not in _CRASHES:
        return False
    if last_save > (member.ended or 0) + EVENT_DELAY_SECONDS:
        return False
    parent = next((each for each in members if each.process.pid == member.process.parent), None)
    if parent is None or parent.status:
        return True
    is_worker = member.command == parent.command
    return not (is_worker or member.status in _DISMISSALS)

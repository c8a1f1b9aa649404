"""Which processes live, and which files they have open for writing, as far as /proc tells."""

import functools
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# A file's device and inode numbers.
Identity = tuple[int, int]
# In /proc/PID/stat, counted from the field after the command's name.
_STATE_FIELD = 0
_PARENT_FIELD = 1
_GROUP_FIELD = 2
_START_FIELD = 19
_EXIT_FIELD = 49
_MAX_COMMAND_BYTES = 4096
_TICK_SLACK_SECONDS = 0.05


class Process(NamedTuple):
    """A process. Pids are used again, so it takes `start_ticks` too to identify it."""

    pid: int
    start_ticks: int  # since the boot
    parent: int
    group: int
    is_zombie: bool
    wait_status: int  # only a zombie has one

    @property
    def started(self) -> float:
        """In seconds since 1970."""
        return booted_at() + self.start_ticks / os.sysconf("SC_CLK_TCK")


def process(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as source:
            fields = source.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return Process(
        pid,
        start_ticks=int(fields[_START_FIELD]),
        parent=int(fields[_PARENT_FIELD]),
        group=int(fields[_GROUP_FIELD]),
        is_zombie=fields[_STATE_FIELD] in (b"Z", b"X"),
        wait_status=int(fields[_EXIT_FIELD]),
    )


def is_alive(pid: int, start_ticks: int) -> bool:
    found = process(pid)
    return found is not None and found.start_ticks == start_ticks and not found.is_zombie


def with_ancestors(pid: int) -> Iterator[Process]:
    """A process, its parent, and so on."""
    found = process(pid)
    while found:
        yield found
        found = process(found.parent)


def in_group(group: int) -> list[Process]:
    """The live members of a process group, oldest first."""
    members = []
    for pid in map(int, pids()):
        with suppress(OSError):
            found = process(pid) if os.getpgid(pid) == group else None
            if found and not found.is_zombie:
                members.append(found)
    return sorted(members, key=lambda member: member.start_ticks)


def command_of(pid: int | str) -> list[str]:
    """Its arguments, or none if it has gone."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return os.fsdecode(file.read(_MAX_COMMAND_BYTES)).rstrip("\0").split("\0")
    except OSError:
        return []


def booted_at() -> float:
    """In seconds since 1970."""
    return time.clock_gettime(time.CLOCK_REALTIME) - time.clock_gettime(time.CLOCK_BOOTTIME)


@functools.cache
def boot_id() -> str:
    """Empty where it is hidden, as a sandbox may do."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def pid_namespace() -> str:
    """A pid means the same only to processes for which this is equal."""
    return os.readlink("/proc/self/ns/pid")


def open_for_writing(pid: int | str) -> Iterator[tuple[str, str]]:
    """For each descriptor that a process can write to, its link in /proc, and the path it sees.

    It touches none of the files, so a hung filesystem can't hold it up.
    """
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{fd}"
            with suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    yield link, os.readlink(link)


def identity_of(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def pids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()]


def written_by(pid: str) -> set[Identity]:
    """The files that a process has open for writing."""
    found = set()
    for link, _ in open_for_writing(pid):
        with suppress(OSError):
            found.add(identity_of(os.stat(link)))
    return found


def is_older_than(pid: int, file: os.stat_result) -> bool:
    """Whether `pid` lives, and did so when the file was written. A newer one reuses the number."""
    found = process(pid)
    if found is None or found.is_zombie:
        return False
    return found.started <= file.st_mtime + _TICK_SLACK_SECONDS


def own_output(files: set[Identity]) -> set[Identity]:
    """Those of `files` that only take this process's output, as with `| tee run/log`.

    They are open for writing, but by no job.
    """
    outputs, pipeline = _follow_output()
    outputs &= files
    if not outputs:
        return outputs
    # A batch script's output file is open in all that the script has started.
    maybe_shared = outputs - written_by(str(os.getppid()))
    if not maybe_shared:
        return outputs
    for pid in set(pids()) - pipeline - {str(os.getpid())}:
        shared = maybe_shared & written_by(pid)
        if shared and not is_runstow(pid):
            outputs -= shared
    return outputs


def _follow_output() -> tuple[set[Identity], set[str]]:
    """All that this process's stdout and stderr lead to, and the processes on the way."""
    outputs = set()
    for fd in (1, 2):
        with suppress(OSError):
            outputs.add(identity_of(os.stat(f"/proc/self/fd/{fd}")))
    pipe_read_by = {}
    for pid in pids():
        with suppress(OSError):
            status = os.stat(f"/proc/{pid}/fd/0")
            if stat.S_ISFIFO(status.st_mode):
                pipe_read_by[pid] = identity_of(status)
    pipeline: set[str] = set()
    while True:
        readers = {pid for pid, pipe in pipe_read_by.items() if pipe in outputs} - pipeline
        if not readers:
            return outputs, pipeline
        pipeline |= readers
        for pid in readers:
            outputs |= written_by(pid)


def is_runstow(pid: int | str) -> bool:
    """Whether a process is one of runstow's commands, such as another rank's `runstow run`."""
    return any(word.endswith(("runstow", "runstow.cli")) for word in command_of(pid)[:4])

"""Which processes live, and which files they have open for writing, as far as /proc tells."""

import os
import stat
import time
from contextlib import suppress

# A file's device and inode numbers.
Identity = tuple[int, int]
# In /proc/PID/stat, counted from the field after the command's name.
_STATE_FIELD, _START_TIME_FIELD = 0, 19
_TICK_SLACK_SECONDS = 0.05


def identity_of(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def pids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()]


def written_by(pid: str) -> set[Identity]:
    """The files that a process has open for writing."""
    found = set()
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{fd}"
            with suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    found.add(identity_of(os.stat(link)))
    return found


def is_older_than(pid: int, file: os.stat_result) -> bool:
    """Whether `pid` lives, and did so when the file was written. A newer one reuses the number."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as source:
            fields = source.read().rpartition(b")")[2].split()
    except OSError:
        return False
    if fields[_STATE_FIELD] in (b"Z", b"X"):  # a zombie
        return False
    started_after_boot = int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK")
    booted = time.clock_gettime(time.CLOCK_REALTIME) - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + started_after_boot <= file.st_mtime + _TICK_SLACK_SECONDS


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
        if shared and not _is_runstow(pid):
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


def _is_runstow(pid: str) -> bool:
    """Whether a process is another rank's `runstow run`, waiting for its turn."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            words = file.read().split(b"\0")
    except OSError:
        return False
    return any(word.endswith((b"runstow", b"runstow.cli")) for word in words[:4])

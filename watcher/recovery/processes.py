"""Who has which file open for writing, as far as /proc tells."""

import os
import stat
from contextlib import suppress

Identity = tuple[int, int]


def pids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()]


def written_by(pid: str) -> set[Identity]:
    found = set()
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if os.lstat(link := f"/proc/{pid}/fd/{fd}").st_mode & stat.S_IWUSR:
                    found.add(_identity(link))
    return found


def _identity(path: str) -> Identity:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def own_output(files: set[Identity]) -> set[Identity]:
    """Those of `files` that only take this process's output, as with `| tee run/log`: no job's."""
    ours, inputs = set(), {}
    for fd in (1, 2):
        with suppress(OSError):
            ours.add(_identity(f"/proc/self/fd/{fd}"))
    for pid in pids():
        with suppress(OSError):
            if stat.S_ISFIFO(os.stat(link := f"/proc/{pid}/fd/0").st_mode):
                inputs[pid] = _identity(link)
    pipeline: set[str] = set()
    while readers := {pid for pid, pipe in inputs.items() if pipe in ours} - pipeline:
        pipeline |= readers
        ours = ours.union(*map(written_by, readers))
    ours &= files
    # A batch script's output file is open in all that the script has started.
    doubtful = ours - written_by(str(os.getppid())) if ours else set()
    for pid in set(pids()) - pipeline - {str(os.getpid())} if doubtful else ():
        if (shared := doubtful & written_by(pid)) and not _is_runstow(pid):
            ours -= shared
    return ours


def _is_runstow(pid: str) -> bool:
    """Another rank's `runstow run`, waiting for its turn."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return any(w.endswith((b"runstow", b"runstow.cli")) for w in file.read().split(b"\0")[:4])
    return False

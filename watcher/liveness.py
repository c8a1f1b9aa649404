"""Is the writer gone? Evidence can show life, never death; the rest is a matter of waiting."""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from runstow.store import disk, locks, mounts, pulse
from runstow.store.errors import InputError
from runstow.watcher import processes
from runstow.watcher.folders import is_own

_PID = re.compile(r"\.tmp[.-]([0-9]{1,9})$")
_PROBED_WHILE_FRESH = 64


class Life(NamedTuple):
    state: Literal["alive", "unknown", "quiet"]
    why: str = ""
    newest_ns: int = 0

    @property
    def quiet_seconds(self) -> float:
        return time.time() - self.newest_ns / 1e9


def judge(
    roots: list[str],
    store: str,
    single_host: bool = False,
    fresh_seconds: float = 0,
    inside: str = "",
) -> Life:
    """Look at every file in `roots`. One newer than `fresh_seconds` cuts the search short.

    The hold on `inside` does not count: it is that of the job which started this process.
    """
    files, folders = _list(roots, store)
    ours = processes.own_output({(status.st_dev, status.st_ino) for _, status in files})
    files = [(path, status) for path, status in files if (status.st_dev, status.st_ino) not in ours]
    files.sort(key=lambda file: -file[1].st_mtime_ns)
    times = [status.st_mtime_ns for _, status in files[:1] or folders]
    life = Life("quiet", "", max(times, default=0))
    around = {folder for root in roots for folder in _ancestors(root)}
    for folder in sorted(around | {path for path, _ in folders}):
        if folder != inside and locks.is_held(folder):
            return life._replace(state="alive", why=f"a job holds {folder}")
    for path, status in files:
        if (match := _PID.search(path)) and _is_older(int(match[1]), status):
            return life._replace(state="alive", why=f"process {match[1]} is writing {path}")
    if life.quiet_seconds < fresh_seconds:
        files = files[:_PROBED_WHILE_FRESH]
    devices = {status.st_dev: path for path, status in files}
    remote = {device for device, path in devices.items() if mounts.mount_of(path).is_network}
    unsure = {}
    for path, status in files:
        is_open = None if status.st_dev in remote else is_being_written(path)
        if is_open:
            return life._replace(state="alive", why=f"{path} is open for writing")
        if is_open is None:
            unsure[status.st_dev, status.st_ino] = path
    for pid in processes.pids() if unsure else ():
        for identity in processes.written_by(pid) & unsure.keys():
            return life._replace(state="alive", why=f"{unsure[identity]} is open for writing")
    if unsure and not single_host:
        where = "on a network filesystem" if remote else "another user's, or can't be leased"
        return life._replace(state="unknown", why=f"{next(iter(unsure.values()))} is {where}")
    return life


def is_being_written(path: str) -> bool | None:
    pulse.beat()
    try:
        fd, _ = disk.open_regular(path)
    except (FileNotFoundError, InputError):
        return False
    except OSError:
        return None
    try:
        return locks.has_writer(fd)
    finally:
        os.close(fd)


def is_held(path: str) -> bool:
    return any(map(locks.is_held, [path, *_ancestors(path)]))


def _ancestors(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


_Listed = list[tuple[str, os.stat_result]]


def _list(roots: list[str], store: str) -> tuple[_Listed, _Listed]:
    files, folders, todo = [], [], list(roots)
    while todo:
        path = todo.pop()
        status = None if path == store or is_own(os.path.basename(path)) else disk.lstat(path)
        if status and stat.S_ISDIR(status.st_mode):
            pulse.beat()
            folders.append((path, status))
            with suppress(PermissionError, NotADirectoryError):
                todo += [os.path.join(path, name) for name in disk.list_names(path)]
        elif status and stat.S_ISREG(status.st_mode):
            files.append((path, status))
    return files, folders


def _is_older(pid: int, file: os.stat_result) -> bool:
    """Whether `pid` lives, and did so when the file was written. A newer one reuses the number."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as source:
            fields = source.read().rpartition(b")")[2].split()
    except OSError:
        return False
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return fields[0] not in b"ZX" and time.time() - age <= file.st_mtime + 0.05

"""Is the writer gone? Its files and its job's record may tell; the rest is a matter of waiting."""

import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from runstow.store.repository import Repository
from runstow.store.system import disk, holds, mounts, processes, progress
from runstow.store.system.open_files import is_being_written as is_being_written
from runstow.store.system.paths import upwards
from runstow.store.system.processes import identity_of
from runstow.watcher.layouts.folders import is_own
from runstow.watcher.recovery import jobs
from runstow.watcher.recovery.decision import Writer
from runstow.watcher.recovery.jobs import JobRecords
from runstow.watcher.recovery.own_changes import OwnChanges

_PID = re.compile(r"\.tmp[.-]([0-9]{1,9})$")
_PROBED_WHILE_FRESH = 64
# A job that is started again at once gets this long to show itself.
SECONDS_AFTER_DEATH = 1

Listed = dict[str, os.stat_result]


class Life(NamedTuple):
    """What can be told of a unit's writer."""

    state: Writer
    why: str = ""
    changed_ns: int = 0  # when the unit last changed, runstow's own repairs aside
    written_ns: int = 0  # the newest mtime of its files
    fingerprint: int = 0  # differs after any change to it
    quiet_seconds: float = 0  # filled in from a QuietTimer


@dataclass(frozen=True)
class Judge:
    """Decides from a unit's files whether their writer is alive, and when they last changed."""

    repository: Repository
    own_changes: OwnChanges
    single_host: bool = False
    # Copies and downloads set mtimes back, but can't set the ctime.
    counts_ctime: bool = False
    # In a unit that changed this recently no repair is due, so few of its files are probed.
    fresh_seconds: float = 0
    # The hold on this folder does not count: it is that of the job which started this process.
    inside: str = ""
    # When this machine started, in seconds since 1970. No writer of an older file lives.
    booted_at: float = 0

    def life_of(self, roots: list[str], own_folder: str = "") -> Life:
        """Look at all in `roots`, and at the times of `own_folder` but not at what is in it."""
        files, folders = _list(roots, self.repository.path)
        ours = processes.own_output({identity_of(status) for status in files.values()})
        if ours:
            files = {path: s for path, s in files.items() if identity_of(s) not in ours}
        dated = files | folders
        if own_folder:
            dated[own_folder] = os.lstat(own_folder)
        life = Life(
            "quiet",
            changed_ns=self._last_change_ns(dated),
            written_ns=max((status.st_mtime_ns for status in files.values()), default=0),
            fingerprint=hash(frozenset((path, s.st_ctime_ns) for path, s in dated.items())),
        )
        why = self._holder(roots, folders)
        if why:
            return life._replace(state="alive", why=why)
        life = self._with_job(life, roots, files, folders, dated)
        is_fresh = self.repository.clock.now() - life.changed_ns / 1e9 < self.fresh_seconds
        if is_fresh and life.state != "died":
            newest_first = sorted(files.items(), key=lambda file: -file[1].st_mtime_ns)
            files = dict(newest_first[:_PROBED_WHILE_FRESH])
        return self._probe(files, life)

    def _with_job(
        self, life: Life, roots: list[str], files: Listed, folders: Listed, dated: Listed
    ) -> Life:
        """Add what is known of the processes that have written in the unit."""
        seen = JobRecords(self.repository).of_unit(roots, folders)
        running = [job for job in seen if job["state"] == "running"]
        why = _process_in_a_name(files)
        if running:
            why = f"process {running[0]['pid']} or its group has written there"
        if why:
            return life._replace(state="perhaps", why=why)

        # Any later change is another writer's. Unlike an mtime, a ctime is not set by a repair.
        touched = self._last_ctime_ns(dated) / 1e9
        if 0 < touched < self.booted_at:
            return life._replace(state="died", why=jobs.RESTARTED)
        if not seen:
            return life
        job, gone_at = jobs.how_they_ended(seen)
        if job["state"] != "died" or gone_at is None:
            return life
        is_past = gone_at + SECONDS_AFTER_DEATH <= self.repository.clock.now()
        if is_past and touched <= gone_at:
            return life._replace(state="died", why=job["why"])
        return life

    def _last_ctime_ns(self, listed: Listed) -> int:
        last_ns = 0
        for path in sorted(listed, key=lambda path: -listed[path].st_ctime_ns):
            if listed[path].st_ctime_ns <= last_ns:
                break
            last_ns = max(last_ns, self.own_changes.times_of(path, listed[path]).ctime_ns)
        return last_ns

    def _last_change_ns(self, listed: Listed) -> int:
        def counted(mtime_ns: int, ctime_ns: int) -> int:
            return max(mtime_ns, ctime_ns) if self.counts_ctime else mtime_ns

        stamps = {path: counted(s.st_mtime_ns, s.st_ctime_ns) for path, s in listed.items()}
        last_ns = 0
        for path in sorted(stamps, key=lambda path: -stamps[path]):
            if stamps[path] <= last_ns:
                break
            last_ns = max(last_ns, counted(*self.own_changes.times_of(path, listed[path])))
        return last_ns

    def _holder(self, roots: list[str], folders: Listed) -> str:
        parents = set(map(os.path.dirname, roots))
        around = {folder for parent in parents for folder in upwards(parent)}
        for folder in sorted(around | folders.keys()):
            if folder != self.inside and holds.is_held(folder):
                return f"a job holds {folder}"
        return ""

    def _probe(self, files: Listed, life: Life) -> Life:
        """Find out whether any of the files is open for writing."""
        devices = {status.st_dev: path for path, status in files.items()}
        remote = {device for device, path in devices.items() if mounts.mount_of(path).is_network}
        unsure = {}
        for path, status in files.items():
            is_open = None if status.st_dev in remote else is_being_written(path)
            if is_open:
                return life._replace(state="alive", why=f"{path} is open for writing")
            if is_open is None:
                unsure[identity_of(status)] = path
        if not unsure:
            return life
        for pid in processes.pids():
            for identity in processes.written_by(pid) & unsure.keys():
                return life._replace(state="alive", why=f"{unsure[identity]} is open for writing")
        if self.single_host:
            return life
        where = "another user's, or can't be leased"
        if remote:
            where = "on a network filesystem, or on one that is not known to be local"
        return life._replace(state="unknown", why=f"{next(iter(unsure.values()))} is {where}")


def _process_in_a_name(files: Listed) -> str:
    for path, status in files.items():
        match = _PID.search(path)
        # A container's job is pid 1, and on the host that number lives for ever.
        if match and int(match[1]) != 1 and processes.is_older_than(int(match[1]), status):
            return f"process {match[1]} may be writing {path}"
    return ""


def is_held(path: str) -> bool:
    """Whether a job holds this folder, or one above it."""
    return any(map(holds.is_held, upwards(path)))


def _list(roots: list[str], store: str) -> tuple[Listed, Listed]:
    """The regular files and the folders in `roots`."""
    files: Listed = {}
    folders: Listed = {}
    todo = [root for root in roots if not is_own(os.path.basename(root))]
    while todo:
        path = todo.pop()
        if path == store:
            continue
        status = disk.lstat(path)
        if status and stat.S_ISDIR(status.st_mode):
            progress.advance()
            folders[path] = status
            with suppress(PermissionError, NotADirectoryError):
                prefix = os.path.join(path, "")
                todo += [prefix + name for name in disk.list_names(path) if not is_own(name)]
        elif status and stat.S_ISREG(status.st_mode):
            files[path] = status
    return files, folders

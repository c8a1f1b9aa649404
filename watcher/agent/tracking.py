"""Noticing deaths: the agent learns who writes in its runs, and waits for those processes to end.

All of it runs on the loop's thread, because a save may be over in milliseconds.
"""

import functools
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from runstow.store.errors import RunstowError, describe
from runstow.store.repository import Repository
from runstow.store.system import disk, processes
from runstow.store.system.paths import is_within, upwards
from runstow.store.system.processes import Process
from runstow.watcher.agent import followed_job
from runstow.watcher.agent.followed_job import FollowedJob, Writes
from runstow.watcher.agent.job_ends import Member
from runstow.watcher.agent.own_lineage import OwnLineage
from runstow.watcher.agent.selector import Selector
from runstow.watcher.agent.sightings import Sighting
from runstow.watcher.agent.writer_search import WriterSearch
from runstow.watcher.layouts import roles
from runstow.watcher.layouts.folders import is_own
from runstow.watcher.recovery import jobs
from runstow.watcher.recovery.jobs import Job, JobRecords
from runstow.watcher.recovery.liveness import SECONDS_AFTER_DEATH
from runstow.watcher.recovery.runs import Run, Runs
from runstow.watcher.settings import Watch, matches

log = logging.getLogger("runstow")

_MAX_PIDFDS = 500
_RECORD_EVERY_SECONDS = 5


class JobEnd(NamedTuple):
    """A job that has ended, and one of the runs that it wrote in."""

    run: Run
    job: Job


class Tracker:
    """Follows the jobs that write in `watches`, and tells `on_end` of each end.

    Other threads tell `search` of what they see.
    """

    def __init__(
        self,
        repository: Repository,
        watches: list[Watch],
        selector: Selector,
        on_end: Callable[[JobEnd], None],
    ) -> None:
        self._repository = repository
        self._clock = repository.clock
        self._runs = {watch: Runs(repository, watch, "") for watch in watches}
        self._selector = selector
        self._on_end = on_end
        self._records = JobRecords(repository)
        self._lineage = OwnLineage()
        self._jobs: dict[int, FollowedJob] = {}  # by their leaders' pids
        self.search = WriterSearch(self._clock, selector, self._is_watched)

        # Times are on the monotonic clock.
        self._ends_to_tell: deque[tuple[float, JobEnd]] = deque()
        self._unrecorded: set[FollowedJob] = set()
        self._record_due = math.inf
        self._take_up_recorded_jobs()

    def step(self) -> float:
        """Do what is due, and return the monotonic time at which to call again."""
        self._identify_writers()
        self.search.set_alarms()
        self._add_all(self.search.survey_if_due())
        now = self._clock.monotonic()
        if now >= self._record_due:
            self._record_all()
        while self._ends_to_tell and self._ends_to_tell[0][0] <= now:
            _, end = self._ends_to_tell.popleft()
            self._on_end(end)
        end_due = self._ends_to_tell[0][0] if self._ends_to_tell else math.inf
        return min(self.search.due, self._record_due, end_due)

    def close(self) -> None:
        self._record_all()
        for _, end in self._ends_to_tell:
            self._on_end(end)
        for job in self._jobs.values():
            job.close()
        self.search.close()

    # Who writes.

    def _identify_writers(self) -> None:
        paths = self.search.take_written()
        self._note_writes(paths)
        unknown = [path for path in paths if not self._is_known(path)]
        if unknown:
            members = (member for job in self._jobs.values() for member in job.live_members)
            pids = [member.process.pid for member in members]
            self._add_all(self.search.writers_of(unknown, pids))

    def _is_known(self, path: str) -> bool:
        """Whether a writer that still lives was seen with this file. The survey finds any other."""
        for job in self._jobs.values():
            if any(path in writes.paths for writes in job.writes.values()):
                return job.has_only_live_writers
        return False

    def _note_writes(self, paths: list[str]) -> None:
        now = self._clock.now()
        saves = [path for path in paths if not roles.is_log(os.path.basename(path))]
        written_in = {folder for path in paths for folder in upwards(path)}
        saved_in = {folder for path in saves for folder in upwards(path)}
        for job in self._jobs.values() if paths else ():
            for run_path in written_in & job.writes.keys():
                job.writes[run_path].last_write = now
            for run_path in saved_in & job.writes.keys():
                job.writes[run_path].last_save = now

    def _watch_of(self, path: str) -> Watch | None:
        return next((watch for watch in self._runs if is_within(path, watch.path)), None)

    def _is_watched(self, path: str) -> bool:
        watch = self._watch_of(path)
        if watch is None or is_within(path, self._repository.path):
            return False
        parts = watch.relative(path).split("/")
        if any(part == ".git" or is_own(part) for part in parts):
            return False
        folders_and_file = ("/".join(parts[: index + 1]) for index in range(len(parts)))
        return not any(matches(relative, watch.ignore) for relative in folders_and_file)

    def _add_all(self, found: Iterable[Sighting]) -> None:
        for sighting in found:
            writer = self._lineage.writer_behind(sighting.pid)
            if writer:
                with suppress(OSError, RunstowError):  # The look meets it too, and reports it.
                    self._add(writer, sighting.path)

    def _add(self, writer: Process, path: str) -> None:
        watch = self._watch_of(path)
        followed = self._follow(writer)
        if followed is None or watch is None:
            return
        job, member = followed
        run = self._runs[watch].around(os.path.dirname(path))
        writes = job.writes.get(run.path)
        if writes is None:
            now = self._clock.now()
            writes = Writes(run, jobs.new_job("", writer.pid, writer.started))
            writes.first_seen = writes.last_write = now
            if not roles.is_log(os.path.basename(path)):
                writes.last_save = now
            self._regroup(job)
            for left in job.leave_runs_before(writes, member):
                self._write(left.run, left.record)
                self._tell_soon(JobEnd(left.run, left.record))
            writes = job.writes.setdefault(run.path, writes)
        writes.add_writer(member)
        is_new_folder = os.path.dirname(path) not in map(os.path.dirname, writes.paths)
        writes.add(path)
        if is_new_folder:
            self._record(job)
        else:
            self._record_soon(job)

    def _regroup(self, job: FollowedJob) -> None:
        """A folder is taken for a run of its own until the run around it has its first save."""
        for inner in [each for each in job.writes.values() if each.run.scope == "folder"]:
            watch = self._watch_of(inner.run.path)
            if watch is None:
                continue
            run = Runs(self._repository, watch, "").around(inner.run.path)
            if run.path == inner.run.path:
                inner.run = run
                continue
            del job.writes[inner.run.path]
            with suppress(OSError, RunstowError):
                self._records.remove(inner.run.path, inner.record["id"])
            inner.run = run
            if job.writes.setdefault(run.path, inner) is not inner:
                job.writes[run.path].take_in(inner)

    def _follow(self, writer: Process) -> tuple[FollowedJob, Member] | None:
        """The job of a process, which now counts as one of its writers."""
        leader_pid = self._lineage.leader_of(writer)
        job = self._jobs.get(leader_pid)
        if job is None:
            if sum(len(each.live_members) for each in self._jobs.values()) >= _MAX_PIDFDS:
                return None
            find_members = functools.partial(self._lineage.members, writer.group, leader_pid)
            job = FollowedJob(
                find_members, leader_pid, self._selector, self._clock, self._on_process_end
            )
        member = job.add_writer(writer)
        if member is None:
            return None
        self._jobs[leader_pid] = job
        return job, member

    # Their ends.

    def _on_process_end(self, job: FollowedJob) -> None:
        if job.live_members:
            self._record(job)
            return
        self._jobs = {pid: other for pid, other in self._jobs.items() if other is not job}
        self._regroup(job)
        self._record(job)
        for writes in job.writes.values():
            self._tell_soon(JobEnd(writes.run, writes.record))

    def _tell_soon(self, end: JobEnd) -> None:
        if self._records.is_bystander(end.run.path, end.job):
            end = JobEnd(end.run, end.job | {"state": "ended"})
        self._ends_to_tell.append((self._clock.monotonic() + SECONDS_AFTER_DEATH, end))

    # The records.

    def _record_soon(self, job: FollowedJob) -> None:
        self._unrecorded.add(job)
        self._record_due = min(self._record_due, self._clock.monotonic() + _RECORD_EVERY_SECONDS)

    def _record_all(self) -> None:
        self._record_due = math.inf
        for job in list(self._unrecorded):
            self._record(job)

    def _record(self, job: FollowedJob) -> None:
        self._unrecorded.discard(job)
        for writes in job.writes.values():
            self._write(writes.run, job.record_of(writes))

    def _write(self, run: Run, record: Job) -> None:
        try:
            self._records.write(run.path, run.name, record)
        except (OSError, RunstowError) as error:
            log.debug("%s: its job is not recorded: %s", run.path, describe(error))

    def _take_up_recorded_jobs(self) -> None:
        """Go on with the jobs that were running when the last agent stopped."""
        for of_run in self._records.all():
            watch = self._watch_of(of_run["path"])
            for record in of_run["jobs"] if watch else ():
                if record["state"] == "running" and record["host"] == os.uname().nodename:
                    self._take_up(Run(of_run["path"], of_run["name"], "run"), record)

    def _take_up(self, run: Run, record: Job) -> None:
        now = jobs.as_it_is_now(record)
        if now["state"] == "running":
            if not record["is_supervised"]:
                self._follow_again(run, record)
            return
        if now["state"] == "ended":
            if record["pid_namespace"] != processes.pid_namespace():
                return
            now["ended"] = _last_change_of(record["paths"])
            now["why"] = followed_job.torn_by(record["paths"])
            if now["why"]:
                now["state"] = "died"
        self._write(run, now)
        self._tell_soon(JobEnd(run, now))

    def _follow_again(self, run: Run, record: Job) -> None:
        live = [pid for pid, start in record["processes"] if processes.is_alive(pid, start)]
        writer = processes.process(record["pid"] if record["pid"] in live else min(live, default=0))
        followed = self._follow(writer) if writer else None
        if followed:
            job, member = followed
            job.writes[run.path] = Writes(run, record, dict.fromkeys(record["paths"]), [member])


def _last_change_of(paths: list[str]) -> float | None:
    statuses = filter(None, map(disk.lstat, paths))
    return max((status.st_ctime_ns / 1e9 for status in statuses), default=None)

"""The record of each run's jobs: which processes they had, what they wrote, and how they ended.

The agent and `run` write it. It is a cache: without it, repairs wait for quiet.
"""

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypedDict

from runstow.store.repository import Cache, Repository, checkpoint_names
from runstow.store.system import disk, processes
from runstow.store.system.paths import is_within, path_key, upwards
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.layouts import roles
from runstow.watcher.layouts.past import Death

# "ended" means that the job is gone, and nothing tells how it went.
JobState = Literal["running", "finished", "died", "ended"]

MAX_PATHS = 500
RESTARTED = "the machine restarted"
_MAX_ENDED_JOBS = 20
_MAX_SECONDS_FOR_LOCK = 2
# The ranks of one job end this close together.
_TOGETHER_SECONDS = 2
# A repair dates what it writes up to this long after the crash.
_REPAIR_SLACK_SECONDS = 3
_LAST_MOMENTS_SECONDS = 10
_LAST_PATHS = 5


class Job(TypedDict):
    """One job, as far as it has written in one run. Times are seconds since 1970."""

    id: str
    command: str
    pid: int
    host: str
    boot: str
    pid_namespace: str
    processes: list[tuple[int, int]]  # each one's pid and start, in ticks since the boot
    paths: list[str]  # what it was seen writing, the latest last; for `run`, its DIR
    is_supervised: bool  # by `run`, which records every end unless it is killed too
    started: float
    ended: float | None
    state: JobState
    why: str  # how it died, such as "killed by SIGKILL"


class RunJobs(TypedDict):
    """The jobs of one run."""

    path: str
    name: str
    jobs: list[Job]


class JobSummary(NamedTuple):
    """A run's present or last job. `state` is None if it is gone, and nothing tells how it went."""

    state: Literal["running", "finished", "died"] | None
    command: str
    pid: int
    started: float
    ended: float | None  # None for a death too, if nobody saw when it came
    why: str


def new_job(command: str, pid: int, started: float) -> Job:
    return Job(
        id=disk.random_id(),
        command=command,
        pid=pid,
        host=os.uname().nodename,
        boot=processes.boot_id(),
        pid_namespace=processes.pid_namespace(),
        processes=[],
        paths=[],
        is_supervised=False,
        started=started,
        ended=None,
        state="running",
        why="",
    )


class JobRecords:
    """The owner of these records."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._cache: Cache[RunJobs] = repository.cache("jobs")

    def write(self, run_path: str, run_name: str, job: Job) -> None:
        """Add a job to a run, or replace its earlier record."""
        with self._repository.create().lock("jobs", wait=_MAX_SECONDS_FOR_LOCK):
            others = [other for other in self._of_run(run_path) if other["id"] != job["id"]]
            live = [other for other in others if as_it_is_now(other)["state"] == "running"]
            ended = [other for other in others if other not in live]
            jobs = [*ended[-_MAX_ENDED_JOBS:], *live, job]
            self._cache.write(RunJobs(path=run_path, name=run_name, jobs=jobs), path_key(run_path))

    def remove(self, run_path: str, job_id: str) -> None:
        with self._repository.create().lock("jobs", wait=_MAX_SECONDS_FOR_LOCK):
            record = self._cache.read(path_key(run_path))
            if record is None:
                return
            record["jobs"] = [job for job in record["jobs"] if job["id"] != job_id]
            if record["jobs"]:
                self._cache.write(record, path_key(run_path))
            else:
                self._cache.remove(path_key(run_path))

    def all(self) -> list[RunJobs]:
        """As they were written. `summary_of` says what holds now."""
        return [record for _, record in self._cache.items()]

    def _of_run(self, run_path: str) -> list[Job]:
        record = self._cache.read(path_key(run_path))
        return record["jobs"] if record else []

    def _in_folders(self, folders: Iterable[str]) -> list[Job]:
        jobs = [as_it_is_now(job) for folder in folders for job in self._of_run(folder)]
        return [job for job in jobs if job["state"] == "running" or not _has_only_notes(job)]

    def is_bystander(self, run_path: str, job: Job) -> bool:
        """Whether a job's end says nothing of how its run went."""
        others = [other for other in self._in_folders([run_path]) if other["id"] != job["id"]]
        return _has_only_notes(job) or job not in _without_bystanders([*others, job])

    def of_unit(self, roots: list[str], folders: Iterable[str]) -> list[Job]:
        """The jobs that were seen writing in `roots`, which have these folders."""
        parents = {os.path.dirname(root) for root in roots}
        around = {folder for parent in parents for folder in upwards(parent)}
        jobs = self._in_folders(around.union(folders))
        return [job for job in jobs if _has_written_in(job, set(roots))]

    def summary_of(self, run_path: str, written: float | None = None) -> JobSummary | None:
        """`written` is the newest mtime in the run. After a job's end, it shows an unseen one."""
        jobs = self._in_folders([run_path])
        if not jobs:
            return None
        running = [job for job in jobs if job["state"] == "running"]
        job, gone_at = (max(running, key=_weight), None) if running else how_they_ended(jobs)
        if written and gone_at and written > gone_at + _REPAIR_SLACK_SECONDS:
            return None
        state = None if job["state"] == "ended" else job["state"]
        return JobSummary(
            state, job["command"], job["pid"], job["started"], job["ended"], job["why"]
        )

    def death_in(self, path: str) -> Death | None:
        """The death of the last job around a file or a folder, if it died as it wrote that."""
        jobs = self._in_folders(upwards(path))
        if not jobs or any(job["state"] == "running" for job in jobs):
            return None
        job, _ = how_they_ended(jobs)
        ended = job["ended"]
        if job["state"] != "died" or ended is None:
            return None
        seen_there = [seen for seen in job["paths"][-_LAST_PATHS:] if is_within(seen, path)]
        # A folder's own ctime stays when its files are overwritten.
        statuses = filter(None, map(disk.lstat, [path, *seen_there]))
        changed = max((status.st_ctime for status in statuses), default=0)
        if not job["started"] <= changed <= ended:
            return None
        is_sudden = changed > ended - _LAST_MOMENTS_SECONDS
        return Death(job["started"], is_sudden) if seen_there or is_sudden else None


def as_it_is_now(job: Job) -> Job:
    """A job that is recorded as running may have gone while nobody was watching."""
    if job["state"] != "running":
        return job
    now = job.copy()
    now["state"] = "ended"
    if job["boot"] != processes.boot_id():
        if job["host"] == os.uname().nodename:
            now["state"] = "died"
            now["why"] = RESTARTED
            now["ended"] = processes.booted_at()
    elif job["pid_namespace"] == processes.pid_namespace():
        if any(processes.is_alive(pid, start) for pid, start in job["processes"]):
            now["state"] = "running"
        elif job["is_supervised"]:
            now["state"] = "died"
            now["why"] = "killed together with `runstow run`"
    return now


def how_they_ended(jobs: list[Job]) -> tuple[Job, float | None]:
    """The ended job that tells how the last work went, and when all that ran beside it had gone.

    A metrics uploader outlives the trainer, and exits with 0 whatever has happened.
    """
    telling = _last_to_end(_without_bystanders(jobs))
    ended = telling["ended"]
    if ended is None:
        return telling, None
    return telling, max(_end_of(job) for job in jobs if job["started"] <= ended or job is telling)


def _last_to_end(jobs: list[Job]) -> Job:
    last = max(jobs, key=_end_of)
    # `run` and an agent may both have recorded it, and each rank may be a process group.
    since = last["started"] if last["state"] == "ended" else _end_of(last) - _TOGETHER_SECONDS
    together = [job for job in jobs if _end_of(job) >= max(since, last["started"])]

    def rank(job: Job) -> tuple[bool, bool, bool]:
        return job["state"] == "died", job["state"] == "finished", job["ended"] is not None

    return max(together or [last], key=rank)


def _end_of(job: Job) -> float:
    return job["started"] if job["ended"] is None else job["ended"]


def _has_written_in(job: Job, roots: set[str]) -> bool:
    if job["is_supervised"]:
        return True
    return any(not roots.isdisjoint(upwards(path)) for path in job["paths"])


def _without_bystanders(jobs: list[Job]) -> list[Job]:
    """An editor or an evaluation also writes in a run, and says nothing of how the run went."""
    main_jobs = [job for job in jobs if _is_main(job)] or jobs
    their_paths = {path for job in main_jobs for path in job["paths"]}
    return [job for job in jobs if job in main_jobs or not their_paths.isdisjoint(job["paths"])]


def _has_only_notes(job: Job) -> bool:
    """Whether it wrote only what people write by hand, and no job does."""
    names = [os.path.basename(path) for path in job["paths"]]
    return bool(names) and not _is_main(job) and all(map(roles.is_note, names))


def _is_main(job: Job) -> bool:
    if job["is_supervised"]:
        return True
    return any(map(_is_result, job["paths"]))


def _is_result(path: str) -> bool:
    """A job that dies in its first save may have been seen with nothing but that save's temp."""
    folder, name = os.path.split(path)
    if name.endswith((".jsonl", ".csv")) or name.startswith(roles.TENSORBOARD_PREFIX):
        return True
    if is_tensor_name(name) or checkpoint_names.is_checkpoint_file(name) or roles.is_temp(name):
        return True
    parent, folder_name = os.path.split(folder)
    step = checkpoint_names.step_of_folder(folder_name, os.path.basename(parent), ())
    return step is not None and not roles.is_log(name)


def _weight(job: Job) -> tuple[bool, bool, float]:
    return job["is_supervised"], _is_main(job), -job["started"]

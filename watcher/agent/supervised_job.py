"""The record that `run` keeps of its own job."""

import logging
import os
import shlex
import signal

from runstow.store.errors import RunstowError, describe
from runstow.store.repository import Repository
from runstow.store.system import exits, processes
from runstow.watcher.recovery import jobs
from runstow.watcher.recovery.jobs import JobRecords
from runstow.watcher.settings import Watch

log = logging.getLogger("runstow")


class SupervisedJob:
    """Records that the job `pid` runs in the folder of `watch`, and later how it ended."""

    def __init__(self, repository: Repository, watch: Watch, command: list[str], pid: int) -> None:
        self._repository = repository
        self._watch = watch
        both = list(filter(None, map(processes.process, (os.getpid(), pid))))
        self._job = jobs.new_job(shlex.join(command), pid, both[-1].started)
        self._job["processes"] = [(each.pid, each.start_ticks) for each in both]
        self._job["paths"] = [watch.path]
        self._job["is_supervised"] = True
        self._write()

    def note_end(self, status: int, stopped_by: int | None) -> None:
        """A job that was told to stop has not finished, even if it then exits with 0."""
        if status:
            self._job["why"] = exits.describe(status)
        elif stopped_by:
            self._job["why"] = f"stopped by {signal.Signals(stopped_by).name}"
        self._job["state"] = "died" if self._job["why"] else "finished"
        self._job["ended"] = self._repository.clock.now()
        self._write()

    def _write(self) -> None:
        try:
            JobRecords(self._repository).write(self._watch.path, self._watch.name, self._job)
        except (OSError, RunstowError) as error:
            log.debug("the job is not recorded: %s", describe(error))

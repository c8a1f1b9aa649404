"""`runstow run`: recovery before and after a job, and storing beside it, without a daemon."""

import os
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from runstow.store.errors import RunstowError, describe
from runstow.store.repository import Repository
from runstow.store.system import holds, progress
from runstow.watcher.agent.after_job import AfterJob
from runstow.watcher.agent.beside_job import BesideJob
from runstow.watcher.agent.job_recovery import JobEnd, JobRecovery
from runstow.watcher.agent.job_restore import require_no_killed_restore, restore_for_job
from runstow.watcher.agent.job_signals import JobSignals
from runstow.watcher.agent.supervised_job import SupervisedJob
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.settings import Config, Watch

# These are the statuses that a shell gives.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127
_SIGNALLED = 128  # plus the signal's number
# After a request to end, time is short, so the storing beside the job gets only this long to stop.
_SECONDS_TO_STOP_STORING = 1


class StartError(RunstowError):
    """The job's command could not be started. `status` is the exit status that says why."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(describe(cause))
        self.status = _NOT_FOUND if isinstance(cause, FileNotFoundError) else _NOT_EXECUTABLE


class Job:
    """A command that writes in `folder`, which is in `watch`. `say` is told of each outcome."""

    def __init__(
        self,
        repository: Repository,
        watch: Watch,
        folder: str,
        config: Config,
        say: Callable[[Outcome], None],
    ) -> None:
        self._repository = repository
        self._watch = watch
        self._folder = folder
        only_the_folder = replace(watch, name=watch.ref(folder), path=folder)
        self._config = replace(config, watches=[only_the_folder])
        self._signals = JobSignals(repository.clock)
        self._recovery = JobRecovery(repository, watch, folder, config.min_free, say)
        self._after = AfterJob(repository, self._config, self._recovery, self._signals)

    @property
    def was_cut_short(self) -> bool:
        """Whether work was left running, so that the process must not wait for its threads."""
        return self._after.was_cut_short

    def run(self, command: list[str], *, force: bool = False, restore: bool = False) -> int:
        """Returns the job's status, or the negative of a signal's number if that ended it."""
        signals = self._signals
        signals.install()
        with ExitStack() as supervision:
            with ExitStack() as hold:
                with suppress(progress.Stopped), progress.listening(signals.stop_if_asked):
                    self._recover_and_hold(hold, supervision, force=force, restore=restore)
                if signals.ended_by:
                    return -signals.ended_by
                child = self._start(command)
            record = SupervisedJob(self._repository, self._config.watches[0], command, child.pid)
            beside = BesideJob(self._repository, self._folder, self._config)
            status = _wait_for(child)
            end = self._end_of(status)
            record.note_end(status, self._signals.ended_by)
        if signals.ended_by:
            self._after.wait_for_strays()
        beside.stop(_SECONDS_TO_STOP_STORING if signals.ended_by else None)
        self._after.finish(end)
        return status

    def _end_of(self, status: int) -> JobEnd:
        was_killed = status < 0 or status > _SIGNALLED
        killed_at = self._repository.clock.now() if was_killed else None
        return JobEnd(succeeded=status == 0 and not self._signals.ended_by, killed_at=killed_at)

    def _recover_and_hold(
        self, hold: ExitStack, supervision: ExitStack, *, force: bool, restore: bool
    ) -> None:
        """Restore and recover the folder, unless another rank has. Then hold and supervise it.

        Each of these two lasts until its stack is closed.
        """
        with holds.gate(self._folder):
            if not holds.is_held(self._folder, holds.SUPERVISED):
                if restore:
                    restore_for_job(self._repository, self._watch, self._folder)
                elif not force:
                    require_no_killed_restore(self._folder)
                self._recovery.before_job(force=force)
            hold_fd = holds.hold(self._folder)
            hold.callback(os.close, hold_fd)
            # The job inherits the hold, which therefore outlives a kill of this process.
            os.set_inheritable(hold_fd, True)
            supervision.callback(os.close, holds.supervise(self._folder))

    def _start(self, command: list[str]) -> subprocess.Popen[bytes]:
        environment = os.environ | {holds.HELD_VARIABLE: self._folder}
        try:
            child = subprocess.Popen(command, close_fds=False, env=environment)
        except OSError as error:
            raise StartError(error) from None
        self._signals.forward_to(child)
        return child


def _wait_for(child: subprocess.Popen[bytes]) -> int:
    # A signal that lands on another thread, or just before the call, does not end a plain wait.
    while True:
        with suppress(subprocess.TimeoutExpired):
            return child.wait(1)

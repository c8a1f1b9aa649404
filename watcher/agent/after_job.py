"""What `runstow run` does once its job has ended, and how a second signal cuts that short."""

import logging
import threading
import time
from contextlib import suppress

from runstow.store import pushing
from runstow.store.errors import RunstowError, describe
from runstow.store.repository import Repository
from runstow.store.system import holds, progress
from runstow.store.system.text import shell_word
from runstow.watcher.agent.job_recovery import JobEnd, JobRecovery
from runstow.watcher.agent.job_signals import JobSignals
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.recovery.liveness import Judge
from runstow.watcher.recovery.own_changes import OwnChanges
from runstow.watcher.settings import Config

log = logging.getLogger("runstow")

# How long processes that outlive the job are waited for, once they change nothing.
_SECONDS_FOR_STRAYS = 15
_LOOK_FOR_STRAYS_SECONDS = 0.5
_LOOK_FOR_SIGNALS_SECONDS = 0.1
# After a second signal, a small save gets this long to end, and then the work this long to stop.
_SECONDS_AFTER_SECOND_SIGNAL = 2
_SECONDS_TO_STOP = 1
_MAX_NAMED = 5


class AfterJob:
    """Waits for the job's last processes, and then recovers, stores and pushes."""

    def __init__(
        self, repository: Repository, config: Config, recovery: JobRecovery, signals: JobSignals
    ) -> None:
        self._repository = repository
        self._clock = repository.clock
        self._config = config
        self._recovery = recovery
        self._folder = recovery.folder
        self._signals = signals
        self._must_stop = False
        self._is_all_stored = False
        self.was_cut_short = False

    def wait_for_strays(self) -> None:
        """Wait for the processes that outlive the job, as long as they change its folder.

        A signal ends a shell script at once, while the trainer that it started still saves.
        """
        judge = Judge(self._repository, OwnChanges(self._repository), single_host=True)
        fingerprint = None
        changed_at = self._clock.monotonic()
        while self._has_strays() and not self._signals.is_repeated:
            if self._clock.monotonic() - changed_at > _SECONDS_FOR_STRAYS:
                log.warning(
                    "a process of the job is still running; what it saves from now on is stored by"
                    " the next `runstow run` or `runstow recover`"
                )
                return
            time.sleep(_LOOK_FOR_STRAYS_SECONDS)
            life = judge.life_of([self._folder])
            if life.fingerprint != fingerprint:
                fingerprint = life.fingerprint
                changed_at = self._clock.monotonic()

    def _has_strays(self) -> bool:
        """Whether the directory is still held, and no other rank's `run` will store after this."""
        return holds.is_held(self._folder) and not holds.is_held(self._folder, holds.SUPERVISED)

    def finish(self, end: JobEnd) -> None:
        """Recover, store and push, unless a second signal comes first."""
        # The work has a thread, because nothing can interrupt a request to a remote.
        worker = threading.Thread(target=self._work, args=[end], daemon=True)
        worker.start()
        self._wait_until_done_or_signalled_again(worker)
        worker.join(_SECONDS_AFTER_SECOND_SIGNAL)
        self._must_stop = True
        if worker.is_alive():
            self.was_cut_short = True
            worker.join(_SECONDS_TO_STOP)
            self._say_what_is_left()

    def _wait_until_done_or_signalled_again(self, worker: threading.Thread) -> None:
        has_explained = False
        while worker.is_alive() and not self._signals.is_repeated:
            worker.join(_LOOK_FOR_SIGNALS_SECONDS)
            if self._signals.ended_by and worker.is_alive() and not has_explained:
                log.info("storing what the job left; signal again to stop now")
                has_explained = True

    def _stop_if_asked(self, _size_bytes: int) -> None:
        if self._must_stop:
            raise progress.Stopped

    def _work(self, end: JobEnd) -> None:
        try:
            with suppress(progress.Stopped), progress.listening(self._stop_if_asked):
                with holds.gate(self._folder):
                    self._recovery.after_job(end)
                maintenance = Maintenance(self._repository, self._config)
                if maintenance.make_room():
                    with holds.gate(self._folder):
                        self._recovery.after_job(end)
                self._is_all_stored = True
                maintenance.wind_up()
        except (OSError, RunstowError) as error:
            log.error("%s", describe(error))

    def _say_what_is_left(self) -> None:
        if not self._is_all_stored:
            what = _describe_unstored(self._recovery.unstored())
            command = f"runstow recover {shell_word(self._folder)} --writer-gone"
            log.warning("stopped early; %s; run `%s`", what, command)
        with suppress(RunstowError):
            if pushing.configured(self._repository):
                log.warning("stopped early; not all is pushed; run `runstow push`")


def _describe_unstored(paths: list[str]) -> str:
    if not paths:
        return "not all is checked and stored"
    text = "not stored: " + ", ".join(paths[:_MAX_NAMED])
    if len(paths) > _MAX_NAMED:
        text += f" and {len(paths) - _MAX_NAMED:,} more"
    return text

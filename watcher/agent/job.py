"""`runstow run`: recovery before and after a job, and storing beside it, without a daemon."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import FrameType

from runstow.store import pushing
from runstow.store.errors import ConflictError, RunstowError, describe
from runstow.store.producers import holds
from runstow.store.repository import Repository
from runstow.store.system import progress, threads
from runstow.store.system.paths import path_key
from runstow.store.system.text import shell_word
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.agent.scheduler import Scheduler, log
from runstow.watcher.recovery.liveness import Judge
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.own_changes import OwnChanges
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.settings import Config, Mode, Watch

_FORWARDED = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
# For a job that starts `runstow run` on folders of its own, as a sweep does.
_HELD = "RUNSTOW_HELD"
_ENDING = (signal.SIGTERM, signal.SIGINT)
# One request to end often arrives twice: a scheduler signals each process, and so does a wrapper.
_SAME_SIGNAL_SECONDS = 0.5
_SECONDS_AFTER_SECOND_SIGNAL = 2
# How long processes that outlive the job are waited for, once they change nothing.
_SECONDS_FOR_STRAYS = 15
_MAX_NAMED = 5


class StartError(RunstowError):
    def __init__(self, cause: OSError) -> None:
        super().__init__(describe(cause))
        self.status = 127 if isinstance(cause, FileNotFoundError) else 126


class Job:
    def __init__(
        self,
        root: Repository,
        watch: Watch,
        folder: str,
        config: Config,
        say: Callable[[Outcome], None],
    ) -> None:
        self._root, self._watch, self._folder, self._config, self._say = (
            root,
            watch,
            folder,
            config,
            say,
        )
        outer = os.environ.get(_HELD, "")
        self._mode = Mode(
            writer_gone=True,
            workers=threads.cores(),
            min_free=config.min_free,
            inside="" if outer == folder else outer,
            job_folder=folder,
        )
        self._config = replace(
            config, watches=[replace(watch, name=watch.ref(folder), path=folder)]
        )
        self._said: set[Outcome] = set()
        self._child: subprocess.Popen[bytes] | None = None
        self._ended_by = 0
        self._first_signal_at = 0.0
        self._is_signalled_again = False
        self._deadline = float("inf")
        self._pass: Pass | None = None
        self._is_all_stored = False
        # True if work was left running, so that the process must not wait for its threads.
        self.was_cut_short = False

    def run(self, command: list[str], force: bool = False) -> int:
        """Returns the job's status; the negative of a signal's number if that is what ended it."""
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)
        try:
            with progress.listening(self._stop_if_signalled), holds.gate(self._folder):
                if not holds.is_held(self._folder, holds.SUPERVISED):
                    self._require_safe(self._recover(replace(self._mode, ingest=False)), force)
                hold, supervision = holds.hold(self._folder), holds.supervise(self._folder)
        except progress.Stopped:
            return -self._ended_by
        try:
            if self._ended_by:
                os.close(supervision)
                return -self._ended_by
            # The job inherits the hold, which therefore outlives a kill of this process.
            os.set_inheritable(hold, True)
            try:
                self._child = subprocess.Popen(
                    command, close_fds=False, env=os.environ | {_HELD: self._folder}
                )
            except OSError as error:
                raise StartError(error) from None
            if self._ended_by:
                self._child.send_signal(self._ended_by)
        except BaseException:
            os.close(supervision)
            raise
        finally:
            os.close(hold)
        status = self._accompany(self._child, supervision)
        self._finish(job_succeeded=status == 0 and not self._ended_by)
        return status

    def _finish(self, job_succeeded: bool) -> None:
        """Recover, store and push. On a thread, because a request to a remote can't be woken."""
        worker = threading.Thread(target=self._wind_up, args=(job_succeeded,), daemon=True)
        worker.start()
        has_explained = False
        while worker.is_alive() and not self._is_signalled_again:
            worker.join(0.1)
            if self._ended_by and worker.is_alive() and not has_explained:
                log.info("storing what the job left; signal again to stop now")
                has_explained = True
        # Long enough for a small save, and for the work to stop at its next beat.
        worker.join(_SECONDS_AFTER_SECOND_SIGNAL)
        self._deadline = time.monotonic()
        if worker.is_alive():
            self.was_cut_short = True
            worker.join(1)
            self._say_what_is_left()

    def _wind_up(self, job_succeeded: bool) -> None:
        try:
            with suppress(progress.Stopped), progress.listening(self._stop_if_late):
                with holds.gate(self._folder):
                    self._recover(replace(self._mode, job_succeeded=job_succeeded))
                self._is_all_stored = True
                Maintenance(self._root, self._config).wind_up()
        except (OSError, RunstowError) as error:
            log.error("%s", describe(error))

    def _say_what_is_left(self) -> None:
        if not self._is_all_stored:
            paths = self._pass.unstored if self._pass else []
            named = ", ".join(paths[:_MAX_NAMED])
            if len(paths) > _MAX_NAMED:
                named += f" and {len(paths) - _MAX_NAMED:,} more"
            what = f"not stored: {named}" if paths else "not all is checked and stored"
            command = f"runstow recover {shell_word(self._folder)} --writer-gone"
            log.warning("stopped early; %s; run `%s`", what, command)
        with suppress(RunstowError):
            if pushing.configured(self._root):
                log.warning("stopped early; not all is pushed; run `runstow push`")

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        is_running = self._child is not None and self._child.returncode is None
        if number in _ENDING or (self._child is None and number == signal.SIGHUP):
            self._note_request_to_end(number)
        # A terminal sends Ctrl-C to the job as well; a second one would abort its clean-up.
        if self._child and is_running and not (number == signal.SIGINT and _is_in_foreground()):
            with suppress(ProcessLookupError):
                os.kill(self._child.pid, number)

    def _note_request_to_end(self, number: int) -> None:
        now = time.monotonic()
        if not self._ended_by:
            self._first_signal_at = now
        elif now - self._first_signal_at >= _SAME_SIGNAL_SECONDS:
            self._is_signalled_again = True
        self._ended_by = number

    def _stop_if_signalled(self, _: int) -> None:
        if self._ended_by:
            raise progress.Stopped

    def _stop_if_late(self, _: int) -> None:
        if time.monotonic() >= self._deadline:
            raise progress.Stopped

    def _recover(self, mode: Mode) -> list[Outcome]:
        outcomes = []
        self._pass = Pass(self._root, self._watch, mode, gated=self._folder)
        for outcome in self._pass.run(self._folder):
            outcomes.append(outcome)
            is_others = outcome.state == "running" and holds.is_held(self._folder, holds.SUPERVISED)
            if outcome not in self._said and not is_others:
                self._said.add(outcome)
                self._say(outcome)
        return outcomes

    def _require_safe(self, outcomes: list[Outcome], force: bool) -> None:
        unsafe = [outcome for outcome in outcomes if outcome.is_left and outcome.blocks_resume]
        if unsafe and not force:
            raise ConflictError(
                f"the job was not started, because its resume point is unsafe ({unsafe[0].path}:"
                f" {unsafe[0].text}); --force starts it anyway"
            )

    def _accompany(self, child: subprocess.Popen[bytes], supervision: int) -> int:
        """Store beside the job on a thread, so that its end is seen at once."""
        has_ended, wakeup = threading.Event(), threading.Event()
        keeper = threading.Thread(target=self._keep, args=(has_ended, wakeup), daemon=True)
        keeper.start()
        # A signal that lands on another thread, or just before the call, does not end a plain wait.
        while child.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)
        status = child.wait()
        os.close(supervision)
        if self._ended_by:
            self._wait_for_the_rest()
        has_ended.set()
        wakeup.set()
        keeper.join(1 if self._ended_by else None)
        return status

    def _wait_for_the_rest(self) -> None:
        """A signal ends a shell script at once, while the trainer that it started still saves."""
        judge = Judge(self._root, OwnChanges(self._root), single_host=True)
        fingerprint, changed_at = 0, time.monotonic()
        while self._has_stray_processes() and not self._is_signalled_again:
            if time.monotonic() - changed_at > _SECONDS_FOR_STRAYS:
                log.warning(
                    "a process of the job is still running; what it saves from now on is stored by"
                    " the next `runstow run` or `runstow recover`"
                )
                return
            time.sleep(0.5)
            life = judge.life_of([self._folder])
            if life.fingerprint != fingerprint:
                fingerprint, changed_at = life.fingerprint, time.monotonic()

    def _has_stray_processes(self) -> bool:
        """Whether the directory is still held, and no other rank's `run` will store after us."""
        return holds.is_held(self._folder) and not holds.is_held(self._folder, holds.SUPERVISED)

    def _keep(self, has_ended: threading.Event, wakeup: threading.Event) -> None:
        def stop_if_ended(_: int) -> None:
            if has_ended.is_set():
                raise progress.Stopped

        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        watch = self._config.watches[0]
        mode = Mode(repair=False, unattended=True, min_free=self._config.min_free)
        try:
            # Of several ranks on one directory, one stores; another takes over when it ends.
            turn = f"run-{path_key(self._folder)}"
            with (
                suppress(progress.Stopped),
                progress.listening(stop_if_ended),
                self._root.create().lock(turn),
            ):
                self._schedule(
                    Scheduler(self._root, watch, mode, self._config.scan_every, wakeup.set), wakeup
                )
        except (OSError, RunstowError) as error:
            log.error("nothing is stored while the job runs: %s", describe(error))

    def _schedule(self, scheduler: Scheduler, wakeup: threading.Event) -> None:
        maintenance = Maintenance(self._root, replace(self._config, scrub_every=0))
        try:
            while True:
                wakeup.clear()
                due = scheduler.step()
                maintenance.note_stored(scheduler.stored)
                scheduler.stored.clear()
                maintenance.step(is_idle=False)
                progress.advance()
                if wakeup.wait(max(0.02, min(due - time.monotonic(), 1))):
                    progress.advance()
                    time.sleep(0.05)
        finally:
            scheduler.stop()
            maintenance.stop()


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False

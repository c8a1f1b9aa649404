"""Storing while the job of `runstow run` runs."""

import logging
import os
import threading
from contextlib import closing, suppress
from dataclasses import replace

from runstow.store.errors import RunstowError, describe
from runstow.store.repository import Repository
from runstow.store.system import progress
from runstow.store.system.paths import path_key
from runstow.watcher.agent.loop import WatchLoop
from runstow.watcher.agent.selector import Selector
from runstow.watcher.settings import Config, Mode

log = logging.getLogger("runstow")

_LOWEST_PRIORITY = 19


class BesideJob:
    """Runs the watch loop on the job's folder, without repairs, until it is stopped.

    It has a thread of its own, so that the main thread keeps its priority and sees the job's end
    at once.
    """

    def __init__(self, repository: Repository, folder: str, config: Config) -> None:
        self._repository = repository
        self._folder = folder
        self._config = replace(config, scrub_every=0, pack=False)
        self._must_stop = False
        self._selector = Selector()
        self._thread = threading.Thread(target=self._serve, name="beside the job", daemon=True)
        self._thread.start()

    def stop(self, wait_seconds: float | None) -> None:
        """Stop the work, and wait for its end: for `wait_seconds` at most, unless that is None."""
        self._must_stop = True
        self._selector.wake()
        self._thread.join(wait_seconds)

    def _stop_if_asked(self, _size_bytes: int) -> None:
        if self._must_stop:
            raise progress.Stopped

    def _serve(self) -> None:
        # All threads that the loop starts inherit this.
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        try:
            with suppress(progress.Stopped), progress.listening(self._stop_if_asked):
                self._watch()
        except (OSError, RunstowError) as error:
            log.error("nothing is stored while the job runs: %s", describe(error))
        finally:
            self._selector.close()

    def _watch(self) -> None:
        min_free = self._config.min_free
        mode = Mode(repair=False, unattended=True, min_free=min_free, job_folder=self._folder)
        # Of several ranks in one directory, one stores. Another takes over when it ends.
        with (
            self._repository.create().lock(f"run-{path_key(self._folder)}"),
            closing(WatchLoop(self._repository, self._config, mode, self._selector)) as loop,
        ):
            loop.run()

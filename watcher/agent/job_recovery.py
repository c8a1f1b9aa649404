"""The two passes of `runstow run`: one before its job, and one after it."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from runstow.store.errors import ConflictError
from runstow.store.repository import Repository
from runstow.store.system import holds, threads
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.settings import Mode, Watch


class JobEnd(NamedTuple):
    """How a job ended."""

    succeeded: bool
    killed_at: float | None  # in seconds since 1970, if a signal ended it


class JobRecovery:
    """Recovers a job's folder, and tells `say` of each outcome once. The caller holds its gate."""

    def __init__(
        self,
        repository: Repository,
        watch: Watch,
        folder: str,
        min_free: int | None,
        say: Callable[[Outcome], None],
    ) -> None:
        self.folder = folder
        self._repository = repository
        self._watch = watch
        self._say = say
        self._said: set[Outcome] = set()
        self._pass: Pass | None = None
        outer_folder = os.environ.get(holds.HELD_VARIABLE, "")
        self._mode = Mode(
            writer_gone=True,
            workers=threads.cores(),
            min_free=min_free,
            inside="" if outer_folder == folder else outer_folder,
            job_folder=folder,
        )

    def before_job(self, *, force: bool) -> None:
        """Repair, and refuse a resume point that is still unsafe. Storing would delay the job."""
        for outcome in self._recover(replace(self._mode, ingest=False)):
            if outcome.stands and outcome.blocks_resume and not force:
                raise ConflictError(
                    f"the job was not started, because its resume point is unsafe ({outcome.path}:"
                    f" {outcome.text}); --force starts it anyway"
                )

    def after_job(self, end: JobEnd) -> None:
        """Repair and store."""
        self._recover(replace(self._mode, job_succeeded=end.succeeded, job_killed_at=end.killed_at))

    def unstored(self) -> list[str]:
        """The artifacts that a pass which is running, or was stopped, has not got to."""
        return self._pass.unstored if self._pass else []

    def _recover(self, mode: Mode) -> list[Outcome]:
        outcomes = []
        self._pass = Pass(self._repository, self._watch, mode, gated=self.folder)
        for outcome in self._pass.run(self.folder):
            outcomes.append(outcome)
            if outcome not in self._said and not self._is_about_another_rank(outcome):
                self._said.add(outcome)
                self._say(outcome)
        return outcomes

    def _is_about_another_rank(self, outcome: Outcome) -> bool:
        return outcome.state == "running" and holds.is_held(self.folder, holds.SUPERVISED)

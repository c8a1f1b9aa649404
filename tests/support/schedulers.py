"""A scheduler for tests that step it by hand."""

from runstow.watcher.agent.copying import CopyQueue
from runstow.watcher.agent.notifier import Notifier
from runstow.watcher.agent.scheduler import Scheduler
from runstow.watcher.settings import Config, Mode


class SteppedScheduler(Scheduler):
    """Each step does all that is due, and the copier's part too unless `is_copying` is cleared."""

    def __init__(self, repository, watch, notifier=None):
        self.copies = CopyQueue(
            repository.clock, on_ready=lambda: None, on_copied=lambda refs: None
        )
        self.is_copying = True
        mode = Mode(unattended=True, min_free=0)
        notifier = notifier or Notifier(repository, Config())
        super().__init__(repository, watch, mode, 9999, self.copies, lambda: None, notifier)

    def step(self):
        while True:
            due = super().step()
            if self.is_copying and self.copies.due() <= self._clock.monotonic():
                self.copies.copy_next()
            elif not self._scan and not self._paused_walks:
                return due

    def close(self):
        self.stop()

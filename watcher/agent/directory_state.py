"""What a scheduler remembers of one directory, and the log lines that follow from it.

The log has a line for each thing done. A lasting trouble is logged when it starts and when it ends.
"""

import logging
import math
import os
from dataclasses import dataclass, field

from runstow.watcher.recovery.outcomes import Outcome

log = logging.getLogger("runstow")

_LONGEST_BACKOFF_SECONDS = 900
_MAX_DOUBLINGS = 10
# Visits to a busy directory may take this share of one core.
BUSY_SHARE = 0.02
_LEAST_PAUSE_SECONDS = 0.25
# What a visit costs beyond this many listings went into new content, such as checking a
# checkpoint. A pause for that would let the job rotate its next checkpoints away unseen.
_MOST_LISTINGS_COUNTED = 8
# The look that finds a checkpoint may have to wait for a lull, and then for the files to settle.
_SHORT_PAUSES_AFTER_CHECKPOINT = 2


def log_work_done(outcomes: list[Outcome]) -> None:
    for outcome in outcomes:
        if outcome.state in ("repaired", "stored"):
            level = logging.DEBUG if outcome.is_context else logging.INFO
            log.log(level, "%s", outcome.for_log())


@dataclass(slots=True)
class Stage:
    """How a directory's repairing, or its storing, went the last time."""

    failures: int = 0  # in a row
    troubles: tuple[Outcome, ...] = ()
    undecided: tuple[Outcome, ...] = ()  # earlier troubles, about files that are changing again


@dataclass(slots=True)
class DirectoryState:
    """One directory under an agent. Times are on the monotonic clock."""

    path: str
    fingerprint: str = ""
    due: float = math.inf  # when to look again, even if nothing changes
    is_hinted: bool = False  # an event says that it may have changed
    not_before: float = 0  # keeps a busy directory within its share of the CPU
    repair_due: float = math.inf  # when a job or a finding's wait ends; no pause puts it off
    awaits_copier: bool = False  # one was in its folders, so that it could not be repaired
    countable_seconds: float = 0  # how much more of this visit's CPU time may lengthen the pause
    short_pause_end: float = 0  # when the pause would end if it counted the listing alone
    short_pauses_left: int = 0
    needed_attention: str = ""  # its path, or its run's if the trouble was with a snapshot
    repairing: Stage = field(default_factory=Stage)
    storing: Stage = field(default_factory=Stage)

    @property
    def next_listing(self) -> float:
        paced = self.not_before if self.is_hinted else max(self.not_before, self.due)
        return paced if self.awaits_copier else min(paced, self.repair_due)

    def is_due(self, now: float) -> bool:
        """Whether it needs a look though nothing has changed."""
        return min(self.due, self.repair_due) <= now

    @property
    def troubles(self) -> tuple[Outcome, ...]:
        """Those that have begun, and are not known to have ended."""
        repairing, storing = self.repairing, self.storing
        return repairing.troubles + repairing.undecided + storing.troubles + storing.undecided

    def pause_after_look(self, listing_seconds: float, look_seconds: float, now: float) -> None:
        """Start the pause before the next listing. Both costs are CPU time."""
        self.short_pause_end = now + max(_LEAST_PAUSE_SECONDS, listing_seconds / BUSY_SHARE)
        self.countable_seconds = _MOST_LISTINGS_COUNTED * listing_seconds
        self.not_before = now
        self.lengthen_pause(listing_seconds + look_seconds)
        self.not_before = max(self.not_before, self.short_pause_end)
        if self.short_pauses_left:
            self.short_pauses_left -= 1
            self._shorten_pause()

    def note_checkpoint(self) -> None:
        """An event has named one, and the job may rotate it away during a long pause."""
        self.short_pauses_left = _SHORT_PAUSES_AFTER_CHECKPOINT
        self._shorten_pause()

    def note_job_end(self) -> None:
        """Its repairs may be due now, and its last snapshot is as urgent as a checkpoint."""
        self.repair_due = 0
        self.note_checkpoint()

    def _shorten_pause(self) -> None:
        self.not_before = self.short_pause_end
        self.countable_seconds = 0

    def lengthen_pause(self, cpu_seconds: float) -> None:
        counted_seconds = min(cpu_seconds, self.countable_seconds)
        self.countable_seconds -= counted_seconds
        self.not_before += counted_seconds / BUSY_SHARE

    def put_off(self, until: float) -> None:
        """A copier keeps the looker out. It tries again then, or for a repair, after the copy."""
        self.due = until
        self.awaits_copier = True

    def note_copy_end(self, cpu_seconds: float) -> None:
        self.awaits_copier = False
        self.lengthen_pause(cpu_seconds)

    def note_repair(self, outcomes: list[Outcome], now: float) -> None:
        """Begin a visit, with the outcomes of looking and repairing."""
        self.due = math.inf
        self.awaits_copier = False
        waits = [outcome.look_again_in for outcome in outcomes if outcome.wait]
        self.repair_due = now + min(filter(None, waits), default=math.inf)
        self._note(self.repairing, outcomes, now)

    def note_storing(self, outcomes: list[Outcome], now: float) -> None:
        """End a visit, with the outcomes of storing."""
        self._note(self.storing, outcomes, now)
        if self.needed_attention and not self.troubles:
            log.info("%s: no longer needs attention", self.needed_attention)
            self.needed_attention = ""

    def _note(self, stage: Stage, outcomes: list[Outcome], now: float) -> None:
        for outcome in outcomes:
            if outcome.look_again_in is not None:
                self.due = min(self.due, now + outcome.look_again_in)
        if any(outcome.failed for outcome in outcomes):
            stage.failures += 1
            self.due = min(self.due, now + _backoff_seconds(stage.failures))
        else:
            stage.failures = 0
        logged = {(o.rule, o.path): o for o in stage.troubles + stage.undecided}
        troubles = {(o.rule, o.path): o for o in outcomes if o.state == "attention"}
        for key, trouble in troubles.items():
            if key not in logged:
                self.needed_attention = os.path.commonpath([trouble.path, self.path])
                log.warning("%s", trouble.for_log())
        stage.troubles = tuple(troubles.values())
        put_off = {o.path for o in outcomes if o.state in ("running", "waiting", "deferred")}
        absent = [trouble for key, trouble in logged.items() if key not in troubles]
        stage.undecided = tuple(o for o in absent if not put_off.isdisjoint((o.path, self.path)))


def _backoff_seconds(failures: int) -> int:
    """Two seconds after the first failure, and twice as long after each further one."""
    return min(1 << min(failures, _MAX_DOUBLINGS), _LONGEST_BACKOFF_SECONDS)

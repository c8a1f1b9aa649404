"""What a push or a pull reports."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runstow.store.history.entry import Move
from runstow.store.remotes.keys import Versions, key_of


@dataclass
class Transferred:
    """How much a push or a pull copied, and a message for each thing that it could not."""

    objects: int = 0
    bytes: int = 0
    records: int = 0
    problems: list[str] = field(default_factory=list)


class Pushed(NamedTuple):
    """What a push sent, and how far the remote has each compared log and its content."""

    sent: Transferred
    arrived: Versions

    @property
    def problem(self) -> str | None:
        """The first thing that went wrong, if anything did."""
        return next(iter(self.sent.problems), None)

    def covers(self, move: Move) -> bool:
        """Whether the push has confirmed this entry. Times rise in a log, whatever the clock."""
        last_time = self.arrived.get(key_of(move.ref), {}).get(move.store, "")
        return bool(move.record["time"] <= last_time)

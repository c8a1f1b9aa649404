"""The events that wait for `on_event`. In a storm they are merged, so that few go out."""

import math
from typing import Any, Literal, TypedDict

Kind = Literal["died", "repaired", "attention"]
# The JSON object that the command gets; docs/events.md explains each field.
Event = dict[str, Any]

# Of each kind, this many may go out at once, and then one in each interval. The kinds are counted
# apart, so that a storm of findings doesn't hold up a death.
BURST = 20
INTERVAL_SECONDS = 300
MAX_LISTED = 20


class Letter(TypedDict):
    """What one run of the command tells."""

    kind: Kind
    events: list[Event]  # the first `MAX_LISTED`
    count: int
    troubles: list[str]  # the keys of the lasting troubles among them


class Outbox:
    """A bounded queue of letters, with a limit on their rate. It is not safe for threads.

    `paid_until` has, for each kind, the time at which all that went out has been made up for.
    """

    def __init__(self, letters: list[Letter], paid_until: dict[Kind, float]) -> None:
        self.letters = letters
        self.paid_until = paid_until

    def add(self, event: Event, troubles: list[str]) -> None:
        letter = Letter(kind=event["event"], events=[event], count=1, troubles=troubles)
        same_kind = self._of_kind(letter["kind"])
        if len(same_kind) < BURST:
            self.letters.append(letter)
        else:
            _merge(same_kind[-1], letter)

    def take(self, now: float) -> Letter | None:
        """The oldest letter that may go out. The last of a burst takes all of its kind along."""
        for letter in self.letters:
            kind = letter["kind"]
            if self._due(kind) > now:
                continue
            self.paid_until[kind] = max(now, self.paid_until.get(kind, now)) + INTERVAL_SECONDS
            self.letters.remove(letter)
            if self._due(kind) > now:
                for other in self._of_kind(kind):
                    _merge(letter, other)
                self.letters = [other for other in self.letters if other["kind"] != kind]
            return letter
        return None

    def put_back(self, letter: Letter) -> None:
        self.letters.insert(0, letter)
        self.paid_until[letter["kind"]] -= INTERVAL_SECONDS

    def next_due(self) -> float:
        return min((self._due(letter["kind"]) for letter in self.letters), default=math.inf)

    def _due(self, kind: Kind) -> float:
        return self.paid_until.get(kind, -math.inf) - (BURST - 1) * INTERVAL_SECONDS

    def _of_kind(self, kind: Kind) -> list[Letter]:
        return [letter for letter in self.letters if letter["kind"] == kind]


def _merge(letter: Letter, later: Letter) -> None:
    letter["events"] = (letter["events"] + later["events"])[:MAX_LISTED]
    letter["count"] += later["count"]
    letter["troubles"] += later["troubles"]


def event_of(letter: Letter) -> Event:
    """A merged letter reads like its first event, and lists the others."""
    first = letter["events"][0]
    if letter["count"] == 1:
        return first
    text = f"{first['text']} (and {letter['count'] - 1:,} more events; see `runstow status`)"
    return first | {"text": text, "count": letter["count"], "events": letter["events"]}

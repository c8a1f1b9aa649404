"""Scrubbing: hashing the store again a share at a time, to find rot before a read does."""

from typing import NamedTuple

from runstow.store.core import objects
from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.maintenance import damage, verify

# A share is the objects whose hashes start with the same byte.
SHARES = 256


class Damage(NamedTuple):
    """An object that the scrub has found damaged."""

    hash: str
    why: str


class Position(NamedTuple):
    """The cache `scrub`: the share that is next, and when by the wall clock the last was done."""

    next_share: int
    scrubbed_at: float


def _cache(root: Root) -> Cache[tuple[int, float]]:
    return Cache(root, "scrub")


def read_position(root: Root) -> Position:
    stored = _cache(root).read()
    if stored is None:
        return Position(next_share=0, scrubbed_at=0)
    return Position(*stored)


class Scrubber:
    """Scrubs one share after another, taking turns with other processes that scrub this store."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._known_scrubbed_at: float | None = None
        # This is on the monotonic clock, so that setting the time doesn't change the pace.
        self._due = 0.0

    def scrub_if_due(self, period_seconds: float) -> list[Damage]:
        """Check the next share if it is time, so that every share has its turn in each period."""
        clock = self._root.clock
        pause_seconds = period_seconds / SHARES
        position = read_position(self._root)
        if position.scrubbed_at != self._known_scrubbed_at:
            self._follow_other_process(position.scrubbed_at, pause_seconds)
        if clock.monotonic() < self._due:
            return []
        found = _check_share(self._root, position.next_share)
        self._known_scrubbed_at = clock.now()
        self._due = clock.monotonic() + pause_seconds
        next_share = (position.next_share + 1) % SHARES
        _cache(self._root).write(Position(next_share, self._known_scrubbed_at))
        return found

    def _follow_other_process(self, scrubbed_at: float, pause_seconds: float) -> None:
        """Another process took the last turn, and only the wall clock can say how long ago."""
        clock = self._root.clock
        self._known_scrubbed_at = scrubbed_at
        age_seconds = clock.now() - scrubbed_at
        if 0 <= age_seconds < pause_seconds:
            self._due = clock.monotonic() + pause_seconds - age_seconds
        else:
            self._due = 0.0


def _check_share(root: Root, share: int) -> list[Damage]:
    """Hash the objects of one share, and bring the list of known damage up to date for it."""
    prefix = f"{share:02x}"
    in_other_shares = {what for what in damage.noted(root) if not what.startswith(prefix)}
    found = []
    for area in objects.AREAS:
        for digest in objects.each(root, area, prefix):
            why = verify.check_object(root, area, digest)
            if why:
                found.append(Damage(digest, why))
    damage.note(root, in_other_shares | {item.hash for item in found})
    return found

"""Keeping the store within a size: garbage goes first, and then the agent's oldest entries."""

from typing import NamedTuple

from runstow.store.core.root import Root
from runstow.store.maintenance import gc, retention, usage


class Trimmed(NamedTuple):
    """What was given up for the limit, and whether that was enough."""

    entries_expired: int
    bytes_freed: int
    fits: bool


def keep_within(root: Root, limit_bytes: int) -> Trimmed:
    """Free space until the store fits, or until nothing is left that the agent may expire."""
    if usage.stored_bytes(root) <= limit_bytes:
        return Trimmed(entries_expired=0, bytes_freed=0, fits=True)
    expired = 0
    freed_bytes = gc.collect_garbage(root).bytes_freed
    # Entries share content, so one round may free less than the sum of their sizes.
    while True:
        excess_bytes = usage.stored_bytes(root) - limit_bytes
        if excess_bytes <= 0:
            return Trimmed(expired, freed_bytes, fits=True)
        newly_expired = retention.expire_oldest(root, excess_bytes)
        if not newly_expired:
            return Trimmed(expired, freed_bytes, fits=False)
        expired += newly_expired
        freed_bytes += gc.collect_garbage(root).bytes_freed

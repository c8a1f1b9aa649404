"""Retention, gc, scrubbing and packing as runstow's own watcher uses them. It is not public.

The store knows how each is done, and the watcher decides when.
"""

from typing import TYPE_CHECKING

from runstow.store.maintenance import damage, gc, size_limit, usage
from runstow.store.maintenance.expiry import policy as policies
from runstow.store.maintenance.expiry.expirer import Expirer, Expiry
from runstow.store.maintenance.expiry.policy import Gate, Policy
from runstow.store.maintenance.scrub import SHARES as SCRUB_SHARES
from runstow.store.maintenance.scrub import Damage, Scrubber
from runstow.store.maintenance.size_limit import Trimmed
from runstow.store.maintenance.sweep import Collected
from runstow.store.maintenance.usage import Space
from runstow.store.maintenance.verify import Verified
from runstow.store.repository import Node, Repository, root_of
from runstow.store.tensors import nan_weights

if TYPE_CHECKING:
    from runstow.store.packs.packer import Packed

__all__ = [
    "SCRUB_SHARES",
    "Collected",
    "Damage",
    "Expiry",
    "Gate",
    "Policy",
    "Space",
    "Trimmed",
    "Upkeep",
    "Verified",
]


class Upkeep:
    """The work that keeps one store small and sound. The store must be open."""

    def __init__(self, repository: Repository) -> None:
        self._root = root_of(repository)
        self._scrubber = Scrubber(self._root)

    def expirer(self, policy: Policy) -> Expirer:
        """What applies a watch's settings, and remembers from turn to turn what may yet expire."""
        return Expirer(self._root, policy, self.has_nan)

    def note_policy(self, policy: Policy) -> None:
        """Have every process that expires anything there follow this policy's `keep_rotated`."""
        policies.note(self._root, policy)

    def has_nan(self, node: Node) -> bool:
        """Whether the weights in a stored file or tree have a NaN. It fetches nothing."""
        return nan_weights.has_nan(self._root, node)

    def collect(self) -> int:
        """Do what a plain `runstow gc` does, and return the bytes freed."""
        return gc.collect_garbage(self._root).bytes_freed

    def keep_within(self, limit_bytes: int) -> Trimmed:
        """If the store is larger, give up garbage and then the agent's oldest entries."""
        return size_limit.keep_within(self._root, limit_bytes, self.has_nan)

    def free_bytes(self) -> int:
        return size_limit.free_bytes(self._root)

    def make_room(
        self, within: list[Policy], gate: Gate, *, margin_bytes: int, wanted_bytes: list[int]
    ) -> Trimmed:
        """Give up the same, until the disk has its margin and room for one of `wanted_bytes`."""
        return size_limit.make_room(
            self._root,
            within,
            self.has_nan,
            gate,
            margin_bytes=margin_bytes,
            wanted_bytes=wanted_bytes,
        )

    def scrub_share(self, period_seconds: float) -> list[Damage]:
        """Hash one of `SCRUB_SHARES` shares, if that is needed to cover the store in the period."""
        return self._scrubber.scrub_if_due(period_seconds)

    def pack(self, margin_bytes: int) -> "Packed":
        """Pack all but heads and recently resolved files. It fails at once if a pack is running."""
        # The packer loads numpy, which most agents never need.
        from runstow.store.packs.packer import Packer

        return Packer(self._root, everything=False, margin_bytes=margin_bytes, wait=0).run()

    def space(self, entry_bytes: int) -> Space:
        return usage.space(self._root, entry_bytes)

    def known_damage(self) -> list[str]:
        """The hashes, logs and refs that `verify` or a scrub found damaged, and still are."""
        return damage.unhealed(self._root)

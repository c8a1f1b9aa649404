"""What a transfer needs from each of its two sides, and the check of an object on its way."""

from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager, closing
from typing import Protocol

from runstow.store.core import checksums, objects, trees
from runstow.store.core.batch import Batch
from runstow.store.core.packed import recipes
from runstow.store.core.packed.pieces import Index
from runstow.store.errors import DamageError
from runstow.store.history.refs import Ref
from runstow.store.remotes.keys import Versions
from runstow.store.system.source import Source

# How many objects or logs a transfer copies at once.
WORKERS = 4
# Takes an area, a hash, the object's bytes, and for a piece, its index.
Receiver = Callable[[str, str, Source, Index | None], None]


class Endpoint(Protocol):
    """One side of a transfer: a store or a bucket."""

    # Its path or URL, for messages.
    name: str
    # Whether a tree is only ever there after all that is in it. That holds for a bucket.
    has_whole_trees: bool

    def versions(self, prefix: str) -> Versions:
        """How far each log goes, at least for the refs whose names start with `prefix`."""

    def versions_of(self, some: list[Ref]) -> Versions:
        """How far the logs go that this side has of these refs, which may be another store's."""

    def log_file(self, key: str, store_id: str, batch: Batch) -> str | None:
        """A local path with the lines of a log that `versions` or `versions_of` has listed."""

    def extend_log(
        self, name: str, store_id: str, old_log: str | None, lines: list[bytes], needs: set[str]
    ) -> None:
        """Append to the log that `log_file` gave as `old_log`. `needs` must be here."""

    def hashes(self, area: str, prefix: str) -> set[str]:
        """The objects whose hashes start with `prefix`, which has at least two digits."""

    def has(self, area: str, digest: str) -> bool: ...

    def with_bases(self, digests: set[str], known: Container[str]) -> set[str]:
        """These pieces and the bases that they need on this side, up to those that are `known`."""

    def how_to_heal(self) -> str:
        """Advice for a message about damaged or missing content on this side."""

    def forget_if_wrong_size(self, digest: str, size_bytes: int) -> None:
        """Let a blob of another size count as absent, so that it is sent again."""

    def open(self, area: str, digest: str) -> closing[Source]:
        """An object's bytes, not yet checked."""

    def receiving(self) -> AbstractContextManager[Receiver]:
        """A way to add objects. They are durable when the block ends."""


def damaged_copy(digest: str) -> DamageError:
    return DamageError(f"the copy of {digest[:12]} that was read is damaged, and was not passed on")


def checked_blocks(area: str, digest: str, source: Source) -> Iterable[bytes]:
    """An object's bytes. Where its name is their hash, the last block waits for the check."""
    if area == "trees":
        listing = source.read(0, min(source.size, trees.MAX_LISTING_BYTES))
        if trees.digest_of(listing) != digest:
            raise damaged_copy(digest)
        trees.decode(listing)
        return [listing]
    if area == "packs":
        recipe = source.read(0, min(source.size, checksums.MAX_LINE_BYTES))
        recipes.decode(recipe, digest)
        return [recipe]
    if area == "pieces":
        return source.blocks()
    return objects.hashing(source, digest, damaged_copy)


def read_whole(side: Endpoint, area: str, digest: str) -> bytes:
    """The checked bytes of a tree's listing or a pack's recipe."""
    with side.open(area, digest) as source:
        return b"".join(checked_blocks(area, digest, source))

"""The cache `unpaying`: files that packing would not shrink, so that they are not tried again."""

from runstow.store.core import objects
from runstow.store.core.caches import Cache
from runstow.store.core.root import Root


def _cache(root: Root) -> Cache[list[str]]:
    return Cache(root, "unpaying")


def read(root: Root) -> set[str]:
    return set(_cache(root).read() or ())


def write(root: Root, digests: set[str]) -> None:
    """Replace the list, leaving out what gc has taken."""
    _cache(root).write(sorted(digest for digest in digests if objects.kind_of(root, digest)))

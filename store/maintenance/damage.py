"""The cache `damaged`: what `verify` and the scrub have found, so that `status` can tell of it."""

from runstow.store.core import names, objects
from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.system import disk


def _cache(root: Root) -> Cache[list[str]]:
    return Cache(root, "damaged")


def noted(root: Root) -> list[str]:
    """The hashes, logs and refs that were damaged when they were last checked."""
    return _cache(root).read() or []


def note(root: Root, damaged: set[str]) -> None:
    """Replace the list. A store that never had damage gets no file."""
    if damaged or noted(root):
        _cache(root).write(sorted(damaged))


def unhealed(root: Root) -> list[str]:
    """What is noted, without the files that have been put again since."""
    return [what for what in noted(root) if not _is_put_again(root, what)]


def _is_put_again(root: Root, what: str) -> bool:
    if not names.is_hash(what):
        return False
    status = disk.lstat(root.object_path("blobs", what))
    if status is None:
        return False
    return objects.is_sealed(status) and not objects.is_suspect(root, what)

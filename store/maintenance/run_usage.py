"""`du`: the disk that each run takes in the store."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from runstow.store.core.packed import recipes
from runstow.store.core.root import Root
from runstow.store.history import refs, runs
from runstow.store.history.refs import Ref
from runstow.store.maintenance.reachability import Marks
from runstow.store.system import disk, progress
from runstow.store.system.paths import is_within

# The name of the row for what was put without a ref.
UNNAMED = "/"


@dataclass(frozen=True)
class Usage:
    """One run's unexpired entries, as they are stored: packed or plain, and each object once."""

    name: str
    bytes: int
    own_bytes: int  # what nothing else needs, so that removing the run frees it


def by_run(root: Root, prefix: str) -> list[Usage]:
    """The runs that have refs at or below `prefix`, largest first. Only those refs count."""
    prefix = prefix.removeprefix("ref:").removesuffix("/")
    groups: dict[str, list[Ref]] = {}
    others = []
    for run in runs.stored_runs(root):
        for head in run.heads:
            if is_within(head.ref, prefix):
                groups.setdefault(run.name, []).append(Ref(root, head.ref))
            else:
                others.append(Ref(root, head.ref))
    pins = [ref for ref in refs.each(root, "", pins=True) if ref.is_pin and _holds_content(ref)]
    if prefix:
        others += pins
    elif pins:
        groups[UNNAMED] = pins
    if prefix and not groups:
        warnings.warn(f"no ref is at or below {prefix!r}", stacklevel=3)

    elsewhere = _marks_of(root, others)
    elsewhere.add_repairs()
    sizes_by_run = {name: _sizes(_marks_of(root, group)) for name, group in groups.items()}
    users = Counter(path for sizes in (_sizes(elsewhere), *sizes_by_run.values()) for path in sizes)
    found = []
    for name, sizes in sizes_by_run.items():
        own_bytes = sum(size for path, size in sizes.items() if users[path] == 1)
        found.append(Usage(name, sum(sizes.values()), own_bytes))
    return sorted(found, key=lambda usage: (-usage.bytes, usage.name))


def _holds_content(ref: Ref) -> bool:
    return any(tip.hash for tip in ref.tips(despite_damage=True))


def _marks_of(root: Root, group: Iterable[Ref]) -> Marks:
    marks = Marks(root)
    for ref in group:
        for move in ref.moves():
            if not move.expired:
                marks.add_move(move)
    return marks


def _sizes(marks: Marks) -> dict[str, int]:
    """The size of each stored object that the marks keep, by its path."""
    sizes = {}
    for path in _paths(marks.root, marks.needed.hashes | marks.wanted.hashes):
        progress.advance()
        status = disk.lstat(path)
        if status:
            sizes[path] = status.st_size
    return sizes


def _paths(root: Root, digests: set[str]) -> Iterator[str]:
    packs = []
    for digest in digests:
        yield root.object_path("blobs", digest)
        yield root.object_path("trees", digest)
        if root.has("packs", digest):
            yield root.object_path("packs", digest)
            packs.append(digest)
    for piece in recipes.needed_pieces(root, packs, lenient=True):
        yield root.object_path("pieces", piece)

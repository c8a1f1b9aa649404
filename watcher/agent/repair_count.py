"""How many repairs a store has ever seen. Prometheus takes a counter that falls for a restart."""

import os

from runstow.store.repository import Cache, Repository, repairs_in
from runstow.store.system import disk

# By the name of each journal: its size when it was last read, and the most repairs it has had.
_Counts = dict[str, list[int]]


def repairs_ever_made(repository: Repository) -> int:
    """Those that were undone count too, and so do those whose records have since been lost."""
    cache: Cache[_Counts] = repository.cache("repair-counts")
    known = cache.read() or {}
    counts = dict(known)
    for path in repository.journal.paths():
        name = os.path.basename(path)
        size_bytes, number = counts.get(name, [0, 0])
        status = disk.lstat(path)
        if status and status.st_size != size_bytes:
            counts[name] = [status.st_size, max(number, _made_in(path))]
    if counts != known:
        cache.write(counts)
    return sum(number for _, number in counts.values())


def _made_in(journal_path: str) -> int:
    number = 0
    for begin, end in repairs_in(journal_path):
        if end and end["op"] == "done" and "undoes" not in begin:
            number += 1
    return number

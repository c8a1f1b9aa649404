"""Which run a name or a ref belongs to, going by the store's records alone."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from runstow.store.core.root import Root
from runstow.store.errors import InputError
from runstow.store.history import refs, snapshots
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import SERIES, Snapshot
from runstow.store.system.paths import is_within


@dataclass
class StoredRun:
    """The refs of one run, by their heads. Files in no run count as that of their own directory."""

    name: str
    snapshot: Snapshot | None = None  # its newest
    heads: list[Move] = field(default_factory=list)


def refs_around(root: Root, name: str) -> Iterator[tuple[Ref, str]]:
    """Each ref whose snapshots could hold `name`, nearest first, and the path within them."""
    for run, path in [(name, ""), *snapshots.runs_around(name)]:
        try:
            own, spare = snapshots.refs_of(root, run)
        except InputError:  # The spare name would be too long.
            continue
        yield spare, path
        if path:
            yield own, path


def newest_around(root: Root, name: str) -> tuple[Snapshot, str] | None:
    """The newest snapshot that would have `name` if it existed, and the path within it."""
    found = []
    for ref, path in refs_around(root, name):
        snapshot = _newest_of(ref)
        if snapshot and snapshot.covers(path, is_folder=path in snapshot.apart):
            found.append((snapshot, path))
    return max(found, key=lambda pair: pair[0].time, default=None)


def _newest_of(ref: Ref) -> Snapshot | None:
    tips = ref.tips(despite_damage=True)
    return Snapshot.of(tips[0]) if tips else None


def taken_around(root: Root, path: str) -> Snapshot | None:
    """Of the runs that this store last read in a folder around the real `path`, the nearest."""
    found = []
    for ref in refs.each(root):
        snapshot = _newest_of(ref)
        # A tag inherits a snapshot's source, and another store's paths are not this host's.
        if snapshot is None or snapshot.move.op != "agent" or snapshot.move.store != root.id:
            continue
        if snapshot.source.startswith("/") and is_within(path, snapshot.source):
            found.append(snapshot)
    return max(found, key=lambda snapshot: (len(snapshot.source), snapshot.time), default=None)


def stored_runs(root: Root) -> list[StoredRun]:
    """All refs that are not removed, grouped by run."""
    return by_run(heads_of(refs.each(root)))


def heads_of(some: Iterable[Ref]) -> list[Move]:
    """The newest tip of each ref that is not removed."""
    heads = []
    for ref in some:
        tips = [tip for tip in ref.tips(despite_damage=True) if tip.hash]
        heads += tips[:1]
    return heads


def by_run(heads: list[Move]) -> list[StoredRun]:
    grouping = _Grouping(heads)
    runs: dict[str, StoredRun] = {}
    for head in heads:
        name = grouping.run_of(head)
        if name not in runs:
            runs[name] = StoredRun(name, grouping.snapshots.get(name))
        runs[name].heads.append(head)
    return sorted(runs.values(), key=lambda run: run.name)


def may_start_a_run(head: Move) -> bool:
    """Whether a head may bear on the run of others, or be in another run than its neighbours.

    The rest of a folder's heads of one kind share a run, but for those in `run_boundaries`.
    """
    if "/" not in head.ref or head.ref != snapshots.run_name_of(head.ref):
        return True
    is_dataset = head.op == "agent" and head.kind == "tree"
    return is_dataset or _is_series(head) or "snapshot" in head.record


def run_boundaries(heads: list[Move]) -> set[str]:
    """The names at which, going by these heads, one run ends and another may begin."""
    grouping = _Grouping(heads)
    boundaries = grouping.with_series | grouping.snapshots.keys()
    for snapshot in grouping.snapshots.values():
        boundaries.update(f"{snapshot.run}/{path}".rstrip("/") for path in snapshot.apart)
    return boundaries


class _Grouping:
    """Tells the run of each of `heads`."""

    def __init__(self, heads: list[Move]) -> None:
        found = [snapshot for snapshot in map(Snapshot.of, heads) if snapshot]
        found.sort(key=lambda snapshot: snapshot.time)
        self.snapshots = {snapshot.run: snapshot for snapshot in found}
        self.with_series = {os.path.dirname(head.ref) for head in heads if _is_series(head)}

    def run_of(self, head: Move) -> str:
        name = snapshots.run_name_of(head.ref)
        around = [(name, ""), *snapshots.runs_around(name)]
        covering = []
        for run, path in around:
            snapshot = self.snapshots.get(run)
            if snapshot and snapshot.covers(path, is_folder=head.kind == "tree"):
                covering.append(snapshot)
        if covering:
            # A tag such as `gpt/best` may name a snapshot, and is no run.
            return max(covering, key=lambda each: (each.move.op == "agent", each.time)).run

        with_series = (run for run, _ in around if run in self.with_series)
        is_dataset = head.op == "agent" and head.kind == "tree"
        own_folder = name if is_dataset else os.path.dirname(name) or name
        return next(with_series, own_folder)


def _is_series(head: Move) -> bool:
    return head.op == "agent" and head.ref.endswith(f"/{SERIES}")

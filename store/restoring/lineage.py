"""A run's snapshots from several nodes: which follows which, and settling a fork.

Nodes' clocks may differ, so the order is that of the records' `seen`, and not of their times.
"""

from runstow.store.core import locking, objects
from runstow.store.core.root import Root
from runstow.store.errors import NotFoundError
from runstow.store.history import refs
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import Snapshot
from runstow.store.remotes.fetching import Fetcher
from runstow.store.system.paths import is_within

_FIELDS_OF_CONTENT = ("source", "mtime_ns", "meta", "run", "snapshot", "from")


def follows(later: Snapshot, earlier: Snapshot) -> bool:
    """Whether `later` was taken knowing of `earlier`."""
    if later.move.ref != earlier.move.ref:  # One of them is under the run's spare name.
        return later.time > earlier.time
    return later.move.has_seen(earlier.move)


def tips_of(history: list[Snapshot]) -> list[Snapshot]:
    """The snapshots that no other follows. Both lists are newest first."""
    last_of_each_log: dict[tuple[str, str], Snapshot] = {}
    for snapshot in history:
        last_of_each_log.setdefault((snapshot.move.ref, snapshot.move.store), snapshot)
    lasts = list(last_of_each_log.values())
    tips = [last for last in lasts if not any(follows(other, last) for other in lasts)]
    return tips or lasts[:1]


def settle_forks(root: Root, remote: Fetcher | None, chosen: Snapshot) -> None:
    """Where nodes have moved a run's refs at once, carry on from the side that has `chosen`.

    Both sides stay in the history. A fork that a person's `put` is part of is left to them.
    """
    for ref in refs.each(root, chosen.run):
        if not is_within(ref.name, chosen.run):
            continue
        tips = ref.tips(despite_damage=True)
        if len(tips) < 2:
            continue
        if chosen.move in tips and all(map(Snapshot.of, tips)):
            _settle(root, remote, ref, chosen.move)
        elif all(tip.op == "agent" and not Snapshot.of(tip) for tip in tips):
            of_that_side = [tip for tip in tips if tip.store == chosen.move.store]
            _settle(root, remote, ref, [*of_that_side, *tips][0])


def _settle(root: Root, remote: Fetcher | None, ref: Ref, side: Move) -> None:
    """Repeat an entry as one that follows all the tips, if its content can be had."""
    nodes = [node for node in (side.node, side.attributes) if node]
    if remote and side.store != root.id:
        remote.fetch_all(nodes)
    fields = {key: side.record[key] for key in _FIELDS_OF_CONTENT if key in side.record}
    fields["message"] = f"carries on from the entry of {side.host}"
    with locking.keeping(root):
        try:
            for node in nodes:
                objects.require_whole(root, node)
                objects.sync_names(root, node)
        except NotFoundError:
            return
        ref.move("agent", side.node, fields, settles=True)

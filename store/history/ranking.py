"""`@{best}`, `@{min:KEY}` and `@{max:KEY}`: choosing among a ref's entries by their metrics.

Only the entries since the ref's last `rm` count. In a run's own ref it is the run's checkpoints
that compete, as not each has a snapshot, and the answer is a snapshot that has the winner.
"""

import functools
import warnings
from collections.abc import Iterator

from runstow.store.core import objects
from runstow.store.errors import ExpiredError, NotFoundError
from runstow.store.history import metrics, named_best, run_checkpoints
from runstow.store.history.elsewhere import Elsewhere
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.history.run_checkpoints import PartOfSnapshot
from runstow.store.history.snapshots import Snapshot

_COUNTERS_IN_FILES = ("saved_step", "global_step", "iter_num", "iteration")


class Ranking:
    """The entries that compete for one ref. All lists are newest first."""

    def __init__(self, ref: Ref, remote: Elsewhere | None = None) -> None:
        self._ref = ref
        self._root = ref.root
        self._remote = remote
        self._own = run_checkpoints.since_removal(ref)
        self._snapshots = [each for each in map(Snapshot.of, self._own) if each]
        self._checkpoints: list[Move] = []
        if self._snapshots:
            self._checkpoints = run_checkpoints.of_run(ref.root, self._snapshots[0], remote)
        self._all = [*self._own, *self._checkpoints]
        saved = [move for move in self._own if move.op == "agent"]
        if saved and not self._snapshots:
            if remote:
                run_checkpoints.fetch_snapshots_around(ref, saved[0], remote)
            self._all += run_checkpoints.in_subfolders(ref, saved[0])
            self._all += run_checkpoints.snapshots_taken_with(ref)

    def leader(self, key: str, *, highest: bool) -> Move | None:
        """The entry that first had the best value, expired or not. For a run, its checkpoint's."""
        tied = _tied(self._all, key, highest)
        if not tied:
            return None
        # One step is often saved twice, and `best.pt` outlasts `last.pt`.
        saves = [self._checkpoint_of(move) for move in tied if _is_same_checkpoint(move, tied[0])]
        return next((save for save in saves if not save.expired), saves[0])

    def extreme(self, key: str, *, highest: bool) -> Move:
        """What `@{min:KEY}` means, or with `highest`, `@{max:KEY}`."""
        tied = _tied(self._all, key, highest)
        if not tied:
            raise NotFoundError(f"{self._ref.name} has no number for {key!r}{self._keys_hint()}")
        first = tied[0]
        for move in tied:
            found = self._entry_with(move)
            if found is None:
                continue
            if not _is_same_checkpoint(move, first):
                warnings.warn(
                    f"{_describe(first)} reached {_score(first, key)} first, and is no longer"
                    f" kept; {_describe(move)} ties with it",
                    stacklevel=2,
                )
            return found
        label = f"{_describe(first)}, with {_score(first, key)},"
        raise self._gone(self._checkpoint_of(first), label, self._best_left_hint(key, highest))

    def _best_left_hint(self, key: str, highest: bool) -> str:
        left = [move for move in self._all if not self._checkpoint_of(move).expired]
        tied = _tied(left, key, highest)
        if not tied:
            return ""
        best = tied[0]
        return (
            f"; the best one left is {_describe(best)}, with {_score(best, key)},"
            f" as {self._checkpoint_of(best).hash:.12}"
        )

    def best(self) -> Move:
        """What `@{best}` means."""
        best = self._named_checkpoint()
        if best is None:
            raise NotFoundError(
                f"nothing in {self._ref.name} is named as the best;"
                f" {named_best.BY_METRIC}{self._keys_hint()}"
            )
        found = self._entry_with(best)
        if found is None:
            raise self._gone(best, _describe(best))
        return found

    def _named_checkpoint(self) -> Move | None:
        ref, remote = self._ref, self._remote
        if self._snapshots:
            found = named_best.by_framework(ref, self._checkpoints, remote)
            return found or named_best.in_snapshot(ref, self._snapshots[0], remote)
        found = named_best.by_framework(ref, self._own, remote)
        return found or named_best.by_own_name(ref, self._own, remote)

    def _entry_with(self, winner: Move) -> Move | None:
        """None if the winner can't be had from this ref."""
        if not self._snapshots:
            checkpoint = self._checkpoint_of(winner)
            return checkpoint if self._is_kept(checkpoint) else None
        if winner.ref == self._ref.name and self._is_kept(winner):
            return winner
        checkpoint = self._checkpoint_of(winner)
        return None if Snapshot.of(checkpoint) else self._snapshot_with(checkpoint)

    def _checkpoint_of(self, move: Move) -> Move:
        """The entry, or for a snapshot the checkpoint that its metrics are of.

        It counts as expired only if no unexpired snapshot has it either.
        """
        checkpoint = self._described_by(move) or move
        snapshot = self._first_unexpired_with(checkpoint) if checkpoint.expired else None
        if snapshot is None:
            return checkpoint
        return PartOfSnapshot(checkpoint.record | {"id": snapshot.move.record["id"]})

    def _described_by(self, move: Move) -> Move | None:
        snapshot = Snapshot.of(move)
        path = move.meta.get(metrics.CHECKPOINT)
        if snapshot is None or not isinstance(path, str):
            return None
        ref = Ref(self._root, f"{snapshot.run}/{path}") if self._snapshots else self._ref
        return run_checkpoints.as_entry_of(ref, snapshot, path, self._remote)

    def _first_unexpired_with(self, checkpoint: Move) -> Snapshot | None:
        oldest_first = reversed(self._unexpired_snapshots)
        return next((each for each in oldest_first if self._has(each, checkpoint)), None)

    @functools.cached_property
    def _unexpired_snapshots(self) -> list[Snapshot]:
        """The run's own, or those of the run around the ref."""
        found = self._snapshots or run_checkpoints.snapshots_around(self._ref)
        return [each for each in found if not each.move.expired]

    def _has(self, snapshot: Snapshot, checkpoint: Move) -> bool:
        path = run_checkpoints.path_in(snapshot, checkpoint)
        found = run_checkpoints.node_at(self._root, snapshot, path, self._remote)
        return found is not None and found.hash == checkpoint.hash

    def _is_kept(self, move: Move) -> bool:
        return not move.expired or bool(self._remote and self._remote.hashes(str(move.hash)))

    def _snapshot_with(self, checkpoint: Move) -> Move | None:
        """The last snapshot in which it was the newest checkpoint, else the first that has it."""
        run = self._snapshots[0].run
        path = run_checkpoints.path_in(self._snapshots[0], checkpoint)
        for snapshot in self._taken_with(checkpoint, path):
            if self._is_kept(snapshot.move) and self._has(snapshot, checkpoint):
                return snapshot.move
        later = self._first_unexpired_with(checkpoint)
        if later is None:
            return None
        warnings.warn(
            f"no snapshot of {run} is from when {path} was its newest checkpoint;"
            f" this is a later one, which has it at //{path}",
            stacklevel=2,
        )
        return later.move

    def _taken_with(self, checkpoint: Move, path: str) -> Iterator[Snapshot]:
        """The snapshots in which that checkpoint may have been the newest."""
        counter = _counter_of(checkpoint)
        if counter is not None:
            same_step = self._snapshots_by_counter.get(counter, [])
            return (each for each in same_step if _has_metrics_of(each.move, checkpoint))
        return (each for each in self._snapshots if self._is_newest_in(each, path))

    @functools.cached_property
    def _snapshots_by_counter(self) -> dict[int | None, list[Snapshot]]:
        found: dict[int | None, list[Snapshot]] = {}
        for snapshot in self._snapshots:
            found.setdefault(_counter_of(snapshot.move), []).append(snapshot)
        return found

    def _is_newest_in(self, snapshot: Snapshot, path: str) -> bool:
        if snapshot.move.meta.get(metrics.CHECKPOINT) == path:
            return True
        if snapshot.move.expired:
            return False
        return run_checkpoints.is_saved_last(self._root, snapshot, path, self._remote)

    def _gone(self, winner: Move, label: str, hint: str = "") -> NotFoundError:
        if self._is_kept(winner):
            return NotFoundError(
                f"{label} is the best of {self._ref.name}, but is in none of the snapshots here;"
                f" it is in {winner.ref}, as {winner.hash:.12}"
            )
        if not Snapshot.of(winner) and objects.kind_of(self._root, str(winner.hash)):
            hint = f"; its content is still here as {winner.hash:.12}"
        return ExpiredError(f"{label} was the best of {self._ref.name}, and has expired{hint}")

    def _keys_hint(self) -> str:
        return metrics.keys_hint(self._all)


def _tied(moves: list[Move], key: str, highest: bool) -> list[Move]:
    """Those with the best value, earliest first, but a checkpoint before its own snapshots.

    A script may save its best loss so far with every checkpoint. Only the first one earned it.
    """
    values = {move: metrics.value_of(move, key) for move in moves}
    numbers = [value for value in values.values() if value is not None]
    if not numbers:
        return []
    best = max(numbers) if highest else min(numbers)
    tied = [move for move, value in values.items() if value == best]
    tied.sort(key=_saved_at_ns)
    # A copy of a run may have new mtimes, so steps tell better which came first.
    if all(_counter_of(move) is not None for move in tied):
        tied.sort(key=lambda move: (_counter_of(move), Snapshot.of(move) is not None))
    return tied


def _saved_at_ns(move: Move) -> int:
    """`recover` stores what it finds in any order, so a file's mtime counts before its entry's."""
    mtime_ns = move.record.get("mtime_ns")
    return mtime_ns if isinstance(mtime_ns, int) else int(move.time.timestamp() * 1e9)


def _counter_of(move: Move) -> int | None:
    """What a checkpoint shares with its snapshot, whose `step` may be the epoch in a name."""
    values = move.meta
    counters = (values.get(key) for key in _COUNTERS_IN_FILES)
    return next((value for value in counters if type(value) is int), metrics.step_of(move))


def _has_metrics_of(snapshot: Move, checkpoint: Move) -> bool:
    wanted = checkpoint.record["meta"].items()
    values = snapshot.record["meta"]
    return all(values.get(key) == value for key, value in wanted if not key.endswith("step"))


def _is_same_checkpoint(one: Move, other: Move) -> bool:
    counter = _counter_of(one)
    return one.hash == other.hash or (counter is not None and counter == _counter_of(other))


def _describe(move: Move) -> str:
    step = metrics.step_of(move)
    name = str(move.name)
    if Snapshot.of(move):
        name = str(move.meta.get(metrics.CHECKPOINT, "the snapshot"))
    return name if step is None else f"{name} at step {step}"


def _score(move: Move, key: str) -> str:
    value = metrics.value_of(move, key)
    return f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}"

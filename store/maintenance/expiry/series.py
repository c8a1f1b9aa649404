"""Which of a ref's older entries go. Snapshots have their own rules, in `runs`."""

import os
import stat
from collections.abc import Iterator

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.history import checkpoint_names
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import Snapshot
from runstow.store.maintenance.expiry.policy import Policy
from runstow.store.maintenance.expiry.runs import RunHistory
from runstow.store.maintenance.expiry.saves import UNREADABLE
from runstow.store.system import disk


class Series:
    """The agent's entries in one ref, newest first. It raises DamageError for a damaged log."""

    def __init__(self, ref: Ref) -> None:
        self.ref = ref
        self.snapshots_since_rm = 0
        # The unexpired ones, each with the entry that came next, which may have expired.
        # That is the next from its own directory if there is one, as two jobs may share a name.
        self.live: dict[Move, Move | None] = {}
        # The run that it was last part of. Version 0.1 did not record that.
        self.run = ""
        # The snapshots that came before an `rm`, which are no longer the run's.
        self.retired: list[Move] = []
        self._read()

    def _read(self) -> None:
        successor = None
        successors_by_folder: dict[str, Move] = {}
        is_past_rm = False
        for item in self.ref.standing():
            if isinstance(item, BadLine):
                raise self.ref.damage(item)
            is_past_rm = is_past_rm or item.hash is None
            if item.op != "agent":
                continue
            if Snapshot.of(item):
                if not is_past_rm:
                    self.snapshots_since_rm += 1
                elif not item.expired:
                    self.retired.append(item)
                continue
            self.run = self.run or run_of(item)
            folder = os.path.dirname(source_of(item))
            if not item.expired:
                self.live[item] = successors_by_folder.get(folder, successor)
            successor = item
            successors_by_folder[folder] = item

    def surplus(self, policy: Policy, run: RunHistory) -> list[Move]:
        """The entries past `keep_last` that nothing protects."""
        if not self.run:  # Only version 0.1 has written here, and upgrading expires nothing.
            return []
        older = list(self.live)[policy.keep_last :]
        if policy.keep_runless:
            older = [move for move in older if run_of(move)]
        tips = self.ref.tips(despite_damage=True)
        surplus = []
        for move in older:
            if move in tips or (policy.keep_rotated and _is_named_by_step(move)):
                continue
            if not (_ends_an_experiment(move, self.live[move], run) or is_protected(move, run)):
                surplus.append(move)
        if surplus:
            sound = set(self._last_sound_of_each_experiment(surplus, run))
            surplus = [move for move in surplus if move not in sound]
        return surplus

    def surplus_snapshots(self, policy: Policy) -> list[Move]:
        """Those of a removed run whose name is in use again, so that gc does not take them."""
        if not self.snapshots_since_rm:
            return []
        still_counted = max(0, policy.keep_last - self.snapshots_since_rm)
        return [move for move in self.retired[still_counted:] if not move.kept]

    def _last_sound_of_each_experiment(self, among: list[Move], run: RunHistory) -> Iterator[Move]:
        """It reads weights only in the experiments that have one of these entries."""
        experiments: list[list[Move]] = []
        for move, successor in self.live.items():
            if not experiments or _ends_an_experiment(move, successor, run):
                experiments.append([])
            experiments[-1].append(move)
        wanted = set(among)
        for moves in experiments:
            if wanted.isdisjoint(moves):
                continue
            sound = next((move for move in moves if not has_nan(move, run)), None)
            if sound:
                yield sound


def run_of(move: Move) -> str:
    """The name of an entry's run, or "" if version 0.1 stored it."""
    run = move.record.get("run")
    return run if isinstance(run, str) else ""


def source_of(move: Move) -> str:
    source = move.record.get("source")
    return source if isinstance(source, str) and "\0" not in source else ""


def has_nan(move: Move, run: RunHistory) -> bool:
    node = move.node
    if node is None or checkpoint_names.is_setting_or_log(node.name):
        return False
    return run.has_nan(node)


def is_protected(move: Move, run: RunHistory) -> bool:
    """Whether a person has named it, or a protected snapshot or its directory still has it."""
    node = move.node
    if move.kept or node is None:
        return True
    return run.protects(node) or _is_at_source(run.root, move)


def _is_at_source(root: Root, move: Move) -> bool:
    """Whether its files are still there with their sizes, and none was written since."""
    source = source_of(move)
    if move.node is None or not os.path.lexists(source):
        return False
    mtimes_ns = []
    try:
        for path, member in objects.with_members(root, move.node):
            if member.kind != "file":
                continue
            status = disk.lstat(f"{source}/{path}" if path else source)
            if not (status and stat.S_ISREG(status.st_mode) and status.st_size == member.size):
                return False
            mtimes_ns.append(status.st_mtime_ns)
    except (*UNREADABLE, OSError):
        return False
    return max(mtimes_ns, default=0) == move.record.get("mtime_ns")


def _is_named_by_step(move: Move) -> bool:
    """Whether it had a name of its own, where `last.ckpt` is merely overwritten."""
    name = os.path.basename(source_of(move))
    has_step = name.isdigit() or checkpoint_names.step_in(name) is not None
    return has_step and name != os.path.basename(move.ref)


def _ends_an_experiment(move: Move, successor: Move | None, run: RunHistory) -> bool:
    """Whether steps fell back after it, or the name passed to a directory that began anew."""
    if successor is None:
        return False
    step = move.record["meta"].get("step")
    next_step = successor.record["meta"].get("step")
    if isinstance(step, int) and isinstance(next_step, int) and next_step < step:
        return True
    source = source_of(move)
    next_source = source_of(successor)
    if os.path.dirname(source) == os.path.dirname(next_source):
        return False
    return not run.is_one_experiment(source, next_source)

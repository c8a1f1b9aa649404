"""Which entries make up a name: snapshots, and else the refs of single artifacts.

Paths here are whole names, such as `runs/gpt/final/config.json`.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from runstow.store.core import names
from runstow.store.core.root import Root
from runstow.store.history import refs, snapshots
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import SERIES, Snapshot
from runstow.store.system.paths import is_within


class Layer(NamedTuple):
    """An entry, and the name at which its content lies."""

    name: str
    move: Move
    snapshot: Snapshot | None = None

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Layer":
        return cls(snapshot.run, snapshot.move, snapshot)

    @property
    def time(self) -> str:
        return str(self.move.record["time"])

    def covers(self, path: str, *, is_folder: bool) -> bool:
        """Whether it has the last word on a path at or below its name, even if it lacks that."""
        if self.snapshot is None:
            return True
        return self.snapshot.covers(relative(path, self.name), is_folder=is_folder)


def relative(path: str, top: str) -> str:
    """A path at or below `top`, without `top`."""
    return path[len(top) + 1 :] if top else path


def joined(top: str, path: str) -> str:
    return f"{top}/{path}" if top and path else top or path


def names_around(name: str) -> list[str]:
    """The refs above `name` that may hold a part of it."""
    around = []
    for run, _ in snapshots.runs_around(name):
        around += [run, f"{run}/{snapshots.SPARE_NAME}", f"{run}/{SERIES}"]
    return [other for other in around if not is_within(other, name)]


class Entries:
    """The entries that bear on one name. With `until`, as they were at that time."""

    def __init__(self, root: Root, name: str, until: str = "") -> None:
        self._root = root
        self._name = name
        self._until = until
        self._below = [ref for ref in refs.each(root, name) if is_within(ref.name, name)]

    def snapshots_within(self) -> list[Layer]:
        """The newest snapshot of each run at or below the name."""
        runs = {snapshots.run_name_of(ref.name) for ref in self._below}
        found = []
        for run in sorted(run for run in runs if is_within(run, self._name)):
            history = list(self._snapshots(run, only_the_newest=run == self._name))
            # A tag such as `gpt/best` may name a snapshot, and is no folder of the run.
            is_a_run = any(snapshot.move.op == "agent" for snapshot in history)
            if history and (is_a_run or run == self._name):
                found.append(Layer.of(history[0]))
        return found

    def _snapshots(self, run: str, *, only_the_newest: bool) -> Iterator[Snapshot]:
        """A run's snapshots, back to the first that is not a tag."""
        for snapshot in snapshots.of_run(self._root, run, until=self._until):
            yield snapshot
            if only_the_newest or snapshot.move.op == "agent":
                return

    def histories_around(self) -> list[Iterator[Snapshot]]:
        """The snapshots of each run above the name, newest first."""
        runs = [run for run, _ in snapshots.runs_around(self._name)]
        return [snapshots.of_run(self._root, run, until=self._until) for run in runs]

    def artifacts(self) -> list[Layer]:
        """What the agent stored under refs of its own, at or below the name or around it."""
        around = [Ref(self._root, name) for name in names_around(self._name)]
        found = []
        for ref in self._below + around:
            for layer in _layers_of(ref.name, filter(_is_artifact, self._moves(ref))):
                if is_within(layer.name, self._name) or is_within(self._name, layer.name):
                    found.append(layer)
        return found

    def named_by_people(self) -> list[Layer]:
        """The heads at or below the name that only a `put` or a `tag` has made."""
        found = []
        for ref in self._below:
            head = next(self._moves(ref), None)
            if head and not any(move.op == "agent" for move in self._moves(ref)):
                found.append(Layer(ref.name, head))
        return found

    def _moves(self, ref: Ref) -> Iterator[Move]:
        """Newest first, back to the last `rm`."""
        for move in ref.moves():
            if self._until and move.record["time"] > self._until:
                continue
            if move.hash is None:
                return
            yield move


def is_released(move: Move) -> bool:
    """Whether some store has expired it."""
    return move.expired or move.released_by_peer


def is_in_series(move: Move) -> bool:
    """Whether it is one of the checkpoints that share a ref, and so is not named like that."""
    values = move.record["meta"]
    if type(values.get("step")) is not int or "final" in values:
        return False
    folder = os.path.dirname(source_of(move))
    return SERIES in (os.path.basename(move.ref), os.path.basename(folder))


def source_of(move: Move) -> str:
    source = move.record.get("source")
    return source if isinstance(source, str) else ""


def _is_artifact(move: Move) -> bool:
    # A half-written folder that a repair has kept under a ref has no mtime.
    return move.op == "agent" and "snapshot" not in move.record and "mtime_ns" in move.record


def _layers_of(ref_name: str, moves: Iterator[Move]) -> Iterator[Layer]:
    """A ref's newest entry, or the checkpoints that lead up to it."""
    head = next(moves, None)
    if head is None:
        return
    if not is_in_series(head):
        yield Layer(ref_name, head)
        return
    folder = os.path.dirname(source_of(head))
    top = ref_name if os.path.basename(folder) == SERIES else os.path.dirname(ref_name)
    # A higher step is of an earlier experiment, and a job would resume from it.
    earlier = [
        move
        for move in moves
        if is_in_series(move)
        and not is_released(move)
        and move.record["meta"]["step"] <= head.record["meta"]["step"]
    ]
    taken = set()
    for move in [head, *earlier]:
        its_folder, name = os.path.split(source_of(move))
        if its_folder == folder and name not in taken and not names.part_problem(name):
            taken.add(name)
            yield Layer(joined(top, name), move)

"""How far a run has come: its step, whether it has started over, and since when it has NaN."""

import os
from typing import NamedTuple

from runstow.store.errors import InputError
from runstow.store.repository import Checkpoint, Listing, Snapshot, metrics
from runstow.store.system.source import open_file
from runstow.store.tensors.formats import detect
from runstow.store.upkeep import Upkeep
from runstow.watcher.layouts import roles
from runstow.watcher.recovery.snapshots.reports import NanWeights
from runstow.watcher.recovery.snapshots.wholeness import checkpoints_in


class Saved(NamedTuple):
    """A checkpoint in a listing, and the paths of its files."""

    checkpoint: Checkpoint
    paths: list[str]


def in_order_of_saving(listing: Listing) -> list[Saved]:
    """A listing's checkpoints, by their mtimes. Logs in their folders don't count."""
    paths_of: dict[Checkpoint, list[str]] = {}
    for path, checkpoint in checkpoints_in(listing).items():
        if not roles.is_log(os.path.basename(path)):
            paths_of.setdefault(checkpoint, []).append(path)

    def order(saved: Saved) -> tuple[int, int]:
        return max(listing[path].mtime_ns or 0 for path in saved.paths), saved.checkpoint.step or 0

    return sorted((Saved(*pair) for pair in paths_of.items()), key=order)


def counter_in_file(path: str) -> int | None:
    """The step that a checkpoint file states among its top-level values."""
    try:
        with open_file(path) as source:
            contents = detect.read(source)
    except (InputError, OSError):
        return None
    values = [contents.fields.get(name) for name in metrics.COUNTERS] if contents else []
    return next((value for value in values if type(value) is int and 0 <= value < 1 << 63), None)


class Progress:
    """A new listing beside that of `base`. `counters` has the steps read from its new files."""

    def __init__(
        self,
        listing: Listing,
        base: Snapshot | None,
        base_listing: Listing,
        counters: dict[str, int | None],
    ) -> None:
        self._listing = listing
        self._counters = counters
        self._saves = in_order_of_saving(listing)
        self._base_saves = in_order_of_saving(base_listing)
        base_step = base.move.meta.get("step") if base else None
        self._base_step = base_step if isinstance(base_step, int) else None
        self.new_saves = [
            saved
            for saved in self._saves
            if any(listing[path] != base_listing.get(path) for path in saved.paths)
        ]

    @property
    def step(self) -> int | None:
        """That of the last checkpoint that has one."""
        steps = [step for step in map(self._step_of, self.new_saves) if step is not None]
        if steps:
            return steps[-1]
        return self._base_step if self._saves else None

    def _step_of(self, saved: Saved) -> int | None:
        checkpoint = saved.checkpoint
        return self._counters.get(checkpoint.path) if checkpoint.step is None else checkpoint.step

    def has_started_over(self) -> bool:
        """Whether its checkpoints are all gone, or a new one has a lower step than the last."""
        if self._base_saves and not self._saves:
            return True
        last_steps = {saved.checkpoint.family: saved.checkpoint.step for saved in self._base_saves}
        new_steps = {saved.checkpoint.family: self._step_of(saved) for saved in self.new_saves}
        has_steps_in_names = any(step is not None for step in last_steps.values())
        for family, step in new_steps.items():
            last_step = last_steps.get(family) if has_steps_in_names else self._base_step
            if step is not None and last_step is not None and step < last_step:
                return True
        return False

    def nan_weights(self, upkeep: Upkeep, earlier: NanWeights | None) -> NanWeights | None:
        """The first of the unbroken row of checkpoints with NaN that ends in the newest."""
        first = None
        for saved in reversed(self.new_saves):
            nodes = (self._listing[path].node._replace(name=path) for path in saved.paths)
            if not any(map(upkeep.has_nan, nodes)):
                return first
            first = NanWeights(checkpoint=saved.checkpoint.path, step=self._step_of(saved))
        return earlier or first

"""A snapshot's meta: its step, and the metrics of the checkpoint that it was taken with."""

import functools
from typing import Any

from runstow.store.repository import Listing, Metrics, Snapshot, metrics
from runstow.store.system.paths import is_within
from runstow.store.tensors import scalars
from runstow.watcher.layouts import roles
from runstow.watcher.recovery.snapshots.inventory import Inventory
from runstow.watcher.recovery.snapshots.steps import Progress

_MAX_CHECKPOINTS_READ = 4


def of_newest_checkpoints(inventory: Inventory, changed: list[str]) -> dict[str, Metrics]:
    """By the checkpoint's path. `changed` has the files that are new since the last snapshot."""
    paths = [path for path in changed if path in inventory.checkpoints]
    paths.sort(key=lambda path: inventory.files[path].st_mtime_ns, reverse=True)
    found: dict[str, Metrics] = {}
    for path in paths:
        checkpoint = inventory.checkpoints[path].path
        if checkpoint not in found and len(found) == _MAX_CHECKPOINTS_READ:
            break
        if checkpoint in inventory.metric_readers:
            if checkpoint not in found:
                found[checkpoint] = metrics.read_or_empty(inventory.metric_readers[checkpoint])
        elif not found.get(checkpoint):
            found[checkpoint] = _of_file(inventory, path)
    return found


def _of_file(inventory: Inventory, path: str) -> Metrics:
    """In a checkpoint's folder, the numbers of a scheduler or of one rank are not the run's."""
    name = path.rpartition("/")[2]
    is_in_folder = inventory.checkpoints[path].path != path
    if is_in_folder and (not roles.is_checkpoint(name) or roles.is_optimizer_state(name)):
        return Metrics()
    read_plain = functools.partial(scalars.metrics_of_file, inventory.path_of(path))
    return metrics.read_or_empty(inventory.metric_readers.get(path, read_plain))


def meta_of(
    progress: Progress,
    found: dict[str, Metrics],
    listing: Listing,
    base: Snapshot | None,
    base_listing: Listing,
) -> dict[str, Any]:
    """The metrics of `base` carry over for as long as its step and its checkpoint stay."""
    step = progress.step
    own: dict[str, Any] = {} if step is None else {"step": step}
    for saved in reversed(progress.new_saves):
        checkpoint = saved.checkpoint
        if found.get(checkpoint.path) and checkpoint.step in (None, step):
            meta = metrics.added_to(own, found[checkpoint.path])
            return meta if meta == own else meta | {metrics.CHECKPOINT: checkpoint.path}
    earlier = base.move.meta if base else {}
    path = earlier.get(metrics.CHECKPOINT)
    if not isinstance(path, str) or earlier.get("step") != step:
        return own
    return earlier if _hashes_in(listing, path) == _hashes_in(base_listing, path) else own


def _hashes_in(listing: Listing, top: str) -> dict[str, str]:
    return {
        path: item.node.hash
        for path, item in listing.items()
        if is_within(path, top) and item.node.kind == "file"
    }

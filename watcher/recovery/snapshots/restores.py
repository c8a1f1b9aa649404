"""Restores that have not finished. Half of a restored run must not become its newest snapshot."""

import os

from runstow.store.repairs.file_states import RESTORE_BEGUN, RESTORE_TEMP
from runstow.store.system import holds, locks
from runstow.store.system.paths import upwards
from runstow.watcher.recovery.snapshots.inventory import Walk


def unfinished_in(walk: Walk) -> str | None:
    """The folder of such a restore: the run, or else one in it or around it that has changed."""
    top = walk.run.path
    if os.path.lexists(f"{top}/{RESTORE_TEMP}"):
        return top
    inside = [folder.path for folder in walk.folders() if folder.own_temps]
    for folder in [*inside, *upwards(top)]:
        if os.path.lexists(f"{folder}/{RESTORE_TEMP}/{RESTORE_BEGUN}"):
            return folder
    return None


def is_under_way(folder: str) -> bool:
    """A restore holds its folder's gate, so a free gate shows that it was killed."""
    try:
        with holds.gate(folder, wait=0):
            return False
    except locks.BusyError:
        return True

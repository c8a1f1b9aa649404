"""accelerate's `save_state`: the weights, optimizer.bin, and random_states_R.pkl near the end.

Only the objects that a script has registered come later. The folder may have any name.
"""

import re

from runstow.watcher.layouts import in_place, loose, roles, saves, series
from runstow.watcher.layouts.findings import Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.saves import Framework, Save
from runstow.watcher.layouts.view import View

_RANDOM_STATES = re.compile(r"random_states_[0-9]+\.pkl")
_OF_RANK_0 = "random_states_0.pkl"
_REGISTERED = re.compile(r"custom_checkpoint_[0-9]+\.pkl")


def claim(view: View, free: set[str]) -> set[str]:
    """Its numbered folders, and the files of a directory that is a save itself."""
    claimed = series.claim_families(view, free, _is_sign)
    files = free - view.folder.dirs
    if any(map(_is_sign, files)):
        claimed.update(filter(roles.is_part_of_a_save, files))
    return claimed


def _is_sign(name: str) -> bool:
    return name == "optimizer.bin" or _RANDOM_STATES.fullmatch(name) is not None


def look(view: View, names: set[str]) -> list[Unit]:
    units = series.look(view, names, _ACCELERATE)
    files = names - view.folder.dirs
    if files:
        has_died = view.has_job_died_in(view.path)
        lack = _lack(view, view.folder, None) if has_died else None
        unit = in_place.unit_if_torn(view, files, _last_of(files).__contains__, lack)
        units += [unit] if unit else loose.units(view, view.folder, files)
    return units


def _last_of(names: set[str]) -> set[str]:
    """The last file that rank 0 writes."""
    registered = sorted(filter(_REGISTERED.fullmatch, names))
    return {registered[-1] if registered else _OF_RANK_0}


def _lack(view: View, folder: Folder, whole: Save | None) -> str | None:
    if saves.is_another_nodes(folder) and not (whole and whole.has_weights):
        return None
    # The other ranks write theirs at once, as they have no weights to save.
    if _OF_RANK_0 not in folder.files:
        return f"it has no {_OF_RANK_0}"
    registered = set(filter(_REGISTERED.fullmatch, whole.folder.files if whole else ()))
    absent = registered - folder.files.keys()
    if absent:
        return f"it lacks {min(absent)}"
    return saves.lacking_metadata(folder) or saves.lacking_rank(view, folder, whole)


_ACCELERATE = Framework(_lack, series.as_usual, lambda save: not save.has_optimizer_state)

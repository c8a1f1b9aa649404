"""Hugging Face Trainer: checkpoint-N folders, in which trainer_state.json comes last."""

import re

from runstow.watcher.layouts import overwrites, saves, series
from runstow.watcher.layouts.findings import Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.saves import Framework, Save
from runstow.watcher.layouts.series import TRAINER_STATE, TRAINERS_NAME
from runstow.watcher.layouts.view import View

_ARGUMENTS = "training_args.bin"
_INCOMPLETE = "checkpoint-is-incomplete.txt"
# Versions 4.36 to 4.38 save here, and then rename it.
_STAGING = re.compile(r"tmp-checkpoint-[0-9]{1,18}")


def claim(view: View, free: set[str]) -> set[str]:
    folders = free & view.folder.dirs
    named = set(filter(TRAINERS_NAME.fullmatch, folders))
    staged = set(filter(_STAGING.fullmatch, folders))
    return series.claim_families(view, named, _is_sign) | staged


def _is_sign(name: str) -> bool:
    return name in (TRAINER_STATE, _ARGUMENTS, _INCOMPLETE)


def look(view: View, names: set[str]) -> list[Unit]:
    units = series.look(view, names, _TRAINER)
    for name in sorted(filter(_STAGING.fullmatch, names)):
        finding = overwrites.set_aside(view.folder.at(name), "is a save that was never renamed")
        finding.blocks_resume = False
        units.append(Unit([view.run_path], [finding]))
    return units


def _lack(view: View, folder: Folder, whole: Save | None) -> str | None:
    if _INCOMPLETE in folder.files:
        return f"it has {_INCOMPLETE}"
    # accelerate's last file does as well: scripts on it may save the Trainer's arguments too.
    if TRAINER_STATE not in folder.files and "random_states_0.pkl" not in folder.files:
        return f"it has no {TRAINER_STATE}"
    if not saves.has_weights(folder):
        return "it has no weights"
    # FSDP nests distributed checkpoints, and DeepSpeed a folder of its own with `latest` beside it.
    has_deepspeed = any(name.startswith("global_step") for name in folder.dirs)
    if has_deepspeed and whole and "latest" in whole.folder.files.keys() - folder.files.keys():
        return "it has no latest"
    return saves.lacking_metadata(folder) or saves.lacking_rank(view, folder, whole)


def _damage(view: View, folder: Folder) -> str | None:
    if TRAINER_STATE not in folder.files:
        return None
    path = folder.at(TRAINER_STATE)
    is_whole = view.once("json", [path], lambda: saves.read_object(path) is not None)
    return None if is_whole else f"its {TRAINER_STATE} is torn"


def _may_be_model(save: Save) -> bool:
    """The Trainer itself writes its arguments and the optimizer's state just before its own."""
    files = save.folder.files
    return _INCOMPLETE not in files and not (_ARGUMENTS in files and save.has_optimizer_state)


_TRAINER = Framework(
    _lack,
    series.as_one_of_the_series,
    _may_be_model,
    damage=_damage,
    repair_rule="trainer-half",
    report_rule="trainer-incomplete",
)

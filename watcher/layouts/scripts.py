"""Numbered folders of any other job. Nothing marks their end, so each is held against the last.

A script's single files, such as ckpt.pt, are in `loose` and `overwrites`.
"""

import re
from contextlib import suppress

from runstow.store.errors import InputError
from runstow.store.repository import checkpoint_names
from runstow.store.tensors.formats.names import is_shard_name
from runstow.watcher.layouts import roles, saves, series
from runstow.watcher.layouts.findings import Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.saves import Framework, Save
from runstow.watcher.layouts.view import View

# All else that a folder may have before its weights are there.
_COMPANION = re.compile(
    r"""
    .*config.*\.json | .*\.index\.json | README\.md | modules\.json | .*\.py | latest
    | (?:tokenizer|vocab|merges|special_tokens|added_tokens|chat_template|spiece).*
    """,
    re.DOTALL | re.VERBOSE,
)


def claim(view: View, free: set[str]) -> set[str]:
    claimed = set()
    for family in series.families(view, free):
        if series.TRAINERS_NAME.fullmatch(family[0]):
            claimed.update(family)
        elif checkpoint_names.step_of_folder(family[0], view.folder.name, ()) is not None:
            with suppress(PermissionError, InputError):  # The walk reports these.
                if _are_checkpoints([view.folder.sub(name) for name in family]):
                    claimed.update(family)
    return claimed


def _are_checkpoints(folders: list[Folder]) -> bool:
    """Evaluations, censuses and whole runs are also kept in folders that are named by a step."""
    has_sign = False
    for folder in folders:
        names = list(folder.files)
        if roles.has_census_or_dataset(names) or any(name.endswith(".jsonl") for name in names):
            return False
        for inner in map(folder.sub, folder.dirs):
            has_shards = any(map(is_shard_name, inner.files))
            if inner.dirs or (inner.files and not has_shards):
                return False
            has_sign = has_sign or has_shards
        has_sign = has_sign or any(map(roles.is_part_of_a_save, names))
    is_only_begun = len(folders) == 1 and not any(saves.names_in(folders[0]))
    return has_sign or is_only_begun


def look(view: View, names: set[str]) -> list[Unit]:
    with suppress(PermissionError, InputError):  # Each folder's own check reports these.
        names = names - _in_unknown_formats(view, names)
    return series.look(view, names, _SCRIPT)


def _in_unknown_formats(view: View, names: set[str]) -> set[str]:
    """Snapshots judge the folders of a job whose weights are in no format that is known."""
    folders = {name: view.folder.sub(name) for name in names}
    unknown = {name for name, folder in folders.items() if not saves.has_weights(folder)}
    files = [file for name in unknown for file in saves.names_in(folders[name])]
    if all(map(_may_precede_weights, files)):
        # Only a death makes a lone empty folder a checkpoint, unless its name is the Trainer's.
        is_lone = len(names) == 1 and not any(map(series.TRAINERS_NAME.fullmatch, names))
        has_died = any(view.has_job_died_in(folders[name].path) for name in unknown)
        return unknown if is_lone and not has_died else set()
    return unknown


def _may_precede_weights(name: str) -> bool:
    if roles.is_hidden(name) or roles.is_resume_state(name):
        return True
    return _COMPANION.fullmatch(name) is not None


def _lack(view: View, folder: Folder, whole: Save | None) -> str | None:
    if saves.is_another_nodes(folder) and not (whole and whole.has_weights):
        return saves.lacking_rank(view, folder, whole)
    if not saves.has_weights(folder):
        return "it has no weights"
    return saves.lacking_metadata(folder) or (saves.lacking_state(folder, whole) if whole else None)


def _may_be_model(save: Save) -> bool:
    return not saves.lacking_metadata(save.folder)


_SCRIPT = Framework(_lack, series.as_model, _may_be_model, has_last_file=False)

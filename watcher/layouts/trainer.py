"""Hugging Face Trainer: checkpoint-N folders, of which a resume takes the highest unchecked."""

import json
import os
import re
from typing import Any

from runstow.store.formats.names import is_tensor_name
from runstow.store.source import read_small
from runstow.store.text import shell_word
from runstow.watcher.findings import Artifact, Finding, SetAside, Unit
from runstow.watcher.folders import Folder
from runstow.watcher.layouts import loose
from runstow.watcher.site import Site

_CHECKPOINT = re.compile(r"checkpoint-([0-9]{1,18})")
_STATE = "trainer_state.json"
_NO_WEIGHTS = ("optimizer", "scheduler", "rng_state", "scaler", "training_args", "random_states")
# Other ranks' files can land after trainer_state.json.
_SETTLE_SECONDS = 10


def claim(site: Site, free: set[str]) -> set[str]:
    return set(filter(_CHECKPOINT.fullmatch, free & site.folder.dirs))


def look(site: Site, names: set[str]) -> list[Unit]:
    unit, ref = Unit([site.path]), loose.series_ref(site)
    steps = {name: int(name.partition("-")[2]) for name in names}
    folders = [site.folder.sub(name) for name in sorted(names, key=lambda name: steps[name])]
    problems = {folder.name: _problem(site, folder) for folder in folders}
    resumable = [steps[f.name] for f in folders if not problems[f.name] and _STATE in f.files]
    for folder in reversed(folders):
        step, problem = steps[folder.name], problems[folder.name]
        if not problem:
            settle = _SETTLE_SECONDS if folder is folders[-1] else 0
            unit.artifacts.append(
                Artifact(ref, folder.path, site.plan(folder), step, settle_seconds=settle)
            )
        elif restores := [r for path in _damaged(site, folder) if (r := site.restore(path))]:
            summary = f"restore its damaged files from the store ({problem})"
            unit.findings.append(
                Finding("restore", folder.path, summary, [*restores], blocks_resume=True)
            )
        elif resumable and step > max(resumable) and not _is_accelerate(folder):
            summary = f"set it aside, as it is half-written ({problem})"
            actions = [SetAside(folder.path)]
            unit.findings.append(
                Finding("trainer-half", folder.path, summary, [*actions], blocks_resume=True)
            )
        else:
            is_taken = folder is folders[-1] and not _is_accelerate(folder)
            move = (
                f"mv {shell_word(folder.path)} {shell_word(site.folder.at('torn-' + folder.name))}"
            )
            finding = Finding(
                "trainer-incomplete", folder.path, f"is not whole: {problem}", transient=True
            )
            finding.command = site.get_command(folder.path, ref) or (move if is_taken else "")
            finding.blocks_resume = is_taken
            unit.findings.append(finding)
    return [unit]


def _is_accelerate(folder: Folder) -> bool:
    """accelerate has the same folder names, and ends with these files and no trainer state."""
    return _STATE not in folder.files and any(n.startswith("random_states_") for n in folder.files)


def _damaged(site: Site, folder: Folder) -> dict[str, str]:
    paths = sorted(path for path, _ in folder.walk() if is_tensor_name(os.path.basename(path)))
    return {path: problem for path in paths if (problem := site.damage(path))}


def _json(path: str) -> Any:
    try:
        return json.loads(read_small(path, 512 << 20))
    except (ValueError, RecursionError):
        return None


def _problem(site: Site, folder: Folder) -> str | None:
    state = folder.at(_STATE)
    if _STATE not in folder.files and not _is_accelerate(folder):
        return f"it has no {_STATE}"
    if _STATE in folder.files and not site.once(
        "json", [state], lambda: isinstance(_json(state), dict)
    ):
        return f"its {_STATE} is torn"
    for name in (name for name in folder.files if name.endswith(".index.json")):
        index = _json(folder.at(name))
        shards = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(shards, dict):
            return f"its {name} is torn"
        if absent := sorted(
            {str(s) for s in shards.values()} - folder.files.keys() - folder.others.keys()
        ):
            return f"it lacks {absent[0]}"
    for path, problem in _damaged(site, folder).items():
        return f"{os.path.relpath(path, folder.path)}: {problem}"
    names = [name for inner in folder.descend() for name in (*inner.files, *inner.others)]
    weights = (n for n in names if is_tensor_name(n) or n.endswith((".bin", ".distcp")))
    return (
        None if any(not name.startswith(_NO_WEIGHTS) for name in weights) else "it has no weights"
    )

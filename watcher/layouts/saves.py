"""A checkpoint folder as it was checked, and what the shared rules ask of its framework."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import read_small
from runstow.store.tensors.formats import distcp
from runstow.store.tensors.formats.names import is_shard_metadata_name, is_shard_name
from runstow.watcher.layouts import roles
from runstow.watcher.layouts.findings import Action, Artifact
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

_MAX_JSON_BYTES = 512 << 20
_DIGITS = re.compile(r"[0-9]+")
_SHARD_OF_RANK = re.compile(r"__(?P<rank>[0-9]+)_[0-9]+\.distcp")
INDEX_SUFFIXES = (".safetensors.index.json", ".bin.index.json")


@dataclass
class Save:
    """One numbered checkpoint folder."""

    folder: Folder
    step: int
    lack: str | None  # which file is missing that its framework writes at the end
    damage: str | None  # what is wrong with the files that it has
    has_weights: bool
    has_optimizer_state: bool

    @property
    def problem(self) -> str | None:
        """Why it is not whole."""
        return self.damage or self.lack


def _no_actions(view: View, save: Save, whole: Save | None) -> list[Action]:
    return []


def _no_damage(view: View, folder: Folder) -> str | None:
    return None


class Framework(NamedTuple):
    """How one framework's numbered folders differ from another's."""

    # What a folder lacks, given the nearest whole one below it.
    lack: Callable[[View, Folder, Save | None], str | None]
    # How a whole folder is stored.
    artifacts: Callable[[View, Save], list[Artifact]]
    # Whether a folder that lacks something is stored all the same, if no folder is whole.
    may_be_model: Callable[[Save], bool]
    # What is wrong with those of its files that no format check covers.
    damage: Callable[[View, Folder], str | None] = _no_damage
    # What else must change when a folder is set aside, given the newest whole one.
    on_set_aside: Callable[[View, Save, Save | None], list[Action]] = _no_actions
    # Whether a folder shows by itself that its save has ended.
    has_last_file: bool = True
    repair_rule: str = "half-written"
    report_rule: str = "incomplete"


def names_in(folder: Folder) -> Iterator[str]:
    """The names of the files and symlinks in a folder and below it, without temps."""
    for inner in folder.descend():
        yield from (name for name in (*inner.files, *inner.others) if not roles.is_temp(name))


def has_weights(folder: Folder) -> bool:
    return any(map(roles.is_weights, names_in(folder)))


def has_optimizer_state(folder: Folder) -> bool:
    folder_names = (inner.name for inner in folder.descend())
    return any(map(roles.is_optimizer_state, [*names_in(folder), *folder_names]))


def is_another_nodes(folder: Folder) -> bool:
    """Whether it has only what a node without rank 0 writes, where nodes share no disk."""
    names = list(names_in(folder))
    has_rank_0 = any(name.endswith(("_0.pth", "_0.pkl")) for name in names)
    return bool(names) and not has_rank_0 and all(map(roles.is_per_rank, names))


def lacking_rank(view: View, folder: Folder, whole: Save | None) -> str | None:
    """Other ranks' files land last. But a job may resume with fewer ranks, so it takes a death."""
    if whole is None:
        return None
    absent = set(filter(roles.is_per_rank, whole.folder.files)) - folder.files.keys()
    if absent and view.has_job_died_in(folder.path):
        return f"it lacks {min(absent)}"
    return None


def lacking_state(folder: Folder, whole: Save) -> str | None:
    """Which of the last whole folder's state is not in this one. Results may well come later."""
    absent = _state_in(whole.folder) - _state_in(folder)
    return f"it lacks {min(absent)}" if absent else None


def _state_in(folder: Folder) -> set[str]:
    """Their names may have the step, or a rank."""
    names = [*folder.files, *folder.others, *(name for name in folder.dirs if folder.peek(name))]
    return {_DIGITS.sub("N", name) for name in names if roles.is_resume_state(name)}


def damaged_files(view: View, folder: Folder) -> dict[str, str]:
    """What is wrong with each damaged file in a folder or below it, by path."""
    damage = {}
    for path in sorted(path for path, _ in folder.walk()):
        if roles.is_temp(os.path.basename(path)) or not view.holds_state(path):
            continue
        problem = view.damage(path)
        if problem:
            damage[path] = problem
    return damage


def damage_in(view: View, folder: Folder) -> str | None:
    """The first thing that is wrong with a folder's files, or with the shards that they name."""
    damage = damaged_files(view, folder)
    if damage:
        first = min(damage)
        return f"{os.path.relpath(first, folder.path)}: {damage[first]}"
    for inner in folder.descend():
        problem = export_problem(view, inner) or short_shard(view, inner)
        if problem:
            return problem
    return None


def export_problem(view: View, folder: Folder) -> str | None:
    """Why the index of a sharded model, or the shards that it names, are not all there."""
    present = folder.files.keys() | folder.others.keys()
    for name in sorted(folder.files):
        if not name.endswith(INDEX_SUFFIXES):
            continue
        shards = shards_in_index(view, folder.at(name))
        if shards is None:
            return f"its {name} is torn"
        # A download often takes the index of a second format, and none of its shards.
        suffix = os.path.splitext(name.removesuffix(".index.json"))[1]
        has_other_format = any(roles.is_weights(n) and not n.endswith(suffix) for n in present)
        if has_other_format and present.isdisjoint(shards):
            continue
        absent = set(shards) - present
        if absent:
            return f"it lacks {min(absent)}"
    return None


def shards_in_index(view: View, path: str) -> list[str] | None:
    """None if the index is torn."""

    def read() -> list[str] | None:
        weight_map = (read_object(path) or {}).get("weight_map")
        if not isinstance(weight_map, dict):
            return None
        return sorted({str(shard) for shard in weight_map.values()})

    return view.once("index", [path], read)


def lacking_metadata(folder: Folder) -> str | None:
    """What the shards of torch.distributed.checkpoint in a folder, or below it, are without."""
    for inner in folder.descend():
        if ".metadata" in inner.files:
            continue
        for name in sorted(filter(is_shard_name, inner.files)):
            match = _SHARD_OF_RANK.fullmatch(name)
            if not match or f"__{match['rank']}.metadata" not in inner.files:
                return f"it has no {os.path.relpath(inner.at('.metadata'), folder.path)}"
    return None


def short_shard(view: View, folder: Folder) -> str | None:
    """A shard that is missing, or shorter than the metadata beside it says."""
    if not any(map(is_shard_name, folder.files)):
        return None
    for name in sorted(filter(is_shard_metadata_name, folder.files)):
        for shard, size_bytes in sorted(_shard_lengths(view, folder.at(name)).items()):
            if shard in folder.others:
                continue
            if shard not in folder.files:
                return f"it lacks {shard}"
            if folder.files[shard].st_size < size_bytes:
                return f"{shard} is shorter than its {name} says"
    return None


def _shard_lengths(view: View, path: str) -> dict[str, int]:
    def read() -> dict[str, int]:
        try:
            return distcp.shard_lengths(path)
        except (FormatError, UnsupportedError):  # The format check reports the first.
            return {}

    return view.once("shard lengths", [path], read)


def read_object(path: str) -> dict[str, Any] | None:
    """The JSON object in a file, or None if it is torn or has anything else."""
    try:
        value = json.loads(read_small(path, _MAX_JSON_BYTES))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None

"""`save_pretrained`: a config, the shards of the weights, and then their index."""

import re

from runstow.watcher.layouts import loose, saves
from runstow.watcher.layouts.findings import Finding, Unit
from runstow.watcher.layouts.view import View

_SHARD = re.compile(
    r"(?P<stem>(?:diffusion_)?(?:pytorch_)?model)-[0-9]{5}-of-[0-9]{5}(?P<suffix>\.safetensors|\.bin)"
)


def claim(view: View, free: set[str]) -> set[str]:
    files = free - view.folder.dirs
    if "config.json" not in view.folder.files and not any(map(_is_index, files)):
        return set()
    return {name for name in files if _is_index(name) or _SHARD.fullmatch(name)}


def _is_index(name: str) -> bool:
    return name.endswith(saves.INDEX_SUFFIXES)


def look(view: View, names: set[str]) -> list[Unit]:
    """An export is stored file by file, but only once it is whole."""
    problem = _lacking_index(view, names) or saves.export_problem(view, view.folder)
    if problem:
        paths = [view.folder.at(name) for name in sorted(names, key=_is_index, reverse=True)]
        summary = f"is of an export that is not whole: {problem}"
        return [Unit(paths, [Finding("incomplete", paths[0], summary, transient=True)])]
    units = loose.units(view, view.folder, names)
    findings = [finding for unit in units for finding in unit.findings]
    return [Unit([view.folder.at(name) for name in names], findings)] if findings else units


def _lacking_index(view: View, names: set[str]) -> str | None:
    for match in filter(None, map(_SHARD.fullmatch, sorted(names))):
        index = f"{match['stem']}{match['suffix']}.index.json"
        if index not in view.folder.files and index not in view.folder.others:
            return f"it has no {index}"
    return None

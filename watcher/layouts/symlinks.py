"""Symlinks where another layout would have looked. None is followed, so each is named."""

import os
import re

from runstow.watcher.layouts import logs
from runstow.watcher.layouts.findings import Finding, Unit
from runstow.watcher.layouts.view import View

_CHECKPOINTS = re.compile(r"checkpoints|checkpoint-[0-9]+")


def claim(view: View, free: set[str]) -> set[str]:
    """It claims last, so the view has the folders that the other layouts took."""
    names = set()
    for folder in view.folders:
        for name in folder.others:
            path = folder.at(name)
            is_expected = _CHECKPOINTS.fullmatch(name) or logs.is_log(view, path)
            if is_expected and os.path.islink(path):
                names.add(os.path.relpath(path, view.path))
    return names


def look(view: View, names: set[str]) -> list[Unit]:
    summary = "is a symlink, so it is not checked or stored"
    notes = [Finding("", view.folder.at(name), summary, is_note=True) for name in sorted(names)]
    return [Unit([], notes)]

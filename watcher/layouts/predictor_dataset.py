"""A predictor dataset as it was read: its manifests, and the condition of each file."""

import enum
import functools
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from runstow.store.producers import datasets
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.layouts.predictor_manifests import Manifests
from runstow.watcher.layouts.view import RULES_VERSION, View

_SOUND_FILES = "sound"


class Condition(enum.Enum):
    """What a file of a dataset was found to be. The values are part of rule names."""

    SOUND = "sound"
    DAMAGED = "damaged"  # It fails its format check.
    HOLES = "holes"
    LINKED = "linked"  # It is reached through a symlink, or is not a regular file.
    UNREADABLE = "unreadable"


class FileCheck(NamedTuple):
    """The result of checking one file."""

    condition: Condition
    damage: str = ""  # what the format check holds against a damaged file

    @property
    def can_be_stored(self) -> bool:
        """A file with holes can, because its zeros may be meant."""
        return self.condition in (Condition.SOUND, Condition.HOLES)


_SOUND = FileCheck(Condition.SOUND)


class Dataset:
    """All that one look reads of a dataset. Files are given by their full paths.

    `named` has the files that rows name, but for the missing ones, which `rows` counts. `checks`
    has those files, and also the tensor files that no row names.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        self.rows = Manifests(view)
        self.manifests = self.rows.by_path
        self.named: set[str] = set()
        for manifest in self.manifests.values():
            self.named |= manifest.files

        self.temps: set[str] = set()
        unnamed_tensors = []
        for path in view.files.keys() - self.named:
            name = os.path.basename(path)
            if datasets.TEMP.fullmatch(name):
                self.temps.add(path)
            if is_tensor_name(name):
                unnamed_tensors.append(path)
        self.checks = self._check_all([*self.named, *unnamed_tensors])
        self.unsound = {path for path, check in self.checks.items() if check is not _SOUND}

    @functools.cached_property
    def hashes_of_damaged(self) -> dict[str, str]:
        """What the rows record of the damaged files."""
        return self.rows.recorded_hashes(self.having(Condition.DAMAGED, self.named))

    def having(self, condition: Condition, paths: set[str]) -> set[str]:
        """Those of `paths` that are in this condition, which is not SOUND."""
        return {path for path in self.unsound & paths if self.checks[path].condition is condition}

    def _check_all(self, paths: Iterable[str]) -> dict[str, FileCheck]:
        """Check the files that no earlier look has found sound in their present version."""
        memo = self.view.memo.part(_SOUND_FILES)
        known_sound = set(memo.recall(_SOUND_FILES, str(RULES_VERSION)) or ())
        sound = []
        checks = {}
        for path in sorted(paths):
            version = self._version_of(path)
            if version in known_sound:
                checks[path] = _SOUND
                sound.append(version)
                continue
            checks[path] = self._check(path)
            if version and checks[path] is _SOUND:
                self.view.forget_checks(path)
                sound.append(version)
        memo.remember(_SOUND_FILES, str(RULES_VERSION), sound)
        return checks

    def _version_of(self, path: str) -> str | None:
        """A text that stands for this version of a file, if the file was listed."""
        status = self.view.files.get(path)
        if status is None:
            return None
        name = path.rpartition("/")[2]
        return f"{name} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def _check(self, path: str) -> FileCheck:
        if path not in self.view.files and not _is_plain_file(path):
            return FileCheck(Condition.LINKED)
        try:
            has_holes = self.view.has_holes(path)
            damage = self.view.damage(path) if is_tensor_name(os.path.basename(path)) else None
        except PermissionError:
            return FileCheck(Condition.UNREADABLE)
        if damage:
            return FileCheck(Condition.DAMAGED, damage)
        return FileCheck(Condition.HOLES) if has_holes else _SOUND


def _is_plain_file(path: str) -> bool:
    return os.path.realpath(path) == path and stat.S_ISREG(os.lstat(path).st_mode)

"""A predictor dataset as it was read: its manifests' rows, and the condition of each file."""

import enum
import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runstow.store.producers import datasets, rows
from runstow.store.producers.datasets import SHARDS, ConflictFinder, Place
from runstow.store.producers.rows import HASHES, Row
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.layouts import log_repairs
from runstow.watcher.layouts.findings import Finding
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.log_repairs import Log
from runstow.watcher.layouts.view import View

_MAX_CONFLICTS_PER_SHARD = 5


class Condition(enum.Enum):
    """What a file of a dataset was found to be. The values are part of rule names."""

    SOUND = "sound"
    DAMAGED = "damaged"  # It fails its format check.
    HOLES = "holes"
    MISSING = "missing"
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


class OutsidePath(NamedTuple):
    """A path that a row names, and that leads out of the dataset."""

    place: Place
    named: str


@dataclass
class Manifest:
    """One of the twins, or a worker's shard."""

    path: str
    is_shard: bool
    log: Log = field(init=False)
    identities: list[bytes] = field(default_factory=list)  # of all its records, in order
    files: set[str] = field(default_factory=set)  # that its rows name
    has_twin_rows: bool = False
    conflict_count: int = 0


def manifest_paths(folder: Folder) -> list[str]:
    return datasets.manifest_paths(folder.path, at_top=folder.files, in_shards=folder.peek(SHARDS))


class Dataset:
    """All that one look reads of a dataset. Files are given by their full paths.

    `named` has the files that rows name, and `hashes` what the rows record of them. `checks` has
    those files, and also the tensor files that no row names.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        self.hashes: dict[str, str] = {}
        self.outside: list[OutsidePath] = []
        self._conflict_finder = ConflictFinder()
        self._conflicts: list[Finding] = []
        self.manifests = {path: self._read(path) for path in manifest_paths(view.folder)}

        self.named: set[str] = set()
        for manifest in self.manifests.values():
            self.named |= manifest.files
        temps = {path for path in view.files if datasets.TEMP.fullmatch(os.path.basename(path))}
        self.temps = temps - self.named
        tensors = {path for path in view.files if is_tensor_name(os.path.basename(path))}
        self.checks = {path: self._check(path) for path in sorted(tensors | self.named)}

    @property
    def conflicts_between_shards(self) -> list[Finding]:
        return [finding for finding in self._conflicts if not finding.blocks_resume]

    def having(self, condition: Condition, paths: Iterable[str]) -> set[str]:
        """Those of `paths` that are in this condition."""
        return {path for path in paths if self.checks[path].condition is condition}

    def _read(self, path: str) -> Manifest:
        manifest = Manifest(path, is_shard=os.path.dirname(path) != self.view.path)
        manifest.log = log_repairs.read(self.view, path, functools.partial(self._visit, manifest))
        for finding in self._conflicts:
            if finding.path == path and finding.blocks_resume:
                manifest.log.reports.append(finding)
        return manifest

    def _visit(self, manifest: Manifest, record: Any, line: int) -> bool:
        """Take in one record. Returns whether its writer splits lines as `str.splitlines` does."""
        identity = rows.identity(record)
        manifest.identities.append(identity)
        if not rows.is_row(record):
            return False
        self._add_files(manifest, record, line)
        if not rows.is_sharded(record):
            manifest.has_twin_rows = True
            return False
        if not manifest.is_shard:
            return False
        first = self._conflict_finder.add(record, identity, manifest.path, line)
        if first:
            self._add_conflict(manifest, line, first)
        return True

    def _add_files(self, manifest: Manifest, row: Row, line: int) -> None:
        hashes = row.get(HASHES)
        for named, path in datasets.named_files(self.view.path, row):
            if path is None:
                self.outside.append(OutsidePath(Place(manifest.path, line), named))
                continue
            manifest.files.add(path)
            if isinstance(hashes, dict):
                self.hashes[path] = str(hashes.get(named))

    def _add_conflict(self, shard: Manifest, line: int, first: Place) -> None:
        shard.conflict_count += 1
        if shard.conflict_count > _MAX_CONFLICTS_PER_SHARD:
            return
        other = f"line {first.line} of {first.file_name}"
        summary = f"line {line} has the same case and chunk as {other}, but differs"
        # Its writer raises at a conflict within the shard, but runs on beside one between shards.
        is_within_shard = first.path == shard.path
        finding = Finding("conflict", shard.path, summary, blocks_resume=is_within_shard)
        self._conflicts.append(finding)

    def _check(self, path: str) -> FileCheck:
        if path not in self.view.files:
            if not os.path.lexists(path):
                return FileCheck(Condition.MISSING)
            if os.path.realpath(path) != path or not os.path.isfile(path):
                return FileCheck(Condition.LINKED)
        try:
            has_holes = self.view.has_holes(path)
            damage = self.view.damage(path) if is_tensor_name(os.path.basename(path)) else None
        except PermissionError:
            return FileCheck(Condition.UNREADABLE)
        if damage:
            return FileCheck(Condition.DAMAGED, damage)
        return FileCheck(Condition.HOLES if has_holes else Condition.SOUND)

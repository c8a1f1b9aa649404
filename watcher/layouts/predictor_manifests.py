"""Reading a predictor dataset's manifests, without holding their rows.

What is kept grows with the files that exist. Beyond that, a row of a shard and a missing file each
take one hash of 8 bytes.
"""

import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from runstow.store.errors import FormatError
from runstow.store.producers import datasets, jsonl, rows
from runstow.store.producers.datasets import MANIFEST, SHARDS, TWIN, ConflictFinder, Place
from runstow.store.producers.rows import HASHES
from runstow.store.system.source import open_file
from runstow.watcher.layouts import log_repairs
from runstow.watcher.layouts.findings import Finding
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.log_repairs import Log
from runstow.watcher.layouts.view import View

_MAX_CONFLICTS_PER_SHARD = 5
_MAX_OUTSIDE = 5


class OutsidePath(NamedTuple):
    """A path that a row names, and that leads out of the dataset."""

    place: Place
    named: str


class _Hashes:
    """Many values, of which only the hashes are kept."""

    def __init__(self) -> None:
        self._hashes = array("q")

    def add(self, values: list[Any]) -> None:
        self._hashes.fromlist(list(map(hash, values)))

    def count_distinct(self) -> int:
        return len(self._hashes) - int(np.count_nonzero(self._sort_and_mark_repeats()))

    def repeated(self) -> set[int]:
        """The hashes that were added more than once."""
        is_repeat = self._sort_and_mark_repeats()
        return set(np.unique(np.asarray(self._hashes)[1:][is_repeat]).tolist())

    def _sort_and_mark_repeats(self) -> np.ndarray:
        """For each hash but the first, whether it equals the one before it."""
        hashes = np.asarray(self._hashes)
        hashes.sort()
        is_repeat: np.ndarray = hashes[1:] == hashes[:-1]
        return is_repeat


@dataclass
class Manifest:
    """One of the twins, or a worker's shard."""

    log: Log
    is_shard: bool
    record_count: int = 0
    digest: bytes = b""  # of its bytes
    files: set[str] = field(default_factory=set)  # that its rows name, and that exist
    folders_of_missing: set[str] = field(default_factory=set)  # where those folders exist
    has_twin_rows: bool = False

    @property
    def path(self) -> str:
        return self.log.path

    def stretches(self) -> Iterator[jsonl.Stretch]:
        """Its lines, read anew as far as they were listed."""
        return jsonl.scan(self.path, end=self.log.size_bytes)

    def records(self) -> Iterator[tuple[Any, bytes]]:
        """Each of its records, with a text that spells it."""
        for stretch in self.stretches():
            if isinstance(stretch, jsonl.GoodLines):
                yield from zip(stretch.values, stretch.texts, strict=True)
            else:
                yield from stretch.records()


def manifest_paths(folder: Folder) -> list[str]:
    return datasets.manifest_paths(folder.path, at_top=folder.files, in_shards=folder.peek(SHARDS))


class Manifests:
    """All manifests of a dataset, and what their rows say. Files are given by their full paths."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.outside: list[OutsidePath] = []  # the first few
        self.first_missing: str | None = None  # in the order of their names
        self.conflicts_between_shards: list[Finding] = []
        self._missing = _Hashes()
        self._keys = _Hashes()
        self._listed = _by_spelling(view)
        self.by_path: dict[str, Manifest] = {}
        for path in manifest_paths(view.folder):
            self.by_path[path] = self._as_copy_of_main(path) or self._read(path)
        self._find_conflicts()

    @property
    def missing_count(self) -> int:
        return self._missing.count_distinct()

    def recorded_hashes(self, paths: set[str]) -> dict[str, str]:
        """What the rows record of these files. This reads the manifests again."""
        hashes = {}
        for manifest in self.by_path.values():
            if manifest.files.isdisjoint(paths):
                continue
            for record, _ in manifest.records():
                if not (rows.is_row(record) and isinstance(record.get(HASHES), dict)):
                    continue
                for named, path in datasets.named_files(self._view.path, record):
                    if path in paths:
                        hashes[path] = str(record[HASHES].get(named))
        return hashes

    def _as_copy_of_main(self, path: str) -> Manifest | None:
        """A twin with the very bytes of a faultless manifest need not be parsed."""
        main = self.by_path.get(self._view.folder.at(MANIFEST))
        if main is None or path != self._view.folder.at(TWIN):
            return None
        log = Log.unread(path, self._view.files[path])
        is_faultless = not (main.log.tail or main.log.findings() or self.outside)
        if not is_faultless or log.size_bytes != main.log.size_bytes:
            return None
        if _digest_of_start(path, log.size_bytes) != main.digest:
            return None
        log.whole_bytes = main.log.whole_bytes
        return replace(main, log=log)

    def _read(self, path: str) -> Manifest:
        log = Log.unread(path, self._view.files[path])
        manifest = Manifest(log, is_shard=os.path.dirname(path) != self._view.path)
        hasher = blake3()
        for stretch in manifest.stretches():
            hasher.update(stretch.raw)
            _add_lines(manifest, stretch)
            self._add_rows(manifest, stretch)
        manifest.digest = hasher.digest()
        return manifest

    def _add_rows(self, manifest: Manifest, stretch: jsonl.Stretch) -> None:
        manifest.record_count += len(stretch.values)
        twin_rows, sharded_rows = rows.by_kind(stretch.values)
        if twin_rows:
            manifest.has_twin_rows = True
        if manifest.is_shard:
            self._keys.add(rows.keys_of_sharded(sharded_rows))

        names = rows.files_of_all(twin_rows + sharded_rows)
        unlisted = names.difference(self._listed)
        manifest.files.update(map(self._listed.__getitem__, names - unlisted))
        if unlisted:
            self._add_unlisted(manifest, stretch, unlisted)

    def _add_unlisted(self, manifest: Manifest, stretch: jsonl.Stretch, names: set[str]) -> None:
        """These are spelled in another way, or missing, or outside, or behind a symlink."""
        by_folder: dict[str, list[str]] = {}
        has_outside = False
        for path in rows.locate_all(self._view.path, names):
            if path is None:
                has_outside = True
            else:
                by_folder.setdefault(path.rpartition("/")[0], []).append(path)
        if has_outside:
            self._add_outside(manifest, stretch)

        missing = []
        for folder, paths in by_folder.items():
            if not os.path.lexists(folder):
                missing += paths
                continue
            for path in paths:
                if path in self._view.files or os.path.lexists(path):
                    manifest.files.add(path)
                else:
                    missing.append(path)
                    manifest.folders_of_missing.add(folder)
        if missing:
            self._missing.add(missing)
            self.first_missing = min(self.first_missing or missing[0], *missing)

    def _add_outside(self, manifest: Manifest, stretch: jsonl.Stretch) -> None:
        for number, record in _numbered_records(stretch):
            if len(self.outside) >= _MAX_OUTSIDE:
                break
            for named, path in datasets.named_files(self._view.path, record):
                if path is None:
                    self.outside.append(OutsidePath(Place(manifest.path, number), named))
        del self.outside[_MAX_OUTSIDE:]

    def _find_conflicts(self) -> None:
        """Read the shards again if a key may have several rows, and compare just those."""
        repeated = self._keys.repeated()
        if not repeated:
            return
        finder = ConflictFinder()
        for shard in self.by_path.values():
            if shard.is_shard:
                self._find_conflicts_in(shard, finder, repeated)

    def _find_conflicts_in(
        self, shard: Manifest, finder: ConflictFinder, repeated: set[int]
    ) -> None:
        conflict_count = 0
        for stretch in shard.stretches():
            for number, row in _numbered_records(stretch):
                if not rows.is_sharded(row) or hash(rows.key_of(row)) not in repeated:
                    continue
                first = finder.add(row, shard.path, number)
                if first is None:
                    continue
                conflict_count += 1
                if conflict_count <= _MAX_CONFLICTS_PER_SHARD:
                    self._add_conflict(shard, number, first)

    def _add_conflict(self, shard: Manifest, line: int, first: Place) -> None:
        other = f"line {first.line} of {first.file_name}"
        summary = f"line {line} has the same case and chunk as {other}, but differs"
        # Its writer raises at a conflict within the shard, but runs on beside one between shards.
        if first.path == shard.path:
            shard.log.conflicts.append(Finding("conflict", shard.path, summary, blocks_resume=True))
        else:
            self.conflicts_between_shards.append(Finding("conflict", shard.path, summary))


def _by_spelling(view: View) -> dict[str, str]:
    """The listed files, by the way in which a writer's rows spell them."""
    start = len(view.path) + 1
    return {path[start:]: path for path in view.files if path[start:].isprintable()}


def _digest_of_start(path: str, size_bytes: int) -> bytes | None:
    """None if the file is shorter by now."""
    hasher = blake3()
    try:
        with open_file(path) as source:
            for block in source.passing_blocks(size_bytes):
                hasher.update(block)
    except FormatError:
        return None
    return hasher.digest()


def _add_lines(manifest: Manifest, stretch: jsonl.Stretch) -> None:
    """A shard's writer splits lines as `str.splitlines` does, so separators must be escaped."""
    if not (manifest.is_shard and log_repairs.has_separators(stretch.raw)):
        manifest.log.add(stretch)
        return
    for line in stretch.lines():
        is_a_workers = any(map(rows.is_sharded, line.values))
        must_escape = is_a_workers and log_repairs.has_separators(line.raw)
        manifest.log.add(line, escape_separators=must_escape)


def _numbered_records(stretch: jsonl.Stretch) -> Iterator[tuple[int, Any]]:
    """Each record, with the number of its line."""
    if isinstance(stretch, jsonl.GoodLines):
        return enumerate(stretch.values, stretch.number)
    return ((stretch.number, record) for record in stretch.values)

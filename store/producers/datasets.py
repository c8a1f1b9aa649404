"""What a predictor dataset consists of, and when its rows conflict.

A dataset is its manifests and the files that their rows name. The manifests are either two twins
with the same rows, or a shard for each worker, from which `manifest.jsonl` may be merged.
"""

import os
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from runstow.store.producers import rows
from runstow.store.producers.rows import Key, Row

MANIFEST = "manifest.jsonl"
TWIN = "train_eval_manifest.jsonl"
SHARDS = "manifests"
CASES = "cases"
# The temps of the jobs' own writers, and those of the safetensors library.
TEMP = re.compile(r".+\.tmp\.[0-9]+|\.tmp[0-9A-Za-z]{6}", re.DOTALL)


def is_shard(path: str) -> bool:
    """Whether a file is named and placed like a worker's shard."""
    folder, name = os.path.split(path)
    return name.endswith(".jsonl") and os.path.basename(folder) == SHARDS


def shard_paths(folder: str, in_shards: Iterable[str]) -> list[str]:
    """The workers' shards in order, given the names in the dataset's folder of shards."""
    paths = [os.path.join(folder, SHARDS, name) for name in sorted(in_shards)]
    return [path for path in paths if is_shard(path)]


def manifest_paths(folder: str, *, at_top: Container[str], in_shards: Iterable[str]) -> list[str]:
    """The manifest, its twin and the shards, in that order, as far as they are listed.

    The caller lists the two folders, because a layout must go by its view and not by the disk.
    """
    twins = [os.path.join(folder, name) for name in (MANIFEST, TWIN) if name in at_top]
    return twins + shard_paths(folder, in_shards)


def named_files(folder: str, record: Any) -> Iterator[tuple[str, str | None]]:
    """Each file that a row names: as the row spells it, and its path.

    A file outside the dataset's folder is no part of the dataset, and has None for its path.
    """
    for named in rows.files_of(record):
        yield named, rows.locate(folder, named)


class Place(NamedTuple):
    """Where a row stands."""

    path: str
    line: int

    @property
    def file_name(self) -> str:
        return os.path.basename(self.path)


class ConflictFinder:
    """Finds keys that have two different rows in the shards. An equal row may be repeated."""

    def __init__(self) -> None:
        self._first: dict[Key, tuple[bytes, str, int]] = {}

    def add(self, row: Row, path: str, line: int) -> Place | None:
        """Take note of a row. If the first row of its key differs, return the place of that."""
        identity = rows.identity(row)
        first = self._first.setdefault(rows.key_of(row), (identity, path, line))
        first_identity, first_path, first_line = first
        if first_identity == identity:
            return None
        return Place(first_path, first_line)

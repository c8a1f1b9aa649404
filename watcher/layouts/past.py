"""What the store has of a run's earlier saves. Only the directory's own experiment counts."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

from runstow.store.errors import DamageError, NotFoundError
from runstow.store.repository import Listing, Move, Repository, Snapshot, checkpoint_names
from runstow.store.system import disk
from runstow.store.system.paths import is_within

_SNAPSHOTS_TO_READ = 8


class StoredFile(NamedTuple):
    """One version of a file."""

    hash: str
    size_bytes: int
    mtime_ns: int


class Death(NamedTuple):
    """The death of a job that was writing a file or a folder."""

    job_started: float  # in seconds since 1970
    is_sudden: bool  # it wrote there in its last moments, and did not hang or go on to other work


class Past:
    """The stored versions of the files in one run."""

    def __init__(
        self,
        repository: Repository,
        run_path: str,
        run_name: str,
        death_in: Callable[[str], Death | None],
    ) -> None:
        self._death_in = death_in
        self._repository = repository
        self._run_path = run_path
        self._run_name = run_name

    def of_file(self, path: str, refs: list[str]) -> list[StoredFile]:
        """The versions of a file in `refs` and in the last snapshot, newest first."""
        name = os.path.basename(path)
        in_snapshot = next(self.of_folder(os.path.dirname(path)), {}).get(name)
        entries = [entry for entry in self._entries(refs) if entry.record["source"] == path]
        if self._base and not in_snapshot:
            # The file was deleted after any earlier entry, so that one is not what it replaced.
            entries = [entry for entry in entries if entry.record["time"] > self._base.time]
        versions = [in_snapshot] if in_snapshot else []
        for entry in entries:
            if entry.hash and entry.kind != "tree":
                versions.append(StoredFile(entry.hash, entry.size or 0, entry.record["mtime_ns"]))
        return sorted(versions, key=lambda version: version.mtime_ns, reverse=True)

    def of_folder(self, path: str) -> Iterator[dict[str, StoredFile]]:
        """A folder's own files by name, in each of the last few snapshots, newest first."""
        folder = self._relative(path)
        for listing in self._listings():
            files = {}
            for inner, item in listing.items():
                parent, _, name = inner.rpartition("/")
                if parent == folder and item.node.kind == "file" and item.mtime_ns is not None:
                    files[name] = StoredFile(item.node.hash, item.node.size, item.mtime_ns)
            yield files

    def has_had_a_save(self, path: str, refs: list[str]) -> bool:
        """Whether `refs` have had the checkpoint `path`, or the run has had another beside it.

        A snapshot may have `path` as it was between two of its files, so that does not count.
        """
        own = self._relative(path)
        listing = next(self._listings(), {})
        files = [inner for inner, item in listing.items() if item.node.kind == "file"]
        for inner, checkpoint in checkpoint_names.checkpoints_among(files).items():
            is_beside = os.path.dirname(checkpoint.path) == os.path.dirname(own)
            is_log = checkpoint_names.is_setting_or_log(os.path.basename(inner))
            if is_beside and checkpoint.path != own and not is_log:
                return True
        # What is older than the snapshot, and not in it, was deleted to start anew.
        since = self._base.time if self._base and own not in listing else ""
        return any(entry.record["time"] > since for entry in self._entries(refs))

    def _relative(self, path: str) -> str:
        return path.removeprefix(self._run_path).lstrip("/")

    @functools.cached_property
    def _base(self) -> Snapshot | None:
        if not self._repository.exists():
            return None
        return self._repository.open().base_of(self._run_name, self._run_path)

    @functools.cached_property
    def _emptied_at(self) -> float:
        """When the dead job started, if all the run's files had been deleted by then. Else 0.

        A run of one file doesn't count, as a job may delete that before each save.
        """
        death = self._death_in(self._run_path)
        if death is None:
            return 0
        started = death.job_started
        earlier = (each for when, each in self._stored() if when.timestamp() < started)
        files = [path for path, item in next(earlier, {}).items() if item.node.kind == "file"]
        present = filter(os.path.lexists, (f"{self._run_path}/{path}" for path in files))
        is_emptied = len(files) > 1 and all(disk.birth_ns(path) / 1e9 > started for path in present)
        return started if is_emptied else 0

    def _listings(self) -> Iterator[Listing]:
        since_ns = self._emptied_at * 1e9
        for _, listing in self._stored():
            yield {path: item for path, item in listing.items() if (item.mtime_ns or 0) >= since_ns}

    def _stored(self) -> Iterator[tuple[datetime, Listing]]:
        base = self._base
        if base is None:
            return
        history = self._repository.snapshots(self._run_name)
        since_base = itertools.dropwhile(lambda each: each.move != base.move, history)
        own = (each for each in since_base if each.experiment == base.experiment)
        for snapshot in itertools.islice(own, _SNAPSHOTS_TO_READ):
            try:
                yield snapshot.move.time, self._repository.listing(snapshot)
            except (NotFoundError, DamageError):
                continue

    def _entries(self, refs: list[str]) -> Iterator[Move]:
        """What this node stored from this very directory, and not from one that had its path."""
        if not self._repository.exists():
            return
        born = max(disk.birth_ns(self._run_path) / 1e9, self._emptied_at)
        for name in refs:
            ref = self._repository.open().ref(name)
            for entry in ref.moves():
                source = entry.record.get("source")
                if entry.op != "agent" or entry.store != ref.root.id or Snapshot.of(entry):
                    continue
                if entry.time.timestamp() < born:
                    break
                is_dated = isinstance(entry.record.get("mtime_ns"), int)
                if is_dated and is_within(str(source), self._run_path):
                    yield entry

"""Artifacts that may have to be stored, and the order in which a series of them enters its ref."""

import os
from collections.abc import Iterator

from runstow.store.repository import Member, Move, Plan
from runstow.store.system.versions import digest_of_versions
from runstow.watcher.layouts.findings import Artifact

# Checkpoints whose mtimes are this close may just have been copied: their steps give the order.
_TOGETHER_NS = 60 * 10**9


def files_of(path: str, plan: Member | Plan) -> Iterator[tuple[str, os.stat_result]]:
    """Each file of an artifact, by its path."""
    if isinstance(plan, Member):
        yield path, plan.status
    else:
        for name, inner in plan.items():
            yield from files_of(f"{path}/{name}", inner)


class Candidate:
    """An artifact, with what its files add up to."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.path = artifact.path
        self.step = artifact.step or 0
        self.is_in_series = artifact.step is not None
        self.files = dict(files_of(artifact.path, artifact.plan))
        self.mtime_ns = max((status.st_mtime_ns for status in self.files.values()), default=0)
        self.size_bytes = sum(status.st_size for status in self.files.values())
        self.version = digest_of_versions(self.files.items())

    @property
    def save_bytes(self) -> int:
        """How much disk its job needs for one such save."""
        # A sparse file has taken only its blocks.
        on_disk = [min(status.st_size, 512 * status.st_blocks) for status in self.files.values()]
        return max(on_disk, default=0) if self.artifact.grows else sum(on_disk)

    def is_past(self, entries: list[Move]) -> bool:
        """Whether a checkpoint is in its series already, or has missed its place there."""
        if any(map(self._is_in, entries)):
            return True
        own = [entry for entry in entries if not self.other_source_of(entry)]
        if not own:
            return False
        last_step = own[0].record["meta"].get("step")
        newest_ns: int = max(entry.record.get("mtime_ns", 0) for entry in own)
        return isinstance(last_step, int) and self.mtime_ns <= newest_ns and self.step < last_step

    def _is_in(self, entry: Move) -> bool:
        recorded = (entry.record.get("source"), entry.record.get("mtime_ns"), entry.size)
        return recorded == (self.path, self.mtime_ns, self.size_bytes)

    def other_source_of(self, entry: Move) -> str | None:
        """The other directory that an entry came from, as when two runs are both called `out`."""
        folder: str = os.path.dirname(entry.record.get("source", ""))
        if folder != os.path.dirname(self.path) and os.path.isdir(folder):
            return folder
        return None


def in_order_of_completion(candidates: list[Candidate]) -> list[Candidate]:
    clusters: list[list[Candidate]] = []
    for candidate in sorted(candidates, key=lambda each: each.mtime_ns):
        if not clusters or candidate.mtime_ns - clusters[-1][-1].mtime_ns > _TOGETHER_NS:
            clusters.append([])
        clusters[-1].append(candidate)
    ordered = []
    for cluster in clusters:
        ordered += sorted(cluster, key=lambda each: (each.step, each.artifact.is_repeat))
    return ordered

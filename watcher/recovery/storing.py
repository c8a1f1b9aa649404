"""Storing a directory's finished artifacts: once each, in order, and within the disk's margin."""

import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from runstow.store.errors import FormatError, NoSpaceError, describe
from runstow.store.repository import (
    ChangedError,
    Member,
    Move,
    NewEntry,
    NewFile,
    Node,
    Ref,
    Snapshot,
    entry_fields,
    metrics,
)
from runstow.store.system.text import shell_word, show_size
from runstow.watcher.layouts.findings import Artifact
from runstow.watcher.recovery import kept_folders, margin
from runstow.watcher.recovery.candidates import Candidate, in_order_of_completion
from runstow.watcher.recovery.directory import RunDirectory
from runstow.watcher.recovery.outcomes import ARTIFACT, CONTEXT, NOT_STORED, Outcome
from runstow.watcher.recovery.pacing import LARGE_BYTES, Pacing

_ENTRIES_READ_OF_A_SERIES = 10_000
_SMALL_FILE_BYTES = 1 << 20
# gc waits while a group gets its entries, but each group reads the notes on its whole folder.
_LEAST_IN_A_GROUP = 8
_USUAL_IN_A_GROUP = 500
_MOST_GROUPS_OF_A_FOLDER = 50


class _Prepared(NamedTuple):
    """An artifact that is ready to be stored."""

    candidate: Candidate
    entry: NewEntry
    last_entry: Move | None  # of its ref, if this store's agent has made it


class Storer:
    """Stores the artifacts of one directory."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._repository = directory.context.repository
        self._pacing = Pacing(directory)
        self.unstored: set[str] = set()  # the paths of those that are still to come

    def new_sizes(self, artifacts: list[Artifact]) -> list[int]:
        """The size of each that the memo leaves to store.

        It uses each entry of the memo that `store_all` would, so a save in between loses none.
        """
        self._pacing.note_if_busy()
        by_ref = self._new_ones_by_ref(artifacts)
        return [candidate.size_bytes for series in by_ref for candidate in series]

    def store_all(self, artifacts: list[Artifact], until_lull: float) -> Iterator[Outcome]:
        """Large ones are put off while `until_lull`, in seconds, is not zero."""
        by_ref = list(self._new_ones_by_ref(artifacts))
        self.unstored = {candidate.path for series in by_ref for candidate in series}
        for group in _groups_of_small_files(by_ref):
            yield from self._store_together(group)
        for series in by_ref:
            yield from self._store_in_order(series, until_lull)

    def _store_in_order(self, series: list[Candidate], until_lull: float) -> Iterator[Outcome]:
        for candidate in series:
            if self._is_stored(candidate):
                continue
            if until_lull and candidate.size_bytes >= LARGE_BYTES:
                outcome: Outcome | None = Outcome.deferred(candidate.path, until_lull)
            else:
                outcome = self._try_to_store(candidate)
            if outcome is None or outcome.state == "stored":
                self._note_stored(candidate)
            if outcome is None:
                continue
            yield outcome
            if outcome.state == "deferred" and os.path.exists(candidate.path):
                break  # a later checkpoint must not get ahead of one that is settling

    def _store_together(self, group: list[Candidate]) -> Iterator[Outcome]:
        """Files of one folder. Any that waits or fails is left to be stored by itself."""
        prepared: dict[str, _Prepared] = {}
        files = {}
        for candidate in group:
            with suppress(Exception):
                each = self._prepare(candidate)
                if isinstance(each, _Prepared) and isinstance(candidate.artifact.plan, Member):
                    name = os.path.basename(candidate.path)
                    prepared[name] = each
                    files[name] = NewFile(candidate.artifact.plan, each.entry)
        if not files:
            return
        folder = os.path.dirname(group[0].path)
        published = self._repository.publish_files(folder, files, self._margin_bytes())
        for name, result in published.items():
            self._note_stored(prepared[name].candidate)
            if result.is_new:
                yield _stored(prepared[name], result.node)

    def _is_stored(self, candidate: Candidate) -> bool:
        return self._directory.memo.has(_memo_key(candidate), candidate.version)

    def _note_stored(self, candidate: Candidate) -> None:
        self._directory.memo.remember(_memo_key(candidate), candidate.version, True)
        self.unstored.discard(candidate.path)

    def _new_ones_by_ref(self, artifacts: list[Artifact]) -> Iterator[list[Candidate]]:
        """Results come before settings and logs."""
        artifacts = sorted(artifacts, key=lambda artifact: (artifact.is_context, artifact.ref))
        for _, group in itertools.groupby(artifacts, key=lambda artifact: artifact.ref):
            series = in_order_of_completion([Candidate(artifact) for artifact in group])
            yield [each for each in series if not self._is_stored(each)]

    def _try_to_store(self, candidate: Candidate) -> Outcome | None:
        try:
            return self._store(candidate)
        except (ChangedError, FileNotFoundError, FormatError):
            # Rotation took it, or the job is writing it again; either shows in the next look.
            return Outcome.deferred(candidate.path, 1)
        except Exception as error:
            if isinstance(error, NoSpaceError):
                margin.note_shortage(self._repository, candidate.size_bytes)
            text = f"not stored ({show_size(candidate.size_bytes)}): {describe(error)}"
            command = f"runstow recover {shell_word(self._directory.path)}"
            return Outcome(
                "attention", candidate.path, text, NOT_STORED, command=command, failed=True
            )

    def _store(self, candidate: Candidate) -> Outcome | None:
        """None if its ref has it already."""
        prepared = self._prepare(candidate)
        if not isinstance(prepared, _Prepared):
            return prepared
        artifact = candidate.artifact
        repository = self._repository
        margin.note_save(repository, candidate.path, candidate.save_bytes)
        margin_bytes = self._margin_bytes()
        published = repository.publish(candidate.path, prepared.entry, artifact.plan, margin_bytes)
        if not published.is_new:
            return None
        whole_step = artifact.step if candidate.is_in_series else artifact.part_of_step
        if whole_step is not None:
            kept_folders.retire_superseded(repository, self._directory.history, whole_step)
        return _stored(prepared, published.node)

    def _prepare(self, candidate: Candidate) -> _Prepared | Outcome | None:
        """An outcome if it must wait, and None if it has missed its place in its series."""
        artifact = candidate.artifact
        ref = self._repository.create().ref(artifact.ref)
        entries = _own_entries(ref, candidate)
        if candidate.is_in_series and candidate.is_past(entries):
            return None
        last_entry = next(iter(entries), None)
        seconds = self._pacing.until_ready(candidate, last_entry)
        if seconds:
            return Outcome.deferred(candidate.path, seconds)
        fields = entry_fields("", self._meta_of(artifact))
        fields["source"] = candidate.path
        fields["mtime_ns"] = candidate.mtime_ns
        fields["run"] = self._directory.context.runs.around(self._directory.path).name
        is_old = functools.partial(_is_old, ref, candidate)
        entry = NewEntry(ref, fields, op="agent", unless=is_old)
        if artifact.meta_is_news:
            entry.differs_in = ["meta"]
        # Another node's path says nothing here: the job may have moved from there.
        is_from_here = last_entry is not None and last_entry.store == ref.root.id
        return _Prepared(candidate, entry, last_entry if is_from_here else None)

    def _margin_bytes(self) -> int:
        return margin.margin_bytes(self._repository, self._directory.context.mode.min_free)

    def _meta_of(self, artifact: Artifact) -> dict[str, Any]:
        meta = dict(artifact.meta)
        view = self._directory.view
        repair = view.repair_that_wrote(artifact.path) if artifact.takes_repair_details else None
        if repair and repair.details:
            meta.update(repair.details, repair=repair.id)
        if artifact.step is not None:
            meta["step"] = artifact.step
        if artifact.read_metrics is None:
            return meta
        # The copy that follows fails if the file is no longer the version that was listed.
        return metrics.added_to(meta, metrics.read_or_empty(artifact.read_metrics))


def _groups_of_small_files(by_ref: list[list[Candidate]]) -> Iterator[list[Candidate]]:
    """The small files that are worth storing together, because one folder has many."""
    by_folder: dict[str, list[Candidate]] = defaultdict(list)
    for series in by_ref:
        if len(series) == 1 and _is_small_file(series[0]):
            by_folder[os.path.dirname(series[0].path)].append(series[0])
    for candidates in by_folder.values():
        if len(candidates) < _LEAST_IN_A_GROUP:
            continue
        size = max(_USUAL_IN_A_GROUP, math.ceil(len(candidates) / _MOST_GROUPS_OF_A_FOLDER))
        for start in range(0, len(candidates), size):
            yield candidates[start : start + size]


def _is_small_file(candidate: Candidate) -> bool:
    """A checkpoint is none, because its place in its series matters."""
    artifact = candidate.artifact
    if candidate.is_in_series or artifact.part_of_step is not None:
        return False
    return isinstance(artifact.plan, Member) and candidate.size_bytes <= _SMALL_FILE_BYTES


def _memo_key(candidate: Candidate) -> str:
    return f"stored:{candidate.artifact.ref}:{os.path.basename(candidate.path)}"


def _own_entries(ref: Ref, candidate: Candidate) -> list[Move]:
    """Going by the agent's own entries, and not by the head, leaves a tag or an rm standing."""
    own = (move for move in ref.moves() if move.op == "agent" and not Snapshot.of(move))
    return list(itertools.islice(own, _ENTRIES_READ_OF_A_SERIES if candidate.is_in_series else 1))


def _is_old(ref: Ref, candidate: Candidate, node: Node) -> bool:
    """Asked at the last moment, because another process may have stored it meanwhile."""
    entries = _own_entries(ref, candidate)
    if entries and entries[0].expired and entries[0] in ref.tips(despite_damage=True):
        return False  # It was rotated away, and the job has saved it again.
    with_same_bytes = [entry for entry in entries if entry.hash == node.hash]
    artifact = candidate.artifact
    if artifact.meta_is_news:
        with_same_bytes = [entry for entry in with_same_bytes if entry.meta == artifact.meta]
    return bool(with_same_bytes) or (candidate.is_in_series and candidate.is_past(entries))


def _stored(prepared: _Prepared, node: Node) -> Outcome:
    candidate, _, last_entry = prepared
    artifact = candidate.artifact
    text = artifact.ref
    if candidate.is_in_series:
        text += f" (step {candidate.step})"
    other_source = candidate.other_source_of(last_entry) if last_entry else None
    if other_source and not artifact.is_context:
        text += f", which also holds files from {other_source}: give each run its own --name"
    rule = CONTEXT if artifact.is_context else ARTIFACT
    return Outcome("stored", candidate.path, text, rule, node.hash, ref=artifact.ref)

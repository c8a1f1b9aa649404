"""Storing a site's finished artifacts: once each, in order, and within the disk's margin."""

import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

from runstow.store.core import ingest
from runstow.store.core.ingest import ChangedError, Member, Plan
from runstow.store.core.trees import Node
from runstow.store.errors import FormatError, describe
from runstow.store.history import refs
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.system import disk, mounts
from runstow.store.system.text import shell_word, show_size
from runstow.watcher.layouts.findings import Artifact, Outcome, look_again
from runstow.watcher.layouts.view import Site, digest_of_versions
from runstow.watcher.recovery import liveness, margin, models, repair_history

# Checkpoints whose mtimes are this close may just have been copied: their steps give the order.
_TOGETHER_NS = 60 * 10**9
_LARGE_BYTES, _LULL_SECONDS = 8 << 20, 3
_HISTORY_READ = 10_000
# A file whose ctime is this far past its mtime was copied here, with its old time.
_COPIED_NS = 2 * 10**9
_COPY_SETTLE_SECONDS = 10


def members(path: str, plan: Member | Plan) -> Iterator[tuple[str, Member]]:
    if isinstance(plan, Member):
        yield path, plan
    else:
        for name, inner in plan.items():
            yield from members(f"{path}/{name}", inner)


class _Candidate:
    def __init__(self, artifact: Artifact) -> None:
        self.artifact, self.step = artifact, artifact.step or 0
        self.members = list(members(artifact.path, artifact.plan))
        statuses = [member.status for _, member in self.members]
        self.mtime_ns = max((status.st_mtime_ns for status in statuses), default=0)
        self.size = sum(status.st_size for status in statuses)
        # A sparse file has taken only its blocks from the disk.
        on_disk = [min(status.st_size, 512 * status.st_blocks) for status in statuses]
        self.save_bytes = max(on_disk, default=0) if artifact.grows else sum(on_disk)
        self.is_copied = any(map(_is_copied, statuses))
        self.version = digest_of_versions((path, member.status) for path, member in self.members)


def _is_copied(status: os.stat_result) -> bool:
    return status.st_ctime_ns - status.st_mtime_ns > _COPIED_NS


def store_all(site: Site, artifacts: list[Artifact]) -> Iterator[Outcome]:
    lull = _next_lull(site) if site.mode.unattended else None
    artifacts = sorted(artifacts, key=lambda artifact: (artifact.is_context, artifact.ref))
    series = []
    for _, group in itertools.groupby(artifacts, key=lambda artifact: artifact.ref):
        in_order = _in_order([_Candidate(artifact) for artifact in group])
        series.append([c for c in in_order if not site.recall(_memo_key(c), c.version)])
    site.unstored = {c.artifact.path for candidates in series for c in candidates}
    for candidates in series:
        for candidate in candidates:
            path = candidate.artifact.path
            if lull and candidate.size >= _LARGE_BYTES:
                outcome: Outcome | None = look_again(path, lull)
            else:
                outcome = _try_to_store(site, candidate)
            if outcome is None or outcome.state == "stored":
                site.remember(_memo_key(candidate), candidate.version, True)
                site.unstored.discard(path)
            if outcome:
                yield outcome
            if outcome and outcome.due and os.path.exists(path):
                break  # a later checkpoint must not get ahead of one that is settling


def _memo_key(candidate: _Candidate) -> str:
    return f"stored:{candidate.artifact.ref}:{os.path.basename(candidate.artifact.path)}"


def _try_to_store(site: Site, candidate: _Candidate) -> Outcome | None:
    path = candidate.artifact.path
    try:
        return _store(site, candidate)
    except (ChangedError, FileNotFoundError, FormatError):
        # Rotation took it, or the job is writing it again; either shows in the next look.
        return look_again(path, 1)
    except Exception as error:
        text = f"not stored ({show_size(candidate.size)}): {describe(error)}"
        command = f"runstow recover {shell_word(site.path)}"
        return Outcome("attention", path, text, "not-stored", command=command, failed=True)


def _next_lull(site: Site) -> float | None:
    """While a job writes large files, copying would take its bandwidth: how long to wait.

    A job that never pauses still has its artifacts stored, once in `snapshot_every`.
    """
    now, pause = time.time(), min(_LULL_SECONDS, site.watch.stall_after)
    times = (
        s.st_mtime for s in site.files.values() if s.st_size >= _LARGE_BYTES and s.st_mtime <= now
    )
    seconds = max(times, default=0) + pause - now
    if seconds <= 0:
        return None
    (since,) = site.recall("busy since", "") or [now]
    is_overdue = not 0 <= now - since < site.watch.snapshot_every  # or the clock was set back
    site.remember("busy since", "", now if is_overdue else since)
    return None if is_overdue else seconds


def _in_order(candidates: list[_Candidate]) -> Iterator[_Candidate]:
    cluster: list[_Candidate] = []
    for candidate in sorted(candidates, key=lambda c: c.mtime_ns):
        if cluster and candidate.mtime_ns - cluster[-1].mtime_ns > _TOGETHER_NS:
            yield from sorted(cluster, key=lambda c: c.step)
            cluster = []
        cluster.append(candidate)
    yield from sorted(cluster, key=lambda c: c.step)


def _own_entries(ref: Ref, is_series: bool) -> list[Move]:
    own = (move for move in ref.moves() if move.op == "agent")
    return list(itertools.islice(own, _HISTORY_READ if is_series else 1))


def _is_past(candidate: _Candidate, own: list[Move]) -> bool:
    """Whether a checkpoint is in its series already, or has missed its place there."""
    identity = (candidate.artifact.path, candidate.mtime_ns, candidate.size)
    if any((m.record.get("source"), m.record.get("mtime_ns"), m.size) == identity for m in own):
        return True
    own = [move for move in own if not _rival(candidate, move)]
    if not own or not isinstance(step := own[0].record["meta"].get("step"), int):
        return False
    newest_ns = max(move.record.get("mtime_ns", 0) for move in own)
    return bool(candidate.mtime_ns <= newest_ns and candidate.step < step)


def _rival(candidate: _Candidate, move: Move) -> str | None:
    """Another directory that is stored under the same name, as two that are called `out` are."""
    folder = os.path.dirname(move.record.get("source", ""))
    return (
        folder
        if folder != os.path.dirname(candidate.artifact.path) and os.path.isdir(folder)
        else None
    )


def _seconds_to_wait(site: Site, candidate: _Candidate, own: list[Move]) -> float:
    """For an artifact that may not be finished, or was stored a moment ago."""
    artifact = candidate.artifact
    age = time.time() - candidate.mtime_ns / 1e9
    if site.mode.unattended:
        seconds = max(_seconds_to_settle(site, candidate, own), _seconds_for_copy(site, candidate))
        if seconds > 0:
            return seconds
    if artifact.grows or mounts.mount_of(artifact.path).is_network:
        return 0
    is_open = any(liveness.is_being_written(path) for path, _ in candidate.members)
    return min(60, max(1, age)) if is_open else 0


def _seconds_to_settle(site: Site, candidate: _Candidate, own: list[Move]) -> float:
    watch, now = site.watch, time.time()
    written = candidate.mtime_ns / 1e9
    if written > now:  # by another clock, or before this one was set back
        return 0
    due = written + min(candidate.artifact.settle_seconds, watch.stall_after)
    if candidate.artifact.grows and own:
        # After the clock was set back, entries are dated ahead of it, but new files are not.
        times = (own[0].time.timestamp(), own[0].record.get("mtime_ns", 0) / 1e9)
        last_stored = next((moment for moment in times if moment <= now), 0)
        due = max(due, min(last_stored + watch.snapshot_every, written + watch.stall_after))
    return due - now


def _seconds_for_copy(site: Site, candidate: _Candidate) -> float:
    """A copy comes in any order, so a folder or a series may look whole before it is."""
    artifact = candidate.artifact
    has_parts = artifact.step is not None or not isinstance(artifact.plan, Member)
    if not (candidate.is_copied and has_parts):
        return 0
    now = time.time()
    arrivals = (s.st_ctime for s in site.files.values() if _is_copied(s) and s.st_ctime <= now)
    return max(arrivals, default=0) + min(_COPY_SETTLE_SECONDS, site.watch.stall_after) - now


def _store(site: Site, candidate: _Candidate) -> Outcome | None:
    artifact, root = candidate.artifact, site.root.create()
    ref, is_series = Ref(root, artifact.ref), artifact.step is not None
    own = _own_entries(ref, is_series)
    if is_series and _is_past(candidate, own):
        return None
    seconds = _seconds_to_wait(site, candidate, own)
    if seconds:
        return look_again(artifact.path, seconds)
    values = artifact.meta | _repair_meta(site, artifact)
    fields = refs.note("", values | ({"step": artifact.step} if is_series else {}))
    fields |= {"source": artifact.path, "mtime_ns": candidate.mtime_ns}
    margin.note_save(root, artifact.path, candidate.save_bytes)
    margin_bytes = margin.margin_bytes(root, site.mode.min_free)
    is_final = bool(artifact.meta.get("final"))

    def record(node: Node) -> Node | None:
        # Going by the agent's own entries, not by the head, leaves a tag or an rm standing.
        with root.lock("agent-entry"):
            own = _own_entries(ref, is_series)
            # That a model has turned out to be final is news, though its bytes are not.
            same = (m for m in own if m.hash == node.hash and (m.meta.get("final") or not is_final))
            if any(same) or (is_series and _is_past(candidate, own)):
                return None
            is_moved = ref.move("agent", node, fields, differs_in=["meta"] if is_final else [])
            return node if is_moved else None

    def guard(size_bytes: int) -> None:
        disk.require_space(root.path, size_bytes, margin_bytes)

    node = ingest.take(root, artifact.path, record, artifact.plan, guard)
    if node is None:
        return None
    if artifact.step is not None:
        models.retire_superseded(root, site.history, artifact.step)
    step = f" (step {artifact.step})" if is_series else ""
    if own and not artifact.is_context and (rival := _rival(candidate, own[0])):
        step += f", which also holds files from {rival}: give each run its own --name"
    rule = "context" if artifact.is_context else "artifact"
    return Outcome(
        "stored", artifact.path, f"{artifact.ref}{step}", rule, node.hash, ref=artifact.ref
    )


def _repair_meta(site: Site, artifact: Artifact) -> dict[str, Any]:
    """What the repair that wrote this very file says of it, such as that a layer is partial."""
    if not (isinstance(artifact.plan, Member) and artifact.path.endswith(".npz")):
        return {}
    repair = repair_history.publication(site.history, artifact.path, artifact.plan.status)
    return dict(repair.record["details"]) | {"repair": repair.id} if repair else {}

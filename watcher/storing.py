"""Storing a site's finished artifacts: once each, in order, and within the disk's margin."""

import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

from runstow.store import disk, intake, mounts, refs
from runstow.store.entry import Move
from runstow.store.errors import FormatError, RunstowError, describe
from runstow.store.intake import ChangedError, Member, Plan
from runstow.store.refs import Ref
from runstow.store.root import Root
from runstow.store.text import shell_word, show_size
from runstow.store.trees import Node
from runstow.watcher import liveness, repairs
from runstow.watcher.findings import Artifact, Outcome
from runstow.watcher.repairs import Repair
from runstow.watcher.site import Site, digest_of_versions

# Checkpoints whose mtimes are this close may just have been copied: their steps give the order.
_TOGETHER_NS = 60 * 10**9
_LARGE_BYTES, _LULL_SECONDS = 8 << 20, 3
_HISTORY_READ = 10_000
_LEAST_MARGIN_BYTES = 10**9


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
        self.largest = (
            max((s.st_size for s in statuses), default=0) if artifact.grows else self.size
        )
        self.version = digest_of_versions((path, member.status) for path, member in self.members)


def margin_bytes(root: Root, min_free: int | None, size_bytes: int = 0) -> int:
    if min_free is not None:
        return min_free
    largest = int(root.read_cache("largest") or 0)
    if size_bytes > max(largest, _LEAST_MARGIN_BYTES // 2):
        root.write_cache("largest", largest := size_bytes)
    return max(2 * largest, _LEAST_MARGIN_BYTES)


def store_all(site: Site, artifacts: list[Artifact], history: list[Repair]) -> Iterator[Outcome]:
    lull = _next_lull(site) if site.mode.unattended else None
    artifacts = sorted(artifacts, key=lambda artifact: (artifact.is_context, artifact.ref))
    for _, group in itertools.groupby(artifacts, key=lambda artifact: artifact.ref):
        for candidate in _in_order([_Candidate(artifact) for artifact in group]):
            path = candidate.artifact.path
            if site.recall(
                key := f"stored:{candidate.artifact.ref}:{os.path.basename(path)}",
                candidate.version,
            ):
                continue
            try:
                is_in_the_way = lull and candidate.size >= _LARGE_BYTES
                outcome = (
                    Outcome("note", path, "", due=lull)
                    if is_in_the_way
                    else _store(site, candidate, history)
                )
            except (ChangedError, FileNotFoundError, FormatError):
                # Rotation took it, or the job is writing it again; either shows in the next look.
                outcome = Outcome("note", path, "", due=time.time() + 1)
            except (OSError, RunstowError) as error:
                text = f"not stored ({show_size(candidate.size)}): {describe(error)}"
                command = f"runstow recover {shell_word(site.path)}"
                outcome = Outcome(
                    "attention", path, text, "not-stored", command=command, failed=True
                )
            if outcome is None or outcome.state == "stored":
                site.remember(key, candidate.version, True)
            if outcome:
                yield outcome
            if outcome and outcome.due and os.path.exists(path):
                break  # a later checkpoint must not get ahead of one that is settling


def _next_lull(site: Site) -> float | None:
    """While a job writes large files, copying would take its bandwidth: when to try instead.

    A job that never pauses still has its artifacts stored, once in `snapshot_every`.
    """
    now, pause = time.time(), min(_LULL_SECONDS, site.watch.stall_after)
    times = (
        s.st_mtime for s in site.files.values() if s.st_size >= _LARGE_BYTES and s.st_mtime <= now
    )
    if (lull := max(times, default=0) + pause) <= now:
        return None
    (since,) = site.recall("busy since", "") or [now]
    is_overdue = now - since >= site.watch.snapshot_every
    site.remember("busy since", "", now if is_overdue else since)
    return None if is_overdue else lull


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


def _not_yet(site: Site, candidate: _Candidate, own: list[Move]) -> float | None:
    """When to try again, for an artifact that may not be finished or was stored a moment ago."""
    artifact, watch, now = candidate.artifact, site.watch, time.time()
    written = min(now, candidate.mtime_ns / 1e9)
    if site.mode.unattended:
        due = written + min(artifact.settle_seconds, watch.stall_after)
        if artifact.grows and own:
            paced = own[0].time.timestamp() + watch.snapshot_every
            due = max(due, min(paced, written + watch.stall_after))
        if due > now and candidate.mtime_ns <= time.time_ns():
            return due
    if artifact.grows or mounts.mount_of(artifact.path).is_network:
        return None
    is_open = any(liveness.is_being_written(path) for path, _ in candidate.members)
    return now + min(60, max(1, now - written)) if is_open else None


def _store(site: Site, candidate: _Candidate, history: list[Repair]) -> Outcome | None:
    artifact, root = candidate.artifact, site.root.create()
    ref, is_series = Ref(root, artifact.ref), artifact.step is not None
    own = _own_entries(ref, is_series)
    if is_series and _is_past(candidate, own):
        return None
    if due := _not_yet(site, candidate, own):
        return Outcome("note", artifact.path, "", due=due)
    values = artifact.meta | _repair_meta(artifact, history)
    fields = refs.note("", values | ({"step": artifact.step} if is_series else {}))
    fields |= {"source": artifact.path, "mtime_ns": candidate.mtime_ns}
    margin = margin_bytes(root, site.mode.min_free, candidate.largest)

    def record(node: Node) -> Node | None:
        # Going by the agent's own entries, not by the head, leaves a tag or an rm standing.
        with root.lock("agent-entry"):
            own = _own_entries(ref, is_series)
            is_old = any(m.hash == node.hash for m in own) or (
                is_series and _is_past(candidate, own)
            )
            return node if not is_old and ref.move("agent", node, fields) else None

    def guard(size_bytes: int) -> None:
        disk.require_space(root.path, size_bytes, margin)

    node = intake.take(root, artifact.path, record, artifact.plan, guard)
    if node is None:
        return None
    step = f" (step {artifact.step})" if is_series else ""
    if own and not artifact.is_context and (rival := _rival(candidate, own[0])):
        step += f", which also holds files from {rival}: give each run its own --name"
    rule = "context" if artifact.is_context else "artifact"
    return Outcome(
        "stored", artifact.path, f"{artifact.ref}{step}", rule, node.hash, ref=artifact.ref
    )


def _repair_meta(artifact: Artifact, history: list[Repair]) -> dict[str, Any]:
    """What the repair that wrote this very file says of it, such as that a layer is partial."""
    plan = artifact.plan
    repair = (
        repairs.publication(history, artifact.path, plan.status)
        if isinstance(plan, Member)
        else None
    )
    return dict(repair.record["details"]) | {"repair": repair.id} if repair else {}

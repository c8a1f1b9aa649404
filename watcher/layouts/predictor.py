"""Predictor datasets: safetensors files, and twin manifests or worker shards that list them."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runstow.store.producers import jsonl, rows, twins
from runstow.store.producers.rows import MANIFEST, SHARDS, TWIN
from runstow.store.repository import Member, Plan
from runstow.store.system.text import count
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.layouts import logs, loose
from runstow.watcher.layouts.findings import Action, Artifact, Finding, SetAside, Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

_FOLDERS = {"cases", "chunks", "steps", "clean_prefeature", SHARDS, "logs"}


def _manifests(folder: Folder) -> list[str]:
    shards = sorted(name for name in folder.peek(SHARDS) if name.endswith(".jsonl"))
    names = [name for name in (MANIFEST, TWIN) if name in folder.files]
    return [folder.at(name) for name in [*names, *(f"{SHARDS}/{shard}" for shard in shards)]]


def claim(view: View, free: set[str]) -> set[str]:
    # Manifests are listed before tensors, so a row that is read never names an unlisted file.
    folder, manifests = view.folder, _manifests(view.folder)
    has_cases = any(name.lstrip(".").startswith(("case_", "tmp")) for name in folder.peek("cases"))
    has_shape = has_cases and bool({"chunks", "steps"} & folder.dirs)
    if has_shape or any(map(_starts_with_a_row, manifests)):
        return (free - folder.dirs) | (free & _FOLDERS)
    return set()


def _starts_with_a_row(path: str) -> bool:
    lines = itertools.islice(jsonl.read(path), 20)
    return any(rows.is_row(value) for line in lines for value in line.values)


@dataclass
class _Manifest:
    log: logs.Log
    identities: list[bytes] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    has_twin_rows: bool = False


class _Dataset:
    def __init__(self, view: View) -> None:
        self.view = view
        self.hashes: dict[str, str] = {}
        self.conflicts: list[Finding] = []
        self.outside: list[tuple[str, int, str]] = []
        self._keys: dict[tuple[str, ...], tuple[bytes, str, int]] = {}
        self.manifests = {path: self._read(path) for path in _manifests(view.folder)}
        self.named = {path for manifest in self.manifests.values() for path in manifest.files}
        self.temps = {
            p for p in view.files if rows.TEMP.fullmatch(os.path.basename(p))
        } - self.named
        tensors = {p for p in view.files if is_tensor_name(os.path.basename(p))} | self.named
        self.states = {path: self._state(path) for path in sorted(tensors)}

    def _read(self, path: str) -> _Manifest:
        manifest, conflicts = _Manifest(logs.Log(path)), list[Finding]()
        is_shard = os.path.dirname(path) != self.view.path

        def visit(row: Any, number: int) -> bool:
            manifest.identities.append(identity := rows.identity(row))
            if not rows.is_row(row):
                return False
            manifest.has_twin_rows |= not rows.is_sharded(row)
            for named in rows.files_of(row):
                if not (file := rows.locate(self.view.path, named)):
                    self.outside.append((path, number, named))
                    continue
                manifest.files.add(file)
                if isinstance(row.get(rows.HASHES), dict):
                    self.hashes[file] = str(row[rows.HASHES].get(named))
            if is_shard and rows.is_sharded(row):
                first = self._keys.setdefault(rows.key_of(row), (identity, path, number))
                if first[0] != identity and len(conflicts) < 5:
                    other = f"line {first[2]} of {os.path.basename(first[1])}"
                    summary = f"line {number} has the same case and chunk as {other}, but differs"
                    conflicts.append(
                        Finding("conflict", path, summary, blocks_resume=first[1] == path)
                    )
            return is_shard and rows.is_sharded(row)

        manifest.log = logs.read(self.view, path, visit)
        # Its writer raises at a conflict within the shard, but runs on beside one between shards.
        manifest.log.reports += [finding for finding in conflicts if finding.blocks_resume]
        self.conflicts += [finding for finding in conflicts if not finding.blocks_resume]
        return manifest

    def _state(self, path: str) -> str:
        """Empty for a sound file; else "missing", "linked", "holes", "unreadable" or the damage."""
        if path not in self.view.files:
            if not os.path.lexists(path):
                return "missing"
            if os.path.realpath(path) != path or not os.path.isfile(path):
                return "linked"
        try:
            is_holed = self.view.has_holes(path)
            problem = self.view.damage(path) if is_tensor_name(os.path.basename(path)) else None
        except PermissionError:
            return "unreadable"
        return f"damaged: {problem}" if problem else "holes" if is_holed else ""

    def damaged(self, paths: set[str]) -> set[str]:
        return {path for path in paths if self.states[path].startswith("damaged")}

    def groups(self) -> list[list[_Manifest]]:
        """The manifests that are repaired together: twins, and shards that share a damaged file."""
        groups: list[tuple[list[_Manifest], set[str]]] = []
        for path, manifest in self.manifests.items():
            members, ties = [manifest], self.damaged(manifest.files)
            ties |= {self.view.path} & {os.path.dirname(path)}
            for group in [group for group in groups if group[1] & ties]:
                groups.remove(group)
                members, ties = group[0] + members, ties | group[1]
            groups.append((members, ties))
        return [members for members, _ in groups]


def look(view: View, names: set[str]) -> list[Unit]:
    dataset, units = _Dataset(view), []
    temps, whole = set(dataset.temps), [view.folder.at(name) for name in sorted(names)]
    # A worker that has moved on to a new case has files that no row ties to it yet.
    listed = {os.path.dirname(path) for path in dataset.named}
    strays = sorted(p for p in temps | dataset.states.keys() if os.path.dirname(p) not in listed)
    latest = max(dataset.manifests, key=lambda path: view.files[path].st_mtime_ns, default="")
    for group in dataset.groups():
        paths = [manifest.log.path for manifest in group]
        files = {file for manifest in group for file in manifest.files}
        is_whole_dataset = os.path.dirname(paths[0]) == view.path
        if is_whole_dataset:
            roots, own_temps = [paths[0], *whole], set(temps)
        else:
            folders = {os.path.dirname(file) for file in files} - {view.folder.at("cases")}
            stems = [os.path.basename(path).removesuffix(".jsonl") for path in paths]
            own_temps = {t for t in temps if os.path.dirname(t) in folders or _has_stem(t, stems)}
            own_logs = [
                view.folder.at(f"logs/{n}") for n in view.folder.peek("logs") if _has_stem(n, stems)
            ]
            roots = [*paths, *own_logs, *sorted(own_temps), *sorted(folders)]
            roots += strays if latest in paths else []
            roots += sorted(file for file in files if os.path.dirname(file) not in folders)
        temps -= own_temps
        findings = [*_findings(dataset, group, files), *loose.leftovers(own_temps)]
        units.append(Unit(roots, findings, own_folder=view.path if is_whole_dataset else ""))
    units += [Unit([temp], loose.leftovers({temp})) for temp in sorted(temps)]
    for path in sorted(dataset.damaged(dataset.states.keys() - dataset.named)):
        if os.path.dirname(path) == view.folder.at("cases"):  # its writer would never replace it
            summary = f"set aside a case file that is {dataset.states[path]}"
            units.append(Unit([path], [Finding("dataset-case", path, summary, [SetAside(path)])]))
    others = [p for p in view.files if logs.is_log(view, p) and p not in dataset.manifests]
    for path in others:
        unit = logs.unit(view, path, is_in_dataset=True)
        units.append(Unit(unit.roots, unit.findings))
    return [*units, Unit([], _reports(dataset), _snapshot(dataset, names))]


def _has_stem(path: str, stems: list[str]) -> bool:
    return any(f"{stem}." in os.path.basename(path) for stem in stems)


def _findings(dataset: _Dataset, group: list[_Manifest], files: set[str]) -> list[Finding]:
    view = dataset.view
    if any(manifest.log.reports for manifest in group):
        return [f for m in group for f in m.log.reports or m.log.tail_findings()]
    findings = [finding for manifest in group for finding in manifest.log.tail_findings()]
    findings += [manifest.log.rewriting() for manifest in group if manifest.log.broken]
    if group[0].log.path == view.folder.at(MANIFEST) and group[0].has_twin_rows:
        findings += _twin(view, group[0], dataset.manifests.get(view.folder.at(TWIN)))
    elif group[0].log.path == view.folder.at(TWIN) and group[0].has_twin_rows:
        summary = f"is missing, while {TWIN} has rows"
        findings.append(Finding("twin", view.folder.at(MANIFEST), summary, blocks_resume=True))
    lost = set()
    for path in sorted(dataset.damaged(files)):
        if restore := view.restore(path, dataset.hashes.get(path)):
            summary = f"restore it from the store, as it is {dataset.states[path]}"
            findings.append(Finding("restore", path, summary, [restore], blocks_resume=True))
        else:
            lost.add(path)
    if lost:
        findings.append(_dropping(dataset, group, lost, findings))
    read_only = {manifest.log.path for manifest in group if manifest.log.is_read_only}
    for index, finding in enumerate(findings):
        if any(action.path in read_only for action in finding.actions):
            findings[index] = logs.as_read_only(finding)
    return findings


def _dropping(
    dataset: _Dataset, group: list[_Manifest], lost: set[str], earlier: list[Finding]
) -> Finding:
    view = dataset.view

    def is_lost(row: Any) -> bool:
        return any(rows.locate(view.path, named) in lost for named in rows.files_of(row))

    hit = [manifest.log for manifest in group if manifest.files & lost]
    if any(f.rule == "twin" and f.actions for f in earlier) and len(hit) < 2:
        hit.append(logs.Log(view.folder.at(TWIN)))
    # The twin first, then its manifest, then the files: any crash leaves a state with a rule.
    actions: list[Action] = [log.rewrite(is_lost) for log in reversed(hit)]
    first = min(lost)
    summary = f"drop the rows over {count(len(lost), 'damaged file')}, for the job to redo"
    summary += f" ({os.path.relpath(first, view.path)} is {dataset.states[first]})"
    actions += map(SetAside, sorted(lost))
    return Finding("dataset-rows", hit[0].path, summary, actions, blocks_resume=True)


def _twin(view: View, main: _Manifest, twin: _Manifest | None) -> list[Finding]:
    path, has = view.folder.at(TWIN), twin.identities if twin else []
    if has == main.identities or (twin is None and os.path.lexists(path)):
        return []
    main_status = view.files[main.log.path]
    newer_by_ns = view.files[path].st_mtime_ns - main_status.st_mtime_ns if twin else 0
    if why := twins.obstacle(main.identities, has, newer_by_ns):
        return [Finding("twin", path, why, transient=True)]

    def lines() -> Iterator[bytes]:
        return twins.completed(main.log.lines(), twin.log.lines() if twin else iter(()))

    summary = f"add {count(len(main.identities) - len(has), 'row')} of {MANIFEST}"
    write = logs.writing(path, lines, main_status.st_size)
    return [Finding("twin", path, summary, [write], blocks_resume=True)]


def _reports(dataset: _Dataset) -> list[Finding]:
    findings = list(dataset.conflicts)
    for path, number, named in dataset.outside[:5]:
        summary = f"line {number} names a path outside the run: {named[:200]}"
        findings.append(Finding("outside", path, summary))
    for state, says in {
        "missing": "has a row, but is missing (is a mount absent?)",
        "holes": "has holes, which read as zeros",
        "linked": "has a row, but is reached through a symlink, which is not followed",
        "unreadable": "can't be read",
    }.items():
        if paths := sorted(path for path in dataset.named if dataset.states[path] == state):
            more = f"; so are {count(len(paths) - 1, 'other file')}" if paths[1:] else ""
            findings.append(Finding(f"dataset-{state}", paths[0], says + more))
    return findings


def _snapshot(dataset: _Dataset, names: set[str]) -> list[Artifact]:
    view = dataset.view

    def member(path: str, status: os.stat_result) -> Member | None:
        if path in dataset.manifests:
            return Member(status, dataset.manifests[path].log.whole_bytes)
        if path in dataset.states:
            return Member(status) if dataset.states[path] in ("", "holes") else None
        return None if path in dataset.temps else Member(status, status.st_size)

    counts = [len(m.identities) for path, m in dataset.manifests.items() if not path.endswith(TWIN)]
    is_lacking = any(dataset.states[path] not in ("", "holes") for path in dataset.named)
    meta = {"rows": sum(counts)} | ({"partial": True} if is_lacking else {})
    plan = _plan(view.folder, names, member)
    artifact = Artifact(view.watch.ref(view.path), view.path, plan, meta=meta, grows=True)
    return [artifact] if sum(counts) else []


def _plan(
    folder: Folder, names: set[str], member: Callable[[str, os.stat_result], Member | None]
) -> Plan:
    plan: dict[str, Member | Plan] = {}
    for name in names:
        if name in folder.dirs:
            inner = folder.sub(name)
            plan[name] = _plan(inner, inner.dirs | inner.files.keys(), member)
        elif taken := member(folder.at(name), folder.files[name]):
            plan[name] = taken
    return plan

"""Predictor datasets: safetensors files, and twin manifests or worker shards that list them."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from runstow.store.producers import datasets, jsonl, rows, twins
from runstow.store.producers.datasets import CASES, MANIFEST, SHARDS, TWIN
from runstow.store.repository import Member, Plan
from runstow.store.system.text import count
from runstow.watcher.layouts import log_repairs, logs, loose, predictor_live
from runstow.watcher.layouts.findings import Action, Artifact, Finding, SetAside, Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.log_repairs import Log
from runstow.watcher.layouts.predictor_dataset import Condition, Dataset
from runstow.watcher.layouts.predictor_live import LOGS
from runstow.watcher.layouts.predictor_manifests import Manifest, manifest_paths
from runstow.watcher.layouts.view import View

_CHUNK_FOLDERS = {"chunks", "steps"}
_FOLDERS = {CASES, *_CHUNK_FOLDERS, "clean_prefeature", SHARDS, LOGS}
_LINES_TO_RECOGNIZE = 20
_MAX_PATH_SHOWN = 200
_MISSING = "has a row, but is missing (is a mount absent?)"
# What is said of a file that has a row, in each condition that is only reported.
_REPORTED = {
    Condition.HOLES: "has holes, which read as zeros",
    Condition.LINKED: "has a row, but is reached through a symlink, which is not followed",
    Condition.UNREADABLE: "can't be read",
}


class _Group(NamedTuple):
    """Manifests that are repaired together: the twins, or shards that share a damaged file."""

    manifests: list[Manifest]
    ties: set[str]  # what they share: damaged files, and for the twins, their folder

    @property
    def first(self) -> Manifest:
        return self.manifests[0]

    @property
    def paths(self) -> list[str]:
        return [manifest.path for manifest in self.manifests]

    def files(self) -> set[str]:
        """The existing files that their rows name."""
        return set().union(*(manifest.files for manifest in self.manifests))


def claim(view: View, free: set[str]) -> set[str]:
    if not _is_a_dataset(view.folder):
        return set()
    names = (free - view.folder.dirs) | (free & _FOLDERS)
    predictor_live.postpone_if_live(view, names)
    return names


def _is_a_dataset(folder: Folder) -> bool:
    # Manifests are listed before tensors, so a row that is read never names an unlisted file.
    if any(_starts_with_a_row(path) for path in manifest_paths(folder)):
        return True
    has_cases = any(name.lstrip(".").startswith(("case_", "tmp")) for name in folder.peek(CASES))
    return has_cases and bool(_CHUNK_FOLDERS & folder.dirs)


def _starts_with_a_row(path: str) -> bool:
    lines = itertools.islice(jsonl.read(path), _LINES_TO_RECOGNIZE)
    return any(rows.is_row(record) for line in lines for record in line.values)


def look(view: View, names: set[str]) -> list[Unit]:
    if view.unlisted:
        return _other_log_units(view)
    predictor_live.begin_full_look(view)
    dataset = Dataset(view)
    units = _writer_units(dataset, names)
    units += _unnamed_case_units(dataset)
    units += _other_log_units(view)
    units.append(Unit([], findings=_reports(dataset), artifacts=_snapshot(dataset, names)))
    predictor_live.end_full_look(view, units)
    return units


def _other_log_units(view: View) -> list[Unit]:
    """A unit for each log that is no manifest. It has no artifact, as the dataset's has the log."""
    manifests = manifest_paths(view.folder)
    units = []
    for path in view.files:
        may_be_a_log = view.watch.logs or path.endswith(".jsonl")
        if may_be_a_log and logs.is_log(view, path) and path not in manifests:
            log_unit = logs.unit(view, path, is_in_dataset=True)
            units.append(Unit(log_unit.roots, findings=log_unit.findings))
    return units


def _writer_units(dataset: Dataset, names: set[str]) -> list[Unit]:
    """A unit for each group of manifests with findings or temps, and for each temp that is left."""
    view = dataset.view
    temps = set(dataset.temps)
    latest = max(dataset.manifests, key=lambda path: view.files[path].st_mtime_ns, default=None)
    units = []
    for group in _groups(dataset):
        own_temps = _temps_of_workers(view, group, temps) if group.first.is_shard else set(temps)
        temps -= own_temps
        findings = [*_findings(dataset, group), *loose.leftovers(own_temps)]
        if not findings:
            continue
        if group.first.is_shard:
            strays = _strays(dataset) if latest in group.paths else []
            units.append(Unit(_roots_of_workers(view, group, own_temps, strays), findings))
        else:
            claimed = [view.folder.at(name) for name in sorted(names)]
            units.append(Unit([group.first.path, *claimed], findings, own_folder=view.path))
    for temp in sorted(temps):
        units.append(Unit([temp], findings=loose.leftovers({temp})))
    return units


def _groups(dataset: Dataset) -> list[_Group]:
    groups: list[_Group] = []
    for manifest in dataset.manifests.values():
        ties = dataset.having(Condition.DAMAGED, manifest.files)
        if not manifest.is_shard:
            ties.add(dataset.view.path)
        members = [manifest]
        tied_groups = [group for group in groups if group.ties & ties]
        for group in tied_groups:
            groups.remove(group)
            members = group.manifests + members
            ties |= group.ties
        groups.append(_Group(members, ties))
    return groups


def _folders_of_workers(view: View, group: _Group) -> set[str]:
    """The folders that these shards' workers write to, but for the one that all workers share."""
    return _named_folders(group.manifests) - {view.folder.at(CASES)}


def _named_folders(manifests: Iterable[Manifest]) -> set[str]:
    """The existing folders in which their rows name files."""
    folders: set[str] = set()
    for manifest in manifests:
        folders.update(map(_folder_of, manifest.files))
        folders |= manifest.folders_of_missing
    return folders


def _folder_of(path: str) -> str:
    """`os.path.dirname` of a normal path, in a fifth of its time."""
    return path.rpartition("/")[0]


def _is_named_after_a_shard(path: str, group: _Group) -> bool:
    """Whether a log or a temp has a shard's name in its own, as `worker_00.log` does."""
    name = os.path.basename(path)
    return any(os.path.basename(shard).removesuffix("jsonl") in name for shard in group.paths)


def _temps_of_workers(view: View, group: _Group, temps: set[str]) -> set[str]:
    if not temps:
        return set()
    folders = _folders_of_workers(view, group)
    return {
        temp
        for temp in temps
        if os.path.dirname(temp) in folders or _is_named_after_a_shard(temp, group)
    }


def _roots_of_workers(view: View, group: _Group, temps: set[str], strays: list[str]) -> list[str]:
    """All that shows whether these shards' workers are alive, and nothing of other workers."""
    folders = _folders_of_workers(view, group)
    log_names = [name for name in view.folder.peek(LOGS) if _is_named_after_a_shard(name, group)]
    own_logs = [view.folder.at(f"{LOGS}/{name}") for name in log_names]
    case_files = sorted(path for path in group.files() if _folder_of(path) not in folders)
    return [*group.paths, *own_logs, *sorted(temps), *sorted(folders), *strays, *case_files]


def _strays(dataset: Dataset) -> list[str]:
    """The tensors and temps in folders where no row names a file.

    A worker that has moved on to a new case has such files, which no row ties to it yet. They
    count for the shard that was written last.
    """
    named_folders = _named_folders(dataset.manifests.values())
    paths = dataset.temps | dataset.checks.keys()
    return sorted(path for path in paths if _folder_of(path) not in named_folders)


def _unnamed_case_units(dataset: Dataset) -> list[Unit]:
    """Set aside each damaged case file that has no row, as its writer would never replace it."""
    unnamed = dataset.unsound - dataset.named
    units = []
    for path in sorted(dataset.having(Condition.DAMAGED, unnamed)):
        if os.path.dirname(path) == dataset.view.folder.at(CASES):
            summary = f"set aside a case file that is damaged: {dataset.checks[path].damage}"
            finding = Finding("dataset-case", path, summary, actions=[SetAside(path)])
            units.append(Unit([path], findings=[finding]))
    return units


def _findings(dataset: Dataset, group: _Group) -> list[Finding]:
    """A group's findings in the order of repair: tails, other lines, the twin, damaged files."""
    group_logs = [manifest.log for manifest in group.manifests]
    findings: list[Finding] = []
    if any(log.reports for log in group_logs):
        # A person must look first. Until then, only the tails of the other manifests are mended.
        for log in group_logs:
            findings += log.reports or log.tail_findings()
        return findings

    for log in group_logs:
        findings += log.tail_findings()
    for log in group_logs:
        findings += log.line_findings()
    twin_findings = _twin_findings(dataset, group.first)
    findings += twin_findings
    completes_twin = any(finding.actions for finding in twin_findings)
    findings += _damage_findings(dataset, group, completes_twin=completes_twin)

    read_only = {log.path for log in group_logs if log.is_read_only}
    for index, finding in enumerate(findings):
        if any(action.path in read_only for action in finding.actions):
            findings[index] = log_repairs.as_read_only(finding)
    return findings


def _twin_findings(dataset: Dataset, first: Manifest) -> list[Finding]:
    """Complete the twin from the main manifest, or say why not. `first` is its group's first."""
    if first.is_shard or not first.has_twin_rows:
        return []
    view = dataset.view
    path = view.folder.at(TWIN)
    if first.path == path:
        summary = f"is missing, while {TWIN} has rows"
        return [Finding("twin", view.folder.at(MANIFEST), summary, blocks_resume=True)]

    main = first
    twin = dataset.manifests.get(path)
    if twin is None and os.path.lexists(path):
        return []
    twin_count = twin.record_count if twin else 0
    if twin and twin_count == main.record_count and _has_same_rows(twin, main):
        return []
    main_status = view.files[main.path]
    newer_by_ns = view.files[path].st_mtime_ns - main_status.st_mtime_ns if twin else 0
    obstacle = twins.obstacle(main.records(), twin.records() if twin else iter(()), newer_by_ns)
    if obstacle:
        return [Finding("twin", path, obstacle, transient=True)]

    def lines() -> Iterator[bytes]:
        twin_lines = twin.log.lines() if twin else iter(())
        return twins.completed(main.log.lines(), twin_lines)

    summary = f"add {count(main.record_count - twin_count, 'row')} of {MANIFEST}"
    write = log_repairs.writing(path, lines, main_status.st_size)
    return [Finding("twin", path, summary, actions=[write], blocks_resume=True)]


def _has_same_rows(twin: Manifest, main: Manifest) -> bool:
    """Given that they have as many."""
    return twin.digest == main.digest or twins.is_subsequence(twin.records(), main.records())


def _damage_findings(dataset: Dataset, group: _Group, *, completes_twin: bool) -> list[Finding]:
    """Restore each damaged file that the store has, and drop the rows of the others."""
    findings = []
    lost = set()
    for path in sorted(dataset.having(Condition.DAMAGED, group.files())):
        restore = dataset.view.restore(path, dataset.hashes_of_damaged.get(path))
        if restore is None:
            lost.add(path)
            continue
        summary = f"restore it from the store, as it is damaged: {dataset.checks[path].damage}"
        findings.append(Finding("restore", path, summary, actions=[restore], blocks_resume=True))
    if lost:
        findings.append(_drop_rows(dataset, group, lost, completes_twin=completes_twin))
    return findings


def _drop_rows(dataset: Dataset, group: _Group, lost: set[str], *, completes_twin: bool) -> Finding:
    """Drop the rows that name the `lost` files, and set those aside, so the job redoes them."""
    view = dataset.view

    def names_a_lost_file(record: Any) -> bool:
        return any(path in lost for _, path in datasets.named_files(view.path, record))

    affected = [manifest.log for manifest in group.manifests if manifest.files & lost]
    if completes_twin and len(affected) == 1:
        # The twin lacks these rows now, but will have them once it is completed.
        affected.append(Log(view.folder.at(TWIN)))
    # The twin goes first, then its manifest, then the files: any crash leaves a state with a rule.
    actions: list[Action] = [log.rewrite(drop=names_a_lost_file) for log in reversed(affected)]
    actions += [SetAside(path) for path in sorted(lost)]
    example = min(lost)
    summary = (
        f"drop the rows over {count(len(lost), 'damaged file')}, for the job to redo "
        f"({os.path.relpath(example, view.path)} is damaged: {dataset.checks[example].damage})"
    )
    return Finding("dataset-rows", affected[0].path, summary, actions=actions, blocks_resume=True)


def _reports(dataset: Dataset) -> list[Finding]:
    """What is wrong with the dataset as a whole, and has no repair."""
    findings = list(dataset.rows.conflicts_between_shards)
    for place, named in dataset.rows.outside:
        summary = f"line {place.line} names a path outside the run: {named[:_MAX_PATH_SHOWN]}"
        findings.append(Finding("outside", place.path, summary))
    if dataset.rows.first_missing:
        summary = _for_all(_MISSING, dataset.rows.missing_count)
        findings.append(Finding("dataset-missing", dataset.rows.first_missing, summary))
    for condition, summary in _REPORTED.items():
        paths = dataset.having(condition, dataset.named)
        if paths:
            rule = f"dataset-{condition.value}"
            findings.append(Finding(rule, min(paths), _for_all(summary, len(paths))))
    return findings


def _for_all(summary: str, file_count: int) -> str:
    """What is said of the first of so many files."""
    if file_count == 1:
        return summary
    return f"{summary}; the same goes for {count(file_count - 1, 'other file')}"


def _snapshot(dataset: Dataset, names: set[str]) -> list[Artifact]:
    """The dataset as an artifact, once it has a row."""
    view = dataset.view
    counted = [manifest for path, manifest in dataset.manifests.items() if not path.endswith(TWIN)]
    row_count = sum(manifest.record_count for manifest in counted)
    if not row_count:
        return []
    meta = {"rows": row_count}
    unsound = (dataset.checks[path] for path in dataset.unsound & dataset.named)
    if dataset.rows.first_missing or not all(check.can_be_stored for check in unsound):
        meta["partial"] = True
    plan = _plan(dataset, view.folder, names)
    return [Artifact(view.watch.ref(view.path), view.path, plan=plan, meta=meta, grows=True)]


def _plan(dataset: Dataset, folder: Folder, names: set[str]) -> Plan:
    plan: dict[str, Member | Plan] = {}
    for name in names:
        if name in folder.dirs:
            inner = folder.sub(name)
            plan[name] = _plan(dataset, inner, inner.dirs | inner.files.keys())
            continue
        member = _member(dataset, f"{folder.path}/{name}", folder.files[name])
        if member:
            plan[name] = member
    return plan


def _member(dataset: Dataset, path: str, status: os.stat_result) -> Member | None:
    """How much of a file goes into the snapshot, or None if it is left out."""
    if path in dataset.manifests:
        return Member(status, length=dataset.manifests[path].log.whole_bytes)
    if path in dataset.checks:
        return Member(status) if dataset.checks[path].can_be_stored else None
    if path in dataset.temps:
        return None
    # Any other file may be a log that still grows.
    return Member(status, length=status.st_size)

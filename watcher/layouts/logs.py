"""Append logs of JSON lines: which files are logs, and when one may be repaired."""

import functools
import os
import re
from typing import TypedDict

from runstow.store.producers import datasets, pointers
from runstow.store.producers.datasets import MANIFEST, SHARDS
from runstow.store.system import disk
from runstow.store.system.paths import is_within, upwards
from runstow.store.system.text import shell_word
from runstow.watcher.layouts import log_marks, loose
from runstow.watcher.layouts.findings import Finding, Unit, isolated
from runstow.watcher.layouts.log_repairs import Log, as_report
from runstow.watcher.layouts.view import View
from runstow.watcher.settings import matches

_LOG_NAMES = (MANIFEST, "metrics.jsonl", "events.jsonl")
_MANIFEST_SUFFIX = f"_{MANIFEST}"
_CHECKPOINT = re.compile(r"checkpoint-[0-9]+|checkpoint_step_[0-9]+\.pt")


class _LastSeen(TypedDict):
    """What the memo keeps of a log from one look to the next."""

    size: int
    mtime_ns: int
    is_ended: bool
    has_grown: bool


def is_log(view: View, path: str) -> bool:
    """Whether a file is an append log. Any other `.jsonl` is input, which must not change."""
    folder, name = os.path.split(path)
    if name in _LOG_NAMES:
        return True
    if name.endswith(_MANIFEST_SUFFIX) and f"{folder}/{MANIFEST}" in view.files:
        return True
    if name.endswith(".jsonl") and datasets.is_shard(path):
        return True
    return _is_declared(view, path)


def _is_declared(view: View, path: str) -> bool:
    """Whether the watch's configuration names it as a log."""
    return bool(view.watch.logs) and matches(view.watch.relative(path), view.watch.logs)


def claim(view: View, free: set[str]) -> set[str]:
    names = free - view.folder.dirs
    if not view.watch.logs:
        names = {name for name in names if name.endswith(".jsonl")}
    return {name for name in names if is_log(view, view.folder.at(name))}


def look(view: View, names: set[str]) -> list[Unit]:
    paths = [view.folder.at(name) for name in sorted(names)]
    return [isolated(path, functools.partial(unit, view, path)) for path in paths]


def unit(view: View, path: str, is_in_dataset: bool = False) -> Unit:
    """One log, with its findings. Once they are verified, its whole lines are an artifact."""
    log, is_verified = log_marks.read(view, path)
    was_seen_growing = _was_seen_growing(view, log)
    findings = log.findings()
    roots = [path]
    if not _is_manifest(path):
        # A trainer opens its log anew for each append, so only its other files show it alive.
        roots.append(view.path)

    if findings:
        run = _training_run(view)
        if run:
            roots.append(run)
            if pointers.is_finished(run):
                findings = [as_report(finding, "the run is finished") for finding in findings]
        is_writer_known = run or is_in_dataset or was_seen_growing or _is_declared(view, path)
        if not is_writer_known and (view.is_unattended or _is_in_the_jobs_source(view)):
            findings = _for_an_unknown_writer(view, log, findings)

    length = log.whole_bytes if findings else view.files[path].st_size
    artifacts = [loose.context(view, path, length)] if length and is_verified else []
    return Unit(roots, findings=findings, artifacts=artifacts)


def _is_manifest(path: str) -> bool:
    folder, name = os.path.split(path)
    return name == MANIFEST or name.endswith(_MANIFEST_SUFFIX) or os.path.basename(folder) == SHARDS


def _was_seen_growing(view: View, log: Log) -> bool:
    """Whether a look ever found it longer than the look before, as a job's appends leave it."""
    status = view.files[log.path]
    key = f"growth:{log.path}"
    # A new file that git writes may get the old one's inode number, but not its birth time.
    inode = f"{status.st_ino}-{disk.birth_ns(log.path)}"
    earlier: _LastSeen | None = view.memo.recall(key, inode)
    has_grown = False
    if earlier:
        # A download is seen empty or within a line, and a copy has its mtime set back at its end.
        is_appended = earlier["is_ended"] and 0 < earlier["size"] < status.st_size
        is_set_back = status.st_mtime_ns < earlier["mtime_ns"]
        has_grown = (earlier["has_grown"] or is_appended) and not is_set_back
    seen = _LastSeen(
        size=status.st_size, mtime_ns=status.st_mtime_ns, is_ended=not log.tail, has_grown=has_grown
    )
    view.memo.remember(key, inode, seen)
    return has_grown


def _for_an_unknown_writer(view: View, log: Log, findings: list[Finding]) -> list[Finding]:
    """What is done, unasked, about a file that has a log's name, but may be input or a fixture."""
    if log.is_unended:
        findings = [finding for finding in findings if finding.rule != "log-tail"]
    if not any(_is_checkout(folder) for folder in _folders_up_from(view.path)):
        return findings
    reports = [as_report(finding, "it may be a checkout's own file") for finding in findings]
    for report in reports:
        report.command = f"runstow recover {shell_word(view.path)}"
        report.transient = True
    return reports


def _is_in_the_jobs_source(view: View) -> bool:
    """Whether `run` was given a directory with a checkout, and this is a folder of that."""
    top = view.job_folder
    if not top or view.path == top:
        return False
    folders = _folders_up_from(view.path)
    return any(_is_checkout(folder) for folder in folders if is_within(folder, top))


def _training_run(view: View) -> str | None:
    """The directory, at or above this one and within its watch, that has checkpoints."""
    for folder in _folders_up_from(view.path):
        if not is_within(folder, view.watch.path):
            return None
        is_checkout = _is_checkout(folder)
        if is_checkout and folder != view.path:
            return None  # Its subfolders hold source, whatever was trained at its top.
        names = disk.list_names(folder) + disk.list_names(f"{folder}/checkpoints")
        if any(_CHECKPOINT.fullmatch(name) for name in names):
            return folder
        if is_checkout:
            return None
    return None


def _folders_up_from(path: str) -> list[str]:
    """A folder and those above it, without the root, which counts as neither run nor checkout."""
    return [folder for folder in upwards(path) if folder != "/"]


def _is_checkout(folder: str) -> bool:
    return os.path.lexists(f"{folder}/.git")

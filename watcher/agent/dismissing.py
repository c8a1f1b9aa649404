"""`runstow dismiss`: accepting the findings that `status` lists, and taking that back."""

import os
from collections.abc import Iterator

from runstow.store.errors import InputError, NotFoundError
from runstow.store.repository import Repository
from runstow.store.system.paths import is_within
from runstow.watcher.recovery.dismissals import Dismissals, Subject
from runstow.watcher.recovery.outcomes import Outcome, OutcomeJson
from runstow.watcher.recovery.reports import RunReports
from runstow.watcher.recovery.snapshots.reports import SnapshotReports


def dismiss(repository: Repository, path: str) -> list[Outcome]:
    """Dismiss the findings at or below `path` that need attention, and return them."""
    path = _as_findings_spell_it(path)
    left = [item for item in _reported(repository.open()) if is_within(item["path"], path)]
    subjects = [
        Subject(item["path"], item["rule"], item["text"])
        for item in left
        if item["state"] == "attention"
    ]
    if not subjects:
        why = (
            "; what is waiting can't be dismissed" if left else "; `runstow status` lists what does"
        )
        raise NotFoundError(f"nothing at or below {path} needs attention{why}")
    Dismissals(repository).add(subjects)
    return [Outcome("dismissed", each.path, each.text, each.rule) for each in subjects]


def take_back(repository: Repository, path: str) -> list[Outcome]:
    """Let the dismissed findings at or below `path` need attention again, and return them."""
    path = _as_findings_spell_it(path)
    subjects = Dismissals(repository).remove_within(path)
    if not subjects:
        raise NotFoundError(f"nothing at or below {path} is dismissed")
    return [Outcome("attention", each.path, each.text, each.rule) for each in subjects]


def _as_findings_spell_it(path: str) -> str:
    """A pass resolves the symlinks that lead to a directory, but no symlink to a file."""
    if not path:  # An unset variable must not stand for the working directory.
        raise InputError("the path is empty")
    if os.path.isdir(path):
        return os.path.realpath(path)
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.join(os.path.realpath(folder), name)


def _reported(repository: Repository) -> Iterator[OutcomeJson]:
    for report in RunReports(repository).of_existing_runs():
        yield from report["left"]
    for snapshot_report in SnapshotReports(repository).all():
        if os.path.isdir(snapshot_report["path"]):
            yield from snapshot_report["attention"]

"""How a checkpoint commits the run's CSV logs: it records the size and hash that each had.

They are in its `artifact_commits`, by the log's path in the run. A resume cuts each log back to
that size, so a checkpoint is usable only while every log still starts with those bytes.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from runstow.store.producers.rows import locate

# Gives the SHA-256 of so many bytes at the start of a log. It may answer from memory.
HashStart = Callable[[str, int], str]


class Commit(TypedDict):
    """One log as it was at a save. One that was read from a checkpoint may have any shape."""

    rows: int
    sha256: str | None  # It is None if the log did not exist yet.
    size_bytes: int


def problem(run_folder: str, commits: Mapping[str, Any], hash_start: HashStart) -> str | None:
    """Why the run's logs don't start with what a checkpoint committed, if they don't."""
    for name, commit in commits.items():
        reason = _problem_with_log(run_folder, str(name), commit, hash_start)
        if reason:
            return reason
    return None


def _problem_with_log(run_folder: str, name: str, commit: Any, hash_start: HashStart) -> str | None:
    path = locate(run_folder, name)
    if not path or os.path.realpath(path) != path:
        return f"it commits {name}, which is outside the run or behind a symlink"
    size_bytes = commit.get("size_bytes", 0) if isinstance(commit, dict) else None
    if type(size_bytes) is not int:
        return f"its commit of {name} is malformed"
    if size_bytes <= 0:
        return None
    if not os.path.isfile(path) or os.path.getsize(path) < size_bytes:
        return f"{name} is missing, or shorter than when the checkpoint was saved"
    if hash_start(path, size_bytes) != commit.get("sha256"):
        return f"{name} no longer starts with what it had when the checkpoint was saved"
    return None


def logs_begun_later(run_folder: str, commits: Mapping[str, Commit]) -> list[str]:
    """The paths of the logs that exist now, but did not when the checkpoint was saved."""
    paths = []
    for name, commit in commits.items():
        if commit.get("sha256") is not None:
            continue
        path = locate(run_folder, name)
        if path and os.path.isfile(path):
            paths.append(path)
    return sorted(paths)

"""Walking a watch: each directory with the folders that its layouts claim, and what is skipped."""

import functools
import os
from collections.abc import Callable, Iterator

from runstow.store.errors import RunstowError, describe
from runstow.store.system.paths import is_within
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.recovery.directory import Context, RunDirectory
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.settings import matches

_NEVER_RUNS = (".git", "__pycache__", "node_modules", "lost+found", ".ipynb_checkpoints")


def directories(
    context: Context, start: str, is_wanted: Callable[[str], bool]
) -> Iterator[RunDirectory | Outcome]:
    """`start` and each wanted folder below it that no layout claims, or its error."""
    return _descend(context, start, functools.partial(list_folder, context, start), is_wanted)


def list_folder(context: Context, path: str) -> Folder:
    depth = len(context.watch.relative(path).split("/"))
    return Folder(path, functools.partial(is_skipped, context), depth)


def is_skipped(context: Context, path: str) -> bool:
    if path == context.repository.path:
        return True
    if path.endswith(_NEVER_RUNS) and os.path.basename(path) in _NEVER_RUNS:
        return True
    ignore = context.watch.ignore
    return bool(ignore) and matches(context.watch.relative(path), ignore)


def _descend(
    context: Context, path: str, listing: Callable[[], Folder], is_wanted: Callable[[str], bool]
) -> Iterator[RunDirectory | Outcome]:
    try:
        folder = listing()
    except (OSError, RunstowError) as error:
        yield Outcome("attention", path, describe(error), "unreadable", failed=True)
        return
    if _is_foreign(folder) or is_within(path, context.repository.path):
        return
    directory = RunDirectory(context, folder)
    yield directory
    # Only now, because a layout that fails in its look gives up what it has claimed.
    for name in sorted(folder.dirs - directory.claimed):
        if is_wanted(folder.at(name)):
            list_inner = functools.partial(folder.release, name)
            yield from _descend(context, folder.at(name), list_inner, is_wanted)


def _is_foreign(folder: Folder) -> bool:
    """Whether a folder is a Python environment, or another store."""
    is_store = "store.json" in folder.files and {"blobs", "refs"} <= folder.dirs
    return is_store or "pyvenv.cfg" in folder.files or "conda-meta" in folder.dirs

"""torch.distributed.checkpoint: a folder of .distcp files, and .metadata written last."""

import re
from collections.abc import Iterable

from runstow.watcher.layouts import loose
from runstow.watcher.layouts.findings import Artifact, Finding, Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

_SHARD_SUFFIX = ".distcp"
_METADATA = ".metadata"
_NUMBERED = re.compile(
    r"(?:.*(?:step|iter|checkpoint|ckpt)[-_=]?)?(?P<step>[0-9]{1,18})", re.DOTALL
)


def claim(view: View, free: set[str]) -> set[str]:
    """The files of a directory that is a checkpoint, or else its numbered folders that are.

    Numbered folders are claimed from their parent, because together they are one series.
    """
    folder = view.folder
    files = free - folder.dirs
    if _has_shards(files):
        return files
    numbered = [name for name in free & folder.dirs if _NUMBERED.fullmatch(name)]
    return {name for name in numbered if _has_shards(folder.peek(name))}


def _has_shards(names: Iterable[str]) -> bool:
    return any(name.endswith(_SHARD_SUFFIX) for name in names)


def look(view: View, names: set[str]) -> list[Unit]:
    """A unit for each checkpoint."""
    if names.isdisjoint(view.folder.dirs):
        return [_unit(view, view.folder, view.watch.ref(view.path), names=names)]
    ref = loose.series_ref(view)
    return [_unit(view, view.folder.sub(name), ref, step=_step_of(name)) for name in names]


def _step_of(name: str) -> int | None:
    match = _NUMBERED.fullmatch(name)
    return int(match["step"]) if match else None


def _unit(
    view: View, folder: Folder, ref: str, *, names: set[str] | None = None, step: int | None = None
) -> Unit:
    """The checkpoint that is `names` in `folder`, or all of it."""
    problem = _problem(folder)
    if not problem:
        artifact = Artifact(ref, folder.path, view.plan(folder, names), step=step)
        return Unit([folder.path], artifacts=[artifact])
    summary = f"is not whole: {problem}"
    command = view.get_command(folder.path, ref)
    finding = Finding("distributed", folder.path, summary, command=command, transient=True)
    return Unit([folder.path], findings=[finding])


def _problem(folder: Folder) -> str | None:
    """Why a checkpoint is not whole, if it isn't."""
    metadata = folder.files.get(_METADATA)
    if not metadata or not metadata.st_size:
        return f"it has no {_METADATA}"
    shards = [status for name, status in folder.files.items() if name.endswith(_SHARD_SUFFIX)]
    if not any(shard.st_size for shard in shards):
        return "its data is empty"
    if metadata.st_mtime_ns < max(shard.st_mtime_ns for shard in shards):
        return f"its data is newer than its {_METADATA}, as after an overwrite that died"
    return None

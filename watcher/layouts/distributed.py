"""torch.distributed.checkpoint: a folder of .distcp files, and .metadata written last."""

import re

from runstow.watcher.layouts import loose
from runstow.watcher.layouts.findings import Artifact, Finding, Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

_METADATA = ".metadata"
_STEP = re.compile(r"(?:.*(?:step|iter|checkpoint|ckpt)[-_=]?)?([0-9]{1,18})", re.DOTALL)


def claim(view: View, free: set[str]) -> set[str]:
    """Numbered folders are one series, so they are their parent's; any other stands alone."""
    folder = view.folder
    if any(name.endswith(".distcp") for name in free - folder.dirs):
        return free - folder.dirs
    numbered = filter(_STEP.fullmatch, free & folder.dirs)
    return {name for name in numbered if any(n.endswith(".distcp") for n in folder.peek(name))}


def look(view: View, names: set[str]) -> list[Unit]:
    if not names & view.folder.dirs:
        return [_unit(view, view.folder, names, view.watch.ref(view.path), None)]
    steps = {name: int(match[1]) for name in names if (match := _STEP.fullmatch(name))}
    ref = loose.series_ref(view)
    return [_unit(view, view.folder.sub(name), None, ref, step) for name, step in steps.items()]


def _unit(view: View, folder: Folder, names: set[str] | None, ref: str, step: int | None) -> Unit:
    shards = [status for name, status in folder.files.items() if name.endswith(".distcp")]
    metadata = folder.files.get(_METADATA)
    if not metadata or not metadata.st_size:
        problem = f"it has no {_METADATA}"
    elif not any(shard.st_size for shard in shards):
        problem = "its data is empty"
    elif metadata.st_mtime_ns < max(shard.st_mtime_ns for shard in shards):
        problem = f"its data is newer than its {_METADATA}, as after an overwrite that died"
    else:
        return Unit([folder.path], [], [Artifact(ref, folder.path, view.plan(folder, names), step)])
    finding = Finding("distributed", folder.path, f"is not whole: {problem}", transient=True)
    finding.command = view.get_command(folder.path, ref)
    return Unit([folder.path], [finding])

"""torch.distributed.checkpoint: a .distcp file from each rank, and then the metadata."""

from collections.abc import Iterable

from runstow.store.tensors.formats.names import is_shard_metadata_name, is_shard_name
from runstow.watcher.layouts import in_place, roles, saves, series
from runstow.watcher.layouts.findings import Artifact, Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.saves import Framework, Save
from runstow.watcher.layouts.view import View

# Lightning's sharded checkpoints are such folders, named *.ckpt, with this file last.
_LIGHTNING_LAST = "meta.pt"


def claim(view: View, free: set[str]) -> set[str]:
    """The files of a directory that is a checkpoint, or else its numbered folders that are.

    Numbered folders are claimed from their parent, because together they are one series.
    """
    files = free - view.folder.dirs
    if _has_shards(files):
        return files
    claimed = set()
    for family in series.families(view, free):
        with_shards = {name for name in family if _has_shards(view.folder.peek(name))}
        if with_shards:
            claimed |= with_shards
            claimed.update(name for name in family if _is_only_begun(view.folder, name))
    return claimed


def _has_shards(names: Iterable[str]) -> bool:
    return any(map(is_shard_name, names))


def _is_only_begun(parent: Folder, name: str) -> bool:
    try:
        folder = parent.sub(name)
    except PermissionError:
        return False
    names = [*folder.files, *folder.others]
    return not folder.dirs and all(roles.is_temp(n) or is_shard_metadata_name(n) for n in names)


def look(view: View, names: set[str]) -> list[Unit]:
    if not names.isdisjoint(view.folder.dirs):
        return series.look(view, names, _DISTRIBUTED)
    lack = saves.lacking_metadata(view.folder)
    if not lack and _lacks_lightnings_last(view.folder) and view.has_job_died_in(view.path):
        lack = f"it has no {_LIGHTNING_LAST}"
    is_last = _LIGHTNING_LAST.__eq__ if _LIGHTNING_LAST in names else is_shard_metadata_name
    torn = in_place.unit_if_torn(view, names, is_last, lack)
    if torn:
        return [torn]
    artifact = Artifact(view.watch.ref(view.path), view.path, view.plan(view.folder, names))
    return [Unit([view.run_path], artifacts=[artifact])]


def _lacks_lightnings_last(folder: Folder) -> bool:
    return folder.name.endswith(".ckpt") and _LIGHTNING_LAST not in folder.files


def _lack(view: View, folder: Folder, whole: Save | None) -> str | None:
    if not _has_shards(folder.files):
        return "it has no shards"
    lack = saves.lacking_metadata(folder)
    if lack:
        return lack
    if whole is None:
        is_cut_short = _lacks_lightnings_last(folder) and view.has_job_died_in(folder.path)
        return f"it has no {_LIGHTNING_LAST}" if is_cut_short else None
    # Ranks that save without collectives each finish alone.
    absent = set(filter(is_shard_metadata_name, whole.folder.files)) - folder.files.keys()
    if absent and view.has_job_died_in(folder.path):
        return f"it lacks {min(absent)}"
    return saves.lacking_state(folder, whole)


def _artifacts(view: View, save: Save) -> list[Artifact]:
    if save.folder.name[-1].isdigit() and not save.folder.name.startswith("epoch"):
        return series.as_one_of_the_series(view, save)
    return series.as_files(view, save)


_DISTRIBUTED = Framework(_lack, _artifacts, lambda save: False, report_rule="distributed")

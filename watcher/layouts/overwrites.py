"""Checkpoints that a job overwrites in place, so that a kill destroys the only one.

The repair puts back the newest whole version. That is right for a checkpoint alone: an older
version of any other file would pass for the new result.
"""

import os
from collections.abc import Callable, Iterable

from runstow.store.repairs.file_states import existing_state_of
from runstow.store.repository import checkpoint_names
from runstow.store.system import disk
from runstow.store.system.source import open_file
from runstow.store.system.text import count
from runstow.store.tensors.formats import detect
from runstow.store.tensors.formats.tensor import Contents
from runstow.watcher.layouts import roles
from runstow.watcher.layouts.findings import Action, Finding, SetAside, Write
from runstow.watcher.layouts.past import StoredFile
from runstow.watcher.layouts.view import View

_RULE = "overwritten"
# What scripts call the counter in a checkpoint, the finest first.
_COUNTERS = ("global_step", "step", "iter_num", "iteration", "epoch")


def torn_file(view: View, path: str, problem: str, refs: list[str]) -> Finding | None:
    """The repair or the report, or None if the file is no checkpoint. `refs` may have it."""
    name = os.path.basename(path)
    version = newest_version(view, path, refs)
    is_checkpoint = roles.is_checkpoint(name) or (version and _has_training_state(view, version))
    if version and is_checkpoint:
        return _put_back_file(view, path, problem, version)
    if _is_above_a_whole_one(view, path):
        return set_aside(path, f"is half-written ({problem})")
    if not is_checkpoint:
        return None
    has_step = checkpoint_names.step_in(name) is not None
    # A name without a step may have been overwritten, so there only a death shows a first save.
    if (has_step or view.has_job_died_in(path)) and _is_first_save(view, path, refs):
        return set_aside(path, f"is the run's first save, and is torn ({problem})")
    parts = _parts_of_a_first_save(view, path)
    if parts:
        finding = set_aside(path, f"is torn ({problem}), with the rest of the run's first save")
        finding.actions = [SetAside(part) for part in parts]
        return finding
    summary = f"is damaged, and no whole version of it is stored: {problem}"
    blocks_resume = all(step < 0 for step in _distances_to_whole_ones(view, path))
    return Finding("damaged-file", path, summary, blocks_resume=blocks_resume, transient=True)


def newest_version(view: View, path: str, refs: list[str]) -> StoredFile | None:
    versions = view.past.of_file(path, refs)
    return next((each for each in versions if view.is_stored_whole(each.hash)), None)


def set_aside(path: str, reason: str) -> Finding:
    summary = f"set it aside, as it {reason}"
    return Finding("half-written", path, summary, actions=[SetAside(path)], blocks_resume=True)


def _put_back_file(view: View, path: str, problem: str, version: StoredFile) -> Finding:
    folder, name = os.path.split(path)
    parts = _parts_of_its_save(view, folder)
    if name not in parts:
        actions = [_putting_back(view, path, version)]
        return _put_back(path, problem, actions, _step_in(view, name, version))
    # The other files may be of the new save already, and must not be mixed with the old one.
    finding = put_back_folder(view, folder, parts, problem, roles.is_optimizer_state)
    if finding:
        finding.path = path
        return finding
    summary = f"is damaged, and its save is not stored as a whole: {problem}"
    command = view.get_command(path)
    return Finding(
        "damaged-file", path, summary, command=command, blocks_resume=True, transient=True
    )


def _parts_of_its_save(view: View, folder: str) -> set[str]:
    """The files of a save that keeps the weights and the optimizer's state apart."""
    names = [name for name in _names_in(view, folder) if checkpoint_names.step_in(name) is None]
    if not any(map(roles.is_optimizer_state, names)):
        return set()
    return set(filter(roles.is_part_of_a_save, names))


def _names_in(view: View, folder: str) -> Iterable[str]:
    return next(each for each in view.folders if each.path == folder).files


def _is_above_a_whole_one(view: View, path: str) -> bool:
    distances = _distances_to_whole_ones(view, path)
    return bool(distances) and max(distances) < 0


def _distances_to_whole_ones(view: View, path: str) -> list[int]:
    """By how many steps the whole files of a numbered file's family are ahead of it."""
    folder, name = os.path.split(path)
    checkpoints = checkpoint_names.checkpoints_among(list(_names_in(view, folder)))
    own = checkpoints.get(name)
    if own is None or own.step is None or roles.is_array(name):
        return []
    return [
        (other.step or 0) - own.step
        for other in checkpoints.values()
        if other.family == own.family and not view.damage(f"{folder}/{other.path}")
    ]


def _is_first_save(view: View, path: str, refs: list[str]) -> bool:
    folder, name = os.path.split(path)
    if name.startswith("best") and view.has_job_died_in(path):
        return True  # It is the first of its name, and no job resumes from it.
    others = set(filter(roles.is_checkpoint, _names_in(view, folder))) - {name}
    if any(not view.damage(f"{folder}/{other}") for other in others):
        return False
    return not view.past.has_had_a_save(path, refs)


# A save of several files.


def _parts_of_a_first_save(view: View, path: str) -> list[str]:
    """The files of a save in whose last file the job died, if each was written only once."""
    folder, name = os.path.split(path)
    names = _parts_of_its_save(view, folder)
    death = view.death_in(path)
    if name not in names or death is None:
        return []
    paths = [f"{folder}/{each}" for each in sorted(names)]
    for other in set(paths) - {path}:
        born_ns = disk.birth_ns(other)
        written_ns = view.files[other].st_mtime_ns
        if not death.job_started < born_ns / 1e9 or written_ns > disk.birth_ns(path):
            return []
        versions = view.past.of_file(other, [view.watch.ref(other)])
        if any(born_ns <= version.mtime_ns < written_ns for version in versions):
            return []
    return paths if len(paths) > 1 else []


def overwrite_problem(
    view: View, folder: str, names: set[str], is_last: Callable[[str], object]
) -> str | None:
    """Why the sound files `names` are of two saves, if they are.

    A copy also leaves the last file older than the others. So that counts only if a job died
    here, or if the newer file has changed since it was stored.
    """
    mtimes = {name: view.files[f"{folder}/{name}"].st_mtime_ns for name in names}
    last = max(filter(is_last, names), key=mtimes.__getitem__, default=None)
    if last is None:
        return None
    newer = sorted(name for name in names if mtimes[name] > mtimes[last])
    if not newer:
        return None
    stored = next(view.past.of_folder(folder), {})
    for name in newer:
        is_rewritten = name in stored and stored[name].mtime_ns != mtimes[name]
        if is_rewritten or view.has_job_died_in(f"{folder}/{name}"):
            return f"{name} is newer than {last}, as after an overwrite that died"
    return None


def put_back_folder(
    view: View, folder: str, names: set[str], problem: str, is_last: Callable[[str], object]
) -> Finding | None:
    """The repair that returns the files `names` to the newest stored save, if there is one."""
    for stored in view.past.of_folder(folder):
        # A snapshot may have been taken between two files of a save.
        saved = {name: stored[name] for name in stored if name in names or is_last(name)}
        if not _is_one_save(view, saved, is_last):
            continue
        actions: list[Action] = [SetAside(f"{folder}/{name}") for name in names - saved.keys()]
        for name, version in sorted(saved.items(), key=lambda pair: pair[1].mtime_ns):
            if not _is_in_place(view, f"{folder}/{name}", version):
                actions.append(_putting_back(view, f"{folder}/{name}", version))
        if not actions:
            return None
        steps = (_step_in(view, name, version) for name, version in saved.items())
        return _put_back(folder, problem, actions, next(filter(None, steps), ""))
    return None


def _is_in_place(view: View, path: str, version: StoredFile) -> bool:
    status = view.files.get(path)
    if status is None or view.damage(path):
        return False
    return status.st_size == version.size_bytes and status.st_mtime_ns == version.mtime_ns


def _is_one_save(
    view: View, saved: dict[str, StoredFile], is_last: Callable[[str], object]
) -> bool:
    ends_ns = [version.mtime_ns for name, version in saved.items() if is_last(name)]
    weights = [version for name, version in saved.items() if roles.is_weights(name)]
    if not ends_ns or any(version.mtime_ns > max(ends_ns) for version in weights):
        return False
    return all(view.is_stored_whole(each.hash, name) for name, each in saved.items())


def _putting_back(view: View, path: str, version: StoredFile) -> Action:
    """It gets its old mtime, by which frameworks choose the newest."""
    status = view.files.get(path)
    like = existing_state_of(path if status else os.path.dirname(path))
    if status is None:
        like["type"] = "file"
        like["mode"] &= 0o666
    like["mtime_ns"] = version.mtime_ns
    blocks = view.read_stored
    return Write(path, lambda sink: sink.write_each(blocks(version.hash)), version.size_bytes, like)


def _put_back(path: str, problem: str, actions: list[Action], step: str) -> Finding:
    what = step or "its last whole version"
    if len(actions) > 1:
        what += f" in {count(len(actions), 'file')}"
    summary = f"put back {what}, as an overwrite tore it ({problem})"
    return Finding(_RULE, path, summary, actions=actions, blocks_resume=True)


def _step_in(view: View, name: str, version: StoredFile) -> str:
    """Such as "step 100" or "epoch 3", or empty if nothing tells."""
    contents = view.stored_contents(version.hash)
    fields = contents.fields if contents else {}
    for counter in _COUNTERS:
        if type(fields.get(counter)) is int:
            return f"{'epoch' if counter == 'epoch' else 'step'} {fields[counter]}"
    step = checkpoint_names.step_in(name)
    return "" if step is None else f"step {step}"


def _has_training_state(view: View, version: StoredFile) -> bool:
    contents = view.stored_contents(version.hash)
    if contents is None or contents.format != "torch":
        return False
    return any(key in _COUNTERS or key.startswith("optim") for key in _keys_in(contents))


def has_optimizer_state(path: str) -> bool:
    """Whether a file has an optimizer's state among its keys."""
    with open_file(path) as source:
        contents = detect.read_if_sound(source)
    return contents is not None and any(key.startswith("optim") for key in _keys_in(contents))


def _keys_in(contents: Contents) -> list[str]:
    keys = [*contents.fields, *contents.opaque, *(tensor.name for tensor in contents.tensors)]
    return list(map(str, keys))

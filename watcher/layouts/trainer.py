"""Hugging Face Trainer: checkpoint-N folders, of which a resume takes the highest unchecked.

The Trainer writes trainer_state.json last. A folder without it is either half-written, or a model
that a script saved under such a name on purpose, and much of this module tells the two apart.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runstow.store.errors import InputError
from runstow.store.system.source import read_small
from runstow.store.system.text import shell_word
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.layouts import loose, roles
from runstow.watcher.layouts.findings import (
    Action,
    Artifact,
    Finding,
    KeepAs,
    SetAside,
    Unit,
    unchecked,
)
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

_CHECKPOINT = re.compile(r"checkpoint-[0-9]{1,18}")
_STATE = "trainer_state.json"
_MAX_JSON_BYTES = 512 << 20
# How the names of the tensor files that are not the model's weights begin.
_NOT_WEIGHTS = ("optimizer", "scheduler", "rng_state", "scaler", "training_args", "random_states")
# All else that a Trainer's folder may have before its weights are there.
_COMPANION = re.compile(
    r"""
    .*config.*\.json | .*\.index\.json | README\.md | modules\.json | .*\.py | latest
    | (?:tokenizer|vocab|merges|special_tokens|added_tokens|chat_template|spiece).*
    """,
    re.DOTALL | re.VERBOSE,
)
_OPTIMIZER_STATE = re.compile(r"optimizer.*|.*optim_states\.pt", re.DOTALL)
# What scripts write beside the checkpoints once training has ended.
_RESULTS = (_STATE, "all_results.json", "train_results.json", "completed")
# A script may write its results this long before it saves its final model.
_RESULTS_SLACK_NS = 60 * 10**9
# Other ranks' files can land after trainer_state.json.
_SETTLE_SECONDS = 10


@dataclass
class _Checkpoint:
    """One checkpoint-N folder, as it was checked."""

    folder: Folder
    step: int
    problem: str | None  # Why it is not whole: a file is damaged, or the last one is missing.
    has_sound_weights: bool  # It has weights, and none of its tensor files is damaged.
    has_optimizer_state: bool

    @property
    def has_state(self) -> bool:
        return _STATE in self.folder.files


def claim(view: View, free: set[str]) -> set[str]:
    return {name for name in free & view.folder.dirs if _CHECKPOINT.fullmatch(name)}


def look(view: View, names: set[str]) -> list[Unit]:
    """One unit, in which each folder is a checkpoint of the series, a model, or a finding."""
    with suppress(PermissionError, InputError):  # Each folder's own check reports these.
        names = names - _of_another_framework(view, names)
    if not names:
        return []
    unit = Unit([view.path])
    series: list[_Checkpoint] = []  # In the order of their steps.
    for name in sorted(names, key=_step_of):
        try:
            series.append(_check(view, name))
        except FileNotFoundError:  # The job has deleted something: the directory is listed again.
            raise
        except Exception as error:
            finding = unchecked(view.folder.at(name), error)
            finding.blocks_resume = name == max(names, key=_step_of)
            unit.findings.append(finding)
    for checkpoint in reversed(series):
        if not checkpoint.problem:
            artifact = _series_artifact(view, checkpoint)
        elif _is_model(view, checkpoint, series):
            artifact = _model_artifact(view, checkpoint)
        else:
            unit.findings.append(_finding(view, checkpoint, series))
            continue
        if checkpoint is series[-1]:
            artifact.settle_seconds = _SETTLE_SECONDS
        unit.artifacts.append(artifact)
    return [unit]


def _of_another_framework(view: View, names: set[str]) -> set[str]:
    """Other jobs use these names too, for weights in any format. Snapshots judge those folders."""
    folders = {name: view.folder.sub(name) for name in names}
    if any(_STATE in folder.files for folder in folders.values()):
        return set()
    unknown = {name for name, folder in folders.items() if not _has_weights(folder)}
    paths = (path for name in unknown for path, _ in folders[name].walk())
    if all(_may_precede_weights(os.path.basename(path)) for path in paths):
        return set()
    return unknown


def _may_precede_weights(name: str) -> bool:
    if roles.is_temp(name) or roles.is_hidden(name) or name.startswith(_NOT_WEIGHTS):
        return True
    return _COMPANION.fullmatch(name) is not None


def _step_of(name: str) -> int:
    return int(name.removeprefix("checkpoint-"))


def _series_artifact(view: View, checkpoint: _Checkpoint) -> Artifact:
    folder = checkpoint.folder
    return Artifact(loose.series_ref(view), folder.path, view.plan(folder), step=checkpoint.step)


def _model_artifact(view: View, checkpoint: _Checkpoint) -> Artifact:
    """A model has a ref of its own, outside the series."""
    folder = checkpoint.folder
    is_final = _has_finished(view, checkpoint)
    return Artifact(
        view.watch.ref(folder.path),
        folder.path,
        view.plan(folder),
        meta={"step": checkpoint.step, "final": is_final},
        meta_is_news=is_final,  # The same bytes may have been stored while the job ran.
    )


# Whether a folder is whole.


def _check(view: View, name: str) -> _Checkpoint:
    folder = view.folder.sub(name)
    weights_problem = _weights_problem(view, folder)
    return _Checkpoint(
        folder=folder,
        step=_step_of(name),
        problem=_state_problem(view, folder) or weights_problem,
        has_sound_weights=not weights_problem,
        has_optimizer_state=_has_optimizer_state(folder),
    )


def _state_problem(view: View, folder: Folder) -> str | None:
    if _is_accelerate(folder):
        return None
    if _STATE not in folder.files:
        return f"it has no {_STATE}"
    path = folder.at(_STATE)
    is_whole = view.once("json", [path], lambda: _read_object(path) is not None)
    return None if is_whole else f"its {_STATE} is torn"


def _is_accelerate(folder: Folder) -> bool:
    """Whether accelerate wrote it, which ends with random_states_* and has no trainer state."""
    if _STATE in folder.files:
        return False
    return any(name.startswith("random_states_") for name in folder.files)


def _weights_problem(view: View, folder: Folder) -> str | None:
    """What is wrong with a folder's weights and other tensor files, if anything is."""
    for name in folder.files:
        if name.endswith(".index.json"):
            problem = _index_problem(folder, name)
            if problem:
                return problem
    damage = _damaged_files(view, folder)
    if damage:
        first = min(damage)
        return f"{os.path.relpath(first, folder.path)}: {damage[first]}"
    if not _has_weights(folder):
        return "it has no weights"
    return None


def _index_problem(folder: Folder, name: str) -> str | None:
    """Why the index of a sharded model, or the shards that it names, are not all there."""
    index = _read_object(folder.at(name)) or {}
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict):
        return f"its {name} is torn"
    shards = {str(shard) for shard in weight_map.values()}
    absent = shards - folder.files.keys() - folder.others.keys()
    return f"it lacks {min(absent)}" if absent else None


def _damaged_files(view: View, folder: Folder) -> dict[str, str]:
    """What is wrong with each damaged tensor file in a folder or below it, by path."""
    paths = [path for path, _ in folder.walk() if is_tensor_name(os.path.basename(path))]
    damage = {}
    for path in sorted(paths):
        problem = view.damage(path)
        if problem:
            damage[path] = problem
    return damage


def _has_weights(folder: Folder) -> bool:
    for inner in folder.descend():
        for name in (*inner.files, *inner.others):
            has_tensors = is_tensor_name(name) or name.endswith((".bin", ".distcp"))
            if has_tensors and not name.startswith(_NOT_WEIGHTS):
                return True
    return False


def _has_optimizer_state(folder: Folder) -> bool:
    for inner in folder.descend():
        if any(_OPTIMIZER_STATE.fullmatch(name) for name in (*inner.files, *inner.dirs)):
            return True
    return False


def _read_object(path: str) -> dict[str, Any] | None:
    """The JSON object in a file, or None if it is torn or has anything else."""
    try:
        value = json.loads(read_small(path, _MAX_JSON_BYTES))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


# Whether a folder that is not whole is a model.


def _is_model(view: View, checkpoint: _Checkpoint, series: list[_Checkpoint]) -> bool:
    """Whether a folder lacks the trainer's state on purpose, as `save_model` leaves one."""
    if checkpoint.has_state or not checkpoint.has_sound_weights:
        return False
    if _has_finished(view, checkpoint):
        return True
    if any(other.has_state for other in series):
        resume_step = _newest_resumable_step(series)
        is_passed = resume_step is not None and checkpoint.step < resume_step
        return is_passed and not checkpoint.has_optimizer_state
    # No folder has the state, so this script saves only models, unless the Trainer itself died in
    # its first save: it writes its arguments and the optimizer's state just before its own.
    has_arguments = "training_args.bin" in checkpoint.folder.files
    is_first_save = len(series) == 1 and has_arguments and checkpoint.has_optimizer_state
    return not is_first_save


def _newest_resumable_step(series: list[_Checkpoint]) -> int | None:
    steps = [other.step for other in series if other.has_state and not other.problem]
    return max(steps, default=None)


def _has_finished(view: View, checkpoint: _Checkpoint) -> bool:
    """Whether the run ended with this folder. Older results are those of a run that was resumed."""
    final_step = _final_step(view)
    if final_step is not None and final_step >= checkpoint.step:
        return True
    if checkpoint.has_optimizer_state:
        return False  # A script around a job that died may exit with 0, and write results too.
    written_ns = max((status.st_mtime_ns for _, status in checkpoint.folder.walk()), default=0)
    if view.job_succeeded or _was_stored_as_final(view, checkpoint, written_ns):
        return True
    if final_step is not None:
        return False
    files = view.folder.files
    results = [files[name] for name in _RESULTS if name in files]
    return any(status.st_mtime_ns >= written_ns - _RESULTS_SLACK_NS for status in results)


def _final_step(view: View) -> int | None:
    """The step in the state that a run saves beside its checkpoints as it ends, if it has."""
    if _STATE not in view.folder.files:
        return None
    path = view.folder.at(_STATE)

    def read() -> int | None:
        state = _read_object(path) or {}
        step = state.get("global_step")
        return step if isinstance(step, int) else None

    return view.once("last step", [path], read)


def _was_stored_as_final(view: View, checkpoint: _Checkpoint, written_ns: int) -> bool:
    """Whether `run`, which alone sees a job's exit status, stored this very version as final."""
    for entry in view.entries(view.watch.ref(checkpoint.folder.path)):
        if entry.meta.get("final") and entry.record.get("mtime_ns") == written_ns:
            return True
    return False


# What to do about a folder that is neither whole nor a model.


def _finding(view: View, checkpoint: _Checkpoint, series: list[_Checkpoint]) -> Finding:
    restore = _restore(view, checkpoint)
    if restore:
        return restore
    is_trainers = not _is_accelerate(checkpoint.folder)
    resume_step = _newest_resumable_step(series)
    is_above_a_whole_one = resume_step is not None and checkpoint.step > resume_step
    if is_trainers and is_above_a_whole_one and not _has_finished(view, checkpoint):
        return _set_aside(view, checkpoint)
    return _report(view, checkpoint, blocks_resume=is_trainers and checkpoint is series[-1])


def _restore(view: View, checkpoint: _Checkpoint) -> Finding | None:
    """The repair of those damaged files whose very versions the store has, if there are any."""
    folder = checkpoint.folder
    actions: list[Action] = []
    for path in _damaged_files(view, folder):
        action = view.restore(path)
        if action:
            actions.append(action)
    if not actions:
        return None
    return Finding(
        "restore",
        folder.path,
        f"restore its damaged files from the store ({checkpoint.problem})",
        actions=actions,
        blocks_resume=True,
        keeps_mtime_of=[folder.path],  # The Trainer deletes old checkpoints by their mtimes.
    )


def _set_aside(view: View, checkpoint: _Checkpoint) -> Finding:
    path = checkpoint.folder.path
    summary = f"set it aside, as it is half-written ({checkpoint.problem})"
    finding = Finding("trainer-half", path, summary, actions=[SetAside(path)], blocks_resume=True)
    if checkpoint.has_sound_weights and not checkpoint.has_optimizer_state:
        ref = view.watch.ref(path)
        finding.summary += f"; it may be a final model, so keep it as {ref}"
        finding.keep_as = KeepAs(ref, checkpoint.step)
    return finding


def _report(view: View, checkpoint: _Checkpoint, *, blocks_resume: bool) -> Finding:
    folder = checkpoint.folder
    command = view.get_command(folder.path, loose.series_ref(view))
    if blocks_resume and not command:
        out_of_the_way = view.folder.at(f"torn-{folder.name}")
        command = f"mv {shell_word(folder.path)} {shell_word(out_of_the_way)}"
    return Finding(
        "trainer-incomplete",
        folder.path,
        f"is not whole: {checkpoint.problem}",
        command=command,
        blocks_resume=blocks_resume,
        transient=True,
    )

"""Hugging Face Trainer: checkpoint-N folders, of which a resume takes the highest unchecked."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from runstow.store.system.source import read_small
from runstow.store.system.text import shell_word
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.layouts import loose
from runstow.watcher.layouts.findings import Artifact, Finding, KeepAs, SetAside, Unit, unchecked
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

_CHECKPOINT = re.compile(r"checkpoint-([0-9]{1,18})")
_STATE = "trainer_state.json"
_NO_WEIGHTS = ("optimizer", "scheduler", "rng_state", "scaler", "training_args", "random_states")
_OPTIMIZER_STATE = re.compile(r"optimizer.*|.*optim_states\.pt", re.DOTALL)
# What scripts write beside the checkpoints once training has ended.
_RESULTS = (_STATE, "all_results.json", "train_results.json", "completed")
_RESULTS_SLACK_NS = 60 * 10**9
# Other ranks' files can land after trainer_state.json.
_SETTLE_SECONDS = 10


def claim(view: View, free: set[str]) -> set[str]:
    return set(filter(_CHECKPOINT.fullmatch, free & view.folder.dirs))


@dataclass
class _Saved:
    """One checkpoint-N folder."""

    folder: Folder
    step: int
    problem: str | None  # with any of its files, or that it lacks the last one
    has_sound_files: bool
    has_optimizer_state: bool


def look(view: View, names: set[str]) -> list[Unit]:
    unit = Unit([view.path])
    saves = []
    for name in sorted(names, key=_step_of):
        try:
            saves.append(_read(view, name))
        except FileNotFoundError:
            raise
        except Exception as error:
            finding = unchecked(view.folder.at(name), error)
            finding.blocks_resume = name == max(names, key=_step_of)
            unit.findings.append(finding)
    for saved in reversed(saves):
        settle = _SETTLE_SECONDS if saved is saves[-1] else 0
        path = saved.folder.path
        if not saved.problem:
            plan = view.plan(saved.folder)
            ref = loose.series_ref(view)
            unit.artifacts.append(Artifact(ref, path, plan, saved.step, settle_seconds=settle))
        elif _is_model(view, saved, saves):
            plan = view.plan(saved.folder)
            meta = {"step": saved.step, "final": _has_finished(view, saved)}
            ref = view.watch.ref(path)
            model = Artifact(ref, path, plan, meta=meta, settle_seconds=settle)
            model.meta_is_news = bool(meta["final"])  # it may have been stored while the job ran
            unit.artifacts.append(model)
        else:
            unit.findings.append(_finding(view, saved, saves))
    return [unit]


def _step_of(name: str) -> int:
    return int(name.partition("-")[2])


def _read(view: View, name: str) -> _Saved:
    folder = view.folder.sub(name)
    damage = _damage(view, folder)
    problem = damage
    if _STATE not in folder.files and not _is_accelerate(folder):
        problem = f"it has no {_STATE}"
    elif _STATE in folder.files and not _has_whole_state(view, folder):
        problem = f"its {_STATE} is torn"
    inner_names = (name for inner in folder.descend() for name in (*inner.files, *inner.dirs))
    has_optimizer_state = any(map(_OPTIMIZER_STATE.fullmatch, inner_names))
    return _Saved(folder, _step_of(name), problem, not damage, has_optimizer_state)


def _resumable_steps(saves: list[_Saved]) -> list[int]:
    return [saved.step for saved in saves if not saved.problem and _STATE in saved.folder.files]


def _is_model(view: View, saved: _Saved, saves: list[_Saved]) -> bool:
    """Whether a folder lacks the trainer's state on purpose, as `save_model` leaves one."""
    if not saved.has_sound_files or _STATE in saved.folder.files:
        return False
    if _has_finished(view, saved):
        return True
    if any(_STATE in other.folder.files for other in saves):
        is_passed = saved.step < max(_resumable_steps(saves), default=0)
        return is_passed and not saved.has_optimizer_state
    # No folder has the state. But the Trainer itself writes one after the optimizer's.
    is_trainers = saved.has_optimizer_state and "training_args.bin" in saved.folder.files
    return not (is_trainers and len(saves) == 1)


def _has_finished(view: View, saved: _Saved) -> bool:
    """Whether the run ended with this folder. Older results are those of a run that was resumed."""
    files = view.folder.files
    last_step = _last_step(view) if _STATE in files else None
    if last_step is not None and last_step >= saved.step:
        return True
    if saved.has_optimizer_state:
        return False  # a script around a job that died may exit 0, and write results too
    written_ns = max((status.st_mtime_ns for _, status in saved.folder.walk()), default=0)
    if view.job_succeeded or _was_stored_as_final(view, saved, written_ns):
        return True
    results = [files[name].st_mtime_ns for name in _RESULTS if name in files]
    return last_step is None and any(ns >= written_ns - _RESULTS_SLACK_NS for ns in results)


def _was_stored_as_final(view: View, saved: _Saved, written_ns: int) -> bool:
    """Only `run` sees a job's exit status. The entry that it made tells everyone else."""
    moves = view.entries(view.watch.ref(saved.folder.path))
    return any(m.meta.get("final") and m.record.get("mtime_ns") == written_ns for m in moves)


def _last_step(view: View) -> int | None:
    """The step in the state that a run saves beside its checkpoints as it ends."""
    path = view.folder.at(_STATE)

    def read() -> int | None:
        state = _json(path)
        step = state.get("global_step") if isinstance(state, dict) else None
        return step if isinstance(step, int) else None

    return view.once("last step", [path], read)


def _finding(view: View, saved: _Saved, saves: list[_Saved]) -> Finding:
    folder = saved.folder
    restores = list(filter(None, map(view.restore, _damaged(view, folder))))
    if restores:
        summary = f"restore its damaged files from the store ({saved.problem})"
        finding = Finding("restore", folder.path, summary, [*restores], blocks_resume=True)
        finding.keeps_mtime_of = [folder.path]  # the Trainer rotates checkpoints by it
        return finding
    resumable = _resumable_steps(saves)
    is_above_a_whole_one = bool(resumable) and saved.step > max(resumable)
    if is_above_a_whole_one and not _is_accelerate(folder) and not _has_finished(view, saved):
        return _setting_aside(view, saved)
    finding = Finding("trainer-incomplete", folder.path, f"is not whole: {saved.problem}")
    finding.transient = True
    finding.blocks_resume = saved is saves[-1] and not _is_accelerate(folder)
    finding.command = view.get_command(folder.path, loose.series_ref(view))
    if finding.blocks_resume and not finding.command:
        out_of_the_way = view.folder.at(f"torn-{folder.name}")
        finding.command = f"mv {shell_word(folder.path)} {shell_word(out_of_the_way)}"
    return finding


def _setting_aside(view: View, saved: _Saved) -> Finding:
    path = saved.folder.path
    summary = f"set it aside, as it is half-written ({saved.problem})"
    finding = Finding("trainer-half", path, summary, [SetAside(path)], blocks_resume=True)
    if saved.has_sound_files and not saved.has_optimizer_state:
        ref = view.watch.ref(path)
        finding.summary += f"; it may be a final model, so keep it as {ref}"
        finding.keep_as = KeepAs(ref, saved.step)
    return finding


def _is_accelerate(folder: Folder) -> bool:
    """accelerate has the same folder names, and ends with these files and no trainer state."""
    return _STATE not in folder.files and any(n.startswith("random_states_") for n in folder.files)


def _damaged(view: View, folder: Folder) -> dict[str, str]:
    paths = sorted(path for path, _ in folder.walk() if is_tensor_name(os.path.basename(path)))
    return {path: problem for path in paths if (problem := view.damage(path))}


def _json(path: str) -> Any:
    try:
        return json.loads(read_small(path, 512 << 20))
    except (ValueError, RecursionError):
        return None


def _has_whole_state(view: View, folder: Folder) -> bool:
    path = folder.at(_STATE)
    return view.once("json", [path], lambda: isinstance(_json(path), dict))


def _damage(view: View, folder: Folder) -> str | None:
    """What is wrong with a folder's weights and other tensor files."""
    for name in (name for name in folder.files if name.endswith(".index.json")):
        index = _json(folder.at(name))
        shards = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(shards, dict):
            return f"its {name} is torn"
        if absent := sorted(
            {str(s) for s in shards.values()} - folder.files.keys() - folder.others.keys()
        ):
            return f"it lacks {absent[0]}"
    for path, problem in _damaged(view, folder).items():
        return f"{os.path.relpath(path, folder.path)}: {problem}"
    names = [name for inner in folder.descend() for name in (*inner.files, *inner.others)]
    weights = (n for n in names if is_tensor_name(n) or n.endswith((".bin", ".distcp")))
    return (
        None if any(not name.startswith(_NO_WEIGHTS) for name in weights) else "it has no weights"
    )

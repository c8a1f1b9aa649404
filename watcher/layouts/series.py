"""The rules for a series of numbered checkpoint folders, whichever framework writes them.

A job resumes from the highest folder, unchecked. One that lacks its last file is either
half-written, or a model that a script saved so on purpose, and much of this tells the two apart.
"""

import functools
import re
from collections.abc import Callable, Iterable

from runstow.store.repository import checkpoint_names
from runstow.store.system.text import shell_word
from runstow.store.tensors.formats.names import is_shard_name
from runstow.watcher.layouts import loose, overwrites, roles, saves, trainer_metrics
from runstow.watcher.layouts.findings import Action, Artifact, Finding, KeepAs, Unit, unchecked
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.saves import Framework, Save
from runstow.watcher.layouts.view import View

TRAINER_STATE = "trainer_state.json"
TRAINERS_NAME = re.compile(r"checkpoint-[0-9]{1,18}")
_ENDS_IN_A_STEP = re.compile(
    r"(?:.*(?:step|iter|checkpoint|ckpt)[-_=]?)?(?P<step>[0-9]{1,18})", re.DOTALL
)
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
# What scripts write beside the checkpoints once training has ended.
_RESULTS = (TRAINER_STATE, "all_results.json", "train_results.json", "completed")
# A script may write its results this long before it saves its final model.
_RESULTS_SLACK_NS = 60 * 10**9
# Other ranks' files can land after the last one of rank 0.
_SETTLE_SECONDS = 10


def step_of(name: str) -> int | None:
    """The step in a folder's name, if that is how a checkpoint may be named."""
    if roles.is_temp(name):
        return None
    match = _ENDS_IN_A_STEP.fullmatch(name)
    return int(match["step"]) if match else checkpoint_names.step_of_folder(name, "", ())


def families(view: View, names: Iterable[str]) -> list[list[str]]:
    """The numbered folders among `names`, by their names' pattern and in the order of steps."""
    by_pattern: dict[str, list[str]] = {}
    for name in names:
        if name in view.folder.dirs and step_of(name) is not None:
            by_pattern.setdefault(_NUMBER.sub("#", name), []).append(name)
    return [sorted(family, key=_order) for _, family in sorted(by_pattern.items())]


def _order(name: str) -> tuple[int, str]:
    return step_of(name) or 0, name


def claim_families(view: View, free: set[str], is_sign: Callable[[str], object]) -> set[str]:
    """The families in which some folder has a file that shows the framework.

    They must be named as checkpoints are: `trial_3/` and `3/` may be runs of their own.
    """
    claimed = set()
    for family in families(view, free):
        if checkpoint_names.step_of_folder(family[0], view.folder.name, ()) is None:
            continue
        if any(is_sign(inner) for name in family for inner in view.folder.peek(name)):
            claimed.update(family)
    return claimed


def look(view: View, names: set[str], framework: Framework) -> list[Unit]:
    """A unit for each family. Each folder is a checkpoint, a model or a finding."""
    return [_Series(view, family, framework).unit() for family in families(view, names)]


def as_one_of_the_series(view: View, save: Save) -> list[Artifact]:
    folder = save.folder
    artifact = Artifact(loose.series_ref(view), folder.path, view.plan(folder), step=save.step)
    if TRAINER_STATE in folder.files:
        artifact.read_metrics = functools.partial(trainer_metrics.read, folder.at(TRAINER_STATE))
    return [artifact]


def as_files(view: View, save: Save) -> list[Artifact]:
    """Each file under its own ref. The run's snapshots have the folder as a whole."""
    artifacts = []
    for folder in save.folder.descend():
        if any(map(is_shard_name, folder.files)):
            plan = view.plan(folder, set(folder.files))
            artifacts.append(Artifact(view.watch.ref(folder.path), folder.path, plan))
        else:
            for unit in loose.units(view, folder, folder.files):
                artifacts += unit.artifacts
    for artifact in artifacts:
        artifact.part_of_step = save.step
    return artifacts


def as_usual(view: View, save: Save) -> list[Artifact]:
    """A folder with the Trainer's kind of name is one of the series, and any other is its files."""
    if TRAINERS_NAME.fullmatch(save.folder.name):
        return as_one_of_the_series(view, save)
    return as_files(view, save)


def as_model(view: View, save: Save) -> list[Artifact]:
    """A model is outside the series."""
    folder = save.folder
    if not TRAINERS_NAME.fullmatch(folder.name):
        return as_files(view, save)
    is_final = _has_finished(view, save)
    artifact = Artifact(view.watch.ref(folder.path), folder.path, view.plan(folder))
    artifact.meta = {"step": save.step, "final": is_final}
    artifact.meta_is_news = is_final  # The same bytes may have been stored while the job ran.
    return [artifact]


class _Series:
    """One family's folders, as they were checked."""

    def __init__(self, view: View, names: list[str], framework: Framework) -> None:
        self._view = view
        self._framework = framework
        self._names = names
        self._saves: list[Save] = []
        self._failures: list[Finding] = []
        self._newest_whole: Save | None = None
        for name in names:
            try:
                self._add(name)
            except FileNotFoundError:  # The job has deleted something: it is listed again.
                raise
            except Exception as error:
                finding = unchecked(view.folder.at(name), error)
                finding.blocks_resume = name == names[-1]
                self._failures.append(finding)

    def _add(self, name: str) -> None:
        folder = self._view.folder.sub(name)
        damage = saves.damage_in(self._view, folder) or self._framework.damage(self._view, folder)
        save = Save(
            folder,
            step=step_of(name) or 0,
            lack=self._framework.lack(self._view, folder, self._newest_whole),
            damage=damage,
            has_weights=saves.has_weights(folder),
            has_optimizer_state=saves.has_optimizer_state(folder),
        )
        self._saves.append(save)
        if not save.problem:
            self._newest_whole = save

    def unit(self) -> Unit:
        unit = Unit([self._view.run_path], list(self._failures))
        for save in reversed(self._saves):
            is_cut_short = self._is_cut_short_first_save(save)
            if not save.problem and not is_cut_short:
                artifacts = self._framework.artifacts(self._view, save)
            elif self._is_model(save) and not is_cut_short:
                artifacts = as_model(self._view, save)
            else:
                unit.findings.append(self._finding(save))
                continue
            for artifact in artifacts:
                if save is self._saves[-1] and artifact.path == save.folder.path:
                    artifact.settle_seconds = _SETTLE_SECONDS
            unit.artifacts += artifacts
        return unit

    def _is_model(self, save: Save) -> bool:
        """Whether a folder lacks its last file on purpose, as `save_model` leaves one."""
        if save.damage or not save.has_weights:
            return False
        if _has_finished(self._view, save):
            return True
        if all(other.lack for other in self._saves):
            # This script saves only models, unless that one folder is its first save.
            return len(self._names) > 1 or self._framework.may_be_model(save)
        whole = self._newest_whole
        return whole is not None and save.step < whole.step and not save.has_optimizer_state

    def _is_first_save(self, save: Save) -> bool:
        """Whether the run has never had anything whole to resume from, this folder aside."""
        view = self._view
        if len(self._names) > 1 or _has_finished(view, save):
            return False
        return not view.past.has_had_a_save(save.folder.path, [loose.series_ref(view)])

    def _is_cut_short_first_save(self, save: Save) -> bool:
        """Whether the job died in a folder that would else pass for a model."""
        if len(self._names) > 1 or (save.has_optimizer_state and not save.problem):
            return False
        if save.lack is None and self._framework.has_last_file:
            return False
        death = self._view.death_in(save.folder.path)
        if death is None:
            return False
        if not save.problem and (not death.is_sudden or self._has_optimizer_inside(save)):
            return False
        written_ns = _written_ns(save.folder)
        has_moved_on = any(each.st_mtime_ns > written_ns for each in self._view.files.values())
        if saves.is_another_nodes(save.folder) or (has_moved_on and not save.has_optimizer_state):
            return False
        return self._is_first_save(save)

    def _has_optimizer_inside(self, save: Save) -> bool:
        """Whether one of its files is a whole checkpoint by itself."""
        paths = (path for path, _ in save.folder.walk() if self._view.holds_state(path))
        return any(map(overwrites.has_optimizer_state, paths))

    def _finding(self, save: Save) -> Finding:
        view = self._view
        restore = _restore(view, save)
        if restore:
            return restore
        whole = self._newest_whole
        if whole and save.problem and save.step > whole.step and not _has_finished(view, save):
            return self._set_aside(save, f"is half-written ({save.problem})", whole)
        if (save.damage or view.has_job_died_in(save.folder.path)) and self._is_first_save(save):
            problem = save.problem or "the job died in it"
            reason = f"is the run's first save, and is half-written ({problem})"
            return self._set_aside(save, reason, None)
        return _report(
            view, save, self._framework.report_rule, blocks_resume=save is self._saves[-1]
        )

    def _set_aside(self, save: Save, reason: str, whole: Save | None) -> Finding:
        path = save.folder.path
        finding = overwrites.set_aside(path, reason)
        finding.rule = self._framework.repair_rule
        finding.actions[:0] = self._framework.on_set_aside(self._view, save, whole)
        if save.has_weights and not (save.damage or save.has_optimizer_state):
            ref = self._view.watch.ref(path)
            finding.summary += f"; it may be a final model, so keep it as {ref}"
            finding.keep_as = KeepAs(ref, save.step)
        return finding


def _restore(view: View, save: Save) -> Finding | None:
    """The repair of those damaged files whose very versions the store has, if there are any."""
    folder = save.folder
    actions: list[Action] = []
    for path in saves.damaged_files(view, folder):
        action = view.restore(path)
        if action:
            actions.append(action)
    if not actions:
        return None
    return Finding(
        "restore",
        folder.path,
        f"restore its damaged files from the store ({save.problem})",
        actions=actions,
        blocks_resume=True,
        keeps_mtime_of=[folder.path],  # The Trainer deletes old checkpoints by their mtimes.
    )


def _report(view: View, save: Save, rule: str, *, blocks_resume: bool) -> Finding:
    folder = save.folder
    command = view.get_command(folder.path, loose.series_ref(view))
    if blocks_resume and not command and TRAINERS_NAME.fullmatch(folder.name):
        out_of_the_way = view.folder.at(f"torn-{folder.name}")
        command = f"mv {shell_word(folder.path)} {shell_word(out_of_the_way)}"
    return Finding(
        rule,
        folder.path,
        f"is not whole: {save.problem}",
        command=command,
        blocks_resume=blocks_resume,
        transient=True,
    )


def _written_ns(folder: Folder) -> int:
    return max((status.st_mtime_ns for _, status in folder.walk()), default=0)


def _has_finished(view: View, save: Save) -> bool:
    """Whether the run ended with this folder. Older results are those of a run that was resumed."""
    final_step = _final_step(view)
    if final_step is not None and final_step >= save.step:
        return True
    if save.has_optimizer_state:
        return False  # A script around a job that died may exit with 0, and write results too.
    written_ns = _written_ns(save.folder)
    if view.job_succeeded or _was_stored_as_final(view, save, written_ns):
        return True
    if final_step is not None:
        return False
    files = view.folder.files
    results = [files[name] for name in _RESULTS if name in files]
    return any(status.st_mtime_ns >= written_ns - _RESULTS_SLACK_NS for status in results)


def _final_step(view: View) -> int | None:
    """The step in the state that a run saves beside its checkpoints as it ends, if it has."""
    if TRAINER_STATE not in view.folder.files:
        return None
    path = view.folder.at(TRAINER_STATE)

    def read() -> int | None:
        step = (saves.read_object(path) or {}).get("global_step")
        return step if isinstance(step, int) else None

    return view.once("last step", [path], read)


def _was_stored_as_final(view: View, save: Save, written_ns: int) -> bool:
    """Whether `run`, which alone sees a job's exit status, stored this very version as final."""
    for entry in view.entries(view.watch.ref(save.folder.path)):
        if entry.meta.get("final") and entry.record.get("mtime_ns") == written_ns:
            return True
    return False

"""A directory that is itself one save of several files, which the job overwrites each time."""

from collections.abc import Callable

from runstow.watcher.layouts import overwrites, roles, saves
from runstow.watcher.layouts.findings import Finding, SetAside, Unit
from runstow.watcher.layouts.view import View


def unit_if_torn(
    view: View, names: set[str], is_last: Callable[[str], object], lack: str | None
) -> Unit | None:
    """None if the files `names` are one whole save. `lack` is what their framework misses."""
    names = {name for name in names if not roles.is_temp(name)}
    damage = _damage(view, names)
    saved = {name for name in names if is_last(name) or roles.is_part_of_a_save(name)}
    in_order = {name for name in saved if is_last(name) or not roles.is_per_rank(name)}
    problem = damage or lack or overwrites.overwrite_problem(view, view.path, in_order, is_last)
    if not problem:
        return None

    paths = [view.folder.at(name) for name in sorted(names)]
    finding = None
    # Without damage or a death, a person may have changed a file on purpose.
    if damage or any(map(view.has_job_died_in, [view.path, *paths])):
        finding = overwrites.put_back_folder(view, view.path, saved, problem, is_last)
        finding = finding or _first_save(view, paths, problem)
    if finding is None:
        summary = f"is not whole: {problem}"
        command = view.get_command(view.path)
        finding = Finding("incomplete", view.path, summary, command=command, transient=True)
        finding.blocks_resume = True
    return Unit([view.run_path, view.path], [finding])


def _damage(view: View, names: set[str]) -> str | None:
    for name in sorted(names):
        path = view.folder.at(name)
        problem = view.damage(path) if view.holds_state(path) else None
        if problem:
            return f"{name}: {problem}"
    return saves.short_shard(view, view.folder)


def _first_save(view: View, paths: list[str], problem: str) -> Finding | None:
    """The name has no step, so only a death tells a first save from an overwrite."""
    if not any(map(view.has_job_died_in, [view.path, *paths])):
        return None
    if view.past.has_had_a_save(view.path, [view.watch.ref(view.path)]):
        return None
    finding = overwrites.set_aside(view.path, f"is the run's first save, and is torn ({problem})")
    others = view.folder.files.keys() - {path.rpartition("/")[2] for path in paths}
    has_more = view.folder.dirs or not all(map(roles.is_temp, others))
    if has_more or view.path in (view.watch.path, view.job_folder):
        finding.actions = [SetAside(path) for path in paths]
    return finding

"""A large dataset that is being written: when the agent need not look at all of its files.

While a healthy dataset grows, a look at all of it could lead to nothing before it is due to be
stored again, or has been quiet for `stall_after`. Until then the agent checks only the lines that
its manifests have gained. Any damage there, and the death of a job, end that at once.
"""

from runstow.store.producers.datasets import SHARDS
from runstow.watcher.layouts import log_marks
from runstow.watcher.layouts.findings import Finding, Unit
from runstow.watcher.layouts.predictor_manifests import manifest_paths
from runstow.watcher.layouts.view import View

# A look at fewer files than this is cheap enough.
MANY_FILES = 1000
LOGS = "logs"
_HEALTHY_AT = "dataset healthy at"


def begin_full_look(view: View) -> None:
    """If this look fails, the dataset must not count as healthy."""
    view.memo.forget(_HEALTHY_AT)


def end_full_look(view: View, units: list[Unit]) -> None:
    """Remember whether a look at all files has found a large dataset that needs nothing."""
    findings = (finding for unit in units for finding in unit.findings)
    is_healthy = all(_is_of_a_save_under_way(view, finding) for finding in findings)
    if is_healthy and len(view.files) >= MANY_FILES:
        view.memo.remember(_HEALTHY_AT, "", view.now)


def _is_of_a_save_under_way(view: View, finding: Finding) -> bool:
    if finding.rule != "temp-files":
        return False
    oldest = min(view.files[action.path].st_mtime for action in finding.actions)
    return view.now - oldest < view.watch.stall_after


def postpone_if_live(view: View, names: set[str]) -> None:
    """Leave the folders of tensors unlisted, if the look at them can wait."""
    if not view.may_postpone:
        return
    view.include(names & {SHARDS, LOGS})
    due = _full_look_due(view)
    if due is None or due <= view.now:
        return
    for path in manifest_paths(view.folder):
        log = log_marks.read(view, path).log
        if log.tail or log.findings():
            return
    view.leave_unlisted(names - {SHARDS, LOGS}, until=due)


def _full_look_due(view: View) -> float | None:
    """When it is due at the latest, in seconds since 1970. None means now."""
    healthy_at = view.memo.recall(_HEALTHY_AT, "")
    # After a power cut, recent tensors may be empty though their rows are there.
    if healthy_at is None or not view.booted_at <= healthy_at <= view.now:
        return None
    own_entries = (move for move in view.entries(view.watch.ref(view.path)) if move.op == "agent")
    last_entry = next(own_entries, None)
    if last_entry is None:
        return None
    stored_at = last_entry.time.timestamp()
    written_at = max((view.files[path].st_mtime for path in manifest_paths(view.folder)), default=0)
    if max(stored_at, written_at) > view.now + 1:  # by another clock, or this one was set back
        return None
    if view.has_job_died_since(view.now - view.watch.snapshot_every):
        return None
    return min(stored_at + view.watch.snapshot_every, written_at + view.watch.stall_after)

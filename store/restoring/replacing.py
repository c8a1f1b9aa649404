"""Moving staged copies into place as a repair, so that `undo` brings back what was there."""

import os
from collections.abc import Callable
from typing import NamedTuple

from runstow.store.core.root import Root
from runstow.store.history.journal import Begin, End, Journal, repairs_in
from runstow.store.repairs import steps
from runstow.store.repairs.actions import Action
from runstow.store.repairs.content import Content
from runstow.store.repairs.file_states import BusyFileError
from runstow.store.repairs.preparation import Preparation
from runstow.store.system import disk

RULE = "restore"
# A repair is one line of the journal, and lines have a limit.
_MAX_ACTIONS = 10_000


class Subject(NamedTuple):
    """What the repairs of one restore share."""

    path: str  # what is restored
    pass_id: str
    before_change: Callable[[], object]


class Replacer:
    """Makes the repairs of one restore into the directory `top`, whose gate the caller holds."""

    def __init__(self, root: Root, top: str) -> None:
        self._top = top
        self._content = Content(root)
        self._journal = Journal(root)
        self._journal_path = self._journal.path_for(top)

    def give_up_interrupted(self) -> None:
        """Close the repair of a restore that was killed. What it has done can still be undone."""
        for begin, end in list(repairs_in(self._journal_path)):
            if end is None and begin["rule"] == RULE and begin["dir"] == self._top:
                self._give_up(begin)

    def _give_up(self, begin: Begin) -> None:
        for step in begin["steps"]:
            steps.release_held(self._content, step)
        self._journal.end(self._journal_path, {"op": "abandoned", "id": begin["id"]})

    def repair(self, actions: list[Action], subject: Subject, summary: str) -> str | None:
        """Carry out actions on different paths. Returns the id of the last repair, if any."""
        repair_id = None
        for start in range(0, len(actions), _MAX_ACTIONS):
            repair_id = self._repair(actions[start : start + _MAX_ACTIONS], subject, summary)
        return repair_id

    def _repair(self, actions: list[Action], subject: Subject, summary: str) -> str:
        with self._content.batch() as batch:
            ready = Preparation(self._content, batch, neighbours=[], margin_bytes=0)
            for action in actions:
                ready.add(action)
            ready.require_unchanged()
            begin = self._record_of(ready, subject, summary)
            subject.before_change()
            with batch.committed():
                self._journal.begin(self._journal_path, begin)
        try:
            steps.carry_out(self._content, ready.steps, ready.checked, despite_readers=True)
        except (BusyFileError, FileExistsError):
            self._give_up(begin)
            raise
        end: End = {"op": "done", "id": begin["id"]}
        self._journal.end(self._journal_path, end)
        return begin["id"]

    def _record_of(self, ready: Preparation, subject: Subject, summary: str) -> Begin:
        states = [state for step in ready.steps for state in (step["before"], step["after"])]
        folders = {os.path.dirname(step["path"]) for step in ready.steps}
        return {
            "id": disk.random_id()[:12],
            "pass": subject.pass_id,
            "dir": self._top,
            "dir_identity": disk.identity_of(self._top),
            "unit": [subject.path],
            "newest_ns": max((state["mtime_ns"] for state in states if state), default=0),
            "rule": RULE,
            "path": subject.path,
            "summary": summary,
            "details": {},
            "steps": ready.steps,
            "holds": sorted(ready.holds),
            "folder_times": {folder: os.lstat(folder).st_mtime_ns for folder in sorted(folders)},
        }

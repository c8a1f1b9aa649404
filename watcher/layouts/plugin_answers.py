"""Checking what another package's layout returns, and putting it in the engine's terms."""

import json
import os
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from runstow.store.errors import InputError
from runstow.store.repository import Member, Plan
from runstow.store.system import disk
from runstow.store.system.paths import is_within
from runstow.watcher.layouts import api
from runstow.watcher.layouts.findings import Action, Artifact, Edit, Finding, SetAside, Unit, Write
from runstow.watcher.layouts.folders import Folder, is_own
from runstow.watcher.layouts.view import View

_T = TypeVar("_T")
_COLLECTIONS = (list, tuple, set, frozenset)


def claimed_names(answer: object, free: set[str]) -> set[str]:
    """The answer of `claim`, or InputError."""
    names = set(_each(answer, str, "its answer"))
    if names - free:
        raise InputError(f"it claimed {min(names - free)!r}, which is not among the free names")
    return names


class Answers:
    """Translates the answer of one `look` at the claimed `names`, or raises InputError.

    Every path must be in the listing, which follows no symlink, so none leads out of the directory.
    """

    def __init__(self, view: View, names: set[str], rule: str) -> None:
        self._view = view
        self._names = names
        self._rule = rule
        self._steps_by_ref: dict[str, int | None] = {}

    def units(self, answer: object) -> list[Unit]:
        return [self._unit(unit) for unit in _each(answer, api.Unit, "its answer")]

    def _unit(self, unit: api.Unit) -> Unit:
        named_roots = _each(unit.roots, str, "a unit's roots")
        roots = [self._place(root) for root in named_roots] or [self._view.path]
        findings = _each(unit.findings, api.Finding, "a unit's findings")
        artifacts = _each(unit.artifacts, api.Artifact, "a unit's artifacts")
        return Unit(
            roots,
            findings=[self._finding(finding, roots) for finding in findings],
            artifacts=[self._artifact(artifact) for artifact in artifacts],
        )

    def _finding(self, finding: api.Finding, roots: list[str]) -> Finding:
        if finding.wait not in ("mend", "clear"):
            raise InputError(f"a wait is 'mend' or 'clear', not {reprlib.repr(finding.wait)}")
        actions = [self._action(each) for each in _each(finding.actions, object, "a repair")]
        for action in actions:
            # Only the roots are watched for a writer that still lives.
            if not any(is_within(action.path, root) for root in roots):
                raise InputError(f"it would change {action.path}, outside the roots of its unit")
        return Finding(
            self._rule,
            self._place(finding.path),
            _one(finding.summary, str, "a summary"),
            actions=actions,
            wait=finding.wait,
            transient=bool(finding.transient),
            blocks_resume=bool(finding.blocks_resume),
        )

    def _action(self, action: object) -> Action:
        match action:
            case api.SetAside():
                return SetAside(self._listed(action.path))
            case api.Truncate():
                path = self._listed(action.path)
                size_bytes = _one(action.size_bytes, int, "a size")
                status = self._status_of(path)
                if status is None or not 0 <= size_bytes < status.st_size:
                    raise InputError(f"{path} can't be cut to {size_bytes:,} bytes")
                return Edit(path, size_bytes, blocks=tuple)
            case api.Write():
                return self._write(self._own(action.path), _one(action.data, bytes, "the data"))
        raise InputError(f"{reprlib.repr(action)} is not an action")

    def _write(self, path: str, data: bytes) -> Write:
        def produce(sink: disk.Sink) -> None:
            sink.write(data)

        if self._folder_at(path):
            raise InputError(f"it would write over the folder {path}")
        return Write(path, produce, len(data))

    def _artifact(self, artifact: api.Artifact) -> Artifact:
        path = self._own(artifact.path)
        step = artifact.step
        if step is not None and (type(step) is not int or not 0 <= step < 1 << 63):
            raise InputError(f"the step of {path} is {reprlib.repr(step)}, not a whole number")
        if not isinstance(artifact.meta, Mapping):
            raise InputError(f"the meta of {path} is not a dict")
        meta = json.loads(json.dumps(dict(artifact.meta), allow_nan=False))
        ref = self._ref(path, _one(artifact.name, str, "an artifact's name"), step)
        return Artifact(ref, path, self._plan(path), step=step, meta=meta)

    def _plan(self, path: str) -> Member | Plan:
        status = self._status_of(path)
        if status:
            return Member(status)
        folder = self._folder_at(path)
        if folder is None:
            raise InputError(f"it named {path}, which is not in the listing")
        return self._view.plan(folder)

    def _ref(self, path: str, name: str, step: int | None) -> str:
        if name and not all(map(_is_name, name.split("/"))):
            raise InputError(f"{name!r} is not a name for an artifact")
        ref = self._view.watch.ref(self._view.folder.at(name) if name else path)
        if ref in self._steps_by_ref and None in (step, self._steps_by_ref[ref]):
            raise InputError(f"several artifacts share the ref {ref}, so each needs a step")
        self._steps_by_ref[ref] = step
        return ref

    def _place(self, path: object) -> str:
        """A path that may be spoken of: the directory itself, or one of the layout's own."""
        return self._view.path if path == self._view.path else self._own(path)

    def _listed(self, path: object) -> str:
        """One of the layout's own files or folders that exists."""
        own = self._own(path)
        if not (self._status_of(own) or self._folder_at(own)):
            raise InputError(f"it named {own}, which is not in the listing")
        return own

    def _own(self, value: object) -> str:
        """A path that was claimed or is in a claimed folder, or a name that nothing has yet."""
        path = _one(value, str, "a path")
        parent, name = os.path.split(path)
        folder = self._folder_at(parent)
        if folder is None or not _is_name(name) or folder.at(name) != path:
            raise InputError(f"it named {path!r}, which is outside what it claimed")
        if name in folder.others or path in folder.skipped or is_own(name):
            raise InputError(f"it named {path}, which is not in the listing")
        top_name = os.path.relpath(path, self._view.path).partition("/")[0]
        is_taken = top_name in self._view.folder.files or top_name in self._view.folder.dirs
        if is_taken and top_name not in self._names:
            raise InputError(f"it named {path!r}, which is outside what it claimed")
        return path

    def _folder_at(self, path: str) -> Folder | None:
        """The listed folder that has exactly this path, if there is one."""
        folder = self._view.folder
        for name in filter(None, path.removeprefix(folder.path).split("/")):
            if name not in folder.dirs:
                return None
            folder = folder.sub(name)
        return folder if folder.path == path else None

    def _status_of(self, path: str) -> os.stat_result | None:
        parent, name = os.path.split(path)
        folder = self._folder_at(parent)
        return folder.files.get(name) if folder else None


def _is_name(text: str) -> bool:
    return text not in ("", ".", "..") and "\0" not in text


def _one(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise InputError(f"{what} must be of type {kind.__name__}, not {reprlib.repr(value)}")
    return value


def _each(values: Any, kind: type[_T], what: str) -> list[_T]:
    if not isinstance(values, _COLLECTIONS):
        raise InputError(f"{what} must be a list or a set, not {reprlib.repr(values)}")
    return [_one(value, kind, f"each item of {what}") for value in values]

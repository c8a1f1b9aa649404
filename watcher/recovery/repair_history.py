"""Reading the repair journal, and following each directory's repairs when it is renamed.

A journal is named after the path that its directory had. Each repair also records the directory's
identity, which a rename keeps. After a move to another disk, and for records without an identity,
the size and mtime of a few of its files show where it went.
"""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from blake3 import blake3

from runstow.store.core.checksums import Record
from runstow.store.history import journal
from runstow.store.repository import Repository
from runstow.store.system import disk, progress
from runstow.store.system.paths import is_within
from runstow.store.system.versions import FileVersion
from runstow.watcher.layouts.findings import Finding
from runstow.watcher.recovery.steps import Step

_MAX_WITNESSES = 30
_TICK_NS = 12_000_000  # file times lag the clock by up to a tick of the kernel


@dataclass
class Repair:
    """One repair, with its paths as they are now."""

    record: Record
    journal_path: str
    state: str = "pending"  # or done, abandoned, undone
    # The signature of its files when it ended, or when it was undone.
    left_as: str = ""
    # The path that its directory had when that signature was taken.
    left_in: str = ""

    @property
    def id(self) -> str:
        return str(self.record["id"])

    @property
    def steps(self) -> list[Step]:
        return list(self.record["steps"])

    @property
    def files(self) -> list[str]:
        own = [self.record["path"], *(step["path"] for step in self.steps)]
        return list(self.record.get("files") or own)

    def signature(self, spelled_in: str) -> str:
        """Stands for the size and mtime of its files, as if its directory were at `spelled_in`."""
        states = set()
        todo = list(set(self.files))
        while todo:
            path = todo.pop()
            if os.path.isdir(path) and not os.path.islink(path):
                todo += [f"{path}/{name}" for name in disk.list_names(path)]
                continue
            status = disk.lstat(path)
            if status:
                spelled = _moved(path, self.record["dir"], spelled_in)
                states.add((spelled, status.st_size, status.st_mtime_ns))
        return blake3(ascii(sorted(states)).encode()).hexdigest(16)

    def to_json(self) -> dict[str, Any]:
        shown = ("id", "pass", "time", "dir", "path", "rule", "summary", "details", "undoes")
        files = [
            {key: step[key] for key in ("op", "path", "before", "after")} for step in self.steps
        ]
        return {key: self.record.get(key) for key in shown} | {"state": self.state, "steps": files}


def identity_of(folder: str) -> str:
    """What a directory keeps when it is renamed. Inode numbers alone are soon used again."""
    status = disk.lstat(folder)
    birth_ns = disk.birth_ns(folder)
    return f"{status.st_ino}-{birth_ns}" if status and birth_ns else ""


class _Origin(NamedTuple):
    """A directory, as the repairs that were made in it recorded it."""

    path: str
    identity: str


class _Witness(NamedTuple):
    """A file that was in a directory, by its path within it."""

    relative: str
    size: int
    mtime_ns: int


@dataclass
class _Traces:
    """What shows a directory to be the one that was repaired, when its identity does not."""

    last_repair_ns: int
    witnesses: list[_Witness]


def witnesses_of(folder: str, files: dict[str, os.stat_result]) -> list[_Witness]:
    """A few files by which to know `folder` later. The oldest and the newest tend to last."""
    by_age = sorted(files.items(), key=lambda file: file[1].st_mtime_ns)
    chosen = dict(by_age[:3] + by_age[-3:])
    return [_Witness(p.removeprefix(folder), s.st_size, s.st_mtime_ns) for p, s in chosen.items()]


def _origin_of(repair: Repair) -> _Origin:
    return _Origin(repair.record["dir"], repair.record.get("dir_identity", ""))


def _read(path: str) -> Iterator[Repair]:
    """The repairs in one journal, newest first, before any undo is taken into account."""
    for begin, end in journal.repairs_in(path):
        ending: Record = dict(end or {})
        left_in = str(ending.get("left_in", begin["dir"]))
        state = ending.get("op", "pending")
        yield Repair(dict(begin), path, state, ending.get("left_as", ""), left_in)


@functools.lru_cache(maxsize=20_000)
def _origins_in(path: str, version: tuple[int, ...]) -> dict[_Origin, _Traces]:
    """A journal's directories. `version` is only there to tell the cache when it has grown."""
    origins: dict[_Origin, _Traces] = {}
    for repair in _read(path):
        origin = _origin_of(repair)
        time_ns = int(datetime.fromisoformat(repair.record["time"]).timestamp() * 1e9)
        witnesses = origins.setdefault(origin, _Traces(time_ns, [])).witnesses
        witnesses += (_Witness(*witness) for witness in repair.record.get("witnesses", ()))
        for step in repair.steps:
            relative = step["path"].removeprefix(origin.path)
            for state in (step["after"], step["before"]):
                if state and state["type"] == "file":
                    witnesses.append(_Witness(relative, state["size"], state["mtime_ns"]))
        del witnesses[_MAX_WITNESSES:]
    return origins


def _origins(path: str) -> dict[_Origin, _Traces]:
    status = disk.lstat(path)
    return _origins_in(path, tuple(FileVersion.of(status))) if status else {}


class _Search:
    """Looks for recorded directories among the folders that `candidates` lists."""

    def __init__(self, candidates: Callable[[], Iterable[str]]) -> None:
        self._candidates = candidates

    @functools.cached_property
    def _identities(self) -> dict[str, str]:
        return {folder: identity_of(folder) for folder in self._candidates()}

    @functools.cached_property
    def _by_identity(self) -> dict[str, str]:
        return {identity: folder for folder, identity in self._identities.items() if identity}

    def find(self, origin: _Origin, traces: _Traces) -> str | None:
        if origin.identity in self._by_identity:
            return self._by_identity[origin.identity]
        if os.path.lexists(origin.path):
            return None
        return next((f for f in self._identities if _is_copy_of(f, origin, traces)), None)


def _is_copy_of(folder: str, origin: _Origin, traces: _Traces) -> bool:
    if not any(_is_there(folder, witness) for witness in traces.witnesses):
        return False
    # A copy that was made before the repair is a twin, with a history of its own.
    birth_ns = disk.birth_ns(folder) + _TICK_NS
    return not origin.identity or birth_ns == _TICK_NS or birth_ns >= traces.last_repair_ns


def _is_still_at_its_path(origin: _Origin, traces: _Traces) -> bool:
    """False if a directory has made way for a new run of its name. A restored copy still counts."""
    if not origin.identity or identity_of(origin.path) in (origin.identity, ""):
        return True
    if _find_nearby(origin):
        return False
    return not traces.witnesses or any(_is_there(origin.path, w) for w in traces.witnesses)


def _is_there(folder: str, witness: _Witness) -> bool:
    try:
        status = os.lstat(folder + witness.relative)
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (witness.size, witness.mtime_ns)


def _find_nearby(origin: _Origin) -> str | None:
    """Where a directory is, if it or one above it was renamed within its parent."""
    parent = origin.path
    while parent != "/":
        inner = origin.path.removeprefix(parent)
        parent = os.path.dirname(parent)
        for sibling in _subfolders(parent):
            if os.path.isdir(sibling + inner) and identity_of(sibling + inner) == origin.identity:
                return sibling + inner
    return None


def _subfolders(folder: str) -> list[str]:
    progress.advance()
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _around_and_below(folder: str, store: str) -> Iterator[str]:
    parent = os.path.dirname(folder)
    while parent != "/":
        yield parent
        parent = os.path.dirname(parent)
    todo = [folder]
    while todo:
        path = todo.pop()
        if path != store:
            yield path
            todo += _subfolders(path)


def _moved(path: str, old: str, new: str) -> str:
    return new + path.removeprefix(old) if is_within(path, old) else path


def _relocate(repair: Repair, folder: str) -> None:
    """Spell a repair's paths for its directory being at `folder`."""
    old = repair.record["dir"]
    if old == folder:
        return
    record = copy.deepcopy(repair.record)
    for holder in [record, *record["steps"]]:
        for key in holder.keys() & {"dir", "path", "temp", "held", "kept_in"}:
            holder[key] = _moved(holder[key], old, folder)
    for key in record.keys() & {"unit", "files"}:
        record[key] = [_moved(path, old, folder) for path in record[key]]
    for key in record.keys() & {"folder_times", "times_before"}:
        record[key] = {_moved(path, old, folder): value for path, value in record[key].items()}
    repair.record = record


def _gather(paths: Iterable[str], locate: Callable[[_Origin, _Traces], str | None]) -> list[Repair]:
    """From these journals, the repairs of each directory that `locate` places, newest first."""
    found = []
    for path in paths:
        places = {origin: locate(origin, traces) for origin, traces in _origins(path).items()}
        if not any(places.values()):
            continue
        for repair in _read(path):
            place = places.get(_origin_of(repair))
            if place:
                _relocate(repair, place)
                found.append(repair)
    _mark_undone(found)
    return _newest_first(found)


def _newest_first(repairs: list[Repair]) -> list[Repair]:
    """Within one journal the order of its lines holds, even if the clock was set back."""
    keys = {}
    latest: dict[str, str] = {}
    for position, repair in enumerate(reversed(repairs)):
        moment = max(repair.record["time"], latest.get(repair.journal_path, ""))
        latest[repair.journal_path] = moment
        keys[repair.id] = (moment, position)
    return sorted(repairs, key=lambda repair: keys[repair.id], reverse=True)


def _mark_undone(repairs: list[Repair]) -> None:
    undos = {r.record["undoes"]: r for r in repairs if r.record.get("undoes") and r.state == "done"}
    for repair in repairs:
        undo = undos.get(repair.id)
        if undo:
            repair.state = "undone"
            repair.left_as = undo.left_as
            repair.left_in = undo.left_in


def has_pending(root: Repository, folder: str) -> bool:
    """Whether a repair was begun under this very path, and did not end."""
    return any(repair.state == "pending" for repair in _read(root.journal.path_for(folder)))


class Index:
    """Which journals may have a directory's repairs. It is read once, for a whole pass."""

    def __init__(self, root: Repository) -> None:
        self._root = root

    @functools.cached_property
    def _of_moved_directories(self) -> list[str]:
        def has_moved(origin: _Origin) -> bool:
            if origin.identity:
                return identity_of(origin.path) != origin.identity
            return not os.path.lexists(origin.path)

        return [path for path in self._root.journal.paths() if any(map(has_moved, _origins(path)))]

    def of_site(self, folder: str) -> list[Repair]:
        """The repairs of one directory, under any path that it has had, newest first."""
        search = _Search(lambda: [folder])

        def locate(origin: _Origin, traces: _Traces) -> str | None:
            if origin.path == folder:
                return folder if _is_still_at_its_path(origin, traces) else None
            return search.find(origin, traces)

        own = self._root.journal.path_for(folder)
        return _gather(sorted({own, *self._of_moved_directories}), locate)


def within(root: Repository, folder: str, run_folders: Iterable[str] = ()) -> list[Repair]:
    """All repairs in or below `folder`, newest first.

    Renamed directories are looked for in `folder`; if that is /, only among `run_folders`.
    """
    if folder == "/":
        search = _Search(lambda: run_folders)
    else:
        search = _Search(lambda: _around_and_below(folder, root.path))

    def locate(origin: _Origin, traces: _Traces) -> str | None:
        if origin.identity and identity_of(origin.path) == origin.identity:
            return origin.path
        place = search.find(origin, traces)
        if place or _is_still_at_its_path(origin, traces):
            return place or origin.path
        # Its path is another run's now. Only the list of all repairs shows it there.
        return _find_nearby(origin) or (origin.path if folder == "/" else None)

    def is_inside(repair: Repair) -> bool:
        paths = [repair.record["path"], *(step["path"] for step in repair.steps)]
        return any(is_within(path, folder) for path in paths)

    return [repair for repair in _gather(root.journal.paths(), locate) if is_inside(repair)]


def publication(history: list[Repair], path: str, status: os.stat_result) -> Repair | None:
    """The repair that published this very version of a census layer."""
    for repair in history:
        if repair.record["rule"] != "census-publish":
            continue
        for step in repair.steps:
            made = (step["path"], step["after"]["size"], step["after"]["mtime_ns"])
            if made == (path, status.st_size, status.st_mtime_ns):
                return repair
    return None


def stays_undone(history: list[Repair], finding: Finding) -> Repair | None:
    """The undone repair of this finding, if its files are still as the undo left them."""
    for repair in history:
        is_same = repair.record["path"] == finding.path and repair.state == "undone"
        if is_same and repair.left_as == repair.signature(repair.left_in):
            return repair
    return None

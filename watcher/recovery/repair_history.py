"""A directory's repairs, read from the journal, with their paths as they are now.

A journal is named after the path that its directory had; `relocation` finds where that went.
"""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, cast

from blake3 import blake3

from runstow.store.repository import Begin, Repository, Step, repairs_in
from runstow.store.system import disk
from runstow.store.system.paths import is_within
from runstow.store.system.versions import FileVersion
from runstow.watcher.recovery import relocation
from runstow.watcher.recovery.relocation import Origin, Search, Traces, Witness

_MAX_WITNESSES = 30


@dataclass
class Repair:
    """One repair, and what has become of it."""

    record: Begin
    journal_path: str
    state: Literal["pending", "done", "abandoned", "undone"] = "pending"
    # The signature of its files when it ended, or when it was undone.
    left_as: str = ""
    # The path that its directory had when that signature was taken.
    left_in: str = ""

    @property
    def id(self) -> str:
        return self.record["id"]

    @property
    def steps(self) -> list[Step]:
        return self.record["steps"]

    @property
    def is_undo(self) -> bool:
        return "undoes" in self.record

    @property
    def origin(self) -> Origin:
        return Origin(self.record["dir"], self.record.get("dir_identity", ""))

    @property
    def files(self) -> list[str]:
        """The paths that it is about. For an undo, those of the repair that it took back."""
        own = [self.record["path"], *(step["path"] for step in self.steps)]
        return self.record.get("files") or own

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
        """As `repairs --json` prints it."""
        shown = ("id", "pass", "time", "dir", "path", "rule", "summary", "details", "undoes")
        fields = {key: self.record.get(key) for key in shown}
        fields["state"] = self.state
        of_steps = ("op", "path", "before", "after")
        fields["steps"] = [{key: step.get(key) for key in of_steps} for step in self.steps]
        return fields


class Index:
    """Which journals may have a directory's repairs. It is read once, for a whole pass."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._journal = repository.journal

    @functools.cached_property
    def _of_moved_directories(self) -> list[str]:
        def has_moved(path: str) -> bool:
            return any(origin.may_have_moved() for origin in _origins(path))

        return list(filter(has_moved, self._journal.paths()))

    def has_pending(self, folder: str) -> bool:
        """Whether a repair was begun under this very path, and did not end."""
        if not self._repository.exists():
            return False
        self._repository.open()
        return any(end is None for _, end in repairs_in(self._journal.path_for(folder)))

    def of_directory(self, folder: str) -> list[Repair]:
        """The repairs of one directory, under any path that it has had, newest first."""
        if not self._repository.exists():
            return []
        self._repository.open()
        search = Search(lambda: [folder])

        def locate(origin: Origin, traces: Traces) -> str | None:
            if origin.path != folder:
                return search.find(origin, traces)
            return None if relocation.has_made_way(origin, traces) else folder

        own = self._journal.path_for(folder)
        return _gather(sorted({own, *self._of_moved_directories}), locate)


def within(repository: Repository, folder: str, run_folders: Iterable[str] = ()) -> list[Repair]:
    """All repairs in or below `folder`, newest first.

    Renamed directories are looked for in `folder`; if that is /, only among `run_folders`.
    """
    if folder == "/":
        search = Search(lambda: run_folders)
    else:
        search = Search(lambda: relocation.around_and_below(folder, repository.path))

    def locate(origin: Origin, traces: Traces) -> str | None:
        if origin.is_at_its_path():
            return origin.path
        place = search.find(origin, traces)
        if place:
            return place
        if not relocation.has_made_way(origin, traces):
            return origin.path
        # Its path is another run's now. Only the list of all repairs shows it there.
        last_resort = origin.path if folder == "/" else None
        return relocation.find_nearby(origin) or last_resort

    def is_inside(repair: Repair) -> bool:
        paths = [repair.record["path"], *(step["path"] for step in repair.steps)]
        return any(is_within(path, folder) for path in paths)

    return list(filter(is_inside, _gather(repository.journal.paths(), locate)))


def repair_that_wrote(history: list[Repair], path: str, status: os.stat_result) -> Repair | None:
    """The repair that made this very version of a file. An undo only brings one back."""
    for repair in history:
        if repair.is_undo:
            continue
        for step in repair.steps:
            after = step["after"]
            if step["op"] != "write" or step["path"] != path or after is None:
                continue
            if after["size"] == status.st_size and after["mtime_ns"] == status.st_mtime_ns:
                return repair
    return None


def still_undone(history: list[Repair], path: str) -> Repair | None:
    """The undone repair at `path`, if its files are still as the undo left them."""
    for repair in history:
        is_this_one = repair.record["path"] == path and repair.state == "undone"
        if is_this_one and repair.left_as == repair.signature(repair.left_in):
            return repair
    return None


def _read(path: str) -> Iterator[Repair]:
    """The repairs in one journal, newest first, before any undo is taken into account."""
    for begin, end in repairs_in(path):
        repair = Repair(begin, path)
        if end:
            repair.state = end["op"]
            repair.left_as = end.get("left_as", "")
            repair.left_in = end.get("left_in", begin["dir"])
        yield repair


def _origins(path: str) -> dict[Origin, Traces]:
    """The directories that one journal has repairs of."""
    version = FileVersion.at(path)
    return _read_origins(path, version) if version else {}


@functools.lru_cache(maxsize=20_000)
def _read_origins(path: str, version: FileVersion) -> dict[Origin, Traces]:
    """`version` is only there to tell the cache when the journal has grown."""
    origins: dict[Origin, Traces] = {}
    for repair in _read(path):
        time_ns = int(datetime.fromisoformat(repair.record["time"]).timestamp() * 1e9)
        traces = origins.setdefault(repair.origin, Traces(time_ns, []))
        traces.witnesses += _witnesses_in(repair)
        del traces.witnesses[_MAX_WITNESSES:]
    return origins


def _witnesses_in(repair: Repair) -> Iterator[Witness]:
    """Those that it recorded, and the files that it left or that its undo would."""
    for recorded in repair.record.get("witnesses", []):
        yield Witness(*recorded)
    for step in repair.steps:
        relative = step["path"].removeprefix(repair.record["dir"])
        for state in (step["after"], step["before"]):
            if state and state["type"] == "file":
                yield Witness(relative, state["size"], state["mtime_ns"])


def _gather(paths: Iterable[str], locate: Callable[[Origin, Traces], str | None]) -> list[Repair]:
    """From these journals, the repairs of each directory that `locate` places, newest first."""
    found = []
    for path in paths:
        places = {origin: locate(origin, traces) for origin, traces in _origins(path).items()}
        if not any(places.values()):
            continue
        for repair in _read(path):
            place = places.get(repair.origin)
            if place:
                repair.record = _respelled(repair.record, place)
                found.append(repair)
    _mark_undone(found)
    return _newest_first(found)


def _moved(path: str, old: str, new: str) -> str:
    return new + path.removeprefix(old) if is_within(path, old) else path


def _respelled(begin: Begin, folder: str) -> Begin:
    """A repair's record, with the paths that it would have if its directory were at `folder`."""
    old = begin["dir"]
    if old == folder:
        return begin
    record: dict[str, Any] = copy.deepcopy(dict(begin))
    for holder in [record, *record["steps"]]:
        for key in holder.keys() & {"dir", "path", "temp", "held", "kept_in"}:
            holder[key] = _moved(holder[key], old, folder)
    for key in record.keys() & {"unit", "files"}:
        record[key] = [_moved(path, old, folder) for path in record[key]]
    for key in record.keys() & {"folder_times", "times_before"}:
        record[key] = {_moved(path, old, folder): value for path, value in record[key].items()}
    return cast(Begin, record)


def _mark_undone(repairs: list[Repair]) -> None:
    by_id = {repair.id: repair for repair in repairs}
    for undo in repairs:
        undone = by_id.get(undo.record.get("undoes", ""))
        if undone and undo.state == "done":
            undone.state = "undone"
            undone.left_as = undo.left_as
            undone.left_in = undo.left_in


def _newest_first(repairs: list[Repair]) -> list[Repair]:
    """Within one journal the order of its lines holds, even if the clock was set back."""
    sort_keys = {}
    latest: dict[str, str] = {}
    for position, repair in enumerate(reversed(repairs)):
        moment = max(repair.record["time"], latest.get(repair.journal_path, ""))
        latest[repair.journal_path] = moment
        sort_keys[repair.id] = (moment, position)
    return sorted(repairs, key=lambda repair: sort_keys[repair.id], reverse=True)

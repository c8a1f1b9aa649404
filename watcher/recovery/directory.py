"""A run directory in one pass: which layout has which of its names, and what they find."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from blake3 import blake3

from runstow.store.repository import Repository
from runstow.store.system import disk
from runstow.store.system.versions import digest_of_versions, is_unchanged
from runstow.watcher.layouts import protocol
from runstow.watcher.layouts.findings import Unit, unchecked
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.memo import Memo
from runstow.watcher.layouts.protocol import Layout
from runstow.watcher.layouts.view import EarlierRepair, View
from runstow.watcher.recovery import repair_history
from runstow.watcher.recovery.jobs import JobRecords
from runstow.watcher.recovery.repair_history import Repair
from runstow.watcher.recovery.runs import Runs
from runstow.watcher.settings import Mode, Watch


@dataclass(frozen=True)
class Context:
    """What all the directories of one pass share."""

    repository: Repository
    watch: Watch
    mode: Mode
    layouts: Sequence[Layout]
    journals: repair_history.Index
    runs: Runs
    is_thorough: bool = False

    def thorough(self) -> "Context":
        """The context for a repair or a snapshot, in which layouts put off no check."""
        return replace(self, is_thorough=True)

    @property
    def may_postpone(self) -> bool:
        """Only an agent that stores comes back for what was put off."""
        return self.mode.unattended and self.mode.ingest and not self.is_thorough


class Found(NamedTuple):
    """A unit, and the name of the layout that found it."""

    layout: str
    unit: Unit


class _History:
    """A directory's repairs, which are read when they are first asked for.

    The view asks this and not the directory. A cycle of references would keep each listing in
    memory until the next full garbage collection.
    """

    def __init__(self, journals: repair_history.Index, path: str) -> None:
        self._journals = journals
        self._path = path

    @functools.cached_property
    def repairs(self) -> list[Repair]:
        return self._journals.of_directory(self._path)

    def repair_of(self, path: str, status: os.stat_result) -> EarlierRepair | None:
        repair = repair_history.repair_that_wrote(self.repairs, path, status)
        if repair is None:
            return None
        record = repair.record
        return EarlierRepair(repair.id, record["rule"], record["path"], record["details"])


class RunDirectory:
    """One directory with the folders that its layouts claim. Any other folder is one of its own."""

    def __init__(self, context: Context, folder: Folder, memo: Memo | None = None) -> None:
        self.context = context
        self.path = folder.path
        self.memo = memo or Memo(context.repository, folder.path)
        self._history = _History(context.journals, folder.path)
        repair_of = self._history.repair_of
        jobs = JobRecords(context.repository)
        self.view = View(
            folder,
            context.watch,
            context.mode,
            self.memo,
            context.repository,
            repair_of,
            jobs.death_in,
            lambda path: context.runs.around(path).path,
            functools.partial(_has_job_died, jobs),
            may_postpone=context.may_postpone,
        )
        self._let_all_claim()
        self.listed_at = context.repository.clock.now()

    def _let_all_claim(self) -> None:
        self.claimed: set[str] = set()
        self._claims: list[tuple[Layout, set[str]]] = []
        self._failures: list[Found] = []
        for layout in self.context.layouts:
            self._let_claim(layout)

    def _let_claim(self, layout: Layout) -> None:
        folder = self.view.folder
        free = (folder.dirs | folder.files.keys()) - self.claimed
        try:
            names = layout.claim(self.view, free)
        except FileNotFoundError:  # the job has deleted it, which shows in the next look
            return
        except Exception as error:
            self._failures.append(self._failure(layout, error))
            return
        if names:
            self._claims.append((layout, names))
            self.claimed |= names
            self.view.include(names)

    def _failure(self, layout: Layout, error: Exception) -> Found:
        return Found(protocol.name_of(layout), Unit([], [unchecked(self.path, error)]))

    def look(self, *, is_last_try: bool = False) -> list[Found]:
        """The units of each layout. One that fails is reported, and stops no other.

        A missing file raises FileNotFoundError, so that the caller can list the directory again.
        At the last try it does so only if the listing is out of date.
        """
        found = list(self._failures)
        for layout, names in self._claims:
            try:
                units = layout.look(self.view, names)
            except protocol.WithdrawnError:
                self._let_all_claim()
                return self.look(is_last_try=is_last_try)
            except FileNotFoundError as error:
                if not is_last_try or any(folder.has_changed() for folder in self.view.folders):
                    raise
                found.append(self._failure(layout, error))
                continue
            except Exception as error:
                found.append(self._failure(layout, error))
                continue
            found += [Found(protocol.name_of(layout), unit) for unit in units]
        return found

    def again(self) -> "RunDirectory":
        """The same directory, listed anew, for a thorough look."""
        context = self.context.thorough()
        return RunDirectory(context, self.view.folder.again(), self.memo.for_next_look())

    @functools.cached_property
    def fingerprint(self) -> str:
        """A short text that changes with anything that a layout could see."""
        folders = self.view.folders
        names = [(f.path, digest_of_versions(f.others.items()), f.own_temps) for f in folders]
        of_files = digest_of_versions(self.view.files.items())
        return of_files + blake3(ascii(names).encode()).hexdigest(8)

    def has_changed(self, path: str) -> bool:
        """Whether a file, or anything in a folder, is no longer as it was listed."""
        if path in self._folders_by_path:
            return any(inner.has_changed() for inner in self._folders_by_path[path].descend())
        parent_path, name = os.path.split(path)
        parent = self._folders_by_path.get(parent_path)
        if parent is None:
            return False
        listed = parent.files.get(name) or parent.others.get(name)
        return not is_unchanged(disk.lstat(path), listed)

    @functools.cached_property
    def _folders_by_path(self) -> dict[str, Folder]:
        return {folder.path: folder for folder in self.view.folders}

    @property
    def history(self) -> list[Repair]:
        """Its repairs, newest first, as they were when first asked for."""
        return self._history.repairs


def _has_job_died(records: JobRecords, folder: str, since: float) -> bool:
    jobs = records.of_unit([folder], [folder])
    return any(job["state"] == "died" and (job["ended"] or 0) > since for job in jobs)

"""A job's directory before the job starts: which of its files are work, and which are leftovers."""

import os

from runstow.store.repository import Listing, Repository
from runstow.store.system import processes
from runstow.store.system.paths import is_within
from runstow.watcher.layouts import registry, roles
from runstow.watcher.recovery import repair_history
from runstow.watcher.recovery.directory import Context
from runstow.watcher.recovery.runs import Run, Runs
from runstow.watcher.recovery.snapshots.inventory import Inventory, Walk, folders_above
from runstow.watcher.recovery.snapshots.reports import SnapshotReports
from runstow.watcher.recovery.snapshots.wholeness import Circumstances, Wholeness, checkpoints_in
from runstow.watcher.settings import Mode, Watch


class JobFolder:
    """One look at `folder`, as a snapshot would see it. `base` is what it last had."""

    def __init__(self, repository: Repository, watch: Watch, folder: str, base: Listing) -> None:
        mode = Mode(repair=False, ingest=False, job_folder=folder)
        journals = repair_history.Index(repository)
        runs = Runs(repository, watch, folder)
        context = Context(repository, watch, mode, registry.all_layouts(), journals, runs)
        walk = Walk(context, Run(folder, watch.ref(folder), "job"))
        self._inventory = Inventory(walk, is_last_try=True)
        report = SnapshotReports(repository).read(folder)
        circumstances = Circumstances(
            now=repository.clock.now(),
            settle_seconds=0,
            killed_at=self._last_write(base) if base else None,
            has_succeeded=False,
            cut_short=report["cut_short"] if report else {},
            unproven=report["unproven"] if report else {},
        )
        self._base = base
        self._wholeness = Wholeness(self._inventory, base, circumstances)
        # The files that take this very process's output, such as Slurm's.
        self.own_output = self._find_own_output()

    def _last_write(self, base: Listing) -> float | None:
        """If anything was written since the last snapshot, the job may have been killed then."""
        mtimes = [
            status.st_mtime
            for path, status in self._inventory.files.items()
            if path not in base or base[path].mtime_ns != status.st_mtime_ns
            if not self._inventory.is_log(path)
        ]
        return max(mtimes, default=None)

    def _find_own_output(self) -> set[str]:
        files = self._inventory.files
        paths = {processes.identity_of(status): path for path, status in files.items()}
        return {paths[identity] for identity in processes.own_output(set(paths))}

    def work(self) -> list[str]:
        """Its whole files and its symlinks, but for logs."""
        inventory = self._inventory
        paths = [*inventory.files, *inventory.links]
        return sorted(
            path
            for path in paths
            if not (inventory.is_log(path) or path in self.own_output or self._is_torn(path))
        )

    def _is_torn(self, path: str) -> bool:
        inventory = self._inventory
        if not self._wholeness.is_unfinished(path):
            return False
        # A setting that has merely become shorter may be a person's edit.
        is_only_shorter = path in self._wholeness.cut_short and path not in inventory.checkpoints
        return not (is_only_shorter and path in inventory.files and inventory.files[path].st_size)

    def whole_families(self) -> set[str]:
        """The families of checkpoints of which it has a whole one."""
        checkpoints = self._inventory.checkpoints
        return {each.family for path, each in checkpoints.items() if not self._is_torn(path)}

    def torn_resume_points(self) -> list[str]:
        """The checkpoints and pointers that a kill has cut short, each as a file or a folder."""
        checkpoints = {each.path for each in self._inventory.checkpoints.values()}
        checkpoints |= self._wholeness.empty_checkpoints
        return sorted(
            path
            for path in self._wholeness.unfinished
            if path in checkpoints or roles.is_pointer(os.path.basename(path))
            if self._is_torn(path)
        )

    def lost_from_newest_checkpoints(self) -> list[str]:
        """The files that a job would miss as it resumes, after a purge or a killed `rm -rf`.

        Older checkpoints don't count, because people delete their optimizer states to save space.
        """
        stored = checkpoints_in(self._base)
        present = self._inventory.checkpoints
        in_order = sorted({*stored.values(), *present.values()}, key=lambda each: each.step or 0)
        newest = {each.family: each for each in in_order if each.path in self._inventory.folders}
        rewritten = {present[path] for path in self._wholeness.changed if path in present}
        untouched = set(newest.values()) - rewritten
        return [path for path, each in stored.items() if each in untouched and self.lacks(path)]

    def is_known_to_a_layout(self, path: str) -> bool:
        """Whether recovery has something to say about it."""
        return any(
            is_within(path, each) or is_within(each, path) for each in self._inventory.flagged
        )

    def lacks(self, path: str) -> bool:
        return not os.path.lexists(self._inventory.path_of(path))

    def extras(self, listing: Listing) -> list[str]:
        """What it has beyond `listing`, with none inside another.

        What is hidden or ignored is in no snapshot, and stays, unless it is in a checkpoint.
        """
        inventory = self._inventory
        temps = {path for path, (why, _) in inventory.excluded.items() if why == "temporary"}
        staying = {*inventory.excluded, *inventory.unlisted, *self.own_output} - temps
        staying.update(inventory.walk.relative(each.path) for each in inventory.walk.unreadable)
        staying.update([folder for path in staying for folder in folders_above(path)])

        found = {*inventory.files, *inventory.links, *inventory.folders, *temps}
        found.update(folder for path in temps for folder in folders_above(path))
        extras = found - staying - listing.keys() - {""}

        def goes_with_its_folder(path: str) -> bool:
            folder = os.path.dirname(path)
            is_replaced = folder in listing and listing[folder].node.type != "tree"
            return is_replaced or folder in extras

        return sorted(path for path in extras if not goes_with_its_folder(path))

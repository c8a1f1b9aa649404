"""Which of a run's files and checkpoint folders are torn, or still being written.

A layout's word comes first. The rules here need no knowledge of the producer, so they compare a
checkpoint with the one before it, and with its own version in the last snapshot.
"""

import itertools
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from runstow.store.repository import Checkpoint, Item, Listing, checkpoint_names
from runstow.store.system import mounts
from runstow.store.system.versions import digest_of_versions
from runstow.store.tensors.formats import detect
from runstow.watcher.layouts import roles
from runstow.watcher.recovery import liveness
from runstow.watcher.recovery.snapshots.inventory import Inventory, folders_above

# A job needs less than this between two files of one save.
SETTLE_SECONDS = 3
_MAX_SECONDS_BETWEEN_PROBES = 60
_MAX_JSON_BYTES = 16 << 20
_DIGITS = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class Circumstances:
    """What is known of a run's job. Times are seconds since 1970."""

    now: float
    settle_seconds: float  # zero where a person or `run` has asked for this snapshot
    killed_at: float | None
    has_succeeded: bool
    # What an earlier snapshot found cut short by a kill, and the version that it had.
    cut_short: dict[str, str]
    # By family, the step of a folder that the last attempt had nothing to compare with.
    unproven: dict[str, int]


class Wholeness:
    """The verdict on one inventory. `base` is the listing of the last snapshot."""

    def __init__(self, inventory: Inventory, base: Listing, circumstances: Circumstances) -> None:
        self._inventory = inventory
        self._files = inventory.files
        self._base = base
        self._known = circumstances
        self._is_on_network = mounts.mount_of(inventory.top).is_network
        self._members: dict[Checkpoint, list[str]] = {}
        for path, checkpoint in inventory.checkpoints.items():
            self._members.setdefault(checkpoint, []).append(path)
        self._families: dict[str, list[Checkpoint]] = {}
        for checkpoint in sorted(self._members, key=lambda each: each.step or 0):
            self._families.setdefault(checkpoint.family, []).append(checkpoint)
        self._previous = {
            later: earlier
            for family in self._families.values()
            for earlier, later in itertools.pairwise(family)
        }
        self._base_members: dict[Checkpoint, list[str]] = {}
        for path, checkpoint in checkpoints_in(base).items():
            self._base_members.setdefault(checkpoint, []).append(path)
        self._all_families = {each.family for each in [*self._members, *self._base_members]}

        self.changed = {path for path, status in self._files.items() if self._differs(path, status)}
        # Files, and folders as a whole, that keep their last whole version or are absent.
        self.unfinished: set[str] = set()
        self.cut_short: dict[str, str] = {}
        self.unproven: dict[str, int] = {}
        # Those of the unfinished that are checkpoint folders without a file.
        self.empty_checkpoints: set[str] = set()
        # In how many seconds the verdict may change though no file does.
        self.look_again_in: float | None = None

        self._apply_findings()
        for path in self.changed:
            if not self.is_unfinished(path) and not self._is_whole_file(path):
                self.hold_back(path)
        for family in self._families.values():
            for checkpoint in family:
                self._judge_checkpoint(checkpoint, newest=family[-1])
        self.empty_checkpoints.update(filter(self._is_start_of_a_save, self._empty_folders()))
        self.unfinished |= self.empty_checkpoints

    def is_unfinished(self, path: str) -> bool:
        if not self.unfinished:
            return False
        return path in self.unfinished or not self.unfinished.isdisjoint(folders_above(path))

    def hold_back(self, path: str) -> None:
        """Count a file as unfinished, and with it the checkpoint folder that it is in."""
        checkpoint = self._inventory.checkpoints.get(path)
        if checkpoint and not self._inventory.is_log(path):
            path = checkpoint.path
        self.unfinished.add(path)

    def _differs(self, path: str, status: os.stat_result) -> bool:
        item = self._base.get(path)
        if item is None or item.node.kind != "file":
            return True
        return item.node.size != status.st_size or item.mtime_ns != status.st_mtime_ns

    def _apply_findings(self) -> None:
        inventory = self._inventory
        if not inventory.flagged:
            return
        with_vouched = {folder for path in inventory.vouched for folder in folders_above(path)}
        self.unfinished |= (inventory.flagged & inventory.folders.keys()) - with_vouched
        for path in self._files.keys() - inventory.vouched.keys():
            if not inventory.flagged.isdisjoint([path, *folders_above(path)]):
                self.hold_back(path)

    # Files.

    def _is_whole_file(self, path: str) -> bool:
        if self._inventory.is_log(path):
            return True
        status = self._files[path]
        real_path = self._inventory.path_of(path)
        if self._is_on_network:  # There no lease shows a writer.
            if self._is_fresh([status]):
                return False
        elif liveness.is_being_written(real_path):
            seconds_open = self._known.now - status.st_mtime
            self._look_again(min(max(1, seconds_open), _MAX_SECONDS_BETWEEN_PROBES))
            return False

        is_checked = path in self._inventory.vouched and not real_path.endswith(".json")
        if is_checked and self._inventory.checkpoints.get(path):
            return True
        if not self._may_be_torn(path):
            return True
        if not status.st_size and path in self._base and self._has_shrunk(path):
            return False
        try:
            is_sound = _is_json(real_path) if path.endswith(".json") else detect.is_sound(real_path)
        except PermissionError:  # Reading it meets the same error, and reports it.
            return True
        if is_sound is not None:
            return is_sound
        was_killed = self._known.killed_at is not None or path in self._known.cut_short
        if not (was_killed and self._has_shrunk(path)):
            return True
        # Compressed files and manifests differ in size from one save to the next.
        checkpoint = self._inventory.checkpoints.get(path)
        if checkpoint and self._closing_marker(checkpoint) not in (None, path):
            return True
        return not self._was_cut_short(path, [status])

    def _may_be_torn(self, path: str) -> bool:
        """Whether a file is worth a look inside. A job that resumes reads these."""
        if path in self._inventory.checkpoints or path in self._known.cut_short:
            return True
        return self._is_from_the_last_moments([self._files[path]])

    def _has_shrunk(self, path: str) -> bool:
        """Whether it is smaller than its last version, or than its like in the last checkpoint."""
        size_bytes = self._files[path].st_size
        if path in self._base:
            return size_bytes < self._base[path].node.size
        checkpoint = self._inventory.checkpoints.get(path)
        if checkpoint is None:
            return False
        inner = path.removeprefix(checkpoint.path)
        earlier = self._earlier_sizes(checkpoint)
        return not size_bytes or size_bytes < earlier.get(inner, 0)

    # Checkpoint folders.

    def _judge_checkpoint(self, checkpoint: Checkpoint, newest: Checkpoint) -> None:
        folder = checkpoint.path
        if folder not in self._inventory.folders or self.is_unfinished(folder):
            return
        members = self._members[checkpoint]
        saved = [path for path in members if not self._inventory.is_log(path)]
        in_base = self._base_members.get(checkpoint, [])
        has_lost_files = not self._files.keys() >= set(in_base)
        if not saved:
            if checkpoint is newest and self._has_only_logs_so_far(checkpoint):
                self.unfinished.add(folder)
            return
        if self.changed.isdisjoint(saved) and not has_lost_files:
            return

        statuses = [self._inventory.folders[folder], *(self._files[path] for path in saved)]
        if in_base:
            rewritten = [path in self.changed for path in saved if path in self._base]
            is_complete = not has_lost_files and all(rewritten)
        else:
            earlier = self._earlier_sizes(checkpoint)
            if checkpoint is newest and self._is_half_written(checkpoint, earlier):
                self.unfinished.add(folder)
                return
            if earlier:
                is_complete = len(members) >= len(earlier)
            else:
                is_complete = self._is_marked(checkpoint) or self._is_in_a_rotation(checkpoint)
        if is_complete or self._has_moved_on(checkpoint):
            return
        is_closed = self._closing_marker(checkpoint) is not None
        if self._is_fresh(statuses) or (not is_closed and self._was_cut_short(folder, statuses)):
            self.unfinished.add(folder)
            if checkpoint.step is not None:
                self.unproven[checkpoint.family] = checkpoint.step

    def _is_in_a_rotation(self, checkpoint: Checkpoint) -> bool:
        """Whether the job has deleted the folder before it, or has begun the next.

        A job that keeps one checkpoint and saves often would else never have one that is quiet.
        """
        if checkpoint.step is None:
            return False
        family = self._families[checkpoint.family]
        seen_step = self._known.unproven.get(checkpoint.family)
        if seen_step is not None and seen_step < checkpoint.step and family[0] == checkpoint:
            return True
        # Only a folder that was made since shows that: an older one is left from another job.
        folders = self._inventory.folders
        written_ns = max(self._files[path].st_mtime_ns for path in self._members[checkpoint])
        since = [path for path in self._empty_folders() if folders[path].st_mtime_ns >= written_ns]
        begun = checkpoint_names.checkpoints_among([f"{path}/file" for path in since])
        return any(
            other.family == checkpoint.family and (other.step or 0) > checkpoint.step
            for other in begun.values()
        )

    def _closing_marker(self, checkpoint: Checkpoint) -> str | None:
        """The marker that was written after all else in a folder that has all its markers."""
        members = self._members[checkpoint]
        markers = [
            path
            for path in members
            if os.path.dirname(path) == checkpoint.path
            if _has_marker([path]) and self._files[path].st_size
        ]
        expected = [inner for inner in self._earlier_sizes(checkpoint) if _has_marker([inner])]
        if not markers or any(checkpoint.path + inner not in self._files for inner in expected):
            return None
        last = max(markers, key=lambda path: self._files[path].st_mtime_ns)
        written_ns = max(self._files[path].st_mtime_ns for path in members)
        return last if self._files[last].st_mtime_ns == written_ns else None

    def _has_only_logs_so_far(self, checkpoint: Checkpoint) -> bool:
        earlier = self._earlier_sizes(checkpoint)
        had_more = not all(roles.is_log(os.path.basename(path)) for path in earlier)
        return had_more and self._is_half_written(checkpoint, earlier)

    def _empty_folders(self) -> set[str]:
        """The folders with no file to store at any depth. They may have temps."""
        parents = {os.path.dirname(path) for path in [*self._files, *self._inventory.links]}
        in_use = {above for parent in parents for above in folders_above(parent)}
        return self._inventory.folders.keys() - parents - in_use - {""}

    def _is_start_of_a_save(self, folder: str) -> bool:
        """Whether a job that resumes would take this empty folder for its checkpoint, and fail."""
        has_step = checkpoint_names.is_step_folder(folder, self._all_families)
        if not (has_step or checkpoint_names.is_checkpoint_folder(os.path.basename(folder))):
            return False
        was_empty = all(checkpoint.path != folder for checkpoint in self._base_members)
        if self._known.has_succeeded or (was_empty and folder in self._base):
            return False
        if has_step and was_empty:
            return True
        statuses = [self._inventory.folders[folder]]
        return self._is_fresh(statuses) or self._was_cut_short(folder, statuses)

    def _earlier_sizes(self, checkpoint: Checkpoint) -> dict[str, int]:
        """The files of the family's previous whole checkpoint, by their paths within it."""
        earlier = self._previous.get(checkpoint)
        if earlier and not self.is_unfinished(earlier.path):
            paths = self._members[earlier]
            return {p.removeprefix(earlier.path): self._files[p].st_size for p in paths}
        stored = [
            other
            for other in self._base_members
            if other.family == checkpoint.family and (other.step or 0) < (checkpoint.step or 0)
        ]
        if not stored:
            return {}
        earlier = max(stored, key=lambda each: each.step or 0)
        paths = self._base_members[earlier]
        return {path.removeprefix(earlier.path): self._base[path].node.size for path in paths}

    def _is_marked(self, checkpoint: Checkpoint) -> bool:
        """Whether a layout, or the file that its framework writes last, says that it is whole."""
        artifact = self._inventory.whole_folders.get(checkpoint.path)
        if artifact and artifact.step is not None:
            return True
        return _has_marker(p for p in self._members[checkpoint] if self._files[p].st_size)

    def _is_half_written(self, checkpoint: Checkpoint, earlier: dict[str, int]) -> bool:
        """Whether it has only some of the files that the checkpoint before it has."""
        if self._known.has_succeeded or self._is_marked(checkpoint):
            return False
        if checkpoint.path in self._inventory.whole_folders:
            return False
        if _has_marker(earlier):
            return True
        names = [path.removeprefix(checkpoint.path) for path in self._members[checkpoint]]
        is_short = len(names) < len(earlier) and _without_numbers(names) <= _without_numbers(
            earlier
        )
        return is_short and not self._has_moved_on(checkpoint)

    def _has_moved_on(self, checkpoint: Checkpoint) -> bool:
        """Whether the job has since written something else than logs, such as a pointer."""
        members = set(self._members[checkpoint])
        written_ns = max(self._files[path].st_mtime_ns for path in members)
        others = [path for path in self.changed - members if not self._inventory.is_log(path)]
        statuses = [*(self._files[path] for path in others), *self._inventory.links.values()]
        return any(status.st_mtime_ns > written_ns for status in statuses)

    # Time.

    def _is_fresh(self, statuses: list[os.stat_result]) -> bool:
        """Whether more may be coming. It goes by ctime, which a copy can't set back."""
        seconds_quiet = self._known.now - max(status.st_ctime for status in statuses)
        remaining = self._known.settle_seconds - abs(seconds_quiet)
        if remaining <= 0:
            return False
        self._look_again(remaining)
        return True

    def _is_from_the_last_moments(self, statuses: list[os.stat_result]) -> bool:
        killed_at = self._known.killed_at
        if killed_at is None:
            return False
        return max(status.st_mtime for status in statuses) > killed_at - SETTLE_SECONDS

    def _was_cut_short(self, path: str, statuses: list[os.stat_result]) -> bool:
        """Whether a kill came as this was written. Only `run` sees that, so it is remembered."""
        version = digest_of_versions((path, status) for status in statuses)
        is_remembered = self._known.cut_short.get(path) == version and not self._known.has_succeeded
        if not (is_remembered or self._is_from_the_last_moments(statuses)):
            return False
        self.cut_short[path] = version
        return True

    def _look_again(self, seconds: float) -> None:
        self.look_again_in = min(seconds, self.look_again_in or seconds)


def checkpoints_in(listing: dict[str, Item]) -> dict[str, Checkpoint]:
    """For each file of a listing that is a checkpoint or is in one, that checkpoint."""
    files = [path for path, item in listing.items() if item.node.kind == "file"]
    return checkpoint_names.checkpoints_among(files)


def _is_json(path: str) -> bool | None:
    """None if it does not parse: people also give the suffix to JSON Lines, and add comments."""
    try:
        with open(path, "rb") as file:
            json.loads(file.read(_MAX_JSON_BYTES))
    except (ValueError, RecursionError):
        return None
    return True


def _has_marker(paths: Iterable[str]) -> bool:
    return any(checkpoint_names.is_marker(os.path.basename(path)) for path in paths)


def _without_numbers(paths: Iterable[str]) -> set[str]:
    return {_DIGITS.sub("#", path) for path in paths}

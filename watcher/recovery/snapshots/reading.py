"""From an inventory to a listing: read what is whole, and keep the rest as it was."""

import os
import stat

from runstow.store.errors import FormatError
from runstow.store.repository import Draft, Item, Listing, Member, Node
from runstow.store.system import disk
from runstow.store.system.source import open_file
from runstow.watcher.recovery.snapshots.inventory import Inventory, folders_above
from runstow.watcher.recovery.snapshots.left_out import LeftOut, Tally
from runstow.watcher.recovery.snapshots.wholeness import Wholeness, checkpoints_in

_BYTES_SEARCHED_FOR_NEWLINE = 1 << 20


class Reader:
    """Reads one inventory into a draft. `base` is the listing of the last snapshot."""

    def __init__(
        self, draft: Draft, inventory: Inventory, wholeness: Wholeness, base: Listing
    ) -> None:
        self._draft = draft
        self._inventory = inventory
        self._wholeness = wholeness
        self._base = base
        self._items: Listing = {}
        self.unreadable: list[str] = []

    def read_saves(self) -> bool:
        """Read all but the logs. False if the job has changed any of them since the listing."""
        inventory = self._inventory
        paths = [path for path in self._whole_files() if not inventory.is_log(path)]
        return self._read({path: Member(inventory.files[path]) for path in paths})

    def read_logs(self) -> bool:
        """Like `read_saves`, and after it: a checkpoint needs its logs up to its own step."""
        paths = filter(self._inventory.is_log, self._whole_files())
        return self._read({path: self._log_now(path) for path in paths})

    def _whole_files(self) -> list[str]:
        return [path for path in self._inventory.files if not self._wholeness.is_unfinished(path)]

    def _log_now(self, path: str) -> Member:
        inventory = self._inventory
        listed = inventory.files[path]
        vouched = inventory.vouched.get(path)
        as_listed = Member(listed, listed.st_size)
        if vouched and vouched.length is not None:
            as_listed = vouched
        # A dataset's later rows would name files that were not listed.
        if vouched and not inventory.whole_folders.keys().isdisjoint(folders_above(path)):
            return as_listed

        real_path = inventory.path_of(path)
        status = disk.lstat(real_path)
        if not status or status.st_ino != listed.st_ino or status.st_size <= listed.st_size:
            return as_listed
        if path.endswith(".jsonl"):
            return Member(status, _whole_lines(real_path, status.st_size) or as_listed.length)
        return Member(status, status.st_size)

    def _read(self, members: dict[str, Member]) -> bool:
        by_folder: dict[str, dict[str, Member]] = {}
        for path, member in members.items():
            folder, _, name = path.rpartition("/")
            by_folder.setdefault(folder, {})[name] = member

        is_unchanged = True
        # Pointers are at the top, and change most often, so the top is read first.
        for folder in sorted(by_folder, key=len):
            nodes = self._draft.read(self._inventory.path_of(folder), by_folder[folder])
            for name, member in by_folder[folder].items():
                path = f"{folder}/{name}" if folder else name
                if name in nodes:
                    self._items[path] = _item(nodes[name], member.status)
                    continue
                self._wholeness.hold_back(path)
                if _is_unreadable(self._inventory.path_of(path)):
                    self.unreadable.append(path)
                else:
                    is_unchanged = False
        return is_unchanged

    def listing(self, *, was_killed: bool) -> Listing:
        """What was read, with the last whole version of what was not."""
        inventory = self._inventory
        is_unfinished = self._wholeness.is_unfinished
        listing = {path: item for path, item in self._items.items() if not is_unfinished(path)}
        for path, status in inventory.links.items():
            if not is_unfinished(path):
                target = os.readlink(inventory.path_of(path))
                listing[path] = _item(Node(os.path.basename(path), "link", target=target), status)
        for path, status in inventory.folders.items():
            if not path or not is_unfinished(path):
                listing[path] = _item(Node("", "tree"), status)

        walk = inventory.walk
        unreadable = {walk.relative(outcome.path) for outcome in walk.unreadable}
        self._carry_over(listing, self._wholeness.unfinished | unreadable)
        # A job may delete its only checkpoint to make room for the next.
        is_saving = any(map(is_unfinished, inventory.checkpoints))
        if was_killed or is_saving or self._wholeness.empty_checkpoints:
            self._carry_over(listing, self._last_of_emptied_families(listing))
        return listing

    def _last_of_emptied_families(self, listing: Listing) -> set[str]:
        remaining = {checkpoint.family for checkpoint in checkpoints_in(listing).values()}
        last_of_family = {}
        for checkpoint in sorted(
            set(checkpoints_in(self._base).values()), key=lambda c: c.step or 0
        ):
            if checkpoint.family not in remaining and (
                checkpoint.step is not None or not remaining
            ):
                last_of_family[checkpoint.family] = checkpoint.path
        return set(last_of_family.values())

    def _carry_over(self, listing: Listing, tops: set[str]) -> None:
        """Add the last snapshot's version of each file or folder, if the store has all of it."""
        if not tops:
            return
        by_top: dict[str, list[str]] = {}
        for path in self._base:
            top = next((each for each in (path, *folders_above(path)) if each in tops), None)
            if top is not None and path not in listing:
                by_top.setdefault(top, []).append(path)

        for top, paths in by_top.items():
            above = list(folders_above(top))
            if any(path in listing and listing[path].node.type != "tree" for path in above):
                continue
            nodes = [self._base[path].node for path in paths]
            if all(self._draft.reuse(node) for node in nodes if node.kind == "file"):
                for path in (*above, *paths):
                    listing.setdefault(path, self._base[path])


def left_out_of(inventory: Inventory, wholeness: Wholeness, unreadable: list[str]) -> LeftOut:
    tally = Tally(inventory.top)
    for path, (reason, size_bytes) in inventory.excluded.items():
        tally.add_file(path, size_bytes, reason)
    for path, status in inventory.files.items():
        if path in unreadable:
            tally.add_file(path, status.st_size, "unreadable")
        elif wholeness.is_unfinished(path):
            folder = next(filter(wholeness.unfinished.__contains__, folders_above(path)), "")
            tally.add_file(folder or path, status.st_size, "unfinished")
    for path in inventory.unlisted:
        tally.add_unlisted(path, "ignored")
    return tally.result


def _item(node: Node, status: os.stat_result) -> Item:
    return Item(node, status.st_mtime_ns, stat.S_IMODE(status.st_mode) & 0o777)


def _is_unreadable(path: str) -> bool:
    return os.path.lexists(path) and not os.access(path, os.R_OK, effective_ids=True)


def _whole_lines(path: str, size_bytes: int) -> int:
    """Where the last whole line of a growing log ends, or 0 if that can't be told."""
    start = max(0, size_bytes - _BYTES_SEARCHED_FOR_NEWLINE)
    try:
        with open_file(path) as source:
            end = source.read(start, size_bytes - start).rfind(b"\n")
    except (FormatError, OSError):
        return 0
    return start + end + 1 if end >= 0 else 0

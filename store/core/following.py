"""`put --follow-links`: the plan of a folder in which each symlink is what it leads to."""

import errno
import os
import stat
from typing import NamedTuple

from runstow.store.core import ingest, trees
from runstow.store.core.ingest import Member, Plan
from runstow.store.core.root import Root
from runstow.store.errors import InputError
from runstow.store.system import progress
from runstow.store.system.paths import is_within


class _Folder(NamedTuple):
    """A folder's plan, and how many entries its tree will have."""

    plan: Plan
    entries: int


def plan_of(root: Root, path: str) -> Plan | None:
    """The plan for the real path `path`, or None for a file. Refuses a link that leads nowhere."""
    return _Planner(root).folder([path]).plan if os.path.isdir(path) else None


class _Planner:
    """Lists each real folder once, however many links lead to it."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._listed: dict[str, _Folder] = {}

    def folder(self, trail: list[str]) -> _Folder:
        """The last of `trail`, which has the real path of each folder on the way to it."""
        path = trail[-1]
        trees.check_depth(path, len(trail) - 1)
        if path not in self._listed:
            self._listed[path] = self._list(trail)
        return self._listed[path]

    def _list(self, trail: list[str]) -> _Folder:
        plan: dict[str, Member | Plan] = {}
        entries = 0
        for name in os.listdir(trail[-1]):
            progress.advance()
            path = os.path.join(trail[-1], name)
            if path == self._root.path:
                continue
            if os.path.islink(path):
                path = self._target_of(path, trail)
            status = os.lstat(path)
            entries += 1
            if stat.S_ISDIR(status.st_mode):
                inner = self.folder([*trail, path])
                plan[name] = inner.plan
                entries += inner.entries
            elif stat.S_ISREG(status.st_mode):
                plan[name] = Member(status, real_path=path)
            else:
                raise ingest.not_a_regular_file(os.path.join(trail[-1], name))
            if entries > trees.MAX_ENTRIES:
                raise InputError(f"{trail[0]} is over the limit of {trees.MAX_ENTRIES:,} entries")
        return _Folder(plan, entries)

    def _target_of(self, link: str, trail: list[str]) -> str:
        """The real path that a symlink leads to."""
        try:
            target = os.path.realpath(link, strict=True)
        except (FileNotFoundError, NotADirectoryError):
            raise _refusal(link, "which does not exist") from None
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise _refusal(link, "which is a loop") from None
            raise
        if any(is_within(folder, target) for folder in trail):
            raise _refusal(link, "which is a loop")
        if self._root.is_internal(target):
            raise _refusal(link, "which is inside the store")
        return target


def _refusal(link: str, why: str) -> InputError:
    return InputError(f"nothing was stored, because {link} leads to {os.readlink(link)}, {why}")

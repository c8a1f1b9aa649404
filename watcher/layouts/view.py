"""A site: one directory with the folders that its layouts claim, and what is known of its files."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from blake3 import blake3

from runstow.store.core import ingest, objects
from runstow.store.core.ingest import Member, Plan
from runstow.store.errors import RunstowError
from runstow.store.history.refs import Ref
from runstow.store.repository import Repository
from runstow.store.system import disk
from runstow.store.system.paths import path_key
from runstow.store.system.text import shell_word
from runstow.store.tensors.formats import detect
from runstow.watcher.layouts.findings import Finding, Write
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.recovery import repair_history
from runstow.watcher.recovery.repair_history import Repair
from runstow.watcher.recovery.steps import is_same_version
from runstow.watcher.settings import Mode, Watch

_T = TypeVar("_T")


def digest_of_versions(files: Iterable[tuple[str, os.stat_result | None]]) -> str:
    states = sorted(
        (path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in files if s
    )
    return blake3(ascii(states).encode()).hexdigest(12)


class Site:
    def __init__(
        self,
        root: Repository,
        watch: Watch,
        mode: Mode,
        folder: Folder,
        journals: repair_history.Index,
    ) -> None:
        self._journals = journals
        self.root, self.watch, self.mode, self.folder = root, watch, mode, folder
        self.path = folder.path
        self.claims: dict[Any, set[str]] = {}  # by layout
        self.failures: list[Finding] = []  # of layouts that could not tell what is theirs
        self.unstored: set[str] = set()  # while storing, the artifacts that are still to come
        self._used: dict[str, list[Any]] = {}

    @property
    def claimed(self) -> set[str]:
        return set().union(*self.claims.values())

    @functools.cached_property
    def folders(self) -> list[Folder]:
        found = [self.folder]
        for name in sorted(self.claimed & self.folder.dirs):
            # The layout that claims it meets the same error, and reports it.
            with suppress(OSError, RunstowError):
                for folder in self.folder.sub(name).descend():
                    found.append(folder)
        return found

    @functools.cached_property
    def history(self) -> list[Repair]:
        """Its repairs, newest first."""
        return self.read_history()

    def read_history(self) -> list[Repair]:
        if not self.root.exists():
            return []
        self.root.open()
        return self._journals.of_site(self.path)

    @functools.cached_property
    def _folders_by_path(self) -> dict[str, Folder]:
        return {folder.path: folder for folder in self.folders}

    def has_changed(self, path: str) -> bool:
        """Whether a file, or anything in a folder, is no longer as it was listed."""
        folders = self._folders_by_path
        if path in folders:
            return any(inner.has_changed() for inner in folders[path].descend())
        parent = folders.get(os.path.dirname(path))
        if parent is None:
            return False
        name = os.path.basename(path)
        listed = parent.files.get(name) or parent.others.get(name)
        return not is_same_version(disk.lstat(path), listed)

    @functools.cached_property
    def files(self) -> dict[str, os.stat_result]:
        return {
            f"{f.path}/{name}": status for f in self.folders for name, status in f.files.items()
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        names = [(f.path, sorted(f.others), f.own_temps) for f in self.folders]
        return digest_of_versions(self.files.items()) + blake3(ascii(names).encode()).hexdigest(8)

    @functools.cached_property
    def _memo(self) -> dict[str, list[Any]]:
        return dict((self.root.cache(self._memo_name).read() or {}).get("memo", {}))

    @property
    def _memo_name(self) -> str:
        return f"sites/{path_key(self.path)}"

    def version_of(self, paths: Iterable[str]) -> str:
        return digest_of_versions(
            (path, self.files.get(path) or disk.lstat(path)) for path in paths
        )

    def recall(self, key: str, version: str) -> list[Any]:
        """The remembered value in a list, or an empty list."""
        note = self._used.get(key) or self._memo.get(key)
        if not note or note[0] != version:
            return []
        self._used[key] = note
        return note[1:]

    def remember(self, key: str, version: str, value: Any) -> None:
        self._used[key] = [version, value]

    def once(self, what: str, paths: list[str], work: Callable[[], _T]) -> _T:
        """The JSON result of `work`, which is run again only when one of `paths` has changed."""
        key, version = f"{what}:{paths[0].removeprefix(self.path)}", self.version_of(paths)
        if known := self.recall(key, version):
            value: _T = known[0]
        else:
            value = work()
            self.remember(key, version, value)
        return value

    def inherit(self, earlier: "Site") -> None:
        self._memo.update(earlier._used)

    def save(self) -> None:
        if self.root.exists() and self._used != self._memo:
            self.root.open().cache(self._memo_name).write({"path": self.path, "memo": self._used})

    def damage(self, path: str) -> str | None:
        """What the format check holds against a tensor file."""
        return self.once("damage", [path], lambda: detect.damage(path))

    def plan(self, folder: Folder, names: set[str] | None = None) -> Plan:
        """`names` in `folder`, or all of it, as it was listed."""
        if names is not None:
            inner = {name: self.plan(folder.sub(name)) for name in names & folder.dirs}
            return {name: Member(folder.files[name]) for name in names - folder.dirs} | inner
        links = {n: s for n, s in folder.others.items() if os.path.islink(folder.at(n))}
        members: dict[str, Member | Plan] = {
            n: Member(s) for n, s in (folder.files | links).items()
        }
        return members | {name: self.plan(folder.sub(name)) for name in folder.dirs}

    def stored(self, ref: str, name: str | None = None) -> Iterator[str]:
        """The hashes that `ref` holds or held, under the file name `name`, newest first."""
        if self.root.exists():
            for move in Ref(self.root.open(), ref).moves():
                if (
                    move.hash
                    and name in (None, move.name)
                    and objects.kind_of(self.root, move.hash)
                ):
                    yield move.hash

    def get_command(self, path: str, ref: str | None = None) -> str:
        """How to fetch a stored copy that can't be shown to be the damaged file's own version."""
        copies = self.stored(ref or self.watch.ref(path), os.path.basename(path))
        if not (digest := next(copies, None)):
            return ""
        is_tree = objects.kind_of(self.root, digest) == "tree"
        target = shell_word(f"{path}.stored") if is_tree else f"{shell_word(path)} --force"
        return f"runstow get {digest[:16]} {target}"

    def restore(self, path: str, digest: str | None = None) -> Write | None:
        """Put back a stored file: the blob `digest`, else the one noted for this version."""
        status = self.files.get(path)
        if not (status and self.root.exists()):
            return None
        root = self.root.open()
        digest = digest or ingest.noted(root, path, status)
        try:
            node = objects.node_of(root, digest) if digest else None
            if not node or not objects.is_intact(root, "file", node.hash):
                return None
        except RunstowError:
            return None
        return Write(
            path, lambda sink: sink.write_each(objects.read_blob(root, node.hash)), node.size
        )


def has_holes(path: str) -> bool:
    """Ask before reading the file: XFS forgets a hole that was read."""
    fd, status = disk.open_regular(path)
    try:
        return bool(status.st_size) and os.lseek(fd, 0, os.SEEK_HOLE) < status.st_size
    finally:
        os.close(fd)

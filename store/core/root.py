"""The store's directory: creating it, its paths and permissions, and the lock that gc respects."""

import json
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from blake3 import blake3

from runstow.store.errors import (
    FULL,
    DamageError,
    InputError,
    NoSpaceError,
    NotFoundError,
    RunstowError,
)
from runstow.store.system import disk, locks, mounts

FORMAT = 1
GRACE_SECONDS = 86_400
_FOLDERS = ("blobs", "trees", "refs", "repairs", "views", "cache", "tmp", "locks")
_LOCKS = ("probe", "turnstile", "sweep", "gc")  # gc needs them on a full disk
_RESERVE_BYTES = 256 << 10
_FILES = ("reserve", "watches.json", "remote.json", "remotes.json", "partial")
# Each folder that a store may have, and a pattern for the names directly inside it.
_NAMES_INSIDE = {
    **dict.fromkeys(["blobs", "trees", "packs", "pieces"], "[0-9a-f]{2}"),
    **dict.fromkeys(["refs", "peers", "cache", "locks", "quarantine"], ".+"),
    "repairs": r"[0-9a-f]{32}\.jsonl",
    "views": "[0-9a-f]{64}.*",
    "tmp": "[0-9a-f]{16}",
}
_T = TypeVar("_T")


def default_path() -> str:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return os.environ.get("RUNSTOW_STORE") or os.path.join(data, "runstow")


def path_key(path: str) -> str:
    """A file name that stands for a path of any length."""
    return blake3(os.fsencode(path)).hexdigest(16)


class Root:
    """A store's directory. Threads may share one, also while the store is being created."""

    def __init__(self, path: str | None) -> None:
        self._is_default = path is None and not os.environ.get("RUNSTOW_STORE")
        self.path = os.path.realpath(os.path.expanduser(default_path() if path is None else path))
        self.id = ""
        self.shared = False
        self._has_real_locks = False
        self._thread = threading.local()

    @property
    def dir_mode(self) -> int:
        return _dir_mode(self.shared)

    @property
    def log_mode(self) -> int:
        return 0o660 if self.shared else 0o600

    @property
    def object_mode(self) -> int:
        return 0o440 if self.shared else 0o400

    def at(self, relative: str) -> str:
        return f"{self.path}/{relative}"

    def object_path(self, area: str, digest: str) -> str:
        return f"{self.path}/{area}/{digest[:2]}/{digest}"

    def has(self, area: str, digest: str) -> bool:
        return os.access(f"{self.path}/{area}/{digest[:2]}/{digest}", os.F_OK, effective_ids=True)

    def exists(self) -> bool:
        return bool(self.id) or self._is_on_disk()

    def _is_on_disk(self) -> bool:
        return self._has_header() or self._lacks_only_header()

    def _has_header(self) -> bool:
        return os.path.exists(self.at("store.json"))

    def open(self) -> "Root":
        if self.id:
            return self
        if self.has_lost_header():
            return self._open_without_header(*self._former_header())
        return self._read_header()

    def has_lost_header(self) -> bool:
        return not self._has_header() and self._lacks_only_header()

    def restore_header(self, identity: str) -> "Root":
        """Open a store that has lost its header, under the id that it is known to have had."""
        _, shared = self._former_header()
        return self._open_without_header(identity, shared)

    def _open_without_header(self, identity: str, shared: bool) -> "Root":
        try:
            self._build(identity, shared)
        except OSError:
            if not self._has_header():  # a reader may have no right to write, or no space
                self.shared = shared
                self.id = identity
                return self
        return self._read_header()

    def _read_header(self) -> "Root":
        path = self.at("store.json")
        try:
            with open(path, "rb") as file:
                header = json.loads(file.read(1 << 16))
            number, features, identity = header["format"], list(header["features"]), header["id"]
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(
                f"no store at {self.path}; `runstow put` creates one, and --store names another"
            ) from None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise DamageError(f"{path} is damaged; docs/format.md says what it holds") from None
        if number != FORMAT or features:
            needs = f"features {features}" if number == FORMAT else f"format {number}"
            raise InputError(f"the store at {self.path} needs {needs}; upgrade runstow")
        if not (isinstance(identity, str) and identity.isascii() and identity.isalnum()):
            raise DamageError(f"{path} has no valid id")
        self.shared = bool(header.get("shared"))
        self.id = identity  # last, because other threads take it to mean that the store is open
        return self

    def create(self, shared: bool = False) -> "Root":
        """Open the store, making it first if it isn't there."""
        if self._has_header():
            return self.open()
        disk.make_dirs(os.path.dirname(self.path))
        disk.make_dir(self.path, _dir_mode(shared))
        if self._holds_no_data():
            self._set_mode(shared)
            if self._build(disk.random_id(), shared):
                self._read_header()
                self.write_cache("names-complete", True)
                self._warn_if_fleeting()
        elif self._lacks_only_header():
            self._build(*self._former_header())
        elif not self._has_header():  # else another process was quicker, and has written since
            raise InputError(f"{self.path} is not a store and not empty; name another directory")
        return self._read_header()

    def _set_mode(self, shared: bool) -> None:
        status = os.stat(self.path)
        if status.st_uid == os.geteuid():
            os.chmod(self.path, _dir_mode(shared))
        elif shared and status.st_mode & 0o2070 != 0o2070:
            if os.geteuid():
                raise InputError(
                    f"to share {self.path}, its owner must first run `chmod 2770` on it"
                )
            os.chmod(self.path, _dir_mode(shared))

    def _build(self, identity: str, shared: bool) -> bool:
        """Make what the store lacks, the header last. Returns whether this call made the header.

        It needs no lock: each step can be repeated, and only one header gets its name. Until then
        this object doesn't change, because other threads are reading it.
        """
        draft = Root(self.path)
        draft.shared = shared
        for name in _FOLDERS:
            disk.make_dir(self.at(name), draft.dir_mode)
        for name in _LOCKS:
            os.close(disk.open_or_create(self.at(f"locks/{name}"), draft.log_mode))
        draft.refill_reserve()
        header = {"format": FORMAT, "id": identity, "features": [], "shared": shared}
        temp = disk.temp_beside(self.at("store.json"))
        with disk.new_file(temp) as sink:
            os.fchmod(sink.fd, draft.log_mode)
            disk.hand_over(sink.fd, self.path)
            # Not sink.write, whose listeners could stop the work one step before its end.
            disk.write_all(sink.fd, json.dumps(header).encode() + b"\n", 0)
        is_first = True
        try:
            disk.rename_new(temp, self.at("store.json"))
        except FileExistsError:
            os.unlink(temp)
            is_first = False
        self.sync_upwards(self.path)
        return is_first

    def _warn_if_fleeting(self) -> None:
        kind = mounts.mount_of(self.path).type
        if self._is_default and kind in ("tmpfs", "overlay"):
            warnings.warn(
                f"the store at {self.path} is on {kind} and won't outlive this machine or"
                " container; set RUNSTOW_STORE to a lasting disk",
                stacklevel=3,
            )

    def _names_in(self, folder: str) -> set[str]:
        names = disk.list_names(self.at(folder))
        return {name for name in names if disk.TEMP_PREFIX not in name} - {"lost+found"}

    def _holds_no_data(self) -> bool:
        """Whether the directory is empty, but for what an interrupted `create` leaves."""
        allowed = {"cache": {"names-complete"}, "locks": set(_LOCKS)}
        for name in self._names_in("") - {"reserve"}:
            if name not in _FOLDERS or not os.path.isdir(self.at(name)):
                return False
            if self._names_in(name) - allowed.get(name, set()):
                return False
        return True

    def _lacks_only_header(self) -> bool:
        """Whether runstow has written here, and nobody else: gc would delete their files."""
        try:
            for name in self._names_in("") - {*_FILES, "store.json"}:
                if name not in _NAMES_INSIDE or not os.path.isdir(self.at(name)):
                    return False
                pattern = re.compile(_NAMES_INSIDE[name], re.DOTALL)
                if not all(map(pattern.fullmatch, self._names_in(name))):
                    return False
            if self._names_in("locks").issuperset(_LOCKS) or self.id_in_logs():
                return True
            caches = self._names_in("cache")
            return bool(caches) and all(self.read_cache(name) is not None for name in caches)
        except PermissionError:
            return False

    def _former_header(self) -> tuple[str, bool]:
        """The id and the sharing that a store without a header has been using."""
        folders = (disk.lstat(self.at(name)) for name in _FOLDERS)
        is_shared = any(status and status.st_mode & 0o2070 == 0o2070 for status in folders)
        return self.id_in_logs() or disk.random_id(), is_shared

    def id_in_logs(self) -> str | None:
        from runstow.store.history import records

        for folder, _, names in os.walk(self.at("refs")):
            logs = (f"{folder}/{name}" for name in names if name.endswith(".jsonl"))
            for log in filter(os.path.isfile, logs):
                for _, record in records.backward(log):
                    identity = record.get("store") if isinstance(record, dict) else None
                    if isinstance(identity, str) and identity.isascii() and identity.isalnum():
                        return identity
        return None

    def sync_upwards(self, folder: str) -> None:
        """Sync `folder` and its parents: whoever made them may have died before doing so."""
        while folder.startswith(self.path):
            disk.sync_path(folder)
            folder = os.path.dirname(folder)
        with suppress(PermissionError):
            disk.sync_path(folder)

    def make_dirs(self, folder: str) -> None:
        """Make a folder in the store, but never the store itself: its disk may be unmounted."""
        self.open()
        if os.path.isdir(folder):
            return
        if not self._is_on_disk():
            raise NotFoundError(f"the store at {self.path} is gone; is its disk mounted?")
        disk.make_dirs(folder, self.dir_mode)

    def lock(self, name: str, shared: bool = False, wait: float | None = None) -> ExitStack:
        self.make_dirs(self.at("locks"))
        stack = ExitStack()
        what = f"the store at {self.path}"
        if not self._has_real_locks:
            with locks.lock_file(probe := self.at("locks/probe"), self.log_mode, what, shared=True):
                locks.require_exclusion(os.open(probe, os.O_RDWR), self.path)
            self._has_real_locks = True
        stack.enter_context(
            locks.lock_file(self.at(f"locks/{name}"), self.log_mode, what, shared, wait)
        )
        return stack

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """While this is held, no object is deleted."""
        if getattr(self._thread, "inside", False):
            yield
            return
        # flock lets shared holders starve an exclusive one, so all pass a turnstile first.
        with self.lock("turnstile", shared=True):
            held = self.lock("sweep", shared=True)
        with held, self._inside():
            yield

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """The right to delete objects. Gives up if a stopped writer is in the way."""
        with self.lock("turnstile", wait=60), self.lock("sweep", wait=30), self._inside():
            yield

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._thread.inside = True
        try:
            yield
        finally:
            self._thread.inside = False

    @contextmanager
    def scratch(self) -> Iterator[tuple[str, int]]:
        """A folder in tmp/, and the locked descriptor that tells gc that its owner lives."""
        folder = self.at(f"tmp/{disk.random_id()}")
        with ExitStack() as stack:
            with self.keeping():
                self.make_dirs(self.at("tmp"))
                disk.make_dir(folder, self.dir_mode)
                stack.callback(_discard, folder)
                fd = stack.enter_context(locks.lock_file(f"{folder}/lock", self.log_mode, folder))
            yield folder, fd

    def refill_reserve(self) -> None:
        with suppress(OSError):
            fd = disk.open_or_create(self.at("reserve"), self.log_mode)
            try:
                os.posix_fallocate(fd, 0, _RESERVE_BYTES)
            finally:
                os.close(fd)

    def even_if_full(self, write: Callable[[], _T]) -> _T:
        """Run a small, repeatable write; on a full disk, give up the reserve for it."""
        try:
            return write()
        except (OSError, NoSpaceError) as error:
            if isinstance(error, OSError) and error.errno not in FULL:
                raise
            if not (reserve := disk.lstat(self.at("reserve"))) or not reserve.st_size:
                raise
        with disk.opened(self.at("reserve"), os.O_RDWR) as fd:
            os.ftruncate(fd, 0)
            disk.sync(fd)  # freed blocks are reusable only once the journal has them
        return write()

    def read_cache(self, name: str) -> Any:
        """What `write_cache` left under `name`, or None."""
        try:
            with open(self.at(f"cache/{name}"), "rb") as file:
                body, _, checksum = file.read().rpartition(b"\n")
        except OSError:
            return None
        return json.loads(body) if blake3(body).hexdigest(8).encode() == checksum else None

    def write_cache(self, name: str, value: Any) -> None:
        """Caches only save work, so it is no error if this fails, or there is no store yet."""
        path, body = self.at(f"cache/{name}"), json.dumps(value).encode()
        with suppress(OSError, RunstowError):
            self.make_dirs(os.path.dirname(path))
            with disk.replacing(path, self.log_mode, sync=False) as sink:
                sink.write(body + b"\n" + blake3(body).hexdigest(8).encode())


def _dir_mode(shared: bool) -> int:
    return 0o2770 if shared else 0o700


def _discard(folder: str) -> None:
    with suppress(OSError):  # gc takes what is left
        disk.remove(folder)

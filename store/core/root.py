"""The store's directory: its id, its paths and their permissions."""

import json
import os
from contextlib import suppress

from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.system import disk, variables
from runstow.store.system.clock import SYSTEM_CLOCK, Clock
from runstow.store.system.paths import is_within

FORMAT = 1
# The features that this version can read. `features` declares them.
INTEGER_DIFFERENCES = "integer-differences"
FEATURES = (INTEGER_DIFFERENCES,)
HEADER = "store.json"
GRACE_SECONDS = 86_400


def default_path() -> str:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return os.environ.get("RUNSTOW_STORE") or os.path.join(data, "runstow")


def is_store_id(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isalnum()


class Root:
    """A store's directory. Threads may share one, also while the store is being created.

    `id` and `shared` are known once it has been opened; see `opening`.
    """

    def __init__(self, path: str | None, clock: Clock = SYSTEM_CLOCK) -> None:
        self.is_default = path is None and not os.environ.get("RUNSTOW_STORE")
        self.path = os.path.realpath(
            variables.expand_path(default_path() if path is None else path)
        )
        self.clock = clock
        self.id = ""
        self.shared = False

    @property
    def dir_mode(self) -> int:
        return 0o2770 if self.shared else 0o700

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

    def is_partial(self) -> bool:
        """Whether the store has fetched refs without their content, which it gets on demand."""
        return os.path.exists(self.at("partial"))

    def has(self, area: str, digest: str) -> bool:
        return os.access(f"{self.path}/{area}/{digest[:2]}/{digest}", os.F_OK, effective_ids=True)

    def is_internal(self, path: str) -> bool:
        """Whether a real path is in the store, and is not one that `resolve` hands out."""
        is_view = is_within(os.path.dirname(path), self.at("views"))
        return is_within(path, self.path) and not is_view

    def has_header(self) -> bool:
        return os.path.exists(self.at(HEADER))

    def read_header(self) -> None:
        """Learn the store's id and sharing. Refuses a format that this version can't read."""
        path = self.at(HEADER)
        try:
            with open(path, "rb") as file:
                header = json.loads(file.read(1 << 16))
            number = header["format"]
            features = list(header["features"])
            identity = header["id"]
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(
                f"no store at {self.path}; `runstow put` creates one, and --store names another"
            ) from None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise DamageError(f"{path} is damaged; docs/format.md says what it holds") from None
        unknown = [feature for feature in features if feature not in FEATURES]
        if number != FORMAT or unknown:
            needs = f"features {unknown}" if number == FORMAT else f"format {number}"
            raise InputError(f"the store at {self.path} needs {needs}; upgrade runstow")
        if not is_store_id(identity):
            raise DamageError(f"{path} has no valid id")
        self.shared = bool(header.get("shared"))
        self.id = identity  # last, because other threads take it to mean that the store is open

    def make_dirs(self, folder: str) -> None:
        """Make a folder in the store, but never the store itself: its disk may be unmounted."""
        if not self.id:
            self.read_header()
        if os.path.isdir(folder):
            return
        if not (self.has_header() or os.path.isdir(self.at("locks"))):
            raise NotFoundError(f"the store at {self.path} is gone; is its disk mounted?")
        disk.make_dirs(folder, self.dir_mode)

    def sync_upwards(self, folder: str) -> None:
        """Sync `folder` and its parents: whoever made them may have died before doing so."""
        while folder.startswith(self.path):
            disk.sync_path(folder)
            folder = os.path.dirname(folder)
        with suppress(PermissionError):
            disk.sync_path(folder)

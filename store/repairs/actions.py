"""What a repair is to do to one path."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from runstow.store.history.journal import FileState
from runstow.store.system import disk


class SetAside(NamedTuple):
    """Move a file, or a folder with all in it, into the store."""

    path: str


class Discard(NamedTuple):
    """Delete a file whose content is all in the durable file `kept_in`."""

    path: str
    kept_in: str


class Write(NamedTuple):
    """Publish or replace a file.

    `produce` writes its bytes. It may return details for the repair's record, of which `remark`
    is added to the summary instead.
    """

    path: str
    produce: Callable[[disk.Sink], dict[str, Any] | None]
    size_bytes: int = 0  # about how many, to check for space first
    like: FileState | None = None  # the mode, owner and mtime to give it


class Edit(NamedTuple):
    """Replace all from `offset` on, in place."""

    path: str
    offset: int
    blocks: Callable[[], Iterable[bytes]]


class Recreate(NamedTuple):
    """Bring back a folder or a symlink."""

    path: str
    like: FileState


class Install(NamedTuple):
    """Rename the durable `temp` to `path`. Only a file or a symlink can replace anything."""

    path: str
    temp: str
    hash: str = ""  # of a file


Action = SetAside | Discard | Write | Edit | Recreate | Install

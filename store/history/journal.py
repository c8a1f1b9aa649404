"""The repair journal: a file of records for each run directory, and their schema.

A repair is a `begin` record, which is durable before any file changes, and then a `done` or an
`abandoned` one. gc reads the journal to keep what a repair removed; the watcher writes it.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from runstow.store.core import features, reserve
from runstow.store.core.root import Root
from runstow.store.history import records
from runstow.store.history.records import BadLine
from runstow.store.system import disk
from runstow.store.system.paths import path_key

KEEP_SECONDS = 30 * 86_400


class FileState(TypedDict):
    """A file, a folder or a symlink, as a step finds it or leaves it."""

    type: Literal["file", "dir", "link"]
    mode: int
    mtime_ns: int
    uid: int
    gid: int
    size: NotRequired[int]
    hash: NotRequired[str]
    target: NotRequired[str]
    members: NotRequired[str]  # a folder that is moved into place whole: a signature of its files


class Step(TypedDict):
    """One change to one path. It can be made again after a crash, and `undo` reads it backwards."""

    op: Literal["write", "edit", "remove", "discard", "recreate"]
    path: str
    before: FileState | None  # None means absent
    after: FileState | None
    temp: NotRequired[str]  # write: where the new bytes wait
    held: NotRequired[str]  # where the old file is checked one last time, before it goes
    moved: NotRequired[bool]  # the old file is renamed into the store, and was not copied there
    kept_in: NotRequired[str]  # discard: the durable file that has all of its content
    offset: NotRequired[int]  # edit: the bytes from here on are replaced
    kept: NotRequired[str]  # edit: the hash of the bytes before the offset
    cut: NotRequired[str]  # edit: the blob of the old bytes after it
    added: NotRequired[str]  # edit: the blob of the new ones


# The functional form, because `pass` is a keyword.
_InPass = TypedDict("_InPass", {"pass": str})


class Begin(_InPass):
    """All that a repair is about to do. `pass` is shared by the repairs of one command."""

    id: str
    time: NotRequired[str]  # set as it is written
    dir: str
    dir_identity: NotRequired[str]  # finds the directory after a rename
    witnesses: NotRequired[list[tuple[str, int, int]]]  # path, size and mtime of a few of its files
    unit: list[str]  # the paths that its writer owns
    newest_ns: int  # their newest mtime
    rule: str
    path: str
    summary: str
    details: dict[str, Any]
    steps: list[Step]
    holds: list[str]  # the blobs that gc keeps for its undo
    folder_times: dict[str, int]  # mtimes that are put back afterwards
    times_before: NotRequired[dict[str, tuple[int, int]]]  # mtime and ctime of what it changes
    undoes: NotRequired[str]  # an undo: the id of the repair that it takes back
    files: NotRequired[list[str]]  # an undo: the paths of that repair


class End(TypedDict):
    """How a repair ended."""

    op: Literal["done", "abandoned"]
    id: str
    left_as: NotRequired[str]  # a signature of its files
    left_in: NotRequired[str]  # the path that its directory had for that signature


class Logged(NamedTuple):
    """A repair's records. One without an end is pending."""

    begin: Begin
    end: End | None


class Journal:
    """The journal files of one store."""

    def __init__(self, root: Root) -> None:
        self._root = root

    def path_for(self, folder: str) -> str:
        return self._root.at(f"repairs/{path_key(folder)}.jsonl")

    def paths(self) -> list[str]:
        names = sorted(set(disk.list_names(self._root.at("repairs"))) - features.NOTICES)
        return [self._root.at(f"repairs/{name}") for name in names if name.endswith(".jsonl")]

    def begin(self, path: str, record: Begin) -> None:
        self._append(path, {"op": "begin", **record})

    def end(self, path: str, record: End) -> None:
        self._append(path, dict(record))

    def void(self, line: BadLine) -> None:
        """Mark a damaged line as dealt with."""
        self._append(line.path, {"op": "void", "line": line.sum})

    def _append(self, path: str, record: dict[str, Any]) -> None:
        def write() -> None:
            with records.appending(self._root, path) as log:
                log.append(record | {"time": records.now(self._root.clock)})

        reserve.even_if_full(self._root, write)

    def is_recent(self, record: Begin) -> bool:
        """Whether what this repair removed is still kept."""
        made = datetime.fromisoformat(record["time"]).timestamp()
        return self._root.clock.now() - made < KEEP_SECONDS


def read(path: str) -> Iterator[Logged | BadLine]:
    """Repairs and damaged lines, newest first, less the lines that `verify` has dealt with."""
    voided = set()
    ends: dict[str, End] = {}
    for _, item in records.backward(path):
        if isinstance(item, BadLine):
            if item.sum not in voided:
                yield item
        elif item["op"] == "void":
            voided.add(item["line"])
        elif item["op"] == "begin":
            yield Logged(cast(Begin, item), ends.pop(item["id"], None))
        else:
            ends[item["id"]] = cast(End, item)


def repairs_in(path: str) -> Iterator[Logged]:
    """Like `read`, for those to whom a damaged line is someone else's business."""
    return (item for item in read(path) if isinstance(item, Logged))

"""What a layout says about a directory. It only describes; the executor acts."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from runstow.store.core.ingest import Member, Plan
from runstow.store.errors import describe
from runstow.store.system import disk
from runstow.store.system.text import printable

State = dict[str, Any]
Result = Literal["repaired", "planned", "running", "waiting", "attention", "stored", "note"]


class SetAside(NamedTuple):
    """Move a file, or a folder with all in it, into the store."""

    path: str


class Discard(NamedTuple):
    """Delete a census chunk whose rows are all in the durable file `kept_in`."""

    path: str
    kept_in: str


class Write(NamedTuple):
    """Publish or replace a file. `produce` may return details for the repair's record."""

    path: str
    produce: Callable[[disk.Sink], Any]
    size_bytes: int = 0
    like: State | None = None  # the mode, owner and mtime to give it


class Edit(NamedTuple):
    """Replace all from `offset` on, in place."""

    path: str
    offset: int
    blocks: Callable[[], Iterable[bytes]]


class Recreate(NamedTuple):
    """Bring back a folder or a symlink."""

    path: str
    like: State


Action = SetAside | Discard | Write | Edit | Recreate


@dataclass
class Finding:
    """Something wrong at `path`. Without actions it is a report."""

    rule: str
    path: str
    summary: str
    actions: list[Action] = field(default_factory=list)
    wait: Literal["mend", "clear"] = "clear"
    details: dict[str, Any] = field(default_factory=dict)
    command: str = ""
    blocks_resume: bool = False
    # A healthy job passes through this state, so it says nothing until the job is quiet.
    transient: bool = False
    beside_writer: bool = False
    # It could not be looked at, which is tried again.
    failed: bool = False


@dataclass
class Artifact:
    """A finished file or folder. `step` makes it one of a series of checkpoints."""

    ref: str
    path: str
    plan: Member | Plan
    step: int | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    grows: bool = False
    is_context: bool = False
    settle_seconds: float = 0


@dataclass
class Unit:
    """What one writer owns. Findings are in order: a repair that waits holds up the later ones."""

    roots: list[str]
    findings: list[Finding] = field(default_factory=list)
    artifacts: list[Artifact] = field(default_factory=list)
    # The directory around the roots, where that is the writer's own and its times count too.
    own_folder: str = ""


def unchecked(path: str, error: Exception) -> Finding:
    """The report on something that could not be looked at. A job might resume from it."""
    summary = f"could not be checked: {describe(error)}"
    return Finding("unreadable", path, summary, blocks_resume=True, failed=True)


def isolated(path: str, look: Callable[[], Unit]) -> Unit:
    """The unit that `look` returns, or else the report of its failure."""
    try:
        return look()
    except FileNotFoundError:  # the job has deleted something: the whole site is listed again
        raise
    except Exception as error:
        return Unit([path], [unchecked(path, error)])


class Outcome(NamedTuple):
    state: Result
    path: str
    text: str
    rule: str = ""
    id: str = ""
    command: str = ""
    blocks_resume: bool = False
    due: float | None = None  # when to look again though nothing changes, by time.monotonic
    failed: bool = False
    ref: str = ""

    @property
    def is_left(self) -> bool:
        return self.state in ("running", "waiting", "attention")

    def line(self) -> str:
        mark = f" [{self.id[:12]}]" if self.id else ""
        advice = f"; try `{self.command}`" if self.command else ""
        what = self.text if self.state == "stored" else f"{self.path}: {self.text}"
        return printable(f"{self.state}: {what}{mark}{advice}")

    def to_json(self) -> dict[str, Any]:
        return {
            key: getattr(self, key) for key in ("state", "path", "text", "rule", "id", "command")
        }


def look_again(path: str, seconds: float) -> Outcome:
    """An outcome that says nothing, and only asks for another look."""
    return Outcome("note", path, "", due=time.monotonic() + seconds)

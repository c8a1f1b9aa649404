"""What a layout says about a directory. It only describes; the engine acts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from runstow.store.errors import describe
from runstow.store.repairs.actions import Action, Discard, Edit, SetAside, Write
from runstow.store.repository import Member, Plan, ReadMetrics

__all__ = [
    "Action",
    "Artifact",
    "Discard",
    "Edit",
    "Finding",
    "KeepAs",
    "SetAside",
    "Unit",
    "Write",
    "isolated",
    "unchecked",
]


class KeepAs(NamedTuple):
    """A ref for a folder that is set aside, until the run has a whole checkpoint of `step`."""

    ref: str
    step: int


@dataclass
class Finding:
    """Something wrong at `path`. With actions it is a repair, and without, a report.

    The summary of a repair is an imperative ("cut a torn tail"), and that of a report a statement
    about the path ("is damaged: …").
    """

    rule: str
    path: str
    summary: str
    actions: list[Action] = field(default_factory=list)
    # A mend is harmless if the writer wakes, so it waits only for `stall_after`. A clear is not,
    # and waits for `abandon_after`.
    wait: Literal["mend", "clear"] = "clear"
    # For the journal, and for the meta of a file that the repair writes.
    details: dict[str, Any] = field(default_factory=dict)
    # What the user could type about a report.
    command: str = ""
    # While it stands, `run` starts no job.
    blocks_resume: bool = False
    # A healthy job passes through this state, so the report is held back until the job is quiet.
    transient: bool = False
    # It is only worth knowing, and needs no attention.
    is_note: bool = False
    # The path could not be looked at, which is tried again.
    failed: bool = False
    # The repair may be made while its writer lives.
    beside_writer: bool = False
    # The repair may be made though a writer on another host can't be ruled out.
    beside_other_hosts: bool = False
    # If its writer lives, nothing is wrong, and this is said instead.
    note_if_alive: str = ""
    # Folders that keep their mtimes through the repair, because their producer goes by those.
    keeps_mtime_of: list[str] = field(default_factory=list)
    keep_as: KeepAs | None = None


@dataclass
class Artifact:
    """A finished file or folder, and the ref to store it under."""

    ref: str
    path: str
    plan: Member | Plan  # the very version that was checked; see `View.plan`
    step: int | None = None  # makes it one of a series of checkpoints, which share the ref
    meta: dict[str, Any] = field(default_factory=dict)
    # The step of the whole checkpoint that it is a part of, where it is not one of a series.
    part_of_step: int | None = None
    # It keeps changing, so the agent stores it only every `snapshot_every`, and open or not.
    grows: bool = False
    # A setting or a log: stored last, and without a line of its own.
    is_context: bool = False
    # How long after its last write the agent waits for files that may still come.
    settle_seconds: float = 0
    # Its meta is news, even if the ref has these bytes already.
    meta_is_news: bool = False
    # If a repair wrote this very file, its `details` join the meta. That reads the journals.
    takes_repair_details: bool = False
    # Called only when it is about to be stored, for the numbers that join its meta.
    read_metrics: ReadMetrics | None = None
    # It repeats another checkpoint of its step, and so enters the series after that one.
    is_repeat: bool = False


@dataclass
class Unit:
    """What one writer owns. Findings are in order: a repair that waits holds up the later ones."""

    roots: list[str]  # a change to anything in these is a sign of the writer's life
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
    except FileNotFoundError:  # the job has deleted something: the directory is listed again
        raise
    except Exception as error:
        return Unit([path], [unchecked(path, error)])

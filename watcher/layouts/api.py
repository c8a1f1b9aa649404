"""The public interface for a layout in another package. docs/layouts.md is its manual.

These types are kept apart from the engine's own, so that those may change. A layout describes with
plain data, and none of its code runs while a repair is made.
"""

import os
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol, TypeVar

__all__ = ["Artifact", "Directory", "Finding", "Layout", "SetAside", "Truncate", "Unit", "Write"]

_T = TypeVar("_T")


class Directory(Protocol):
    """A directory as it was listed. Symlinks, special files and ignored paths are left out."""

    @property
    def path(self) -> str:
        """Its absolute path."""

    @property
    def files(self) -> Mapping[str, os.stat_result]:
        """Its regular files, by name."""

    @property
    def folders(self) -> Set[str]:
        """The names of its subfolders."""

    def at(self, name: str) -> str:
        """The path of a name in it."""

    def sub(self, name: str) -> "Directory":
        """One of `folders`."""

    def damage(self, name: str) -> str | None:
        """What runstow's format check holds against one of `files`, such as "it is empty"."""

    def once(self, what: str, name: str, work: Callable[[], _T]) -> _T:
        """The JSON result of `work`, which is run again only when the file `name` has changed."""


@dataclass(frozen=True)
class SetAside:
    """Move a file, or a folder with all in it, into the store."""

    path: str


@dataclass(frozen=True)
class Write:
    """Create or replace a small file, such as a pointer to a checkpoint."""

    path: str
    data: bytes


@dataclass(frozen=True)
class Truncate:
    """Cut a file in place, to its first `size_bytes`."""

    path: str
    size_bytes: int


@dataclass(frozen=True)
class Finding:
    """Something wrong at `path`. With actions it is a repair, and without, a report.

    The summary of a repair is an imperative ("cut a torn tail"), and that of a report a statement
    about the path ("is damaged: …").
    """

    path: str
    summary: str
    actions: Sequence[SetAside | Write | Truncate] = ()
    _: KW_ONLY
    # Only a repair that is harmless if the writer wakes may be a mend, whose wait is short.
    wait: Literal["mend", "clear"] = "clear"
    # A healthy job passes through this state, so the report is held back until the job is quiet.
    transient: bool = False
    # While it stands, `run` starts no job.
    blocks_resume: bool = False


@dataclass(frozen=True)
class Artifact:
    """A finished file or folder."""

    path: str
    _: KW_ONLY
    name: str = ""  # What its ref is called below the directory's; by default, as its path is.
    step: int | None = None  # Makes it one of a series, which share a name.
    meta: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Unit:
    """What one writer owns. Findings are in order: a repair that waits holds up the later ones."""

    findings: Sequence[Finding] = ()
    artifacts: Sequence[Artifact] = ()
    # A change in these paths is a sign of the writer's life. By default it is the whole directory.
    roots: Sequence[str] = ()


class Layout(Protocol):
    """Knows one producer's files. It is a module with these functions, or an object with them."""

    def claim(self, directory: Directory, free: set[str]) -> set[str]:
        """Which of the files and folders named in `free` are this producer's."""

    def look(self, directory: Directory, names: set[str]) -> list[Unit]:
        """The units that the claimed names form."""

"""What a watch, an agent and a single pass can be told."""

import fnmatch
import functools
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import Pattern

_ANCHOR = re.compile(r"^(\.?/)+")


def matches(relative: str, globs: tuple[str, ...]) -> bool:
    """Whether a glob matches a path below the watch, in either of the two ways."""
    return any(_matches_an_end(relative, glob) or _matches_as_git(relative, glob) for glob in globs)


def _matches_an_end(relative: str, glob: str) -> bool:
    """The whole path, or any end of it that starts a name. Here `*` also matches a slash."""
    patterns = (glob.removeprefix("**/"), f"*/{glob}")
    return any(fnmatch.fnmatchcase(relative, pattern.rstrip("/")) for pattern in patterns)


def _matches_as_git(relative: str, glob: str) -> bool:
    """As a line of a .gitignore at the top of the watch."""
    pattern = _git_pattern(glob)
    if pattern is None or pattern.match_file(relative) is None:
        return False
    # Git also matches all that is in a matching folder. That must not make logs of those files.
    folder = relative.rpartition("/")[0]
    return glob.endswith("/**") or pattern.match_file(folder) is None


@functools.cache
def _git_pattern(glob: str) -> "Pattern | None":
    """None for a glob without a folder, which `_matches_an_end` covers, and for an invalid one."""
    line = _ANCHOR.sub("/", glob).rstrip("/")
    if "/" not in line:
        return None
    from pathspec import lookup_pattern

    try:
        # The slash keeps a first # or ! a part of the name.
        return lookup_pattern("gitignore")("/" + line.removeprefix("/"))
    except (ValueError, re.error):
        return None


@dataclass(frozen=True)
class Watch:
    """A directory of runs, the name that its refs start with, and its settings in seconds."""

    name: str
    path: str
    stall_after: float = 300
    abandon_after: float = 6 * 3600
    snapshot_every: float = 600
    keep_last: int = 3
    keep_daily: int = 0
    keep_rotated: bool = False
    single_host: bool = False
    keep_dtype: bool = False
    logs: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    def ref(self, path: str) -> str:
        """The ref name of `path`, which is in the watch."""
        return self.name + path.removeprefix(self.path.rstrip("/")).rstrip("/")

    def relative(self, path: str) -> str:
        return path.removeprefix(self.path).lstrip("/")

    def glob_in(self, folder: str, glob: str) -> str:
        """A glob for the watch, from one in which `./x` and `/x` are at the top of `folder`."""
        relative = self.relative(folder)
        if not relative or not _ANCHOR.match(glob):
            return glob
        escaped = re.sub(r"[\\*?\[]", r"\\\g<0>", relative)
        inner = _ANCHOR.sub("", glob)
        return f"/{escaped}/{inner}" if inner else glob


@dataclass(frozen=True, kw_only=True)
class Mode:
    """How one pass behaves."""

    writer_gone: bool = False  # waive the waits
    dry_run: bool = False
    retry: bool = False  # make repairs again that were undone
    repair: bool = True
    ingest: bool = True
    unattended: bool = False  # as the agent: wait for no lock, and let new artifacts settle
    workers: int = 1  # units that are repaired at once
    min_free: int | None = None
    inside: str = ""  # the folder held by the job that started this process; that hold is ignored
    booted_at: float = 0  # for the agent, when the machine started, in seconds since 1970
    job_folder: str = ""  # under `run`, its DIR
    job_succeeded: bool = False  # `run` has just seen the job exit with 0, unsignalled
    job_killed_at: float | None = None  # when `run` saw a signal end it, in seconds since 1970


@dataclass(frozen=True)
class Config:
    """An agent's configuration; docs/agent.md explains each key."""

    watches: list[Watch] = field(default_factory=list)
    store: str | None = None
    scan_every: float = 60
    max_store_size: int | None = None
    min_free: int | None = None
    scrub_every: float = 30 * 86_400
    pack: bool = False
    remote: str | None = None
    metrics_file: str | None = None
    on_event: tuple[str, ...] = ()
    on_event_timeout: float = 60

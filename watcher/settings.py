"""What a watch, an agent and a single pass can be told."""

import fnmatch
from dataclasses import dataclass, field


def matches(relative: str, globs: tuple[str, ...]) -> bool:
    """A glob may match the whole path below the watch, or any end of it that starts a name."""
    patterns = (p for glob in globs for p in (glob.removeprefix("**/").rstrip("/"), f"*/{glob}"))
    return any(fnmatch.fnmatchcase(relative, pattern.rstrip("/")) for pattern in patterns)


@dataclass(frozen=True)
class Watch:
    name: str
    path: str
    stall_after: float = 300
    abandon_after: float = 6 * 3600
    snapshot_every: float = 600
    keep_last: int = 3
    single_host: bool = False
    keep_dtype: bool = False
    logs: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    def ref(self, path: str) -> str:
        """The ref name of `path`, which is in the watch."""
        return self.name + path.removeprefix(self.path.rstrip("/")).rstrip("/")

    def relative(self, path: str) -> str:
        return path.removeprefix(self.path).lstrip("/")


@dataclass(frozen=True)
class Mode:
    """How one pass behaves. `unattended` is the agent: it waits for no lock, and paces itself."""

    writer_gone: bool = False
    dry_run: bool = False
    retry: bool = False
    repair: bool = True
    ingest: bool = True
    finalize: bool = False
    allow_pickle: bool = False
    unattended: bool = False
    workers: int = 1
    inside: str = ""
    min_free: int | None = None
    job_folder: str = ""  # under `run`, its DIR
    job_succeeded: bool = False  # `run` has just seen the job exit with 0, unsignalled


@dataclass(frozen=True)
class Config:
    watches: list[Watch] = field(default_factory=list)
    store: str | None = None
    scan_every: float = 60
    max_store_size: int | None = None
    min_free: int | None = None
    scrub_every: float = 30 * 86_400
    pack: bool = False
    remote: str | None = None
    metrics_file: str | None = None

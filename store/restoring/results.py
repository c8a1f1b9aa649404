"""What a restore reports."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Restored:
    """What is now at `path`, and what had to be done for it. Symlinks count as files."""

    name: str
    path: Path
    time: str  # of the newest entry that was used, as records write it
    files: int = 0
    bytes: int = 0
    written: int = 0  # the files that were missing, or were replaced
    replaced: int = 0
    removed: int = 0
    repair: str | None = None  # the id of the repair that has the old files
    notes: list[str] = field(default_factory=list)

"""Counting the files of a run that its snapshot does not have."""

import os
import stat
from contextlib import suppress
from typing import Literal, TypedDict

from runstow.store.system import disk, progress
from runstow.store.system.text import count, show_size

Reason = Literal["unfinished", "unreadable", "temporary", "special", "hidden", "ignored"]
_REASONS: tuple[Reason, ...] = (
    "unfinished",
    "unreadable",
    "temporary",
    "special",
    "hidden",
    "ignored",
)
# What is ignored may be a million files, and it is counted with each checkpoint.
_MAX_COUNTED_INSIDE = 20_000


class LeftOut(TypedDict):
    """What a snapshot does not have, as `status --json` prints it."""

    files: int
    bytes: int
    is_lower_bound: bool  # there were too many to count
    examples: dict[str, str]  # for each reason, one path within the run


class Tally:
    """Adds up what is left out of the run in `top`."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._budget = _MAX_COUNTED_INSIDE
        self.result = LeftOut(files=0, bytes=0, is_lower_bound=False, examples={})

    def add_file(self, relative: str, size_bytes: int, reason: Reason) -> None:
        self.result["files"] += 1
        self.result["bytes"] += size_bytes
        examples = self.result["examples"]
        examples[reason] = min(relative, examples.get(reason, relative))

    def add_unlisted(self, relative: str, reason: Reason) -> None:
        """Add a file, or all in a folder, that the walk has passed over."""
        todo = [f"{self._top}/{relative}"]
        while todo:
            if self._budget <= 0:
                self.result["is_lower_bound"] = True
                return
            self._budget -= 1
            path = todo.pop()
            with suppress(OSError):
                status = os.lstat(path)
                if stat.S_ISDIR(status.st_mode):
                    progress.advance()
                    todo += [f"{path}/{name}" for name in disk.list_names(path)]
                else:
                    self.add_file(relative, status.st_size, reason)


def describe(left_out: LeftOut) -> str:
    """For example, "3 files, 1.2 MB (temporary: a.tmp; hidden: .env)"."""
    files = count(left_out["files"], "file")
    if left_out["is_lower_bound"]:
        files = f"at least {files}"
    examples = left_out["examples"]
    reasons = "; ".join(f"{why}: {examples[why]}" for why in _REASONS if why in examples)
    return f"{files}, {show_size(left_out['bytes'])} ({reasons})"

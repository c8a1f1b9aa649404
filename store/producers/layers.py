"""Which of a census layer's scratches and its .npz is the one to go on from.

The agent and the writer both decide here, so that neither deletes what the other would keep.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from runstow.store.producers import overlaps
from runstow.store.producers.census import AmbiguousError, NoRowsError, RetriedError
from runstow.store.producers.overlaps import Overlap
from runstow.store.producers.scratches import Scratch
from runstow.store.system.text import count

# An .npz counts as newer than a scratch only by more than this.
_CLOCK_SLACK_NS = 60 * 10**9


@dataclass(kw_only=True)
class Output:
    """A layer's whole .npz. `overlap` compares it with a scratch, and may remember the result."""

    path: str
    overlap: Callable[[Scratch], Overlap]
    keep_dtype: bool
    # Whether it is known to have been merged from one of the scratches at hand.
    is_their_merge: Callable[[], bool] = lambda: False

    def held_chunks(self, scratch: Scratch) -> set[str]:
        """The chunks that can be deleted, because the .npz has their values."""
        overlap = self.overlap(scratch)
        if self.keep_dtype:
            return overlap.contained - overlap.halved
        return overlap.contained

    def is_merge_of(self, scratch: Scratch) -> bool:
        """True if the .npz stays, False if the scratch replaces it; else AmbiguousError."""
        overlap = self.overlap(scratch)
        is_all_there = overlap.contains_all(scratch)
        try:
            rows = scratch.rows()
        except RetriedError as error:
            if overlap.agrees and overlap.rows == error.retry_rows:  # The retry finished.
                return True
            # If it agrees with the stale chunks too, it is a merge of both attempts.
            if is_all_there and not overlap.agrees:
                return True
            raise
        except AmbiguousError as error:
            may_be_half_cleared = isinstance(error, NoRowsError) and overlap.agrees
            if is_all_there or (may_be_half_cleared and self.is_their_merge()):
                return True
            raise
        is_same_run = overlap.is_same_run(scratch)
        if self.keep_dtype and overlap.halved and is_same_run and rows >= overlap.rows:
            return False
        if is_all_there or (is_same_run and rows == overlap.rows):
            return True
        self._require_replaceable(scratch, rows, overlap)
        return False

    def _require_replaceable(self, scratch: Scratch, rows: int, overlap: Overlap) -> None:
        """Raise AmbiguousError if the .npz may be worth more than the merge of the scratch."""
        name = os.path.basename(self.path)
        if rows < overlap.rows or not overlap.fields <= scratch.chunks.keys():
            gives = f"{count(rows, 'row')} of {count(len(scratch.chunks), 'field')}"
            has = f"{count(overlap.rows, 'row')} of {count(len(overlap.fields), 'field')}"
            raise AmbiguousError(f"it gives {gives}, but {name} has {has} from another run")
        is_later = os.lstat(self.path).st_mtime_ns > scratch.newest_ns() + _CLOCK_SLACK_NS
        # A rerun takes a new random name, so this scratch may be what an older run left behind.
        if is_later and not overlap.agrees and not scratch.path.endswith(".tmp"):
            raise AmbiguousError(f"{name} is newer, and has other rows")


class Prefix(NamedTuple):
    """A scratch whose complete rows are all in a longer one."""

    short: Scratch
    long: Scratch


@dataclass
class Choice:
    """What becomes of each scratch of a layer."""

    # The scratch to merge, or None if the .npz stays.
    source: Scratch | None = None
    prefixes: list[Prefix] = field(default_factory=list)
    # Scratches whose rows are in the .npz as it is now.
    merged: list[Scratch] = field(default_factory=list)


def choose(
    scratches: list[Scratch],
    output: Output | None,
    is_prefix: Callable[[Scratch, Scratch], bool] = overlaps.is_prefix,
) -> Choice:
    """Decide on a layer. Raises AmbiguousError unless one place has every complete row."""
    choice = Choice()
    distinct: list[Scratch] = []
    for scratch in sorted(scratches, key=_longest_first):
        longer = next((other for other in distinct if is_prefix(scratch, other)), None)
        if longer:
            choice.prefixes.append(Prefix(short=scratch, long=longer))
        else:
            distinct.append(scratch)
    unmerged = []
    for scratch in distinct:
        try:
            is_merged = output is not None and output.is_merge_of(scratch)
        except AmbiguousError as error:
            if len(scratches) == 1:
                raise
            raise AmbiguousError(f"{scratch.name}: {error}") from None
        if is_merged:
            choice.merged.append(scratch)
        else:
            unmerged.append(scratch)
    if unmerged:
        choice.source = _only_source(unmerged, choice.merged, output)
    return choice


def _only_source(unmerged: list[Scratch], merged: list[Scratch], output: Output | None) -> Scratch:
    """The longest scratch, if no other one has as good a claim to the .npz."""
    source, *rivals = unmerged
    if output and source.rows() == output.overlap(source).rows:
        rivals += merged  # They gave the .npz, and the source is no longer than that.
    if rivals:
        names = " and ".join(scratch.name for scratch in [source, *rivals])
        raise AmbiguousError(
            f"{names} would give the same .npz, and neither is known to have the other's rows"
        )
    return source


def _longest_first(scratch: Scratch) -> tuple[int, int, int, int, str]:
    """A sort key. A scratch that can't be merged counts as having no rows."""
    rows = 0
    prefix_rows = 0
    with suppress(AmbiguousError):
        prefix_rows = scratch.prefix_rows()
        rows = scratch.rows()
    return -rows, -prefix_rows, -len(scratch.chunks), -scratch.rows_seen, scratch.path

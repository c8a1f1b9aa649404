"""Which of a census layer's scratches and its .npz is the one to go on from.

The agent and the writer both decide here, so that neither deletes what the other would keep.
"""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from runstow.store.producers import merge
from runstow.store.producers.census import AmbiguousError, NoRowsError, RetriedError, Scratch
from runstow.store.producers.merge import Overlap
from runstow.store.system.text import count

_CLOCK_SLACK_NS = 60 * 10**9


@dataclass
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
        is_all_there = scratch.whole_chunks <= overlap.contained
        try:
            rows = scratch.rows()
        except RetriedError as error:
            if overlap.agrees and overlap.rows == error.retry_rows:  # the retry finished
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
        is_same_run = overlap.agrees and overlap.fields == scratch.chunks.keys()
        if self.keep_dtype and overlap.halved and is_same_run and rows >= overlap.rows:
            return False
        if is_all_there or (is_same_run and rows == overlap.rows):
            return True
        self._require_replaceable(scratch, rows, overlap)
        return False

    def _require_replaceable(self, scratch: Scratch, rows: int, overlap: Overlap) -> None:
        name = os.path.basename(self.path)
        if rows < overlap.rows or not overlap.fields <= scratch.chunks.keys():
            gives = f"{count(rows, 'row')} of {count(len(scratch.chunks), 'field')}"
            has = f"{count(overlap.rows, 'row')} of {count(len(overlap.fields), 'field')}"
            raise AmbiguousError(f"it gives {gives}, but {name} has {has} from another run")
        is_later = os.lstat(self.path).st_mtime_ns > scratch.newest_ns() + _CLOCK_SLACK_NS
        # A rerun takes a new random name, so this scratch may be what an older run left behind.
        if is_later and not overlap.agrees and not scratch.path.endswith(".tmp"):
            raise AmbiguousError(f"{name} is newer, and has other rows")


@dataclass
class Choice:
    """What becomes of each scratch of a layer."""

    # The scratch to merge, or None if the .npz stays.
    source: Scratch | None = None
    # Scratches whose complete rows are all in a longer one, each with that longer one.
    prefixes: list[tuple[Scratch, Scratch]] = field(default_factory=list)
    # Scratches whose rows are in the .npz as it is now.
    merged: list[Scratch] = field(default_factory=list)


def choose(
    scratches: list[Scratch],
    output: Output | None,
    is_prefix: Callable[[Scratch, Scratch], bool] = merge.is_prefix,
) -> Choice:
    """Raises AmbiguousError unless the source or the .npz has every complete row."""
    choice = Choice()
    distinct: list[Scratch] = []
    for scratch in sorted(scratches, key=_longest_first):
        longer = next(filter(functools.partial(is_prefix, scratch), distinct), None)
        if longer:
            choice.prefixes.append((scratch, longer))
        else:
            distinct.append(scratch)
    unmerged = []
    for scratch in distinct:
        try:
            is_merged = output is not None and output.is_merge_of(scratch)
        except AmbiguousError as error:
            if len(scratches) == 1:
                raise
            raise AmbiguousError(f"{os.path.basename(scratch.path)}: {error}") from None
        if is_merged:
            choice.merged.append(scratch)
        else:
            unmerged.append(scratch)
    if not unmerged:
        return choice
    choice.source = unmerged[0]
    rivals = unmerged[1:]
    if output and choice.source.rows() == output.overlap(choice.source).rows:
        rivals += choice.merged  # neither is the longer
    if rivals:
        names = " and ".join(os.path.basename(s.path) for s in [choice.source, *rivals])
        raise AmbiguousError(
            f"{names} would give the same .npz, and neither is known to have the other's rows"
        )
    return choice


def _longest_first(scratch: Scratch) -> tuple[int, int, int, int, str]:
    rows = prefix_rows = 0
    with suppress(AmbiguousError):
        prefix_rows = merge.prefix_rows(scratch)
        rows = scratch.rows()
    return -rows, -prefix_rows, -len(scratch.chunks), -scratch.rows_seen, scratch.path

"""Telling from mtimes and sizes whether a retry wrote its chunks over an earlier attempt's.

A retry starts again at chunk 0, and leaves the earlier chunks that it did not reach. Those hold
other rows than their place says. A copy that drops mtimes also puts chunks out of order, and it
does no harm, so a step back in time alone proves nothing.
"""

import bisect
import itertools
import statistics
from typing import NamedTuple

# No extractor dies, starts again and writes a chunk within less than this.
RESTART_NS = 10**9
# An extractor takes longer than this over a batch, and a copy of the batch's files seldom does.
_BATCH_NS = 25 * 10**6


class Written(NamedTuple):
    """What is known of a chunk without reading its values. A torn chunk has no rows."""

    number: int
    rows: int
    mtime_ns: int


# Each field's chunks, in the order of their numbers.
Fields = list[list[Written]]


class StepBack(NamedTuple):
    """Two neighbours in a field, of which the second is the older."""

    newer: Written
    older: Written

    @property
    def is_long(self) -> bool:
        """Whether there was time for a restart between the two."""
        return self.newer.mtime_ns - self.older.mtime_ns >= RESTART_NS


def find_retry(fields: Fields, metadata_rows: int, *, has_fixed_batches: bool) -> str | None:
    """The sign that these chunks come from several attempts, if there is one."""
    steps = _steps_back(fields)
    has_long_step = any(step.is_long for step in steps)
    are_sizes_odd = has_fixed_batches and not _is_one_batch_size(fields, metadata_rows)
    if steps and (has_long_step or are_sizes_odd) and _follow_restarts(fields, steps):
        number = min(step.older.number for step in steps)
        return f"its chunks step back in time at number {number}"
    if are_sizes_odd:
        return _sign_in_sizes(fields, metadata_rows)
    return None


def _sign_in_sizes(fields: Fields, metadata_rows: int) -> str | None:
    """The sign that chunks of several sizes come from attempts with different batch sizes."""
    if not _add_up(fields, metadata_rows):
        if not _has_times_of_one_attempt(fields):
            return "its chunks differ in size, and don't add up to its metadata"
        if any(_began_at_another_size(chunks, metadata_rows) for chunks in fields):
            return "its first chunks have another batch size than the one that fits its metadata"
    elif any(map(_switches_size, fields)) and not _has_times_of_one_attempt(fields):
        return "its chunks switch from one batch size to another"
    return None


def were_all_written_after(fields: Fields, mtime_ns: int) -> bool:
    """Whether an extractor wrote every chunk after that time.

    An extractor goes batch by batch. A copy goes field by field, or in no order at all.
    """
    by_number = _in_batch_order(fields)
    times = [chunk.mtime_ns for chunk in by_number]
    if len(fields) < 2 or not any(chunk.number for chunk in by_number):
        return False  # The two orders are the same.
    return times == sorted(times) and times[0] - mtime_ns >= RESTART_NS


def _in_batch_order(fields: Fields) -> list[Written]:
    """The chunks of all fields by number, and within a batch by time."""
    return sorted(itertools.chain(*fields), key=lambda chunk: (chunk.number, chunk.mtime_ns))


def _has_times_of_one_attempt(fields: Fields) -> bool:
    """Whether the mtimes show the batches being written in order, at an extractor's pace.

    Order alone is not enough: `cp -r` may take the files in the order in which they were created.
    """
    by_number = _in_batch_order(fields)
    times = [chunk.mtime_ns for chunk in by_number]
    if times != sorted(times):
        return False
    batch_ends = {chunk.number: chunk.mtime_ns for chunk in by_number}
    durations = [later - earlier for earlier, later in itertools.pairwise(batch_ends.values())]
    return bool(durations) and statistics.median_low(durations) >= _BATCH_NS


def _steps_back(fields: Fields) -> list[StepBack]:
    steps = []
    for chunks in fields:
        for first, second in itertools.pairwise(chunks):
            if second.mtime_ns < first.mtime_ns:
                steps.append(StepBack(newer=first, older=second))
    return steps


def _follow_restarts(fields: Fields, steps: list[StepBack]) -> bool:
    """Whether a restart explains each step. A shuffled copy seldom passes this."""
    restarts = _possible_restarts(fields)
    for step in steps:
        before_older = bisect.bisect_right(restarts, step.older.mtime_ns)
        before_newer = bisect.bisect_right(restarts, step.newer.mtime_ns)
        if before_older == before_newer:
            return False
    return True


def _possible_restarts(fields: Fields) -> list[int]:
    """The times from which on no chunk is numbered above an older one, in ascending order.

    Equal numbers may lie on both sides: a retry can die between two fields of a batch.
    """
    chunks = sorted(itertools.chain(*fields), key=lambda chunk: chunk.mtime_ns)
    numbers = [chunk.number for chunk in chunks]
    lowest_up_to = list(itertools.accumulate(numbers, min))
    highest_from = list(itertools.accumulate(reversed(numbers), max))
    highest_from.reverse()
    restarts = []
    for index in range(1, len(chunks)):
        is_later = chunks[index].mtime_ns > chunks[index - 1].mtime_ns
        if is_later and highest_from[index] <= lowest_up_to[index - 1]:
            restarts.append(chunks[index].mtime_ns)
    return restarts


def _sizes_by_number(fields: Fields) -> dict[int, int] | None:
    """The rows in each batch, or None if two fields disagree on one."""
    sizes: dict[int, int] = {}
    for chunk in itertools.chain(*fields):
        if not chunk.rows:
            continue
        size = sizes.setdefault(chunk.number, chunk.rows)
        if size != chunk.rows:
            return None
    return sizes


def _is_one_batch_size(fields: Fields, metadata_rows: int) -> bool:
    """Whether all batches have one size. The last may be short, if the metadata ends with it."""
    sizes = _sizes_by_number(fields)
    if sizes is None:
        return False
    if len(set(sizes.values())) <= 1:
        return True
    last_number = max(sizes)
    last_size = sizes.pop(last_number)
    size = max(sizes.values())
    if min(sizes.values()) < size or last_size > size:
        return False
    return last_number * size + last_size == metadata_rows


def _whole_sizes(chunks: list[Written]) -> list[int]:
    """The rows of each chunk that is not torn."""
    return [chunk.rows for chunk in chunks if chunk.rows]


def _add_up(fields: Fields, metadata_rows: int) -> bool:
    """Whether each field, or else the batches of all fields, have just the metadata's rows."""
    if all(sum(_whole_sizes(chunks)) == metadata_rows for chunks in fields):
        return True
    sizes = _sizes_by_number(fields)
    return sizes is not None and sum(sizes.values()) == metadata_rows


def _switches_size(chunks: list[Written]) -> bool:
    """Whether a run of one size is followed by a run of another, leaving out a short last chunk."""
    sizes = _whole_sizes(chunks)
    if len(sizes) >= 2 and sizes[-1] < sizes[-2]:
        sizes.pop()
    run_lengths = [len(list(run)) for _, run in itertools.groupby(sizes)]
    if len(run_lengths) == 2:
        return max(run_lengths) >= 2
    return len(run_lengths) > 2 and min(run_lengths) >= 2


def _began_at_another_size(chunks: list[Written], metadata_rows: int) -> bool:
    """Whether the metadata has the very rows that the size of the later chunks would give."""
    sizes = _whole_sizes(chunks)
    if len(sizes) < 3:
        return False
    size, last_size = sizes[-2:]
    is_batch_size = sizes.count(size) >= 2 and last_size <= size
    would_give = (len(sizes) - 1) * size + last_size
    return is_batch_size and sizes[0] != size and would_give == metadata_rows

"""What `status` needs of all refs, at the cost of the runs and of the logs that have changed."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypedDict

from runstow.store.core import names
from runstow.store.core.checksums import Record
from runstow.store.core.root import Root
from runstow.store.errors import InputError
from runstow.store.history import runs, summaries
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.history.runs import StoredRun
from runstow.store.history.summaries import Group

# Given some heads of one run, in order, it returns those that matter.
Pick = Callable[[list[Move]], list[Move]]


class Overview(NamedTuple):
    """The store's runs, each with only some of its heads, and the size of all unexpired entries."""

    runs: list[StoredRun]
    entry_bytes: int


class _Head(TypedDict):
    """A ref's head, as it is cached."""

    escaped: str
    record: Record
    expired: bool


class _Summary(TypedDict):
    """The heads that matter in one group of refs, and the size of its unexpired entries."""

    heads: list[_Head]
    entry_bytes: int


def read(root: Root, pick: Pick) -> Overview:
    """Every call must have the same `pick`, since its answers are cached."""
    all_summaries = summaries.Summaries(root, "overview", functools.partial(_summarize, pick))
    heads: dict[str, Move] = {}
    groups: dict[str, list[Group]] = {}
    entry_bytes = 0
    for group in summaries.all_groups(root):
        summary = all_summaries.of(group)
        entry_bytes += summary["entry_bytes"]
        groups.setdefault(group.folder, []).append(group)
        for head in summary["heads"]:
            move = Move(head["record"])
            move.expired = head["expired"]
            heads[head["escaped"]] = move
    for group in _across_runs(groups, heads):
        heads |= _heads_of(group.refs(root))
    return Overview(runs.by_run([heads[escaped] for escaped in sorted(heads)]), entry_bytes)


def _across_runs(groups: dict[str, list[Group]], heads: dict[str, Move]) -> list[Group]:
    """The groups with a plain ref that has a run's name. Their summaries took all for one run."""
    by_folder: dict[str, set[str]] = {}
    for name in runs.run_boundaries(list(heads.values())):
        with suppress(InputError):
            escaped = names.escape(name)
            if not (escaped in heads and runs.may_start_a_run(heads[escaped])):
                above, slash, _ = escaped.rpartition("/")
                by_folder.setdefault(above + slash, set()).add(escaped)
    found = []
    for folder, boundaries in by_folder.items():
        for group in groups.get(folder, []):
            if not boundaries.isdisjoint(group.escaped_names()):
                found.append(group)
    return found


def _heads_of(some: list[Ref]) -> dict[str, Move]:
    """By escaped name. Pins are in no run."""
    return {ref.escaped: head for ref in some if not ref.is_pin for head in runs.heads_of([ref])}


def _summarize(pick: Pick, group: list[Ref]) -> _Summary:
    heads = _heads_of(group)
    kept = set()
    plain_by_kind: dict[str | None, list[Move]] = {}
    for ref in group:
        head = heads.get(ref.escaped)
        if head is None:
            continue
        # A log that was copied by hand has the records of another name.
        if runs.may_start_a_run(head) or head.ref != ref.name:
            kept.add(head)
        else:
            plain_by_kind.setdefault(head.kind, []).append(head)
    for plain in plain_by_kind.values():
        kept.update(pick(plain))
    sizes = (move.size or 0 for ref in group for move in ref.moves() if not move.expired)
    return _Summary(
        heads=[
            _Head(escaped=escaped, record=head.record, expired=head.expired)
            for escaped, head in heads.items()
            if head in kept
        ],
        entry_bytes=sum(sizes),
    )

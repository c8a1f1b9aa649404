"""Giving back space: garbage goes first, and then the agent's oldest entries."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from runstow.store.core.root import GRACE_SECONDS, Root
from runstow.store.history.entry import Move
from runstow.store.maintenance import gc, usage
from runstow.store.maintenance.expiry.expirer import Expirer, Expiry
from runstow.store.maintenance.expiry.policy import Gate, NanTest, Policy


@dataclass
class Trimmed:
    """What was given up for the space, and whether that was enough."""

    expiry: Expiry = field(default_factory=Expiry)
    bytes_freed: int = 0
    fits: bool = True


class _Candidate(NamedTuple):
    """An entry that may be given back, and what expires it."""

    move: Move
    expirer: Expirer
    run: str


def free_bytes(root: Root) -> int:
    """On the store's disk. A filesystem that reports no blocks at all does not know."""
    filesystem = os.statvfs(root.path)
    return filesystem.f_bavail * filesystem.f_frsize if filesystem.f_blocks else sys.maxsize


def keep_within(root: Root, limit_bytes: int, has_nan: NanTest) -> Trimmed:
    """Free space until the store fits, or until nothing is left that the agent may expire."""
    expirer = Expirer(root, Policy("", keep_last=1).bare(), has_nan)
    giver = _Giver(root, [expirer], gate=list)
    return giver.give_back(lambda: usage.stored_bytes(root) - limit_bytes)


def make_room(
    root: Root,
    policies: list[Policy],
    has_nan: NanTest,
    gate: Gate,
    *,
    margin_bytes: int,
    wanted_bytes: list[int],
) -> Trimmed:
    """Free the disk's margin, and beyond it the largest of `wanted_bytes` that can be had."""
    giver = _Giver(root, [Expirer(root, each.bare(), has_nan) for each in policies], gate)
    room_bytes = free_bytes(root) - margin_bytes
    lacking = [size for size in wanted_bytes if size > room_bytes]
    extra_bytes = 0
    if lacking:
        # Nothing is given up for a file that would not fit even then.
        most_bytes = room_bytes + giver.most_bytes()
        extra_bytes = max((size for size in lacking if size <= most_bytes), default=0)
    return giver.give_back(lambda: margin_bytes + extra_bytes - free_bytes(root))


class _Giver:
    """Gives back what some expirers can spare, once."""

    def __init__(self, root: Root, expirers: list[Expirer], gate: Gate) -> None:
        self._root = root
        self._expirers = expirers
        self._gate = gate
        self._result = Trimmed()

    def _candidates(self) -> list[_Candidate]:
        """Oldest first."""
        found = []
        for expirer in self._expirers:
            found += [_Candidate(move, expirer, run) for run, move in expirer.candidates()]
        allowed = set(self._gate([candidate.move for candidate in found]))
        self._result.expiry.is_waiting = len(allowed) < len(found)
        found = [candidate for candidate in found if candidate.move in allowed]
        return sorted(found, key=lambda candidate: candidate.move.record["time"])

    def most_bytes(self) -> int:
        """What giving back everything would free."""
        by_ref = defaultdict(list)
        for candidate in self._candidates():
            by_ref[candidate.move.ref].append(candidate.move)
        planned = gc.collect(
            self._root, lambda ref: by_ref.get(ref.name, ()), "", GRACE_SECONDS, dry_run=True
        )
        return planned.bytes_freed

    def give_back(self, excess_bytes: Callable[[], int]) -> Trimmed:
        result = self._result
        if excess_bytes() <= 0:
            return result
        result.bytes_freed += gc.collect_garbage(self._root).bytes_freed
        tried: set[Move] = set()
        # Entries share content, so a round may free far less than their sizes. Each round costs
        # a gc, so each takes at least as many as all before it.
        while True:
            remaining_bytes = excess_bytes()
            if remaining_bytes <= 0:
                return result
            untried = [each for each in self._candidates() if each.move not in tried]
            chosen = _first(untried, remaining_bytes, at_least=len(tried))
            if not chosen:
                result.fits = False
                return result
            tried.update(candidate.move for candidate in chosen)
            self._expire(chosen)
            result.bytes_freed += gc.collect_garbage(self._root).bytes_freed

    def _expire(self, candidates: list[_Candidate]) -> None:
        by_run = defaultdict(list)
        for candidate in candidates:
            by_run[candidate.expirer, candidate.run].append(candidate.move)
        for (expirer, run), moves in by_run.items():
            self._result.expiry.add(expirer.expire(run, moves))


def _first(candidates: list[_Candidate], size_bytes: int, at_least: int) -> list[_Candidate]:
    """As many as it takes for their sizes to add up."""
    chosen: list[_Candidate] = []
    for candidate in candidates:
        if size_bytes <= 0 and len(chosen) >= at_least:
            break
        chosen.append(candidate)
        size_bytes -= candidate.move.size or 0
    return chosen

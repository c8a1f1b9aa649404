"""Rotated checkpoints that have refs of their own, such as `epoch_7.pt`. They go, heads and all."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from runstow.store.errors import DamageError
from runstow.store.history import checkpoint_names
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.maintenance.expiry import series
from runstow.store.maintenance.expiry.runs import RunHistory
from runstow.store.maintenance.expiry.series import Series
from runstow.store.system import progress


class _Member(NamedTuple):
    """A ref that is a checkpoint with a step, or is in the folder of one."""

    step: int
    source: str
    # Only a number names its folder, so it takes a snapshot to show that it is no shard or trial.
    is_doubtful: bool


class Families:
    """One run's refs that have steps in their names and entries that may yet expire.

    They are remembered from turn to turn, because a deletion changes no ref.
    """

    def __init__(self) -> None:
        self._members: dict[str, dict[str, _Member]] = {}  # by family, then by ref

    def __bool__(self) -> bool:
        return bool(self._members)

    def add(self, entries: Series) -> None:
        """Remember a ref, if it is one of those."""
        name = entries.ref.name
        newest = next(filter(series.run_of, entries.live), None)
        if newest is None or not name.startswith(f"{entries.run}/"):
            return
        path = name.removeprefix(f"{entries.run}/")
        found = _place_of(path, is_folder=newest.kind == "tree")
        if found:
            family, step, is_doubtful = found
            member = _Member(step, series.source_of(newest), is_doubtful)
            self._members.setdefault(family, {})[name] = member

    def surplus(self, keep_last: int, run: RunHistory) -> list[Move]:
        """The entries of the checkpoints that are gone, and that `keep_last` later ones follow."""
        surplus = []
        for family in list(self._members):
            surplus += self._surplus_of(family, keep_last, run)
            if not self._members[family]:
                del self._members[family]
        return surplus

    def _surplus_of(self, family: str, keep_last: int, run: RunHistory) -> list[Move]:
        members = self._members[family]
        if len(members) == 1 and not run.live:
            return []
        progress.advance()
        gone = {name for name, member in members.items() if not os.path.lexists(member.source)}
        if not gone:
            return []
        present = [member for name, member in members.items() if name not in gone]
        highest_on_disk = max((each.step for each in present if not each.is_doubtful), default=-1)
        steps = {member.step for member in members.values()}
        highest_by_time = []
        for snapshot in run.protected:
            saved = run.saves_in(snapshot)
            if family in saved.highest_steps:
                steps.update(save.step or 0 for save in saved.families[family])
                highest_by_time.append((snapshot.time, saved.highest_steps[family]))
        ordered = sorted(steps)

        surplus = []
        for name in gone:
            step = members[name].step
            if len(ordered) - bisect_right(ordered, step) < keep_last:
                continue
            for move in self._live_entries(family, name, run):
                # The job went on only if a later one was there while this one was not.
                present_at = "" if move.record.get("deleted") else move.record["time"]
                since = [highest for time, highest in highest_by_time if time > present_at]
                reached = max([highest_on_disk, *since])
                later = bisect_right(ordered, reached) - bisect_right(ordered, step)
                if later >= keep_last and not series.is_protected(move, run):
                    surplus.append(move)
        if not surplus:
            return []
        sound = set(self._last_sound(family, run))
        return [move for move in surplus if move not in sound]

    def _live_entries(self, family: str, name: str, run: RunHistory) -> list[Move]:
        """Those that this rule may take. A ref that has none is forgotten."""
        moves = []
        # gc says which log is damaged.
        with suppress(DamageError):
            live = Series(Ref(run.root, name)).live
            moves = [move for move in live if series.run_of(move) and not move.kept]
        if not moves:
            del self._members[family][name]
        return moves

    def _last_sound(self, family: str, run: RunHistory) -> Iterator[Move]:
        """The entries of the family's highest step without NaN, if that step has any."""
        saves = run.saves_in(run.live[0]).families.get(family, []) if run.live else []
        names_by_step = defaultdict(list)
        for name, member in self._members[family].items():
            names_by_step[member.step].append(name)
        for step in sorted(names_by_step, reverse=True):
            later = (save for save in reversed(saves) if (save.step or 0) > step)
            if not all(run.has_nan(save.node) for save in later):
                return
            heads = []
            for name in names_by_step[step]:
                heads += self._live_entries(family, name, run)[:1]
            if heads and not any(series.has_nan(move, run) for move in heads):
                yield from heads
                return


def _place_of(path: str, *, is_folder: bool) -> tuple[str, int, bool] | None:
    """A path's family and step, and whether they are doubtful, if its names have a step."""
    if not any(map(str.isdigit, path)):
        return None
    file = f"{path}/file" if is_folder else path
    checkpoint = checkpoint_names.checkpoints_among([file]).get(file)
    if checkpoint and checkpoint.step is not None:
        return checkpoint.family, checkpoint.step, False
    checkpoint = checkpoint_names.numbered_folder_around(file)
    if checkpoint and checkpoint.step is not None:
        return checkpoint.family, checkpoint.step, True
    return None

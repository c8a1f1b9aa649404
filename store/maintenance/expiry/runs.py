"""Which of a run's snapshots stay, and what they protect."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from datetime import date

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.history import snapshots
from runstow.store.history.snapshots import Snapshot
from runstow.store.maintenance.expiry import saves
from runstow.store.maintenance.expiry.contents import Contents, short
from runstow.store.maintenance.expiry.policy import NanTest, Policy
from runstow.store.maintenance.expiry.saves import UNREADABLE, Saves
from runstow.store.system import disk
from runstow.store.system.paths import upwards

# Of so many of the newest snapshots, one will have been listed in an earlier turn.
_NEIGHBOURS = 8


class RunHistory:
    """A run's snapshots at one moment. It reads no tree until a question needs one.

    Its lists have the unexpired snapshots, newest first.
    """

    def __init__(self, root: Root, name: str, has_nan: NanTest, contents: Contents) -> None:
        self.root = root
        self.name = name
        self.has_nan = has_nan
        self._contents = contents
        self.live: list[Snapshot] = []
        self._experiments: dict[str, list[Snapshot]] = {}
        self._experiments_by_source: dict[str, set[str]] = defaultdict(set)
        self._saves: dict[str, Saves] = {}
        for snapshot in snapshots.of_run(root, name):
            self._experiments_by_source[snapshot.source].add(snapshot.experiment)
            if not snapshot.move.expired:
                self._experiments.setdefault(snapshot.experiment, []).append(snapshot)
                self.live.append(snapshot)

    def saves_in(self, snapshot: Snapshot) -> Saves:
        digest = snapshot.node.hash
        if digest not in self._saves:
            self._saves[digest] = saves.of(self.root, snapshot, self.live[:_NEIGHBOURS])
        return self._saves[digest]

    def after(self, snapshot: Snapshot) -> list[Snapshot]:
        """The snapshots that carry on from this one, the nearest first."""
        history = self._experiments[snapshot.experiment]
        return history[: history.index(snapshot)][::-1]

    def is_one_experiment(self, path: str, other_path: str) -> bool:
        """Whether the directories around two paths had one experiment, as after a restore."""
        return not self._experiments_at(path).isdisjoint(self._experiments_at(other_path))

    def _experiments_at(self, path: str) -> set[str]:
        found: set[str] = set()
        for folder in upwards(path):
            found.update(self._experiments_by_source.get(folder, ()))
        return found

    # What no setting and no lack of space takes.

    @functools.cached_property
    def protected(self) -> list[Snapshot]:
        found = {snapshot for snapshot in self.live if _is_a_persons(snapshot)}
        found.update(self._last_of_each_directory())
        for history in self._experiments.values():
            found.add(history[0])
            if len(history) > 1:
                found.update(self._with_last_sound_checkpoints(history))
        tips = [tip for ref in snapshots.refs_of(self.root, self.name) for tip in ref.tips()]
        return [snapshot for snapshot in self.live if snapshot in found or snapshot.move in tips]

    def _last_of_each_directory(self) -> Iterator[Snapshot]:
        """An experiment may go on elsewhere, while its first directory is still here."""
        seen: set[str] = set()
        for snapshot in self.live:
            if snapshot.move.store != self.root.id or snapshot.directory in seen:
                continue
            if not seen or snapshot.directory == disk.identity_of(snapshot.source):
                yield snapshot
            seen.add(snapshot.directory)

    def _with_checkpoints(self, history: list[Snapshot]) -> list[Snapshot]:
        return [snapshot for snapshot in history if self.saves_in(snapshot).families]

    def _with_last_sound_checkpoints(self, history: list[Snapshot]) -> Iterator[Snapshot]:
        """The last snapshot with checkpoints, and for each family the last one without NaN."""
        history = self._with_checkpoints(history)
        if not history:
            return
        yield history[0]
        for family in self.saves_in(history[0]).families:
            sound = self._last_sound(history, family)
            if sound:
                yield sound

    def _last_sound(self, history: list[Snapshot], family: str) -> Snapshot | None:
        holders = [snapshot for snapshot in history if family in self.saves_in(snapshot).families]
        members = [self.saves_in(snapshot).families[family] for snapshot in holders]
        if all(saved == members[0] for saved in members):
            return None  # The last snapshot has all there is, so no weights need reading.
        # Best is a snapshot from which a job resumes with sound weights.
        for snapshot, saved in zip(holders, members, strict=True):
            if not self.has_nan(saved[-1].node):
                return snapshot
        for snapshot, saved in zip(holders, members, strict=True):
            if not all(self.has_nan(save.node) for save in reversed(saved)):
                return snapshot
        return None

    def protects(self, node: Node) -> bool:
        """Whether protected snapshots have all of this content, under whatever names."""
        hashes = self._protected_hashes
        if short(node.hash) in hashes:
            return True
        if node.type != "tree" or not hashes:
            return False
        # An entry's folder differs from a snapshot's, if only one of them has a hidden file.
        try:
            members = (member for _, member in objects.walk(self.root, node.hash))
            return all(short(member.hash) in hashes for member in members if member.kind == "file")
        except UNREADABLE:
            return False

    @functools.cached_property
    def _protected_hashes(self) -> set[int]:
        return self._contents.short_hashes_in(snapshot.node.hash for snapshot in self.protected)

    # What the settings keep as well.

    def surplus(self, policy: Policy) -> list[Snapshot]:
        """The snapshots that may expire."""
        own = [snapshot for snapshot in self.live if snapshot.move.op == "agent"]
        older = own[policy.keep_last :]
        if not older:
            return []
        kept = {*self.protected, *self._with_last_saves(policy.keep_last)}
        kept.update(self._last_of_each_day(policy.keep_daily))
        return [snapshot for snapshot in older if snapshot not in kept]

    def _with_last_saves(self, keep_last: int) -> Iterator[Snapshot]:
        """For each of the last checkpoints, the last snapshot in which it was the newest.

        It goes back until one family has had enough, or a `best.pt` that seldom changes would
        keep snapshots of long ago, and all that they hold.
        """
        history = self._with_checkpoints(self._experiments[self.live[0].experiment])
        if not history:
            return
        seen: dict[str, set[str]] = {family: set() for family in self.saves_in(history[0]).families}
        for snapshot in history:
            found = self.saves_in(snapshot)
            unseen = []
            for family, versions in seen.items():
                save = found.newest(family)
                if save and save.version not in versions:
                    unseen.append(save)
            if any(len(seen[save.family]) >= keep_last for save in unseen):
                return
            for save in unseen:
                seen[save.family].add(save.version)
            if unseen:
                yield snapshot

    def _last_of_each_day(self, days: int) -> Iterator[Snapshot]:
        """Days are local ones, and today is the first."""
        today = date.fromtimestamp(self.root.clock.now())
        seen = set()
        for snapshot in self.live if days else ():
            day = snapshot.move.time.astimezone().date()
            if day not in seen and (today - day).days < days:
                yield snapshot
            seen.add(day)


def _is_a_persons(snapshot: Snapshot) -> bool:
    return snapshot.move.op != "agent" or snapshot.move.kept

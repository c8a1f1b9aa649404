"""`run --restore`: bringing a job's directory up to its run's newest snapshot, before the job.

    the directory has        the newest snapshot is       so
    nothing of its own       another than it had          it is restored
    anything                 the one that it had          only torn checkpoints are restored
    work of its own          another, with only new logs  the same
    work of its own          another, with other work     nothing is started

Work is any whole file but a log. It is a side's own if the other side's history never had it.
"""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from typing import NoReturn

from runstow.store import pushing
from runstow.store.errors import ConflictError, NotFoundError, RemoteError, RunstowError, describe
from runstow.store.repairs.file_states import RESTORE_TEMP
from runstow.store.repository import Listing, Node, Repository, Snapshot
from runstow.store.resuming import Composition, Restored, StoredRun
from runstow.store.system.paths import is_within
from runstow.store.system.text import count, shell_word, show_size, show_time, some_of
from runstow.watcher.agent.job_folder import JobFolder
from runstow.watcher.layouts import roles
from runstow.watcher.recovery.snapshots.wholeness import checkpoints_in
from runstow.watcher.settings import Watch

log = logging.getLogger("runstow")

# How many of a side's recent snapshots are searched for a file, besides the one that both share.
_SNAPSHOTS_SEARCHED = 10


def restore_for_job(repository: Repository, watch: Watch, folder: str) -> None:
    """The caller holds the folder's gate. If this raises, the job must not start."""
    if repository.exists() or pushing.configured(repository):
        _JobRestore(repository, watch, folder).run()
    else:
        log.info("there is no store and no remote, so nothing is restored")


def require_no_killed_restore(folder: str) -> None:
    """For a job without --restore, which would resume from half a run, and get no snapshots."""
    mark = f"{folder}/{RESTORE_TEMP}"
    if os.path.lexists(mark):
        raise ConflictError(
            f"the job was not started, because a restore into {folder} has not finished;"
            f" add --restore to finish it, or delete {mark}"
        )


class _JobRestore:
    """One decision on one directory, and what follows from it."""

    def __init__(self, repository: Repository, watch: Watch, folder: str) -> None:
        self._name = watch.ref(folder)
        self._path = folder
        self._stored = StoredRun(repository, self._name, folder)
        self._fetch_refs()
        self._was_interrupted = self._stored.take_over_from_killed_restore()
        self._base = repository.base_of(self._name, folder)
        base_listing = self._stored.listing(self._base) if self._base else {}
        self._folder = JobFolder(repository, watch, folder, base_listing)

    def _fetch_refs(self) -> None:
        try:
            self._stored.fetch_refs()
        except (OSError, RunstowError) as error:
            text = f"the job was not started, because the remote can't be read: {describe(error)}"
            if type(error) is NotFoundError:  # No store was ever seen at that path.
                path = shell_word(str(self._stored.remote_url).removeprefix("file://"))
                text = (
                    f"the job was not started, because the remote {path} has no store; mount its"
                    f" disk, or make a new one there with `runstow --store {path} init`"
                )
            raise RemoteError(text) from None

    def run(self) -> None:
        tips = self._stored.tips()
        if not tips:
            self._without_snapshots()
            return
        base = self._base
        newest = self._leader_of(tips)
        target = self._stored.compose(newest)
        is_at_newest = base is not None and base.move == newest.move
        if is_at_newest and not self._was_interrupted:
            self._mend(target)
            self._stored.settle_forks(newest)
            return

        own_work = self._own_work_of_folder(target, newest)
        if not own_work:
            self._restore(target)
            self._stored.settle_forks(newest)
        elif base and (is_at_newest or not self._own_work_of(newest, against=base)):
            self._mend(self._stored.compose(base))
            self._stored.settle_forks(base)
        else:
            self._refuse_folder(own_work, newest, is_forked=len(tips) > 1)

    def _without_snapshots(self) -> None:
        """The run may be part of a larger one, or have only the refs of an older version."""
        target = self._stored.compose(None)
        is_of_a_run = any(layer.snapshot or layer.move.op == "agent" for layer in target.layers)
        if not (is_of_a_run and target.is_folder):
            where = f"here or at {self._stored.remote_url}" if self._stored.remote_url else "here"
            log.info("%s has no snapshot %s, so nothing is restored", self._name, where)
        elif self._was_interrupted or not self._folder.work():
            self._restore(target)
        else:
            log.info("%s has no snapshot of its own, so its files stay as they are", self._name)

    # Who has moved on.

    def _leader_of(self, tips: list[Snapshot]) -> Snapshot:
        """The side of a fork beside which no other has work of its own."""
        leaders = [
            tip
            for tip in tips
            if not any(self._own_work_of(other, against=tip) for other in tips if other is not tip)
        ]
        if not leaders:
            self._refuse_fork(tips)
        # If they differ only in logs, a person's choice counts, and then the longer logs.
        return max(leaders, key=lambda tip: (tip.move.op == "tag", tip.node.size, tip.time))

    def _own_work_of(self, snapshot: Snapshot, *, against: Snapshot) -> list[str]:
        listing = self._stored.listing(snapshot)
        work = [
            path
            for path, item in sorted(listing.items())
            if item.node.type != "tree" and not roles.is_log(os.path.basename(path))
        ]

        def has(path: str, node: Node) -> bool:
            own = listing[path].node
            return (own.kind, own.hash, own.target) == (node.kind, node.hash, node.target)

        return _unknown(work, has, self._listings_of(against, meeting=snapshot))

    def _own_work_of_folder(self, target: Composition, newest: Snapshot) -> list[str]:
        listings = itertools.chain([target.listing], self._listings_of(newest, meeting=self._base))
        return _unknown(self._folder.work(), self._stored.folder_has, listings)

    def _listings_of(self, side: Snapshot, meeting: Snapshot | None) -> Iterator[Listing]:
        """A side's listings, first its own and the last that it shares with `meeting`."""
        ancestors = list(self._stored.ancestors(side))
        of_other = {each.move for each in self._stored.ancestors(meeting)} if meeting else set()
        shared = [each for each in ancestors if each.move in of_other]
        for snapshot in [side, *shared[:1], *ancestors[1:_SNAPSHOTS_SEARCHED]]:
            yield self._stored.listing(snapshot)

    # Changing the directory.

    def _restore(self, target: Composition) -> None:
        unwanted = self._folder.extras(target.listing)
        result = self._stored.restore(target, unwanted, spared=self._folder.own_output)
        origin = target.layers[0].move
        size = f"{count(result.files, 'file')}, {show_size(result.bytes)}"
        step = f"step {origin.meta['step']}, " if "step" in origin.meta else ""
        as_of = f"{show_time(result.time)} on {origin.host}"
        log.info("restored %s as of %s (%s%s)", self._name, as_of, step, size)
        self._tell_of_repair(result)
        for note in result.notes:
            log.info("%s", note)

    def _mend(self, target: Composition) -> None:
        """Leave the job something whole to resume from. Its logs and its newer work stay."""
        folder = self._folder
        listing = target.listing
        torn = folder.torn_resume_points()
        paths = {path for top in torn for path in listing if is_within(path, top)}
        unwanted = [
            path
            for path in folder.extras(listing)
            for top in torn
            if is_within(path, top) and (top in listing or not folder.is_known_to_a_layout(top))
        ]
        # A job may delete its only checkpoint to make room for the next, and be killed then.
        families = folder.whole_families()
        for path, checkpoint in checkpoints_in(listing).items():
            if checkpoint.family not in families:
                paths.add(path)
        paths.update(folder.lost_from_newest_checkpoints())
        if self._was_interrupted or not folder.work():
            paths.update(filter(folder.lacks, listing))
        if not (paths or unwanted or self._was_interrupted):
            log.info("%s is up to date, so nothing is restored", self._name)
            return
        result = self._stored.mend(target, paths, unwanted)
        if result.written:
            what = count(result.written, "torn or missing file")
            log.info("restored %s of %s as of %s", what, self._name, show_time(result.time))
        self._tell_of_repair(result)

    def _tell_of_repair(self, result: Restored) -> None:
        if not result.repair:
            return
        changes = []
        if result.replaced:
            changes.append(f"replaced {count(result.replaced, 'file')}")
        if result.removed:
            changes.append(f"set aside {count(result.removed, 'file')}")
        what = " and ".join(changes) or "set aside what was only empty folders"
        log.info("%s; `runstow undo %s` takes that back", what, shell_word(self._path))

    # Refusing.

    def _refuse_folder(self, own_work: list[str], newest: Snapshot, *, is_forked: bool) -> NoReturn:
        folder = shell_word(self._path)
        take_theirs = f"mv {folder} {shell_word(_unused_name(self._path))}"
        if is_forked:
            take_theirs += f" && {_tagging(newest, newest.time)}"
        self._refuse(
            f"{self._path} has {some_of(own_work)}, which {_origin_of(newest)} never had",
            {
                f"to go on from {newest.move.host}'s snapshot": take_theirs,
                "to go on from this directory": self._keeping_folder(newest),
            },
        )

    def _keeping_folder(self, newest: Snapshot) -> str:
        """The commands that make the directory, as it is, the run's newest snapshot."""
        name_option = ""
        if self._name != os.path.basename(self._path):
            name_option = f" --name {shell_word(self._name)}"
        base = self._base
        if base and not _unknown(
            self._folder.work(), self._stored.folder_has, iter([self._stored.listing(base)])
        ):
            return _tagging(base, base.time)
        storing = f"runstow run {shell_word(self._path)}{name_option} -- true"
        return f"{storing} && {_tagging(newest, '0')}"

    def _refuse_fork(self, tips: list[Snapshot]) -> NoReturn:
        base = self._base
        ours = {each.move for each in tips if base and each.move == base.move}
        others = [tip for tip in tips if tip.move not in ours]
        if base and ours and len(others) == 1:
            own_work = self._own_work_of(base, against=others[0])
            self._refuse_folder(own_work, others[0], is_forked=True)
        self._refuse(
            " and ".join(map(_origin_of, tips)) + " each have work that the other lacks",
            {f"to go on from {_origin_of(tip)}": _tagging(tip, tip.time) for tip in tips},
        )

    def _refuse(self, difference: str, ways_out: dict[str, str]) -> NoReturn:
        log.warning("%s has moved on in two places: %s", self._name, difference)
        for purpose, command in ways_out.items():
            log.warning("%s: `%s`", purpose, command)
        raise ConflictError("the job was not started; choose one of these, and start it again")


def _unknown(
    paths: list[str], has: Callable[[str, Node], bool], listings: Iterator[Listing]
) -> list[str]:
    """The paths that no listing has as they are. It reads no more listings than it needs."""
    while paths:
        listing = next(listings, None)
        if listing is None:
            break
        paths = [path for path in paths if not (path in listing and has(path, listing[path].node))]
    return paths


def _origin_of(snapshot: Snapshot) -> str:
    step = snapshot.move.meta.get("step")
    of_step = "" if step is None else f", step {step}"
    return f"the snapshot from {snapshot.move.host} ({show_time(snapshot.time)}{of_step})"


def _tagging(snapshot: Snapshot, selector: str) -> str:
    """The command that settles a run's fork in favour of one entry."""
    ref = snapshot.move.ref
    return f"runstow tag {shell_word(ref)} {shell_word(f'{ref}@{{{selector}}}')}"


def _unused_name(folder: str) -> str:
    names = (f"{folder}.local{number or ''}" for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))

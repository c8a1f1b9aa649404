"""Taking one run's snapshot: whether there is news for one, and trying until it is consistent."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from runstow.store.errors import ConflictError, DamageError, NoSpaceError, NotFoundError, describe
from runstow.store.repairs.file_states import RESTORE_TEMP
from runstow.store.repository import (
    CollectedError,
    Draft,
    Listing,
    Metrics,
    Snapshot,
)
from runstow.store.system import disk
from runstow.store.system.paths import path_key
from runstow.store.system.text import count, shell_word, show_size
from runstow.store.upkeep import Upkeep
from runstow.watcher.recovery import margin
from runstow.watcher.recovery.directory import Context
from runstow.watcher.recovery.jobs import JobRecords
from runstow.watcher.recovery.outcomes import SNAPSHOT, Outcome
from runstow.watcher.recovery.runs import Run
from runstow.watcher.recovery.snapshots import entries, left_out, metrics, reading, restores, steps
from runstow.watcher.recovery.snapshots.inventory import Inventory, Walk
from runstow.watcher.recovery.snapshots.reports import SnapshotReports
from runstow.watcher.recovery.snapshots.wholeness import SETTLE_SECONDS, Circumstances, Wholeness

# What must be new for a snapshot to be taken. Each includes the one before it.
News = Literal["checkpoint", "files", "anything"]

_TRIES = 4
_RETRY_SECONDS = 1
_RANK = re.compile(r"rank[-_]?[0-9]+", re.IGNORECASE)


@dataclass
class Attempt:
    """How one attempt at a snapshot went."""

    outcomes: list[Outcome] = field(default_factory=list)
    walk: Walk | None = None
    is_settled: bool = False  # nothing that the walk saw is still to be stored
    retry_in: float | None = None  # seconds, if the attempt could not be made
    checkpoint_in: float | None = None  # seconds, after which one that is unfinished may be whole
    was_taken: bool = False
    has_new_checkpoint: bool = False


class Taker:
    """Makes one attempt at a snapshot of `run`."""

    def __init__(self, context: Context, run: Run) -> None:
        self._context = context
        self._repository = context.repository
        self._mode = context.mode
        self._run = run
        self._reports = SnapshotReports(context.repository)
        self._report = self._reports.new(run)
        self._attempt = Attempt()
        self._base: Snapshot | None = None
        self._base_listing: Listing = {}
        self._new_bytes = 0
        self._unproven: dict[str, int] | None = None

    def take(self, wanted: News) -> Attempt:
        """A failure is an outcome, and never stops the pass."""
        try:
            if self._has_anything_to_store():
                self._take_and_report(wanted)
            else:
                self._attempt.is_settled = True
        except Exception as error:
            self._fail(error)
        return self._attempt

    def _has_anything_to_store(self) -> bool:
        """An empty directory is no reason to make a store."""
        if not os.path.isdir(self._run.path):
            return False
        if self._repository.exists():
            return True
        return any(folder.files for folder in Walk(self._context, self._run).folders())

    def _take_and_report(self, wanted: News) -> None:
        # Runs share 256 locks, so that lock files don't pile up.
        lock_name = f"snapshot-{path_key(self._run.path)[:2]}"
        with self._repository.create().lock(lock_name, wait=0 if self._mode.unattended else None):
            self._report = self._reports.read(self._run.path) or self._report
            self._report["attention"] = []
            try:
                self._take(wanted)
            except CollectedError:
                self._take(wanted)
            except Exception as error:
                self._fail(error)
            if self._unproven is not None:
                self._report["unproven"] = self._unproven
            self._reports.update(self._report, self._run)
        omitted = self._report["left_out"]
        if omitted and not self._mode.unattended:
            text = f"not in its snapshot: {left_out.describe(omitted)}"
            self._attempt.outcomes.append(Outcome("note", self._run.path, text, SNAPSHOT))

    def _take(self, wanted: News) -> None:
        walk = self._walk()
        half_restored = restores.unfinished_in(walk)
        if half_restored:
            self._wait_for_restore(half_restored)
            return
        if walk.fingerprint == self._report["fingerprint"]:
            self._attempt.is_settled = True
            return
        self._report["fingerprint"] = ""
        self._read_base()
        margin_bytes = margin.margin_bytes(self._repository, self._mode.min_free)
        with self._repository.drafting(margin_bytes) as draft:
            for _ in range(_TRIES - 1):
                try:
                    if self._try(draft, walk, wanted, is_last_try=False):
                        return
                except FileNotFoundError:  # The job has deleted something.
                    pass
                walk = self._walk()
            self._try(draft, walk, wanted, is_last_try=True)

    def _walk(self) -> Walk:
        self._attempt.walk = Walk(self._context, self._run)
        return self._attempt.walk

    def _wait_for_restore(self, folder: str) -> None:
        self._attempt.retry_in = SETTLE_SECONDS
        if not (self._mode.unattended and restores.is_under_way(folder)):
            text = (
                f"no snapshot is taken, because a restore into {folder} has not finished;"
                f" run it again, or delete the {RESTORE_TEMP} there"
            )
            self._need_attention(Outcome("attention", self._run.path, text, SNAPSHOT))

    def _read_base(self) -> None:
        self._base = self._repository.base_of(self._run.name, self._run.path)
        if self._base:
            self._base_listing = self._listing_of(self._base)

    def _listing_of(self, snapshot: Snapshot) -> Listing:
        try:
            return self._repository.listing(snapshot)
        except (NotFoundError, DamageError):
            return {}

    def _try(self, draft: Draft, walk: Walk, wanted: News, *, is_last_try: bool) -> bool:
        """False if the job has changed what was listed, so that a new walk is needed."""
        inventory = Inventory(walk, is_last_try=is_last_try)
        killed_at = self._mode.job_killed_at or self._recorded_death(inventory)
        wholeness = Wholeness(inventory, self._base_listing, self._circumstances(killed_at))
        changed = [path for path in wholeness.changed if not wholeness.is_unfinished(path)]
        self._new_bytes = sum(inventory.files[path].st_size for path in changed)
        self._await_checkpoint(inventory, wholeness, wholeness.look_again_in)
        self._unproven = wholeness.unproven
        margin.note_save(self._repository, self._run.path, _largest_save_bytes(inventory))
        if not self._has_news(inventory, changed, wanted):
            return True

        # They are read first, so that the reading below shows that they were of these versions.
        counters = self._counters_in(inventory, changed)
        metrics_by_path = metrics.of_newest_checkpoints(inventory, changed)
        reader = reading.Reader(draft, inventory, wholeness, self._base_listing)
        is_as_listed = reader.read_saves()
        if is_as_listed or is_last_try:
            is_as_listed &= reader.read_logs()
        if not is_as_listed:
            if not is_last_try:
                return False
            self._await_checkpoint(inventory, wholeness, _RETRY_SECONDS)

        listing = reader.listing(was_killed=killed_at is not None)
        if self._is_worth_an_entry(listing):
            self._publish(draft, inventory, listing, counters, metrics_by_path)
        else:
            draft.remember()
        self._note_what_is_left(inventory, wholeness, reader.unreadable)
        is_all_there = not wholeness.unfinished and _files_of(listing) == self._stored_files()
        if is_all_there and not walk.unreadable:
            self._report["fingerprint"] = walk.fingerprint
        self._attempt.is_settled = is_as_listed and wholeness.look_again_in is None
        return True

    def _await_checkpoint(
        self, inventory: Inventory, wholeness: Wholeness, seconds: float | None
    ) -> None:
        is_awaited = any(map(wholeness.is_unfinished, inventory.resume_points))
        self._attempt.checkpoint_in = seconds if is_awaited else None

    def _stored_files(self) -> Listing:
        return _files_of(self._base_listing)

    def _recorded_death(self, inventory: Inventory) -> float | None:
        """When the agent saw the run's job die, unless another has written since."""
        written = max((status.st_mtime for status in inventory.files.values()), default=None)
        job = JobRecords(self._repository).summary_of(self._run.path, written)
        has_died = self._mode.unattended and job is not None and job.state == "died"
        return job.ended if job and has_died else None

    def _circumstances(self, killed_at: float | None) -> Circumstances:
        settle_seconds = min(SETTLE_SECONDS, self._context.watch.stall_after)
        return Circumstances(
            now=self._repository.clock.now(),
            settle_seconds=settle_seconds if self._mode.unattended else 0,
            killed_at=killed_at,
            has_succeeded=self._mode.job_succeeded,
            cut_short=self._report["cut_short"],
            unproven=self._report["unproven"],
        )

    def _has_news(self, inventory: Inventory, changed: list[str], wanted: News) -> bool:
        """Going by the listing alone. `changed` has the whole files that differ from the base."""
        if wanted == "anything":
            return True
        for path, status in inventory.links.items():
            known = self._base_listing.get(path)
            if known is None or known.mtime_ns != status.st_mtime_ns:
                return True
        if wanted == "files":
            return not all(map(inventory.is_log, changed))
        return not inventory.resume_points.isdisjoint(changed)

    def _counters_in(self, inventory: Inventory, changed: list[str]) -> dict[str, int | None]:
        """The step within the newest checkpoint file, where no checkpoint's name has one."""
        if any(checkpoint.step is not None for checkpoint in inventory.checkpoints.values()):
            return {}
        paths = [path for path in changed if path in inventory.checkpoints]
        paths.sort(key=lambda path: inventory.files[path].st_mtime_ns)
        return {path: steps.counter_in_file(inventory.path_of(path)) for path in paths[-2:]}

    def _is_worth_an_entry(self, listing: Listing) -> bool:
        files = _files_of(listing)
        if not files:
            return False
        if self._base is None:
            self._adopt_newest_if_it_has(files)
        stored = self._stored_files()
        if self._mode.unattended:
            # To the agent, an `rm -rf` that is under way looks like any other deletion.
            return not files.items() <= stored.items()
        return files != stored or listing.keys() != self._base_listing.keys()

    def _adopt_newest_if_it_has(self, files: Listing) -> None:
        """A directory that was moved away and copied back carries on from its last snapshot."""
        newest = next(self._repository.snapshots(self._run.name), None)
        if newest is None or newest.source != self._run.path:
            return
        listing = self._listing_of(newest)
        if _files_of(listing) == files:
            self._repository.note_base(self._run.path, newest)
            self._base = newest
            self._base_listing = listing

    def _publish(
        self,
        draft: Draft,
        inventory: Inventory,
        listing: Listing,
        counters: dict[str, int | None],
        metrics_by_path: dict[str, Metrics],
    ) -> None:
        progress = steps.Progress(listing, self._base, self._base_listing, counters)
        experiment = self._base.experiment if self._base else ""
        if not experiment or progress.has_started_over() or self._has_gone_back():
            experiment = disk.random_id()[:12]
            self._report["nan_weights"] = None
        meta = metrics.meta_of(progress, metrics_by_path, listing, self._base, self._base_listing)
        entry = entries.new_entry(self._repository, inventory, experiment, meta)
        published = draft.publish(listing, entry)
        self._base_listing = listing
        if not published.is_new:
            return
        self._attempt.was_taken = True
        self._attempt.has_new_checkpoint = bool(progress.new_saves)
        outcome = entries.outcome_of(self._run, published, listing, progress.step)
        self._attempt.outcomes.append(outcome)
        upkeep = Upkeep(self._repository)
        self._report["nan_weights"] = progress.nan_weights(upkeep, self._report["nan_weights"])

    def _has_gone_back(self) -> bool:
        """Whether the base's experiment had gone further, as after a restore with `--at`."""
        base = self._base
        if base is None:
            return False
        history = self._repository.snapshots(self._run.name)
        last = next((each for each in history if each.experiment == base.experiment), base)
        return last.node.hash != base.node.hash

    def _note_what_is_left(
        self, inventory: Inventory, wholeness: Wholeness, unreadable: list[str]
    ) -> None:
        omitted = reading.left_out_of(inventory, wholeness, unreadable)
        self._report["left_out"] = omitted if omitted["files"] else None
        self._report["cut_short"] = wholeness.cut_short
        if unreadable:
            text = f"{count(len(unreadable), 'file')} can't be read, such as {min(unreadable)}"
            self._need_attention(Outcome("attention", self._run.path, text, SNAPSHOT))

    def _fail(self, error: Exception) -> None:
        self._attempt.is_settled = False
        if self._mode.unattended and isinstance(error, FileNotFoundError | ConflictError):
            self._attempt.retry_in = _RETRY_SECONDS
            return
        if isinstance(error, FileNotFoundError):
            text = "no snapshot was taken, because its files kept vanishing; try again"
            self._attempt.outcomes.append(Outcome("note", self._run.path, text, SNAPSHOT))
            return
        text = f"no snapshot was taken: {describe(error)}"
        if isinstance(error, NoSpaceError):
            margin.note_shortage(self._repository, self._new_bytes)
            text = f"no snapshot was taken ({show_size(self._new_bytes)} new): {describe(error)}"
        command = f"runstow recover {shell_word(self._run.path)}"
        self._need_attention(
            Outcome("attention", self._run.path, text, SNAPSHOT, command=command, failed=True)
        )

    def _need_attention(self, outcome: Outcome) -> None:
        self._attempt.outcomes.append(outcome)
        self._report["attention"].append(outcome.to_json())


def _files_of(listing: Listing) -> Listing:
    """Its files and symlinks. A folder's mtime moves with each temp, and is no news."""
    return {path: item for path, item in listing.items() if item.node.type != "tree"}


def _largest_save_bytes(inventory: Inventory) -> int:
    """How much disk the job needs for one save, all ranks together."""
    sizes: Counter[int | str] = Counter()
    for path, checkpoint in inventory.checkpoints.items():
        status = inventory.files[path]
        save = _RANK.sub("", checkpoint.path) if checkpoint.step is None else checkpoint.step
        sizes[save] += min(status.st_size, 512 * status.st_blocks)  # A sparse file takes less.
    return max(sizes.values(), default=0)

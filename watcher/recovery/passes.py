"""One pass over a watch: look at each site, decide what may be done now, do it, and store."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from runstow.store.errors import InputError, RunstowError, describe
from runstow.store.producers import census, holds
from runstow.store.repository import Repository
from runstow.store.system import disk, locks, mounts, progress, threads
from runstow.store.system.paths import is_within
from runstow.store.system.text import shell_word, show_duration
from runstow.watcher import layouts, watches
from runstow.watcher.layouts.findings import (
    Finding,
    Outcome,
    Result,
    Unit,
    Write,
    look_again,
    unchecked,
)
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import Site
from runstow.watcher.recovery import liveness, margin, repair_history, repairs, reports, storing
from runstow.watcher.recovery.liveness import Judge, Life
from runstow.watcher.recovery.own_changes import NEVER, OwnChanges
from runstow.watcher.recovery.quiet import QuietTimer
from runstow.watcher.recovery.steps import REPAIR_TEMP, BusyFileError
from runstow.watcher.settings import Mode, Watch, matches

_NEVER_RUNS = (".git", "__pycache__", "node_modules", "lost+found", ".ipynb_checkpoints")
_ROUNDS = 4


class Pass:
    """`gated` is a directory whose gate the caller holds already."""

    def __init__(
        self,
        root: Repository,
        watch: Watch,
        mode: Mode,
        gated: str = "",
        timer: QuietTimer | None = None,
    ) -> None:
        self.root, self.watch, self.mode, self._gated = root, watch, mode, gated
        self.id = disk.random_id()[:12]
        self.storing_in: Site | None = None
        self._timer = timer or QuietTimer()
        self._own_changes = OwnChanges(root)
        self._journals = repair_history.Index(root)
        self._judge = Judge(
            root.path,
            self._own_changes,
            single_host=watch.single_host,
            counts_ctime=mode.unattended,
            fresh_seconds=0 if mode.writer_gone else min(watch.stall_after, watch.abandon_after),
            inside=mode.inside,
        )

    def run(self, start: str) -> Iterator[Outcome]:
        self._require_whole_run(start)
        # A watch below `start` keeps its own name and settings.
        inner = {
            w.path: w
            for w in watches.recorded(self.root)
            if w.path.startswith(start.rstrip("/") + "/")
        }
        for site in self.sites(start, lambda path: path not in inner):
            yield from [site] if isinstance(site, Outcome) else self.tend(site)
        for watch in (watch for watch in inner.values() if os.path.isdir(watch.path)):
            (own := Pass(self.root, watch, self.mode)).id = self.id
            yield from own.run(watch.path)

    def _require_whole_run(self, start: str) -> None:
        parent, name = os.path.split(start)
        if not (name == "checkpoints" or census.output_name(name)):
            return
        with suppress(OSError):
            if name in self._site(Folder(parent, self._skips)).claimed:
                raise InputError(f"{start} is only a part of the run in {parent}; name that")

    def _skips(self, path: str) -> bool:
        if path == self.root.path or path.endswith(_NEVER_RUNS):
            return path == self.root.path or os.path.basename(path) in _NEVER_RUNS
        return bool(self.watch.ignore) and matches(self.watch.relative(path), self.watch.ignore)

    def sites(
        self, start: str, wanted: Callable[[str], bool] = lambda _: True
    ) -> Iterator[Site | Outcome]:
        """`start` and each directory below it that no layout claims, or why it can't be read."""
        depth = len(self.watch.relative(start).split("/"))
        yield from self._sites(start, lambda: Folder(start, self._skips, depth), wanted)

    def _sites(
        self, path: str, listing: Callable[[], Folder], wanted: Callable[[str], bool]
    ) -> Iterator[Site | Outcome]:
        folder, claimed = None, set()
        try:
            folder = listing()
            if _is_foreign(folder) or is_within(path, self.root.path):
                return
            site = self._site(folder)
            claimed = site.claimed
            if site.fingerprint:
                yield site
        except (OSError, RunstowError) as error:
            yield (outcome := failure(path, error))
            if not self.mode.dry_run:
                reports.write(self.root, self.watch, path, [outcome], {})
        if folder is None:
            return
        for name in sorted(folder.dirs - claimed):
            if wanted(inner := folder.at(name)):
                yield from self._sites(inner, functools.partial(folder.release, name), wanted)

    def _site(self, folder: Folder) -> Site:
        site = Site(self.root, self.watch, self.mode, folder, self._journals)
        layouts.claim(site)
        return site

    def tend(self, site: Site) -> list[Outcome]:
        """One site's failure is an outcome like any other, and never stops the pass."""
        outcomes: list[Outcome] = []
        units: list[Unit] = []
        try:
            site, units = self._repair(site, outcomes)
            artifacts = [artifact for unit in units for artifact in unit.artifacts]
            if self.mode.ingest and not self.mode.dry_run:
                self.storing_in = site
                outcomes += storing.store_all(site, artifacts)
                self.storing_in = None
        except FileNotFoundError:  # the job deleted something under our eyes
            outcomes.append(look_again(site.path, 1))
        except locks.BusyError:
            outcomes.append(look_again(site.path, 5))
        except Exception as error:
            outcomes.append(_outcome("attention", unchecked(site.path, error)))
        outcomes += [
            Outcome("note", path, "is a symlink, so it is not checked or stored")
            for path in layouts.links(site)
        ]
        if self.mode.finalize:
            reports.after_finalize(site, outcomes)
        elif not self.mode.dry_run:
            site.save()
            reports.of_site(site, units, outcomes)
        return outcomes

    def _repair(self, site: Site, outcomes: list[Outcome]) -> tuple[Site, list[Unit]]:
        may_act = self.mode.repair and not self.mode.dry_run
        if not (may_act and self._was_interrupted(site)):
            site, units = self._look(site)
            planned = [outcome for unit in units for outcome in self._settle(site, unit, act=False)]
            if not (may_act and any(outcome.state == "planned" for outcome in planned)):
                outcomes += planned if self.mode.repair else [o for o in planned if o.is_left]
                return site, units
        with ExitStack() as stack:
            self.root.create()
            if site.path != self._gated:
                stack.enter_context(self._gate(site))
            with self._own_changes.noting():
                outcomes += self._finish_pending(site)
            for _ in range(_ROUNDS):
                site, units = self._look(self._again(site))
                with self._own_changes.noting():
                    settled = self._act(site, units)
                outcomes += [outcome for outcome in settled if outcome.state == "repaired"]
                is_stuck = all(outcome.state != "repaired" for outcome in settled)
                if is_stuck or self.mode.finalize:
                    break
            outcomes += [outcome for outcome in settled if outcome.state != "repaired"]
        return site, units

    def _was_interrupted(self, site: Site) -> bool:
        if any(folder.own_temps for folder in site.folders):
            return True
        return self.root.exists() and repair_history.has_pending(self.root.open(), site.path)

    def _gate(self, site: Site) -> ExitStack:
        stack = ExitStack()
        with self._own_changes.noting():
            if mounts.mount_of(site.path).is_network:  # there the gate is a file in the directory
                self._own_changes.expect(site.path)
            stack.enter_context(holds.gate(site.path, 0 if self.mode.unattended else None))
        return stack

    def _act(self, site: Site, units: list[Unit]) -> list[Outcome]:
        busy = [unit for unit in units if unit.findings]
        actions = (
            action for unit in busy for finding in unit.findings for action in finding.actions
        )
        progress.expect(sum(action.size_bytes for action in actions if isinstance(action, Write)))
        workers = min(self.mode.workers, len(busy))
        results = threads.in_parallel(
            lambda unit: self._settle(site, unit, act=True), busy, workers
        )
        return [outcome for result in results for outcome in result]

    def _again(self, site: Site) -> Site:
        fresh = self._site(site.folder.again())
        fresh.inherit(site)
        return fresh

    def _look(self, site: Site) -> tuple[Site, list[Unit]]:
        for _ in range(3):
            try:
                return site, layouts.look(site)
            except FileNotFoundError:
                site = self._again(site)
        return site, layouts.look(site)

    def _finish_pending(self, site: Site) -> Iterator[Outcome]:
        for repair in reversed(site.read_history()):
            if repair.state == "pending" and repairs.resume(self.root, self._own_changes, repair):
                record = repair.record
                yield Outcome(
                    "repaired", record["path"], record["summary"], record["rule"], repair.id
                )
        for folder in site.folders:
            for temp in folder.own_temps:
                self._remove_if_left_over(temp)

    def _remove_if_left_over(self, temp: str) -> None:
        # `get` and the writers use such names too, and hold no gate.
        if not os.path.isfile(temp) or liveness.is_being_written(temp) is not False:
            return
        folder, name = os.path.split(temp)
        status = os.lstat(temp)
        is_repairs = name.startswith(REPAIR_TEMP)
        if is_repairs and os.lstat(folder).st_ctime_ns <= status.st_ctime_ns:
            # The folder's last change is this temp, made by a repair that had found it quiet.
            self._own_changes.expect(folder, NEVER)
        if is_repairs or (time.time() - status.st_ctime > 60 and not liveness.is_held(temp)):
            self._own_changes.expect(folder)
            disk.remove(temp)

    def _settle(self, site: Site, unit: Unit, act: bool) -> list[Outcome]:
        """One unit's failure stops no other's repairs."""
        outcomes: list[Outcome] = []
        try:
            for outcome in self._settle_findings(site, unit, act):
                outcomes.append(outcome)
        except FileNotFoundError:  # the job deleted something under our eyes
            outcomes.append(look_again(site.path, 1))
        except Exception as error:
            outcomes.append(_outcome("attention", unchecked(unit.findings[0].path, error)))
        return outcomes

    def _settle_findings(self, site: Site, unit: Unit, act: bool) -> Iterator[Outcome]:
        life, quiet_seconds = Life("quiet"), 0.0
        if any(finding.actions or finding.transient for finding in unit.findings):
            life = self._judge.life_of(unit.roots, unit.own_folder)
            quiet_seconds = self._timer.seconds(unit.findings[0].path, life)
        held_up: Outcome | None = None
        touched: set[str] = set()
        for finding in unit.findings:
            outcome = self._obstacle(site, finding, life, quiet_seconds)
            if not finding.actions:
                yield outcome or _outcome("attention", finding)
            elif outcome or held_up:
                # After an undo or a failure, one line says all that there is to say.
                if outcome and not (held_up and held_up.state == "attention"):
                    yield outcome
                held_up = held_up or outcome
            elif act:
                yield (outcome := self._perform(site, unit, finding, life, touched))
                held_up = None if outcome.state == "repaired" else outcome
                touched |= {action.path for action in finding.actions}
            else:
                yield _outcome("planned", finding)

    def _obstacle(
        self, site: Site, finding: Finding, life: Life, quiet_seconds: float
    ) -> Outcome | None:
        """Why a repair can't be made now, or why a report would be premature."""
        if not (finding.actions or finding.transient):
            return None
        watch, recover = self.watch, f"runstow recover {shell_word(site.path)}"
        quiet_since = time.monotonic() - quiet_seconds
        waiting = _outcome("waiting", finding)._replace(command=f"{recover} --writer-gone")
        if life.state == "alive" and not finding.beside_writer:
            if self.mode.finalize and finding.rule == "census-clear":
                return Outcome("note", finding.path, "left to its extractor, which is alive")
            due = time.monotonic() + min(watch.stall_after, 60)
            return waiting._replace(state="running", text=life.why, command="", due=due)
        if finding.actions and not self.mode.retry:
            undone = repair_history.stays_undone(site.history, finding)
            if undone:
                text = f"repair {undone.id} was undone, and stays so: {finding.summary}"
                return waiting._replace(state="attention", text=text, command=f"{recover} --retry")
        if self.mode.writer_gone:
            return None
        is_new_npz = finding.rule == "census-publish" and finding.wait == "mend"
        if life.state == "unknown" and finding.actions and not is_new_npz:
            text = f"{finding.summary}, once its writer is known to be gone ({life.why})"
            if quiet_seconds < watch.stall_after:
                return waiting._replace(text=text, due=quiet_since + watch.stall_after)
            return waiting._replace(state="attention", text=text)
        is_clear = finding.actions and finding.wait == "clear"
        wait = watch.abandon_after if is_clear else watch.stall_after
        if quiet_seconds >= wait:
            return None
        quiet = f"quiet for {show_duration(quiet_seconds)} of {show_duration(wait)}"
        return waiting._replace(text=f"{finding.summary} ({quiet})", due=quiet_since + wait)

    def _perform(
        self, site: Site, unit: Unit, finding: Finding, life: Life, touched: set[str]
    ) -> Outcome:
        def still_safe() -> None:
            for path in {action.path for action in finding.actions}:
                is_ours = any(is_within(earlier, path) for earlier in touched)
                if not is_ours and site.has_changed(path):
                    raise BusyFileError(f"{path} changed meanwhile")
            now = self._judge.life_of(unit.roots, unit.own_folder)
            # The unit's earlier repairs date what they replace one second on.
            has_woken = now.changed_ns > life.changed_ns + len(touched) * 10**9
            if not finding.beside_writer and (now.state == "alive" or has_woken):
                raise BusyFileError(now.why or "its writer is back")

        header = {
            "dir": site.path,
            "pass": self.id,
            "unit": unit.roots,
            "newest_ns": life.written_ns,
            "witnesses": repair_history.witnesses_of(site.path, site.files),
        }
        own = [p for p in site.files if is_within(p, finding.path) or p == unit.roots[0]]
        margin_bytes = 0
        if self.mode.unattended:
            margin_bytes = margin.margin_bytes(self.root, self.mode.min_free)
        try:
            repair = repairs.perform(
                self.root,
                self._own_changes,
                finding,
                header,
                still_safe,
                neighbours=own,
                margin_bytes=margin_bytes,
                despite_readers=self.mode.writer_gone,
            )
        except (BusyFileError, FileExistsError) as error:
            command = f"runstow recover {shell_word(site.path)} --writer-gone"
            text = f"{finding.summary} ({describe(error)})"
            due = time.monotonic() + 10
            return _outcome("waiting", finding)._replace(text=text, command=command, due=due)
        except (OSError, RunstowError) as error:
            text = f"could not {finding.summary}: {describe(error)}"
            return _outcome("attention", finding)._replace(text=text, failed=True)
        return Outcome("repaired", finding.path, repair.record["summary"], finding.rule, repair.id)


def _outcome(state: Result, finding: Finding) -> Outcome:
    return Outcome(
        state,
        finding.path,
        finding.summary,
        finding.rule,
        command=finding.command,
        blocks_resume=finding.blocks_resume,
        failed=finding.failed,
    )


def failure(path: str, error: Exception) -> Outcome:
    return Outcome("attention", path, describe(error), "unreadable", failed=True)


def _is_foreign(folder: Folder) -> bool:
    """A Python environment, or another store."""
    is_store = "store.json" in folder.files and {"blobs", "refs"} <= folder.dirs
    return is_store or "pyvenv.cfg" in folder.files or "conda-meta" in folder.dirs

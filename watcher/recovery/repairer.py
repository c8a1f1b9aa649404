"""Repairing one directory: look, decide on each finding, and have the executor do what is due."""

import os
from collections.abc import Iterator
from contextlib import ExitStack

from runstow.store.errors import RunstowError, describe
from runstow.store.repairs.file_states import REPAIR_TEMP, BusyFileError
from runstow.store.system import disk, holds, mounts, progress, threads
from runstow.store.system.paths import is_within
from runstow.store.system.text import shell_word
from runstow.watcher.layouts.findings import Finding, Unit, Write, unchecked
from runstow.watcher.recovery import decision, liveness, margin, relocation, repair_history
from runstow.watcher.recovery.decision import Decision, Policy, Verdict
from runstow.watcher.recovery.directory import Context, Found, RunDirectory
from runstow.watcher.recovery.executor import Executor, Order
from runstow.watcher.recovery.liveness import Judge, Life
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.own_changes import NEVER, OwnChanges
from runstow.watcher.recovery.quiet import QuietTimer
from runstow.watcher.recovery.repair_history import Repair

# One repair can uncover the next, as a restored checkpoint does its pointer's.
_ROUNDS = 4
_LOOKS_WHILE_FILES_VANISH = 4
_RETRY_BUSY_FILE_SECONDS = 10
_OLD_TEMP_SECONDS = 60


class Repairer:
    """Makes the repairs of one pass."""

    def __init__(self, context: Context, pass_id: str, timer: QuietTimer, gated: str) -> None:
        watch, mode = context.watch, context.mode
        self._context = context
        self._repository = context.repository
        self._mode = mode
        self._pass_id = pass_id
        self._timer = timer
        self._gated = gated
        self._policy = Policy(watch.stall_after, watch.abandon_after, mode.writer_gone, mode.retry)
        self._own_changes = OwnChanges(context.repository)
        self._executor = Executor(context.repository, self._own_changes)
        self._judge = Judge(
            context.repository,
            self._own_changes,
            single_host=watch.single_host,
            counts_ctime=mode.unattended,
            fresh_seconds=0 if mode.writer_gone else min(watch.stall_after, watch.abandon_after),
            inside=mode.inside,
            booted_at=mode.booted_at,
        )

    def repair(
        self, directory: RunDirectory, outcomes: list[Outcome]
    ) -> tuple[RunDirectory, list[Found]]:
        """Returns the directory as it was last listed, and its units.

        `outcomes` is filled as the work goes, so that an error loses none.
        """
        may_act = self._mode.repair and not self._mode.dry_run
        if may_act and self._was_interrupted(directory):
            return self._repair_under_gate(directory, outcomes)
        # The first look takes no lock, because most find nothing to do.
        directory, units = _look(directory)
        planned = []
        for found in units:
            planned += self._settle(directory, found, act=False)
        if may_act and any(outcome.state == "planned" for outcome in planned):
            return self._repair_under_gate(directory, outcomes)
        if not self._mode.repair:
            planned = [outcome for outcome in planned if outcome.is_left]
        outcomes += planned
        return directory, units

    def _was_interrupted(self, directory: RunDirectory) -> bool:
        has_temps = any(folder.own_temps for folder in directory.view.folders)
        return has_temps or self._context.journals.has_pending(directory.path)

    def _repair_under_gate(
        self, directory: RunDirectory, outcomes: list[Outcome]
    ) -> tuple[RunDirectory, list[Found]]:
        self._repository.create()
        with self._gate(directory.path):
            with self._own_changes.noting():
                outcomes += self._finish_interrupted(directory)
            for _ in range(_ROUNDS):
                directory, units = _look(directory.again())
                with self._own_changes.noting():
                    settled = self._act(directory, units)
                repaired = [outcome for outcome in settled if outcome.state == "repaired"]
                outcomes += repaired
                if not repaired:
                    break
        outcomes += [outcome for outcome in settled if outcome.state != "repaired"]
        return directory, units

    def _gate(self, path: str) -> ExitStack:
        stack = ExitStack()
        if path == self._gated:
            return stack
        with self._own_changes.noting():
            if mounts.mount_of(path).is_network:  # there the gate is a file in the directory
                self._own_changes.expect(path)
            stack.enter_context(holds.gate(path, wait=0 if self._mode.unattended else None))
        return stack

    def _finish_interrupted(self, directory: RunDirectory) -> Iterator[Outcome]:
        for repair in reversed(self._context.journals.of_directory(directory.path)):
            if repair.state == "pending" and self._executor.resume(repair):
                yield _repaired(repair)
        for folder in directory.view.folders:
            for temp in folder.own_temps:
                self._remove_if_left_over(temp)

    def _remove_if_left_over(self, temp: str) -> None:
        # `get` and the writers use such names too, and hold no gate.
        if not os.path.isfile(temp) or liveness.is_being_written(temp) is not False:
            return
        folder, name = os.path.split(temp)
        status = os.lstat(temp)
        is_a_repairs = name.startswith(REPAIR_TEMP)
        if is_a_repairs and os.lstat(folder).st_ctime_ns <= status.st_ctime_ns:
            # The folder's last change is this temp, made by a repair that had found it quiet.
            self._own_changes.expect(folder, NEVER)
        is_old = self._repository.clock.now() - status.st_ctime > _OLD_TEMP_SECONDS
        if is_a_repairs or (is_old and not liveness.is_held(temp)):
            self._own_changes.expect(folder)
            disk.remove(temp)

    def _act(self, directory: RunDirectory, units: list[Found]) -> list[Outcome]:
        with_findings = [found for found in units if found.unit.findings]
        progress.expect(sum(_bytes_to_write(found.unit) for found in with_findings))

        def settle(found: Found) -> list[Outcome]:
            return self._settle(directory, found, act=True)

        workers = min(self._mode.workers, len(with_findings))
        results = threads.in_parallel(settle, with_findings, workers)
        return [outcome for result in results for outcome in result]

    def _settle(self, directory: RunDirectory, found: Found, *, act: bool) -> list[Outcome]:
        """The outcomes of one unit. Its failure stops no other's repairs."""
        outcomes = []
        try:
            for outcome in self._settle_findings(directory, found.unit, act=act):
                outcomes.append(outcome)
        except FileNotFoundError:  # the job deleted something during the look
            outcomes.append(Outcome.deferred(directory.path, 1))
        except Exception as error:
            outcomes.append(Outcome.of("attention", unchecked(found.unit.findings[0].path, error)))
        return [outcome._replace(layout=found.layout) for outcome in outcomes]

    def _settle_findings(
        self, directory: RunDirectory, unit: Unit, *, act: bool
    ) -> Iterator[Outcome]:
        life = Life("quiet")
        if any(map(decision.depends_on_the_writer, unit.findings)):
            life = self._judge.life_of(unit.roots, unit.own_folder)
            life = life._replace(quiet_seconds=self._timer.seconds(unit.findings[0].path, life))
        first_obstacle: Outcome | None = None
        changed: set[str] = set()
        for finding in unit.findings:
            outcome = self._decide(directory, finding, life)
            if not finding.actions:
                yield outcome
            elif first_obstacle:
                # After an undo or a failure, one line says all that there is to say.
                if outcome.state != "planned" and first_obstacle.state != "attention":
                    yield outcome
            else:
                if act and outcome.state == "planned":
                    outcome = self._perform(directory, unit, finding, life, changed)
                    changed.update(action.path for action in finding.actions)
                if outcome.state not in ("planned", "repaired"):
                    first_obstacle = outcome
                yield outcome

    def _decide(self, directory: RunDirectory, finding: Finding, life: Life) -> Outcome:
        """The decision on a finding, as an outcome. One that is due is "planned"."""
        undone = None
        if finding.actions and (life.state != "alive" or finding.beside_writer):
            undone = repair_history.still_undone(directory.history, finding.path)
        decided = decision.decide(
            finding, life.state, life.quiet_seconds, self._policy, was_undone=undone is not None
        )
        if undone and decided.verdict is Verdict.STAY_UNDONE:
            text = f"repair {undone.id} was undone, and stays so: {finding.summary}"
            command = _recover_command(directory, "--retry")
            return Outcome.of("attention", finding)._replace(text=text, command=command)
        return self._explain(decided, directory, finding, life)

    def _explain(
        self, decided: Decision, directory: RunDirectory, finding: Finding, life: Life
    ) -> Outcome:
        waiting = _waiting(directory, finding)._replace(look_again_in=decided.look_again_in)
        until_gone = f"{waiting.text}, once its writer is known to be gone ({life.why})"
        match decided.verdict:
            case Verdict.REPAIR:
                return Outcome.of("planned", finding)
            case Verdict.NOTE:
                return Outcome("note", finding.path, finding.note_if_alive or finding.summary)
            case Verdict.LEAVE_TO_WRITER:
                return waiting._replace(state="running", text=life.why, command="")
            case Verdict.WAIT_FOR_OTHER_HOSTS | Verdict.WAIT_FOR_ITS_END:
                return waiting._replace(text=until_gone)
            case Verdict.ASK_ABOUT_OTHER_HOSTS:
                return waiting._replace(state="attention", text=until_gone)
            case Verdict.WAIT:
                wait = decision.wait_for(finding, self._policy)
                return waiting.until_quiet(self._repository.clock.now(), life.quiet_seconds, wait)
        return Outcome.of("attention", finding)

    def _perform(
        self, directory: RunDirectory, unit: Unit, finding: Finding, life: Life, changed: set[str]
    ) -> Outcome:
        """Make one repair. `changed` has the paths that the unit's earlier ones have changed."""

        def require_still_safe() -> None:
            for path in {action.path for action in finding.actions}:
                is_our_doing = any(is_within(earlier, path) for earlier in changed)
                if not is_our_doing and directory.has_changed(path):
                    raise BusyFileError(f"{path} changed meanwhile")
            now = self._judge.life_of(unit.roots, unit.own_folder)
            # The earlier repairs date what they replace one second on.
            has_woken = now.changed_ns > life.changed_ns + len(changed) * 10**9
            has_woken |= life.state == "died" and now.state != "died"
            if not finding.beside_writer and (now.state == "alive" or has_woken):
                raise BusyFileError(now.why or "its writer is back")

        files = directory.view.files
        order = Order(
            finding,
            directory=directory.path,
            pass_id=self._pass_id,
            unit=unit.roots,
            written_ns=life.written_ns,
            witnesses=relocation.witnesses_of(directory.path, files),
            require_still_safe=require_still_safe,
            neighbours=[p for p in files if is_within(p, finding.path) or p == unit.roots[0]],
            despite_readers=self._mode.writer_gone,
        )
        if self._mode.unattended:
            order.margin_bytes = margin.margin_bytes(self._repository, self._mode.min_free)
        try:
            return _repaired(self._executor.perform(order))
        except (BusyFileError, FileExistsError) as error:
            waiting = _waiting(directory, finding)
            text = f"{waiting.text} ({describe(error)})"
            return waiting._replace(text=text, look_again_in=_RETRY_BUSY_FILE_SECONDS)
        except (OSError, RunstowError) as error:
            text = f"could not {finding.summary}: {describe(error)}"
            return Outcome.of("attention", finding)._replace(text=text, failed=True)


def _look(directory: RunDirectory) -> tuple[RunDirectory, list[Found]]:
    """A job that rotates its files may delete one during the look. Then list them again."""
    for _ in range(_LOOKS_WHILE_FILES_VANISH - 1):
        try:
            return directory, directory.look()
        except FileNotFoundError:
            directory = directory.again()
    return directory, directory.look(is_last_try=True)


def _bytes_to_write(unit: Unit) -> int:
    actions = (action for finding in unit.findings for action in finding.actions)
    return sum(action.size_bytes for action in actions if isinstance(action, Write))


def _recover_command(directory: RunDirectory, flag: str) -> str:
    return f"runstow recover {shell_word(directory.path)} {flag}"


def _waiting(directory: RunDirectory, finding: Finding) -> Outcome:
    command = _recover_command(directory, "--writer-gone")
    text = f"will {finding.summary}" if finding.actions else finding.summary
    return Outcome.of("waiting", finding)._replace(text=text, command=command)


def _repaired(repair: Repair) -> Outcome:
    record = repair.record
    return Outcome("repaired", record["path"], record["summary"], record["rule"], repair.id)

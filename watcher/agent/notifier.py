"""Telling people: what becomes an event for `on_event`, and the thread that sends them."""

import copy
import logging
import math
import os
import shlex
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypedDict

from runstow.store.errors import RunstowError
from runstow.store.repository import Cache, Repository
from runstow.store.system import progress
from runstow.store.system.text import printable
from runstow.watcher.agent import hook, outbox
from runstow.watcher.agent.outbox import MAX_LISTED, Event, Kind, Letter, Outbox
from runstow.watcher.recovery.outcomes import NOT_STORED, Outcome, shortened
from runstow.watcher.recovery.runs import Runs
from runstow.watcher.settings import Config, Watch

log = logging.getLogger("runstow")

# After its first scan, an agent takes this long at most to find its old troubles again.
_REFIND_SECONDS = 600
_LONGEST_WAIT_SECONDS = 5
_SECONDS_TO_FINISH = 1
_MAX_TEXT_LENGTH = 2000
# The scope of the problems that are no single directory's.
_WHOLE_AGENT = ""


class _Saved(TypedDict):
    """What a notifier leaves to the next, after a reload or a restart."""

    told: list[str]  # the keys of the troubles that last
    letters: list[Letter]
    paid_seconds: dict[Kind, float]  # `Outbox.paid_until`, counted from `time`
    time: float


class Notifier:
    """Runs `on_event` for each event, on a thread of its own. Without that key it does nothing.

    Any thread may call its methods, and none of them waits for the command. Agents with the same
    `service` are one agent, started again, and don't repeat each other.
    """

    def __init__(self, repository: Repository, config: Config, service: str = "") -> None:
        self.is_on = bool(config.on_event)
        self.problem = ""
        self._repository = repository
        self._clock = repository.clock
        self._config = config
        self._service = service or "default"
        self._cache: Cache[_Saved] = repository.cache("events")

        self._changed = threading.Condition()  # it guards the fields of this paragraph
        self._outbox = Outbox([], {})
        self._troubles: dict[str, set[str]] = {}  # their keys, by directory
        # A snapshot's trouble is found from each directory of its run.
        self._finders: Counter[str] = Counter()
        self._inherited: set[str] = set()  # told by an earlier notifier, and not yet seen here
        self._inherited_until = math.inf
        self._undelivered: set[str] = set()  # the next notifier tries these again
        self._is_saved = True
        self._is_closing = False

        self._must_stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="notifier", daemon=True)
        if self.is_on:
            self._load()
            self._thread.start()

    def job_died(
        self, run: str, path: str, command: str | Sequence[str], why: str, time: float
    ) -> None:
        """Call it once for each death. `time` is in seconds since 1970."""
        if not isinstance(command, str):
            command = shlex.join(command)
        event = self._event("died", run, path, f"the job died: {why}")
        self._add(event | {"time": time, "command": command[:_MAX_TEXT_LENGTH], "why": why}, [])

    def note_repairs(self, watch: Watch, directory: str, outcomes: Iterable[Outcome]) -> None:
        """The repairs among one look's outcomes make one event."""
        repairs = [outcome for outcome in outcomes if outcome.state == "repaired"]
        if repairs and self.is_on:
            self._add(self._event_of_outcomes("repaired", watch, directory, repairs), [])

    def note_findings(self, watch: Watch, directory: str, found: Iterable[Outcome]) -> None:
        """All that now needs attention in a directory. What is new makes one event."""
        by_key: dict[str, Outcome] = {}
        for outcome in found:
            # A full disk refuses each new checkpoint, and is still one trouble.
            subject = directory if outcome.rule == NOT_STORED else outcome.path
            by_key.setdefault(f"{outcome.rule}:{subject}", outcome)
        new = self._new_troubles(directory, by_key)
        if new:
            findings = [by_key[key] for key in new]
            self._add(self._event_of_outcomes("attention", watch, directory, findings), new)

    def forget(self, directory: str) -> None:
        self._new_troubles(directory, [])

    def note_problems(self, problems: dict[str, str]) -> None:
        """All that is now wrong with the agent or the store, by keys that outlast its wording.

        Call it regularly, from the end of the first scan on.
        """
        now = self._clock.monotonic()
        with self._changed:
            self._inherited_until = min(self._inherited_until, now + _REFIND_SECONDS)
            if self._inherited and now >= self._inherited_until:
                self._inherited = set()
                self._note_change()
        for key in self._new_troubles(_WHOLE_AGENT, problems):
            self._add(self._event("attention", None, self._repository.path, problems[key]), [key])

    def close(self) -> None:
        """Give the command a moment, then kill it. What was not sent is kept for the next start."""
        if not self._thread.is_alive():
            return
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(_SECONDS_TO_FINISH)
        self._must_stop.set()
        self._thread.join(_SECONDS_TO_FINISH)

    def _event(self, kind: Kind, run: str | None, path: str, text: str) -> Event:
        return {
            "event": kind,
            "run": run,
            "path": path,
            "text": printable(f"{run}: {text}" if run else text)[:_MAX_TEXT_LENGTH],
            "time": self._clock.now(),
            "host": os.uname().nodename,
            "store": self._repository.path,
            "count": 1,
        }

    def _event_of_outcomes(
        self, kind: Kind, watch: Watch, directory: str, outcomes: list[Outcome]
    ) -> Event:
        path = directory
        with suppress(OSError, RunstowError):
            path = Runs(self._repository, watch, "").around(directory).path
        first = outcomes[0]
        text = first.text
        if first.path != path:
            text = f"{shortened(first.path, path)}: {text}"
        if len(outcomes) > 1:
            text += f" (and {len(outcomes) - 1:,} more)"
        details = [outcome.to_json() for outcome in outcomes[:MAX_LISTED]]
        return self._event(kind, watch.ref(path), path, text) | {"details": details}

    def _new_troubles(self, scope: str, keys: Iterable[str]) -> list[str]:
        """Replace the troubles of a scope, and return those that nobody has been told of."""
        if not self.is_on:
            return []
        keys = list(keys)
        with self._changed:
            known = self._troubles.pop(scope, set())
            if keys:
                self._troubles[scope] = set(keys)
            if known == set(keys):
                return []
            new = [key for key in keys if key not in self._finders and key not in self._inherited]
            self._finders.update(keys)
            self._finders -= Counter(known)
            self._inherited.difference_update(keys)
            self._undelivered -= known.difference(keys)
            self._note_change()
        return new

    def _add(self, event: Event, troubles: list[str]) -> None:
        if self.is_on:
            with self._changed:
                self._outbox.add(event, troubles)
                self._note_change()

    def _note_change(self) -> None:
        self._is_saved = False
        self._changed.notify()

    def _load(self) -> None:
        saved = self._cache.read(self._service)
        if saved is None:
            return
        saved_at = self._clock.monotonic() - max(0, self._clock.now() - saved["time"])
        paid_until = {kind: saved_at + seconds for kind, seconds in saved["paid_seconds"].items()}
        self._outbox = Outbox(saved["letters"], paid_until)
        self._inherited = set(saved["told"])

    # The methods below run on the notifier's thread.

    def _serve(self) -> None:
        while not self._must_stop.is_set():
            self._save()
            with self._changed:
                letter = self._outbox.take(self._clock.monotonic())
                if letter is None and self._is_closing:
                    break
                if letter is None and self._is_saved:
                    wait_seconds = self._outbox.next_due() - self._clock.monotonic()
                    self._changed.wait(min(wait_seconds, _LONGEST_WAIT_SECONDS))
            if letter:
                self._send(letter)
            elif not self._is_closing:
                self._rest()
        self._save()

    def _rest(self) -> None:
        """Let changes gather, so that a storm doesn't have the state saved for each."""
        self._must_stop.wait(0.1)

    def _send(self, letter: Letter) -> None:
        config = self._config
        event = outbox.event_of(letter)
        try:
            hook.run(config.on_event, event, config.on_event_timeout, self._must_stop)
        except progress.Stopped:
            with self._changed:
                self._outbox.put_back(letter)
        except hook.HookError as error:
            if not self.problem:
                log.error("on_event fails: %s", error)
            self.problem = f"on_event fails: {error}"
            with self._changed:
                self._undelivered.update(letter["troubles"])
        else:
            if self.problem:
                log.info("on_event works again")
            self.problem = ""
        self._is_saved = False

    def _save(self) -> None:
        with self._changed:
            if self._is_saved:
                return
            self._is_saved = True
            now = self._clock.monotonic()
            told = self._inherited.union(self._finders) - self._undelivered
            saved = _Saved(
                told=list(told),
                letters=copy.deepcopy(self._outbox.letters),
                paid_seconds={kind: until - now for kind, until in self._outbox.paid_until.items()},
                time=self._clock.now(),
            )
        self._cache.write(saved, self._service)

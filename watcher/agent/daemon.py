"""The agent: the watch loop as a service, with its signals and its reports to systemd."""

import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from types import FrameType

from runstow.store import pushing
from runstow.store.errors import InputError, RunstowError, describe
from runstow.store.repository import Repository
from runstow.store.system import disk, processes, progress
from runstow.store.system.clock import SYSTEM_CLOCK, Clock
from runstow.store.system.paths import path_key
from runstow.store.system.text import count
from runstow.watcher import watches
from runstow.watcher.agent.loop import WatchLoop
from runstow.watcher.agent.reports import AgentReport, AgentReports, installed_version
from runstow.watcher.agent.selector import Selector
from runstow.watcher.settings import Config, Mode

log = logging.getLogger("runstow")

_REPORT_EVERY_SECONDS = 15
_CHECKS_PER_WATCHDOG_PERIOD = 4
_LEAST_SECONDS_BETWEEN_CHECKS = 0.01
_MOST_SECONDS_BETWEEN_CHECKS = 5.0
# Stopped work removes its temps in this time. A worker that hangs is left behind, as by a kill.
_SECONDS_TO_STOP = 2


def notify(message: str) -> None:
    """Send systemd a message, if it is listening; see sd_notify(3)."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # This marks a name in the abstract namespace.
        address = "\0" + address.removeprefix("@")
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.settimeout(1)
        channel.sendto(message.encode(), address)


def _seconds_between_checks() -> float:
    """How often to make sure that no worker hangs, and to feed systemd's watchdog."""
    period_microseconds = os.environ.get("WATCHDOG_USEC")
    if not period_microseconds:
        return _MOST_SECONDS_BETWEEN_CHECKS
    seconds = int(period_microseconds) / 1e6 / _CHECKS_PER_WATCHDOG_PERIOD
    return max(_LEAST_SECONDS_BETWEEN_CHECKS, min(seconds, _MOST_SECONDS_BETWEEN_CHECKS))


class Agent:
    """A process that keeps its watches until SIGTERM or SIGINT.

    `load` reads the configuration, at the start and on each SIGHUP. `owner` is its file.
    """

    def __init__(
        self, load: Callable[[], Config], owner: str = "", clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._load = load
        self._owner = owner
        self._clock = clock
        self._config = load()
        self._repository = Repository(self._config.store, clock)
        self._must_stop = False
        self._must_reload = False
        self._check_every_seconds = _seconds_between_checks()
        self._check_due = 0.0

        self._reports = AgentReports(self._repository)
        # Agents with the same key are one service, started again.
        paths = sorted(watch.path for watch in self._config.watches)
        self._key = path_key(owner or ascii(paths))
        self._name = f"{self._key}-{disk.random_id()}"
        self._version = installed_version()  # An upgrade changes the answer, but not this process.
        self._started = clock.now()
        self._seen = self._started
        self._last_report: AgentReport | None = None
        self._report_due = 0.0

    def serve(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._record(self._config)
        with (
            closing(Selector()) as selector,
            selector.woken_by_signals(),
            self._reports.alive_as(self._name),
        ):
            self._reports.forget_ended(self._key)
            while True:
                loop = self._new_loop(selector)
                self._run(loop)
                if self._must_stop:
                    break
            self._seen = self._clock.now()
            self._report(loop, stopped=True)
        log.info("stopped")

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        # It only sets flags, because the code that it interrupts may hold any lock.
        if number == signal.SIGHUP:
            self._must_reload = True
        else:
            self._must_stop = True

    def _stop_if_signalled(self, _size_bytes: int) -> None:
        if self._must_stop:
            raise progress.Stopped

    def _record(self, config: Config) -> None:
        """Check a configuration, and record its watches and its remote in the store."""
        if not config.watches:
            raise InputError(
                "nothing to watch: name a directory, or add a [[watch]] to the configuration"
            )
        if Repository(config.store).path != self._repository.path:
            raise InputError("store: a running agent can't change its store; restart the agent")
        watches.record(self._repository, config.watches, self._owner)
        pushing.record_agent_key(self._repository, config.remote, self._owner)

    def _new_loop(self, selector: Selector) -> WatchLoop:
        config = self._config
        mode = Mode(unattended=True, min_free=config.min_free, booted_at=processes.booted_at())
        loop = WatchLoop(self._repository, config, mode, selector, self._key)
        folders = ", ".join(f"{watch.name}={watch.path}" for watch in config.watches)
        log.info("watching %s; the store is %s", folders, self._repository.path)
        return loop

    def _run(self, loop: WatchLoop) -> None:
        """Run a loop until the agent must stop, or has accepted another configuration."""
        try:
            self._report(loop)
            notify("READY=1")
            with suppress(progress.Stopped), progress.listening(self._stop_if_signalled):
                loop.run(lambda: self._on_turn(loop))
            if self._must_stop:
                notify("STOPPING=1")
        finally:
            loop.close(_SECONDS_TO_STOP)

    def _on_turn(self, loop: WatchLoop) -> float:
        """The agent's part of a turn of the loop. Returns when it is due again."""
        if self._must_reload:
            self._reload(loop)
        if self._clock.monotonic() >= self._check_due:
            self._feed_watchdog(loop)
        if self._has_news(loop):
            self._report(loop)
        return self._check_due

    def _reload(self, loop: WatchLoop) -> None:
        self._must_reload = False
        now_microseconds = int(self._clock.monotonic() * 1e6)
        notify(f"RELOADING=1\nMONOTONIC_USEC={now_microseconds}")
        try:
            config = self._load()
            self._record(config)
        except (OSError, RunstowError) as error:
            log.error("the old configuration stays: %s", describe(error))
            notify("READY=1")
            return
        self._config = config
        loop.finish()

    def _feed_watchdog(self, loop: WatchLoop) -> None:
        """Say that the agent lives, unless a worker hangs. A long hash does show progress."""
        now = self._clock.monotonic()
        self._check_due = now + self._check_every_seconds
        if not loop.confirm_progress():
            return
        notify("WATCHDOG=1")
        self._seen = self._clock.now()
        if now >= self._report_due:
            self._report(loop)

    def _has_news(self, loop: WatchLoop) -> bool:
        last = self._last_report
        if last is None:
            return True
        return last["last_scan"] != loop.last_scan() or last["problems"] != loop.problems()

    def _report(self, loop: WatchLoop, *, stopped: bool = False) -> None:
        """Tell `runstow status` and `systemctl status` how the agent is."""
        report: AgentReport = {
            "pid": os.getpid(),
            "host": os.uname().nodename,
            "started": self._started,
            "seen": self._seen,
            "stopped": stopped,
            "last_scan": loop.last_scan(),
            "watches": loop.watch_names(),
            "problems": loop.problems(),
            "version": self._version,
        }
        self._reports.write(self._name, report)
        self._last_report = report
        self._report_due = self._clock.monotonic() + _REPORT_EVERY_SECONDS
        notify(f"STATUS=watching {count(len(report['watches']), 'directory')}")

"""The agent's loop, its signals, and what it tells systemd and `status`."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType

from runstow.store import pushing
from runstow.store.errors import InputError, RunstowError, describe
from runstow.store.repository import Repository
from runstow.store.system import disk, locks, progress
from runstow.store.system.paths import path_key
from runstow.store.system.text import count
from runstow.watcher import watches
from runstow.watcher.agent import reports
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.agent.scheduler import Scheduler
from runstow.watcher.settings import Config, Mode

log = logging.getLogger("runstow")
_REPORT_EVERY_SECONDS = 15


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            channel.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


class Agent:
    """`load` reads the configuration, at the start and on each SIGHUP. `owner` is its file."""

    def __init__(self, load: Callable[[], Config], owner: str = "") -> None:
        self._load, self._owner = load, owner
        self._config = load()
        self.root = Repository(self._config.store)
        self._schedulers: list[Scheduler] = []
        self._wakeup = threading.Event()
        self._must_stop = self._must_reload = False
        self._started = time.time()
        self._fed = self._reported = 0.0  # on the monotonic clock
        self._reported_scans: list[float | None] = []
        self._feed_every = min(5.0, int(os.environ.get("WATCHDOG_USEC") or 2e7) / 4e6)
        self._maintenance = Maintenance(self.root, self._config)
        self._key = path_key(owner or ascii(sorted(watch.path for watch in self._config.watches)))
        self._name = f"{self._key}-{disk.random_id()}"

    def stop(self) -> None:
        """Ends the work at its next beat. That is safe anywhere, as a kill would be."""
        self._must_stop = True

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        # Only flags: the interrupted code may hold the event's lock.
        self._must_reload |= number == signal.SIGHUP
        self._must_stop |= number != signal.SIGHUP

    def serve(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._apply(self._config)
        with ExitStack() as stack:
            stack.enter_context(self.root.lock(f"agent-{self._name}"))
            self._forget_dead_twins()
            self._report()
            notify("READY=1")
            with suppress(progress.Stopped), progress.listening(self._beat):
                while True:
                    self._turn()
            notify("STOPPING=1")
            self._maintenance.stop()
            self._report(stopped=True)
        log.info("stopped")

    def _turn(self) -> None:
        self._wakeup.clear()
        if self._must_reload:
            self._reload()
        due = min(scheduler.step() for scheduler in self._schedulers)
        for scheduler in self._schedulers:
            self._maintenance.note_stored(scheduler.stored)
            scheduler.stored.clear()
        self._maintenance.step(is_idle=due > time.monotonic() + 0.5)
        has_scanned = self._reported_scans != [
            scheduler.last_scan for scheduler in self._schedulers
        ]
        if self._maintenance.has_news or has_scanned:
            self._report()
        progress.advance()
        # Signal handlers can't end this wait, so it is short.
        if self._wakeup.wait(max(0.02, min(due - time.monotonic(), 0.5, self._feed_every))):
            time.sleep(0.05)  # events come in bursts

    def _beat(self, _: int) -> None:
        """Called from within the work: a hang starves the watchdog, and a long hash doesn't."""
        if self._must_stop:
            raise progress.Stopped
        if (now := time.monotonic()) - self._fed >= self._feed_every:
            self._fed = now
            notify("WATCHDOG=1")
            if now - self._reported >= _REPORT_EVERY_SECONDS:
                self._report()

    def _apply(self, config: Config) -> None:
        if not config.watches:
            raise InputError(
                "nothing to watch: name a directory, or add a [[watch]] to the configuration"
            )
        if Repository(config.store).path != self.root.path:
            raise InputError("store: a running agent can't change it; restart the agent")
        watches.record(self.root, config.watches, self._owner)
        pushing.record_agent_key(self.root, config.remote, self._owner)
        for scheduler in self._schedulers:
            scheduler.stop()
        self._maintenance.stop()
        mode = Mode(unattended=True, min_free=config.min_free)
        wake = self._wakeup.set
        self._schedulers = [
            Scheduler(self.root, w, mode, config.scan_every, wake) for w in config.watches
        ]
        self._config, self._maintenance = config, Maintenance(self.root, config)
        folders = ", ".join(f"{watch.name}={watch.path}" for watch in config.watches)
        log.info("watching %s; the store is %s", folders, self.root.path)

    def _reload(self) -> None:
        self._must_reload = False
        notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            self._apply(self._load())
        except (OSError, RunstowError) as error:
            log.error("the old configuration stays: %s", describe(error))
        notify("READY=1")

    def _forget_dead_twins(self) -> None:
        for name, _ in reports.each(self.root):
            lock = self.root.at(f"locks/agent-{name}")
            if name.startswith(self._key) and not locks.is_locked(lock):
                disk.remove(lock)
                disk.remove(self.root.at(f"cache/agents/{name}"))

    def _report(self, stopped: bool = False) -> None:
        scans = [scheduler.last_scan for scheduler in self._schedulers]
        self._reported = time.monotonic()
        self._reported_scans = scans
        problems = [f"{p.watch.path}: {p.problem}" for p in self._schedulers if p.problem]
        report = {
            "pid": os.getpid(),
            "host": os.uname().nodename,
            "started": self._started,
            "seen": time.time(),
            "stopped": stopped,
            "last_scan": min(filter(None, scans), default=None) if all(scans) else None,
            "watches": [scheduler.watch.name for scheduler in self._schedulers],
            "problems": problems + self._maintenance.problems(),
        }
        self.root.cache(f"agents/{self._name}").write(report)
        notify(f"STATUS=watching {count(len(scans), 'directory')}")

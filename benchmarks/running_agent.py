"""An agent to measure: starting one, and reading what it costs."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import timing

from runstow.store import Store
from runstow.store.repository import Repository
from runstow.watcher.agent.reports import AgentReports

# The priorities that the systemd unit gives it.
_LOWEST_PRIORITY = ["nice", "-n19", "ionice", "-c2", "-n7", "chrt", "-b", "0"]
# Fields of /proc/PID/stat, counted from the one after the command's name.
_USER_TICKS_FIELD = 11
_SYSTEM_TICKS_FIELD = 12
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 3
_QUIET_SHARE = 0.03


class Agent:
    """A running agent that watches `folder`/runs."""

    def __init__(self, folder: Path, process: subprocess.Popen) -> None:
        self.store = Store(folder / "store")
        self._process = process

    def wait_until(self, condition: Callable[[], object]) -> float:
        """Returns the seconds that it took."""
        started = time.perf_counter()
        while not condition():
            if self._process.poll() is not None:
                raise RuntimeError("the agent has ended")
            time.sleep(_POLL_SECONDS)
        return time.perf_counter() - started

    def has_scanned(self) -> bool:
        reports = AgentReports(Repository.of(self.store)).items()
        own = [report for _, report in reports if report["pid"] == self._process.pid]
        return any(report["last_scan"] for report in own)

    def has_stored(self, ref: str) -> bool:
        return Repository.of(self.store).open().ref(ref).exists()

    def wait_for_quiet(self) -> None:
        """Wait until the work that follows storing, such as retention, has ended too."""
        while True:
            before = self.cpu_seconds()
            time.sleep(_QUIET_SECONDS)
            if self.cpu_seconds() - before <= _QUIET_SHARE * _QUIET_SECONDS:
                return

    def cpu_seconds(self) -> float:
        _, _, after_name = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")
        fields = after_name.split()
        ticks = int(fields[_USER_TICKS_FIELD]) + int(fields[_SYSTEM_TICKS_FIELD])
        return ticks / os.sysconf("SC_CLK_TCK")

    def peak_mb(self) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        _, _, after_label = status.partition("VmHWM:")
        return 1024 * int(after_label.split()[0]) / 1e6


@contextmanager
def started(folder: Path, settings: str = "") -> Iterator[Agent]:
    """An agent that is past its first scan, set up as by `service install` but for `settings`."""
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    Store(folder / "store").init()
    config = folder / "agent.toml"
    config.write_text(f'store = "store"\npack = true\n{settings}\n[[watch]]\npath = "runs"\n')
    command = [*_LOWEST_PRIORITY, "runstow", "agent", "--config", config]
    with subprocess.Popen(command, env=timing.ENVIRONMENT, stderr=subprocess.DEVNULL) as process:
        try:
            agent = Agent(folder, process)
            agent.wait_until(agent.has_scanned)
            yield agent
        finally:
            process.send_signal(signal.SIGTERM)

"""What the agent costs: when idle, and to a job beside it."""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import timing

from runstow.store import Store
from runstow.store.repository import Repository
from runstow.watcher.agent.reports import AgentReports

# Fields of /proc/PID/stat, counted from the one after the command's name.
_USER_TICKS_FIELD = 11
_SYSTEM_TICKS_FIELD = 12
# This job saves 200 MB checkpoints and appends to its log, as fast as it can.
_JOB = """import os, numpy as np
weights = np.random.default_rng(0).standard_normal(50_000_000, np.float32)
for step in range(15):
    weights[0] = step
    with open('runs/job/save.tmp', 'wb') as file:
        np.save(file, weights), file.flush(), os.fsync(file.fileno())
    os.replace('runs/job/save.tmp', f'runs/job/step_{step}.npy')
    for line in range(200):
        with open('runs/job/metrics.jsonl', 'a') as file:
            file.write('{"loss": 1}\\n')
"""


@contextmanager
def _agent(folder: Path) -> Iterator[subprocess.Popen]:
    """An agent with the priorities that the systemd unit gives it, and past its first scan."""
    store = Store(folder / "store")
    store.init()
    low = ["nice", "-n19", "ionice", "-c2", "-n7", "chrt", "-b", "0"]
    command = [*low, "runstow", "agent", folder / "runs", "--store", store.path]
    with subprocess.Popen(command, env=timing.ENVIRONMENT, stderr=subprocess.DEVNULL) as process:
        try:
            while not _has_scanned(store, process.pid):
                assert process.poll() is None
                time.sleep(1)
            yield process
        finally:
            process.send_signal(signal.SIGTERM)


def _has_scanned(store: Store, pid: int) -> bool:
    reports = AgentReports(Repository.of(store)).items()
    return any(report["pid"] == pid and report["last_scan"] for _, report in reports)


def _processor_seconds(pid: int) -> float:
    _, _, after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
    fields = after_name.split()
    ticks = int(fields[_USER_TICKS_FIELD]) + int(fields[_SYSTEM_TICKS_FIELD])
    return ticks / os.sysconf("SC_CLK_TCK")


def _peak_bytes(pid: int) -> int:
    _, _, after_label = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    return 1024 * int(after_label.split()[0])


def _make_runs(folder: Path) -> None:
    """Each run has a configuration, a log, weights, and 97 files that are none of runstow's."""
    samples = [f"sample_{number}.png" for number in range(97)]
    for number in range(1000):
        run = folder / f"runs/run_{number}"
        run.mkdir(parents=True)
        np.save(run / "weights.npy", np.full(9, number))
        for name in ("config.json", "metrics.jsonl", *samples):
            (run / name).write_text(f'{{"run": {number}}}\n')


def idle(work: Path, options: argparse.Namespace) -> None:
    """Print the CPU and the memory that an agent takes while nothing changes."""
    folder, seconds = work / "idle", 180
    _make_runs(folder)
    started = time.perf_counter()
    with _agent(folder) as process:
        scan_seconds = time.perf_counter() - started
        time.sleep(10)
        before = _processor_seconds(process.pid)
        time.sleep(seconds)
        share = (_processor_seconds(process.pid) - before) / seconds
        peak_mb = _peak_bytes(process.pid) / 1e6
    print(f"\nidle agent, 100,000 files in 1,000 runs, over {seconds} s")
    print(f"  {share:.2%} of a core, {peak_mb:.0f} MB; the first scan took {scan_seconds:.0f} s")


def job(work: Path, options: argparse.Namespace) -> None:
    """Print how long a job takes with and without an agent."""
    folder = work / "job"
    times = defaultdict(list)
    command = f"{sys.executable} job.py"
    for _ in range(options.rounds + 2):
        for name in ("alone", "beside the agent"):
            (folder / "runs/job").mkdir(parents=True)
            (folder / "job.py").write_text(_JOB)
            company = nullcontext() if name == "alone" else _agent(folder)
            with company:
                times[name].append(timing.seconds(command, folder))
            timing.remove(folder)
    timing.compare("a job that writes flat out", times)


PARTS = [job, idle]

"""What the agent costs: when idle, and to a job beside it."""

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
from runstow.watcher.agent import reports

# Saves 200 MB checkpoints and appends to its log, as fast as it can.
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
    """With the priorities that the systemd unit gives it, and past its first scan."""
    store = Store(folder / "store")
    store.init()
    low = ["nice", "-n19", "ionice", "-c2", "-n7", "chrt", "-b", "0"]
    command = [*low, "runstow", "agent", folder / "runs", "--store", store.path]
    with subprocess.Popen(command, env=timing.ENVIRONMENT, stderr=subprocess.DEVNULL) as process:
        try:
            while not any(a["pid"] == process.pid and a["last_scan"] for a in _agents(store)):
                assert process.poll() is None
                time.sleep(1)
            yield process
        finally:
            process.send_signal(signal.SIGTERM)


def _agents(store: Store) -> list[dict]:
    return [report for _, report in reports.each(Repository.of(store))]


def _processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def idle(folder: Path, seconds: int) -> None:
    """Each run has a configuration, a log, weights, and 97 files that are none of runstow's."""
    for number in range(1000):
        (run := folder / f"runs/run_{number}").mkdir(parents=True)
        np.save(run / "weights.npy", np.full(9, number))
        for name in ("config.json", "metrics.jsonl", *(f"sample_{n}.png" for n in range(97))):
            (run / name).write_text(f'{{"run": {number}}}\n')
    started = time.perf_counter()
    with _agent(folder) as process:
        first = time.perf_counter() - started
        time.sleep(10)
        before = _processor_seconds(process.pid)
        time.sleep(seconds)
        share = (_processor_seconds(process.pid) - before) / seconds
        peak = int(
            Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        )
    print(f"\nidle agent, 100,000 files in 1,000 runs, over {seconds} s")
    print(f"  {share:.2%} of a core, {peak * 1024 / 1e6:.0f} MB; the first scan took {first:.0f} s")


def beside_a_job(folder: Path, rounds: int) -> None:
    times, command = defaultdict(list), f"{sys.executable} job.py"
    for _ in range(rounds):
        for name in ("alone", "beside the agent"):
            (folder / "runs/job").mkdir(parents=True)
            (folder / "job.py").write_text(_JOB)
            with nullcontext() if name == "alone" else _agent(folder):
                times[name].append(timing.seconds(command, folder))
            timing.remove(folder)
    timing.compare("a job that writes flat out", times)

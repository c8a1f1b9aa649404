"""Storing one small file with a remote, which must cost the same however many refs there are."""

import argparse
import itertools
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import forging
import numpy as np
import timing

from runstow.store import Store, pushing
from runstow.store.repository import Repository

_FILES = 7
_PATIENCE_SECONDS = 120


@contextmanager
def _s3_server(folder: Path) -> Iterator[list[str]]:
    """The tests' server, on loopback. Yields the start of a command that is to use it."""
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    import servers

    folder.mkdir()
    server = servers.Server(folder)
    server.start()
    try:
        variables = servers.environment(server.port)
        yield ["env", *(f"{name}={value}" for name, value in variables.items())]
    finally:
        server.stop(patience=0)


def _seconds_of_push(store: Store, after: float) -> float:
    """Wait for a whole push that began after the time `after`, and return how long it took."""
    repository = Repository.of(store)
    while time.time() < after + _PATIENCE_SECONDS:
        state = pushing.state(repository) or {}
        if state.get("pushed", 0) > after:
            return time.time() - state["pushed"]
        time.sleep(0.002)
    sys.exit(f"nothing was pushed: {state}")


def _cpu_seconds(pid: int) -> float:
    """Of all its threads, also those that have ended."""
    process_clock = (~pid << 3) | 2  # as clock_getcpuclockid makes it
    return time.clock_gettime(process_clock)


def _by_agent(folder: Path, store: Store, start: list[str]) -> tuple[float, float]:
    """For one new file: the seconds that its push takes, and the agent's CPU for all its work."""
    (folder / "runs/a").mkdir(parents=True)
    command = [*start, "runstow", "agent", folder / "runs", "--store", store.path]
    push_seconds = []
    cpu_seconds = []
    with subprocess.Popen(command, env=timing.ENVIRONMENT, stderr=subprocess.DEVNULL) as agent:
        try:
            _seconds_of_push(store, time.time())
            for number in range(_FILES):
                time.sleep(1)
                cpu_before = _cpu_seconds(agent.pid)
                np.save(folder / "next.npy", np.full(9, number))
                os.utime(folder / "next.npy", (0, 0))
                written = time.time()
                os.rename(folder / "next.npy", folder / f"runs/a/{number}.npy")
                push_seconds.append(_seconds_of_push(store, written))
                cpu_seconds.append(_cpu_seconds(agent.pid) - cpu_before)
        finally:
            agent.terminate()
    return statistics.median(push_seconds), statistics.median(cpu_seconds)


def _by_run(folder: Path, start: list[str], rounds: int) -> float:
    """The seconds of a whole `runstow run`, whose job copies one file."""
    (folder / "job").mkdir()
    times = []
    for number in range(rounds):
        np.save(folder / "next.npy", np.full(9, -number - 1))
        command = [*start, "runstow", "run", "job", "--", "cp", "next.npy", f"job/{number}.npy"]
        times.append(timing.seconds(shlex.join(command), folder))
    return statistics.median(times)


def pushes(work: Path, options: argparse.Namespace) -> None:
    """Print what it takes the agent and `run` to store and push one small file."""
    print("\none small file with a remote:  the agent's push   its CPU in all   all of `run`")
    with _s3_server(work / "s3") as start:
        for scheme, count in itertools.product(("file", "s3"), (10, 3000)):
            folder = work / f"pushes-{scheme}-{count}"
            store = Store(folder / "store")
            forging.refs_alone(store, count)
            url = f"s3://bucket/{count}" if scheme == "s3" else f"file://{folder}/hub"
            for words in (["remote", url], ["push"]):
                timing.shell(shlex.join([*start, "runstow", *words]), folder)
            push_seconds, cpu_seconds = _by_agent(folder, store, start)
            run_seconds = _by_run(folder, start, options.rounds)
            figures = (f"{seconds:15.3f} s" for seconds in (push_seconds, cpu_seconds, run_seconds))
            print(f"  {scheme + '://':<8}{count:>6,} refs      ", *figures, sep="")
            timing.remove(folder)
    timing.remove(work / "s3")


PARTS = [pushes]

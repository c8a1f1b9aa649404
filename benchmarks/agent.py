"""What the agent costs when much arrives at once: to itself, to other runs, and to the job."""

import argparse
import os
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

import data
import numpy as np
import running_agent
import safetensors.numpy
import timing
from steady import LINE

_JOB = Path(__file__).resolve().with_name("saving_job.py")
_PAIRS_PER_ROUND = 16


def _make_small_tensors(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    for number in range(count):
        np.save(folder / f"{number}.npy", np.full(128, number, np.float32))


def _waits_elsewhere(agent: running_agent.Agent, runs: Path) -> str:
    """How long a 40 MB checkpoint takes to be stored, and a torn log to be repaired."""
    weights = np.random.default_rng(0).standard_normal(10_000_000, np.float32)
    safetensors.numpy.save_file({"weights": weights}, runs / "trained/step_10.safetensors")
    storing_seconds = agent.wait_until(lambda: agent.has_stored("runs/trained"))
    log = runs / "crashed/metrics.jsonl"
    log.write_text(LINE + LINE[:20])
    repair_seconds = agent.wait_until(lambda: log.read_text() == LINE)
    return f"a checkpoint {storing_seconds:.1f} s, a repair {repair_seconds:.1f} s"


def _arrive_and_wait(folder: Path, arrival: Path) -> str:
    for name in ("trained", "crashed"):
        (folder / "runs" / name).mkdir(parents=True)
    os.sync()
    with running_agent.started(folder, 'stall_after = "3s"') as agent:
        scratch = agent.store.path / "tmp"
        arrival.rename(folder / "runs/arrived")
        agent.wait_until(lambda: any(scratch.glob("*/*")))
        return _waits_elsewhere(agent, folder / "runs")


def small_tensors(work: Path, options: argparse.Namespace) -> None:
    count = 3000
    print(f"\n{count:,} small .npy files arrive")
    folder = work / "small-tensors"
    _make_small_tensors(folder / "features", count)
    with running_agent.started(folder) as agent:
        before = agent.cpu_seconds()
        (folder / "features").rename(folder / "runs/features")
        agent.wait_until(lambda: agent.has_stored("runs/features/999.npy"))
        agent.wait_for_quiet()
        each_ms = 1000 * (agent.cpu_seconds() - before) / count
        assert len(agent.store.ls("runs/features/")) == count
    print(f"  {each_ms:.2f} ms of CPU each")


def waits(work: Path, options: argparse.Namespace) -> None:
    print("\nwaits of other runs, each including 3 s of quiet")
    folder = work / "behind-small"
    _make_small_tensors(folder / "data", 3000)
    print(f"  behind 3,000 small files: {_arrive_and_wait(folder, folder / 'data')}")
    folder = work / "behind-large"
    data.large_files(folder / "data", 1, 20_000)
    print(f"  behind a 20 GB copy:      {_arrive_and_wait(folder, folder / 'data')}")
    timing.remove(folder)


def _job_seconds(folder: Path, *, with_agent: bool) -> float:
    (folder / "runs/job").mkdir(parents=True)
    with ExitStack() as stack:
        # It starts in both cases, so that the disk has had the same rest.
        stack.enter_context(running_agent.started(folder))
        if not with_agent:
            stack.close()
        seconds = timing.seconds(f"{sys.executable} {_JOB} runs/job", folder)
    timing.remove(folder)
    return seconds


def job(work: Path, options: argparse.Namespace) -> None:
    pairs = _PAIRS_PER_ROUND * options.rounds
    print(f"\na job that saves without a pause, in {pairs} pairs that alternate their order")
    alone_seconds = []
    ratios = []
    for number in range(pairs):
        order = (False, True) if number % 2 else (True, False)
        seconds = {each: _job_seconds(work / "job", with_agent=each) for each in order}
        alone_seconds.append(seconds[False])
        ratios.append(seconds[True] / seconds[False])
    mean = statistics.geometric_mean(ratios)
    margin = 2 * statistics.stdev(ratios) / pairs**0.5
    print(f"  alone: {statistics.median(alone_seconds):.2f} s")
    print(f"  beside the agent: {mean:.3f} x, give or take {margin:.3f} (two standard errors)")


PARTS = [small_tensors, waits, job]

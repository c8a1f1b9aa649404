"""What the agent costs: when idle, beside jobs that write, and to those jobs."""

import argparse
import functools
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import data
import numpy as np
import running_agent
import safetensors.numpy
import timing

_LINE = json.dumps({"step": 1, "loss": 1.2345678, "lr": 1e-4, "note": "x" * 60}) + "\n"
_JOB = Path(__file__).resolve().with_name("saving_job.py")
_PAIRS_PER_ROUND = 8


def _append(path: Path, text: str) -> None:
    with open(path, "a") as file:
        file.write(text)


def _share_beside(
    agent: running_agent.Agent, write: Callable[[], None], *, per_second: int, seconds: int
) -> str:
    """The agent's share of a core while `write` is called at a steady rate."""

    def write_steadily() -> None:
        started = time.monotonic()
        for number in range(1, per_second * seconds + 1):
            write()
            time.sleep(max(0, started + number / per_second - time.monotonic()))

    agent.wait_for_quiet()
    share = agent.share_of_a_core(write_steadily)
    return f"{share:.1%} of a core over {seconds} s, {agent.peak_mb():.0f} MB"


def _make_runs(folder: Path, count: int, samples: int) -> list[Path]:
    """Each run has a configuration, a log, weights, and some files that no layout knows."""
    sample_names = [f"sample_{number}.png" for number in range(samples)]
    runs = [folder / f"runs/run_{number}" for number in range(count)]
    for number, run in enumerate(runs):
        run.mkdir(parents=True)
        np.save(run / "weights.npy", np.full(9, number))
        for name in ("config.json", "metrics.jsonl", *sample_names):
            (run / name).write_text(f'{{"run": {number}}}\n')
    return runs


def idle(work: Path, options: argparse.Namespace) -> None:
    print("\nidle agent, 100,000 files in 1,000 runs")
    folder = work / "idle"
    _make_runs(folder, 1000, samples=97)
    with running_agent.started(folder) as agent:
        print("  " + _share_beside(agent, lambda: None, per_second=1, seconds=120))


def growing_log(work: Path, options: argparse.Namespace) -> None:
    print("\na line a second added to metrics.jsonl")
    for megabytes in (5, 1000):
        folder = work / "growing-log"
        log = folder / "runs/gpt/metrics.jsonl"
        log.parent.mkdir(parents=True)
        for _ in range(megabytes):
            _append(log, _LINE * (10**6 // len(_LINE)))
        with running_agent.started(folder) as agent:
            write = functools.partial(_append, log, _LINE)
            cost = _share_beside(agent, write, per_second=1, seconds=30)
        print(f"  {megabytes:>5,} MB: {cost}")
        timing.remove(folder)


class _Dataset:
    """A predictor dataset with twin manifests. Each row has a tensor file, and each case one."""

    _ROWS_PER_CASE = 99

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows = 0

    def add_row(self) -> None:
        case, chunk = divmod(self._rows, self._ROWS_PER_CASE)
        row = {
            "case_id": case,
            "seed": 0,
            "chunk_id": chunk,
            "case_tensor_file": f"cases/{case}/case.safetensors",
            "tensor_file": f"cases/{case}/chunk_{chunk}.safetensors",
        }
        if chunk == 0:
            self._save(row["case_tensor_file"])
        self._save(row["tensor_file"])
        for name in ("manifest.jsonl", "train_eval_manifest.jsonl"):
            _append(self._folder / name, json.dumps(row) + "\n")
        self._rows += 1

    def _save(self, name: str) -> None:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(safetensors.numpy.save({"values": np.full(8, self._rows)}))


def growing_dataset(work: Path, options: argparse.Namespace) -> None:
    print("\na row a second added to a dataset of 100,000 files")
    folder = work / "growing-dataset"
    dataset = _Dataset(folder / "runs/teacher")
    for _ in range(99_000):
        dataset.add_row()
    with running_agent.started(folder) as agent:
        agent.wait_until(lambda: agent.has_stored("runs/teacher"))
        print("  " + _share_beside(agent, dataset.add_row, per_second=1, seconds=150))


def many_runs(work: Path, options: argparse.Namespace) -> None:
    print("\n10 small writes a second among 5,000 runs")
    folder = work / "many-runs"
    runs = _make_runs(folder, 5000, samples=0)
    choose = random.Random(0).choice

    def write() -> None:
        _append(choose(runs) / "metrics.jsonl", _LINE)

    # A run is stored once in ten minutes, so within one minute the defaults store nothing.
    cases = {"on the defaults": "", "each write stored at once": 'snapshot_every = "1s"'}
    for title, settings in cases.items():
        with running_agent.started(folder, settings) as agent:
            print(f"  {title}: {_share_beside(agent, write, per_second=10, seconds=45)}")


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
    log.write_text(_LINE + _LINE[:20])
    repair_seconds = agent.wait_until(lambda: log.read_text() == _LINE)
    return f"a checkpoint {storing_seconds:.1f} s, a repair {repair_seconds:.1f} s"


def _arrive_and_wait(folder: Path, arrival: Path) -> str:
    for name in ("trained", "crashed"):
        (folder / "runs" / name).mkdir(parents=True)
    os.sync()
    with running_agent.started(folder, 'stall_after = "2s"') as agent:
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
        seconds = agent.wait_until(lambda: agent.has_stored("runs/features/999.npy"))
        agent.wait_for_quiet()
        each_ms = 1000 * (agent.cpu_seconds() - before) / count
        assert len(agent.store.ls("runs/features/")) == count
    print(f"  {each_ms:.2f} ms of CPU each, and {seconds:.1f} s in all")


def waits(work: Path, options: argparse.Namespace) -> None:
    print("\nwaits of other runs, each including 2 s of quiet (stall_after)")
    folder = work / "behind-small"
    _make_small_tensors(folder / "data", 3000)
    print(f"  behind 3,000 small files: {_arrive_and_wait(folder, folder / 'data')}")
    folder = work / "behind-large"
    data.large_files(folder / "data", 1, 20_000)
    print(f"  behind a 20 GB copy:      {_arrive_and_wait(folder, folder / 'data')}")
    timing.remove(folder)


def _job_seconds(folder: Path, *, with_agent: bool) -> float:
    (folder / "runs/job").mkdir(parents=True)
    with running_agent.started(folder) if with_agent else nullcontext():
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


PARTS = [idle, growing_log, growing_dataset, many_runs, small_tensors, waits, job]

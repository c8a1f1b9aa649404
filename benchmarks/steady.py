"""What an agent costs beside jobs that keep writing, for one whole `snapshot_every`.

The cases take little CPU, so they run at the same time, each with an agent and a store of its own.
"""

import argparse
import functools
import json
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import running_agent
import safetensors.numpy
import timing

LINE = json.dumps({"step": 1, "loss": 1.2345678, "lr": 1e-4, "note": "x" * 60}) + "\n"
_SNAPSHOT_EVERY_SECONDS = 600
_FIRST_SECONDS = 60
_TICKS_PER_SECOND = 10


class _Job(NamedTuple):
    """What goes on beside an agent."""

    write: Callable[[], None]
    per_second: int


def _append(path: Path, text: str) -> None:
    with open(path, "a") as file:
        file.write(text)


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
            "case_tensor_file": f"cases/case_{case}.safetensors",
            "tensor_file": f"chunks/case_{case}_seed_0/chunk_{chunk}.safetensors",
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
        temp = path.with_name(f"{path.name}.tmp.1")
        temp.write_bytes(safetensors.numpy.save({"values": np.full(8, self._rows)}))
        temp.rename(path)


def _growing_dataset(runs: Path) -> _Job:
    dataset = _Dataset(runs / "teacher")
    for _ in range(99_000):
        dataset.add_row()
    return _Job(dataset.add_row, per_second=1)


def _growing_log(runs: Path, megabytes: int) -> _Job:
    log = runs / "gpt/metrics.jsonl"
    log.parent.mkdir(parents=True)
    for _ in range(megabytes):
        _append(log, LINE * (10**6 // len(LINE)))
    return _Job(functools.partial(_append, log, LINE), per_second=1)


def _make_runs(runs: Path, count: int, samples: int) -> list[Path]:
    """Each run has a configuration, a log, weights, and some files that no layout knows."""
    sample_names = [f"sample_{number}.png" for number in range(samples)]
    folders = [runs / f"run_{number}" for number in range(count)]
    for number, folder in enumerate(folders):
        folder.mkdir(parents=True)
        np.save(folder / "weights.npy", np.full(9, number))
        for name in ("config.json", "metrics.jsonl", *sample_names):
            (folder / name).write_text(f'{{"run": {number}}}\n')
    return folders


def _finished_runs(runs: Path) -> _Job:
    _make_runs(runs, 1000, samples=97)
    return _Job(lambda: None, per_second=1)


def _many_runs(runs: Path) -> _Job:
    folders = _make_runs(runs, 5000, samples=0)
    choose = random.Random(0).choice
    return _Job(lambda: _append(choose(folders) / "metrics.jsonl", LINE), per_second=10)


# The costly snapshots are first, so that their next ones end well before the measurement does.
_CASES: dict[str, Callable[[Path], _Job]] = {
    "a row a second, 100,000 files": _growing_dataset,
    "a line a second, 1 GB": functools.partial(_growing_log, megabytes=1000),
    "a line a second, 5 MB": functools.partial(_growing_log, megabytes=5),
    "idle, 100,000 files in 1,000 runs": _finished_runs,
    "10 writes a second, 5,000 runs": _many_runs,
}


def _write_steadily(jobs: list[_Job], seconds: int) -> None:
    started = time.monotonic()
    for tick in range(1, seconds * _TICKS_PER_SECOND + 1):
        for job in jobs:
            if tick * job.per_second % _TICKS_PER_SECOND == 0:
                job.write()
        time.sleep(max(0, started + tick / _TICKS_PER_SECOND - time.monotonic()))


def _count_entries(agent: running_agent.Agent) -> int:
    return sum(len(agent.store.log(head.ref)) for head in agent.store.ls())


def steady(work: Path, options: argparse.Namespace) -> None:
    print("\nthe agent's share of a core: first minute, ten minutes; entries added; peak memory")
    folders = [work / f"steady-{number}" for number in range(len(_CASES))]
    jobs = [build(folder / "runs") for build, folder in zip(_CASES.values(), folders, strict=True)]
    with ExitStack() as stack:
        agents = []
        for folder in folders:
            agents.append(stack.enter_context(running_agent.started(folder)))
            agents[-1].wait_for_quiet()
        entries_before = [_count_entries(agent) for agent in agents]
        at_start = [agent.cpu_seconds() for agent in agents]
        _write_steadily(jobs, _FIRST_SECONDS)
        after_first = [agent.cpu_seconds() for agent in agents]
        _write_steadily(jobs, _SNAPSHOT_EVERY_SECONDS - _FIRST_SECONDS)
        at_end = [agent.cpu_seconds() for agent in agents]
        for index, (title, agent) in enumerate(zip(_CASES, agents, strict=True)):
            first_share = (after_first[index] - at_start[index]) / _FIRST_SECONDS
            share = (at_end[index] - at_start[index]) / _SNAPSHOT_EVERY_SECONDS
            added = _count_entries(agent) - entries_before[index]
            print(f"  {title:<35}{first_share:7.2%}{share:7.2%}{added:7,}{agent.peak_mb():5.0f} MB")
    for folder in folders:
        timing.remove(folder)


PARTS = [steady]

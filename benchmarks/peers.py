"""Storing a directory, with runstow and with each peer that is installed."""

import os
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import timing

_GIT = "git init -q . && git config user.name bench && git config user.email bench@localhost"
_OXEN_PYTHON = os.environ.get("OXEN_PYTHON", "python")
_OXEN = f"{_OXEN_PYTHON} -c \"import oxen; r = oxen.Repo('.'); {{}}\""
# A peer that takes this many times as long as runstow in the first round runs no other.
_SLOW_RATIO = 4
_LARGE_BYTES = 1 << 20


class Tool(NamedTuple):
    """A program that stores ./data. Its set-up is not timed."""

    program: str
    set_up: str
    command: str
    runs_again: bool = False  # on the same data, unchanged


TOOLS = {
    "cp + sync": Tool("cp", "true", "cp -r --reflink=never data copy"),
    "runstow": Tool("runstow", "runstow init", "runstow put data --ref data", runs_again=True),
    "restic": Tool(
        "restic", "restic init -q -r repo", "restic backup -q -r repo data", runs_again=True
    ),
    "borg": Tool("borg", "borg init -e none repo", "borg create repo::{now:%s.%f} data"),
    "DVC": Tool(
        "dvc",
        "dvc init -q --no-scm && dvc config core.check_update false",
        "dvc add -q data",
        runs_again=True,
    ),
    "git-lfs": Tool(
        "git-lfs",
        f"{_GIT} && git lfs install --local && git lfs track 'data/**' && git config gc.auto 0",
        "git add data && git commit -qm data",
    ),
    "Oxen": Tool(
        "oxen",
        _OXEN.format("oxen.user.config_user('bench', 'bench@localhost'); r.init()"),
        _OXEN.format("r.add('data'); r.commit('data')"),
    ),
}
_ALWAYS = ("cp + sync", "runstow")


def store(title: str, data: Path, work: Path, rounds: int, only: list[str]) -> None:
    """Time each tool on `data`, in turns. `only` names the peers to run, if not all."""
    print(f"\nrounds of put, {title}")
    names = _installed(only)
    first = {name: [] for name in names}
    again = defaultdict(list)
    for number in range(rounds):
        taken = {}
        for name in timing.turns(names, number):
            folder = work / "peers" / f"{number}-{TOOLS[name].program}"
            taken[name], *repeated = _take_turn(TOOLS[name], data, folder)
            first[name].append(taken[name])
            if repeated:
                again[name] += repeated
        timing.print_round(number, taken)
        if number == 0 and rounds > 1:
            names = _without_slow_peers(taken)
    timing.compare(f"put, {title}", first)
    timing.compare(f"the same again, {title}", again)
    timing.remove(work / "peers")


def _installed(only: list[str]) -> list[str]:
    names = []
    for name, tool in TOOLS.items():
        if only and name not in (*_ALWAYS, *only):
            continue
        if _is_installed(tool.program):
            names.append(name)
        else:
            print(f"  {name} is not installed")
    return names


def _is_installed(program: str) -> bool:
    if program == "oxen":
        probe = [_OXEN_PYTHON, "-c", "import oxen"]
        return not subprocess.run(probe, env=timing.ENVIRONMENT, capture_output=True).returncode
    return bool(shutil.which(program, path=timing.ENVIRONMENT["PATH"]))


def _without_slow_peers(taken: dict[str, float]) -> list[str]:
    names = []
    for name, seconds in taken.items():
        if name in _ALWAYS or seconds < _SLOW_RATIO * taken["runstow"]:
            names.append(name)
        else:
            print(f"  {name} runs only once: it took over {_SLOW_RATIO} times as long as runstow")
    return names


def _take_turn(tool: Tool, data: Path, folder: Path) -> list[float]:
    """The seconds to store `data` in the new `folder`, and then those to store it again."""
    timing.shell(tool.set_up, folder)
    data.rename(folder / "data")
    try:
        timing.warm(folder / "data")
        times = [timing.seconds(tool.command, folder)]
        if tool.runs_again:
            times.append(timing.seconds(tool.command, folder))
    finally:
        (folder / "data").rename(data)
    # ext4 is slow to pass over inodes that were just freed, so small files stay until the end.
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size > _LARGE_BYTES:
            path.unlink()
    return times

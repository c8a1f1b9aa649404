"""Storing a directory, with runstow and with each peer that is installed."""

import os
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import timing

_GIT = "git init -q . && git config user.name bench && git config user.email bench@localhost"
_OXEN_PYTHON = os.environ.get("OXEN_PYTHON", "python")
_OXEN = f"{_OXEN_PYTHON} -c \"import oxen; r = oxen.Repo('.'); {{}}\""
# Name: the program that it needs, its untimed set-up, and its timed command on ./data.
PEERS = {
    "cp + sync": ("cp", "true", "cp -r --reflink=never data copy"),
    "runstow": ("runstow", "runstow init", "runstow put data --ref data"),
    "restic": ("restic", "restic init -q -r repo", "restic backup -q -r repo data"),
    "borg": ("borg", "borg init -e none repo", "borg create repo::{now:%s.%f} data"),
    "DVC": ("dvc", "dvc init -q --no-scm && dvc config core.check_update false", "dvc add -q data"),
    "git-lfs": (
        "git-lfs",
        f"{_GIT} && git lfs install --local && git lfs track 'data/**' && git config gc.auto 0",
        "git add data && git commit -qm data",
    ),
    "Oxen": (
        "oxen",
        _OXEN.format("oxen.user.config_user('bench', 'bench@localhost'); r.init()"),
        _OXEN.format("r.add('data'); r.commit('data')"),
    ),
}
_AGAIN = ("restic", "runstow", "DVC")


def _is_installed(program: str) -> bool:
    if program == "oxen":
        probe = [_OXEN_PYTHON, "-c", "import oxen"]
        return not subprocess.run(probe, env=timing.ENVIRONMENT, capture_output=True).returncode
    return bool(shutil.which(program, path=timing.ENVIRONMENT["PATH"]))


def store(title: str, data: Path, work: Path, rounds: int, only: list[str]) -> None:
    names = [name for name, peer in PEERS.items() if _is_installed(peer[0])]
    names = [name for name in names if not only or name in ("cp + sync", "runstow", *only)]
    first, again = defaultdict(list), {name: [] for name in _AGAIN if name in names}
    for number in range(rounds):
        for index, name in enumerate(names):
            _, set_up, command = PEERS[name]
            timing.shell(set_up, folder := work / f"peer-{number}-{index}")
            data.rename(folder / "data")
            try:
                timing.warm(folder / "data")
                first[name].append(timing.seconds(command, folder))
                if name in again:
                    again[name].append(timing.seconds(command, folder))
            finally:
                (folder / "data").rename(data)
            # ext4 is slow to reuse inodes that were just freed, so small files stay to the end.
            for path in folder.rglob("*"):
                if path.is_file() and path.stat().st_size > 1 << 20:
                    path.unlink()
    timing.compare(f"put, {title}", first)
    timing.compare(f"the same again, {title}", again)
    for folder in work.glob("peer-*"):
        folder.rename(work / f"spent-{os.urandom(4).hex()}")

"""Timing commands until their writes are on disk, and printing what was measured."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runstow.store.system import disk

ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "DVC_NO_ANALYTICS": "1",
    "RESTIC_PASSWORD": "benchmark",
    "BORG_UNKNOWN_UNENCRYPTED_REPO_ACCESS_IS_OK": "yes",
}
ENVIRONMENT.pop("RUNSTOW_REMOTE", None)
_REMOVING_THREADS = 8
# A program that runs its arguments, and writes their peak memory in kB to the file `peak`.
_NOTE_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
with open('peak', 'w') as file:
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=file)
"""


def shell(command: str, folder: Path) -> None:
    """Homes and caches are inside `folder`, so that each round starts from nothing."""
    own = {
        "HOME": f"{folder}/home",
        "RUNSTOW_STORE": f"{folder}/store",
        "DVC_SITE_CACHE_DIR": f"{folder}/home/dvc",
    }
    (folder / "home").mkdir(parents=True, exist_ok=True)
    done = subprocess.run(
        command, shell=True, cwd=folder, env=ENVIRONMENT | own, capture_output=True
    )
    if done.returncode:
        sys.exit(f"{command}: {done.stderr.decode(errors='replace')[-999:]}")


def seconds(command: str, folder: Path) -> float:
    os.sync()
    started = time.perf_counter()
    shell(command, folder)
    os.sync()
    return time.perf_counter() - started


def with_peak(command: str, folder: Path) -> tuple[float, float]:
    """Seconds, and peak memory in MB. Peaks are inherited, so a small parent is between."""
    taken = seconds(f'{sys.executable} -S -c "{_NOTE_PEAK}" {command}', folder)
    return taken, int((folder / "peak").read_text()) * 1024 / 1e6


def per_call(work: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(calls):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def warm(folder: Path) -> None:
    subprocess.run(f"find '{folder}' -type f -exec cat {{}} + >/dev/null", shell=True, check=True)


def remove(path: Path) -> None:
    """Delete a file or a folder, in threads: with `discard`, each unlink may wait for the disk."""
    if path.is_dir() and not path.is_symlink():
        with ThreadPoolExecutor(_REMOVING_THREADS) as pool:
            list(pool.map(disk.remove, map(str, path.iterdir())))
    disk.remove(str(path))


def turns(names: Iterable[str], round_number: int) -> list[str]:
    """The order of the tools in a round, so that each runs both before and after each other one.

    Every second round is the one before it backwards, and then the order rotates.
    """
    order = list(names)
    start = round_number // 2 % len(order)
    order = order[start:] + order[:start]
    if round_number % 2:
        order.reverse()
    return order


def print_round(round_number: int, taken: dict[str, float]) -> None:
    """One round's seconds, in the order of its turns."""
    times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in taken.items())
    print(f"  {round_number + 1}: {times}")


def compare(title: str, rounds: dict[str, list[float]]) -> None:
    """Medians, with their range, and as a ratio to the first."""
    print(f"\n{title}")
    base = statistics.median(next(iter(rounds.values())))
    for name, times in rounds.items():
        median = statistics.median(times)
        print(
            f"  {name:<24}{median:8.3f} s {median / base:6.2f} x"
            f"   ({min(times):.3f} to {max(times):.3f})"
        )

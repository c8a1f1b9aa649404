"""Ten times the usual size: time must grow no faster than the work, and memory not at all."""

import argparse
import functools
import io
import os
import statistics
import time
from pathlib import Path

import data
import forging
import timing
from blake3 import blake3

from runstow.store import Store

_REFS = 100_000
# Summaries are not cached of logs that are younger than this.
_SETTLING_SECONDS = 2


def _time_calls(store: Store) -> list[float]:
    """The seconds of each call in the table of `histories`."""
    return [
        timing.per_call(lambda: store.hash("long"), 999),
        timing.per_call(lambda: store.log("long", 10), 999),
        timing.per_call(lambda: store.put(io.BytesIO(os.urandom(8)), "long"), 25),
        timing.per_call(lambda: store.ls("old/0/0"), 99),
        timing.per_call(store.gc, 1),
    ]


def histories(work: Path, options: argparse.Namespace) -> None:
    """Print how long Python's calls take as one log and the number of refs grow."""
    print("\nlog entries and refs:   head  log(10)      put   ls PREFIX     gc")
    for entries, count in ((10, 1), (100_000, 1_000), (1_000_000, 10_000)):
        store = Store(work / "histories")
        forging.refs_alone(store, count, long_entries=entries)
        times = " ".join(f"{1000 * seconds:8.2f}" for seconds in _time_calls(store))
        print(f"  {entries:>9,} {count:>7,} {times}  ms")
        timing.remove(store.path)


def _time_listings(folder: Path, wanted: str, rounds: int) -> None:
    """`wanted` is a file that the store has. Before each later round, a ref is added."""
    store = Store(folder / "store")
    digest = blake3((folder / wanted).read_bytes()).hexdigest()
    time.sleep(_SETTLING_SECONDS)
    timing.warm(store.path)
    commands = {
        "status": "status",
        "which FILE": f"which {wanted}",
        "which HASH": f"which {digest}",
        "ls": "ls",
    }
    for title, words in commands.items():
        command = f"runstow {words} >output"
        first = timing.seconds(command, folder)
        later = []
        for _ in range(rounds):
            store.put(io.BytesIO(os.urandom(8)), f"new/{os.urandom(4).hex()}")
            later.append(timing.seconds(command, folder))
        spread = f"({min(later):.2f} to {max(later):.2f})"
        print(f"    {title:<12}{first:8.2f} s{statistics.median(later):8.2f} s   {spread}")


def listings(work: Path, options: argparse.Namespace) -> None:
    """Print how long the commands take that depend on all refs, as whole processes."""
    print(f"\n{_REFS:,} refs: the first call, and later ones")
    folder = work / "listings"
    print("  refs alone")
    store = Store(folder / "store")
    forging.refs_alone(store, _REFS)
    (folder / "wanted").write_text("wanted")
    store.put(folder / "wanted", "old/5/wanted")
    _time_listings(folder, "wanted", options.rounds)
    timing.remove(folder)

    runs = _REFS // forging.REFS_PER_RUN
    print(f"  in {runs:,} runs, with their files, snapshots and reports")
    forging.watched_runs(folder, runs)
    _time_listings(folder, "runs/run_5/weights.npy", options.rounds)
    timing.remove(folder)


def _write_large_file(folder: Path, megabytes: int) -> None:
    """Random bytes, which `put` treats like any others, and which are quick to make."""
    folder.mkdir(parents=True)
    with open(folder / "large.bin", "wb") as file:
        for number in range(megabytes):
            file.write(blake3(b"%d" % number).digest(1_000_000))


def sizes(work: Path, options: argparse.Namespace) -> None:
    """Print the time and the memory that many files and a large one take."""
    print("\nsize: seconds and peak MB for put, put again and verify")
    builders = {
        "20,000 files": functools.partial(data.small_files, count=20_000),
        "200,000 files": functools.partial(data.small_files, count=200_000),
        "a 2 GB file": functools.partial(_write_large_file, megabytes=2_000),
        "a 20 GB file": functools.partial(_write_large_file, megabytes=20_000),
    }
    put = "runstow put data --ref data"
    folder = work / "sizes"
    for title, build in builders.items():
        build(folder / "data")
        timing.warm(folder / "data")
        row = f"  {title:<14}"
        for command in (put, put, "runstow verify"):
            seconds, peak_mb = timing.with_peak(command, folder)
            row += f"{seconds:8.2f} s {peak_mb:4.0f} MB"
        print(row)
        timing.remove(folder)


PARTS = [histories, listings, sizes]

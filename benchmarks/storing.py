"""Storing, verifying, finalizing and resolving, each beside its peer."""

import argparse
import functools
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import data
import peers
import timing

from runstow.store import Store

# Work that takes only a second or two is noisier, and gets this many more rounds.
_EXTRA_ROUNDS = 2


def large(work: Path, options: argparse.Namespace) -> None:
    files = data.large_files(work / "large", count=3, megabytes=936)
    peers.store("2.8 GB in 3 files", files, work, options.rounds, options.peer)
    _against_b3sum(
        "verify, 2.8 GB",
        work,
        options,
        set_up=f"runstow put {files}",
        command="runstow verify",
        files="store/blobs/*/*",
    )
    timing.remove(work / "store")
    timing.remove(files)


def _against_b3sum(
    title: str, folder: Path, options: argparse.Namespace, *, set_up: str, command: str, files: str
) -> None:
    if not shutil.which("b3sum"):
        print(f"\n{title}: skipped, as b3sum is not installed")
        return
    commands = {"b3sum": f"b3sum {files}", "runstow": command}
    times = defaultdict(list)
    for number in range(options.rounds + _EXTRA_ROUNDS):
        timing.shell(set_up, folder)
        timing.shell(commands["b3sum"], folder)  # This warms the cache.
        for name in timing.turns(commands, number):
            times[name].append(timing.seconds(commands[name], folder))
    timing.compare(title, times)


def small(work: Path, options: argparse.Namespace) -> None:
    files = data.small_files(work / "small", count=20_000)
    peers.store("20,000 small files", files, work, options.rounds + _EXTRA_ROUNDS, options.peer)
    timing.remove(files)


def finalize(work: Path, options: argparse.Namespace) -> None:
    print("\nrounds of finalize")
    commands = {"np.savez + sync": options.merger, "runstow": "runstow finalize"}
    times = defaultdict(list)
    peaks = {}
    for number in range(options.rounds):
        taken = {}
        for name in timing.turns(commands, number):
            layers = data.census(work / "census")
            timing.warm(layers)
            taken[name], peaks[name] = timing.with_peak(f"{commands[name]} census", work)
            times[name].append(taken[name])
            timing.remove(layers)
        timing.print_round(number, taken)
    timing.compare("finalize, 4 float32 layers (3.8 GB)", times)
    print("  peak memory: " + ", ".join(f"{name} {peak:.0f} MB" for name, peak in peaks.items()))


def resolve(work: Path, options: argparse.Namespace) -> None:
    folder = work / "resolve"
    folder.mkdir()
    (folder / "model.pt").write_bytes(os.urandom(1 << 20))
    store = Store(folder / "store")
    digest = store.put(folder / "model.pt", "gpt/best")
    commands = {"import click": "python -c 'import click'", "runstow": "runstow resolve gpt/best"}
    times = defaultdict(list)
    for number in range(15 * options.rounds):
        for name in timing.turns(commands, number):
            run = functools.partial(timing.shell, commands[name], folder)
            times[name].append(timing.per_call(run, calls=1))
    timing.compare("resolve, whole process", times)
    for title, spec in (("hash", digest), ("ref", "gpt/best")):
        taken = timing.per_call(functools.partial(store.resolve, spec), calls=20_000)
        print(f"  Store.resolve by {title}: {taken * 1e6:.0f} µs")


def reflink(work: Path, options: argparse.Namespace) -> None:
    if os.geteuid() != 0 or not shutil.which("mkfs.xfs"):
        print("\nput on XFS: skipped, as it needs root and xfsprogs")
        return
    folder = work / "xfs"
    folder.mkdir()
    timing.shell("truncate -s 8G xfs.image && mkfs.xfs -q xfs.image", work)
    timing.shell("mount -o loop xfs.image xfs", work)
    try:
        data.large_files(folder / "data", count=3, megabytes=936)
        os.sync()
        free_bytes = shutil.disk_usage(folder).free
        _against_b3sum(
            "put on XFS, 2.8 GB",
            folder,
            options,
            set_up="rm -rf store && runstow init",
            command="runstow put data",
            files="data/*",
        )
        new_bytes = free_bytes - shutil.disk_usage(folder).free
        print(f"  new blocks: {new_bytes / 1e6:.1f} MB")
    finally:
        timing.shell("umount xfs && rm xfs.image", work)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peer", action="append", default=[], help="only these peers of put")
    parser.add_argument(
        "--merger",
        default=f"{sys.executable} {Path(__file__).resolve().parent}/savez.py",
        help="the peer of finalize",
    )


PARTS = [large, small, finalize, resolve, reflink]

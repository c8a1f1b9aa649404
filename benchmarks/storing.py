"""Storing, verifying, finalizing and resolving, each beside its peer."""

import argparse
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import data
import peers
import timing

from runstow.store import Store


def large(work: Path, options: argparse.Namespace) -> None:
    files = data.large_files(work / "large", 3, 936)
    peers.store("2.8 GB in 3 files", files, work, options.rounds, options.peer)
    _against_b3sum(
        "verify, 2.8 GB", work, options, f"runstow put {files}", "runstow verify", "store/blobs/*/*"
    )
    timing.remove(work / "store"), timing.remove(files)


def _against_b3sum(
    title: str, folder: Path, options: argparse.Namespace, set_up: str, command: str, files: str
) -> None:
    if not shutil.which("b3sum"):
        return print(f"\n{title}: skipped, as b3sum is not installed")
    times = defaultdict(list)
    for _ in range(options.rounds + 2):
        timing.shell(f"{set_up} && b3sum {files}", folder)
        times["b3sum"].append(timing.seconds(f"b3sum {files}", folder))
        times["runstow"].append(timing.seconds(command, folder))
    timing.compare(title, times)


def small(work: Path, options: argparse.Namespace) -> None:
    peers.store(
        "20,000 small files",
        data.small_files(work / "small", 20_000),
        work,
        options.rounds,
        options.peer,
    )


def finalize(work: Path, options: argparse.Namespace) -> None:
    commands = {"np.savez + sync": options.merger, "runstow": "runstow finalize"}
    times, peaks = defaultdict(list), {}
    for _ in range(options.rounds):
        for name, command in commands.items():
            layers = data.census(work / "census")
            taken, peaks[name] = timing.with_peak(f"{command} census", work)
            times[name].append(taken)
            timing.remove(layers)
    timing.compare("finalize, 4 float32 layers (3.8 GB)", times)
    print("  peak memory: " + ", ".join(f"{name} {peak:.0f} MB" for name, peak in peaks.items()))


def resolve(work: Path, options: argparse.Namespace) -> None:
    (folder := work / "resolve").mkdir()
    (folder / "model.pt").write_bytes(os.urandom(1 << 20))
    store, times = Store(folder / "store"), defaultdict(list)
    digest = store.put(folder / "model.pt", "gpt/best")
    commands = {"import click": "python -c 'import click'", "runstow": "runstow resolve gpt/best"}
    for _ in range(15 * options.rounds):
        for name, command in commands.items():
            times[name].append(timing.per_call(lambda c=command: timing.shell(c, folder), 1))
    timing.compare("resolve, whole process", times)
    for title, spec in (("hash", digest), ("ref", "gpt/best")):
        taken = timing.per_call(lambda spec=spec: store.resolve(spec), 20_000)
        print(f"  Store.resolve by {title}: {taken * 1e6:.0f} µs")


def reflink(work: Path, options: argparse.Namespace) -> None:
    if os.geteuid() or not shutil.which("mkfs.xfs"):
        return print("\nput on XFS: skipped, as it needs root and xfsprogs")
    timing.shell(
        "truncate -s 8G xfs.image && mkfs.xfs -q xfs.image && mkdir xfs"
        " && mount -o loop xfs.image xfs",
        work,
    )
    try:
        data.large_files((folder := work / "xfs") / "data", 3, 936)
        os.sync()
        free = shutil.disk_usage(folder).free
        set_up = "rm -rf store && runstow init"
        _against_b3sum("put on XFS, 2.8 GB", folder, options, set_up, "runstow put data", "data/*")
        print(f"  new blocks: {(free - shutil.disk_usage(folder).free) / 1e6:.1f} MB")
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

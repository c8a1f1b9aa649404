"""Runs the benchmarks of docs/performance.md, with durability on. Run it on a quiet machine."""

import argparse
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import agent
import data
import peers
import scale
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


def pack(work: Path, options: argparse.Namespace) -> None:
    sets = options.checkpoints or data.fine_tuning(work / "checkpoints")
    print("\npack --all: share of raw; then packing, and cat of the newest and the slowest")
    for kind in ("bf16", "frozen", "full"):
        files, folder = sorted((sets / kind).iterdir()), work / f"pack-{kind}"
        raw, packs = sum(path.stat().st_size for path in files), []
        for _ in range(options.rounds):
            timing.remove(folder)
            timing.shell(" && ".join(f"runstow put {path} --ref r" for path in files), folder)
            packs.append(timing.with_peak("runstow pack --all", folder))
        stored = sum(path.lstat().st_blocks * 512 for path in (folder / "store").rglob("*"))
        cats = [
            _median([timing.with_peak(f"runstow cat r@{{{n}}} >/dev/null", folder) for _ in packs])
            for n in range(len(files))
        ]
        runs = [(raw, _median(packs)), *((raw / len(files), cat) for cat in (cats[0], max(cats)))]
        print(
            f"  {kind:<7}{stored / raw:.3f}"
            + "".join(
                f"{size / taken / 1e6:7.0f} MB/s {peak:4.0f} MB" for size, (taken, peak) in runs
            )
        )
        store = Store(folder / "store")
        with open(os.devnull, "wb") as sink:
            calls = [
                timing.per_call(lambda n=n, s=store: s.cat(f"r@{{{n}}}", sink), 3)
                for n in range(len(files))
            ]
        print(
            f"{'Store.cat':>34}"
            + "".join(
                f"{raw / len(files) / t / 1e6:7.0f} MB/s{'':8}" for t in (calls[0], max(calls))
            )
        )
        timing.remove(folder)


def _median(runs: list[tuple[float, float]]) -> tuple[float, float]:
    return sorted(runs)[len(runs) // 2]


PARTS = {
    **{part.__name__: part for part in (large, small, finalize, resolve, reflink, pack)},
    "job": lambda work, options: agent.beside_a_job(work / "job", options.rounds + 2),
    "idle": lambda work, _: agent.idle(work / "idle", 180),
    "histories": lambda work, _: scale.histories(work),
    "sizes": lambda work, _: scale.sizes(work),
}
USUAL = ["large", "small", "finalize", "resolve", "reflink", "job", "idle"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(PARTS)}; by default {', '.join(USUAL)}"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", help="where to work: a real disk with 20 GB free, 50 for `sizes`")
    parser.add_argument("--peer", action="append", default=[], help="only these peers")
    parser.add_argument(
        "--merger",
        default=f"python {Path(__file__).resolve().parent}/savez.py",
        help="the peer of finalize",
    )
    parser.add_argument(
        "--checkpoints",
        type=lambda text: Path(text).resolve(),
        help="bf16/, frozen/ and full/, if they are made already",
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {min(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    work = Path(tempfile.mkdtemp(prefix="runstow-bench-", dir=options.dir or "/var/tmp")).resolve()
    try:
        for name in options.parts or USUAL:
            PARTS[name](work, options)
    finally:
        timing.remove(work)


if __name__ == "__main__":
    main()

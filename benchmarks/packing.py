"""How small `pack` makes a history of checkpoints, and how fast it packs and reads."""

import argparse
import os
from pathlib import Path

import checkpoints
import timing

from runstow.store import Store


def pack(work: Path, options: argparse.Namespace) -> None:
    sets = options.checkpoints or checkpoints.fine_tuning(work / "checkpoints")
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


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoints",
        type=lambda text: Path(text).resolve(),
        help="bf16/, frozen/ and full/, if they are made already",
    )


PARTS = [pack]

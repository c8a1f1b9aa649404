"""How small `pack` makes a history of checkpoints, and how fast it packs and reads.

z4ai and ZipNN are measured too, if $PACK_PEERS_PYTHON names a Python that has them.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

import checkpoints
import timing

_PEERS_PYTHON = os.environ.get("PACK_PEERS_PYTHON")
# Only these are quick enough to pack in every round.
_SMALL_SETS = ("bf16", "scratch")
# z4ai's delta mode for models reads only safetensors files.
_SETS_OF_PEERS = {"z4ai": ("bf16", "long", "scratch"), "ZipNN": checkpoints.SETS}


class _Measured(NamedTuple):
    """One tool on one history. A peer's figures for the newest and the slowest are not taken."""

    stored_bytes: int
    pack_seconds: float
    oldest_seconds: float
    newest_seconds: float | None = None
    slowest_seconds: float | None = None
    peak_mb: float | None = None


def pack(work: Path, options: argparse.Namespace) -> None:
    can_train = all(map(importlib.util.find_spec, ("torch", "transformers")))
    if not options.checkpoints and not can_train:
        print("\npack: skipped, as it needs --checkpoints, or torch and transformers")
        return
    sets = options.checkpoints or checkpoints.build(work / "checkpoints")
    print("\n`pack --all` of one ref's history, and `runstow cat` of its entries; speeds in MB/s")
    _print_row("set", "tool", ["of raw", "pack", "oldest", "newest", "slowest", "peak MB"])
    for name in options.sets:
        files = sorted((sets / name).iterdir())
        packing_rounds = options.rounds if name in _SMALL_SETS else 1
        ours = _runstow(files, work / f"pack-{name}", packing_rounds, options.rounds)
        _report(name, "runstow", files, ours)
        for peer, its_sets in _SETS_OF_PEERS.items():
            if _PEERS_PYTHON and name in its_sets:
                _report(name, peer, files, _peer(peer, sets / name))
    if not _PEERS_PYTHON:
        print("  z4ai and ZipNN were left out: PACK_PEERS_PYTHON names no Python that has them")
    timing.remove(work / "checkpoints")


def _runstow(files: list[Path], folder: Path, packing_rounds: int, cat_rounds: int) -> _Measured:
    packs = []
    peaks = []
    for _ in range(packing_rounds):
        timing.remove(folder)
        for path in files:
            timing.shell(f"runstow put '{path}' --ref r", folder)
        timing.warm(folder / "store")
        seconds, peak_mb = timing.with_peak("runstow pack --all", folder)
        packs.append(seconds)
        peaks.append(peak_mb)
    stored_bytes = sum(path.lstat().st_blocks * 512 for path in (folder / "store").rglob("*"))

    # `cat` fails unless the bytes have their hash, so this also checks every entry.
    commands = [f"runstow cat r@{{{age}}} >/dev/null" for age in range(len(files))]
    first_tries = {command: timing.with_peak(command, folder) for command in commands}
    peaks += [peak_mb for _, peak_mb in first_tries.values()]
    slowest = max(commands, key=lambda command: first_tries[command])
    cats = {
        command: statistics.median(timing.seconds(command, folder) for _ in range(cat_rounds))
        for command in {commands[-1], commands[0], slowest}
    }
    timing.remove(folder)
    return _Measured(
        stored_bytes,
        pack_seconds=statistics.median(packs),
        oldest_seconds=cats[commands[-1]],
        newest_seconds=cats[commands[0]],
        slowest_seconds=max(cats.values()),
        peak_mb=max(peaks),
    )


def _peer(name: str, folder: Path) -> _Measured:
    script = Path(__file__).with_name("delta_peers.py")
    said = subprocess.check_output([_PEERS_PYTHON, script, name, folder], text=True)
    totals = json.loads(said.splitlines()[-1])
    return _Measured(
        totals["stored_bytes"],
        pack_seconds=totals["compress_seconds"],
        oldest_seconds=totals["decompress_seconds"],
    )


def _report(set_name: str, tool: str, files: list[Path], measured: _Measured) -> None:
    raw_bytes = sum(path.stat().st_size for path in files)
    file_mb = raw_bytes / len(files) / 1e6
    cells = [
        f"{measured.stored_bytes / raw_bytes:.4f}",
        f"{raw_bytes / 1e6 / measured.pack_seconds:.0f}",
    ]
    for seconds in (measured.oldest_seconds, measured.newest_seconds, measured.slowest_seconds):
        if seconds:
            cells.append(f"{file_mb / seconds:.0f}")
    if measured.peak_mb:
        cells.append(f"{measured.peak_mb:.0f}")
    _print_row(set_name, tool, cells)


def _print_row(set_name: str, tool: str, cells: list[str]) -> None:
    print(f"  {set_name:<9}{tool:<9}" + "".join(f"{cell:>9}" for cell in cells))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoints",
        type=lambda text: Path(text).resolve(),
        help="what `checkpoints.py DIR` has built; else `pack` builds it, in about 12 minutes",
    )
    parser.add_argument(
        "--sets",
        type=lambda text: text.split(","),
        default=checkpoints.SETS,
        help=f"the checkpoints that `pack` takes; by default {','.join(checkpoints.SETS)}",
    )


PARTS = [pack]

"""Ten times the usual size: time must grow no faster than the work, and memory not at all."""

import argparse
import io
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import data
import timing

from runstow.store import Store
from runstow.store.core import checksums
from runstow.store.history import refs


def _forge(store: Store, logs: dict[str, int]) -> None:
    """Logs as `put` writes them, but without a million fsyncs."""
    store.put(io.BytesIO(b"x"), "first")
    model = json.loads((store.path / "refs/first.jsonl").read_bytes())
    del model["sum"]
    start = datetime.now(UTC) - timedelta(days=30)
    for name, length in logs.items():
        (path := store.path / f"refs/{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            for n in range(1, length + 1):
                own = {
                    "id": f"{n:016x}",
                    "ref": name,
                    "n": n,
                    "time": refs.stamp(start + timedelta(seconds=n)),
                }
                file.write(checksums.encode(model | own))


def histories(work: Path, options: argparse.Namespace) -> None:
    print("\nlog entries and refs:   head  log(10)      put   ls PREFIX       ls       gc")
    for entries, count in ((10, 1), (100_000, 10_000), (1_000_000, 100_000)):
        store = Store(work / f"logs-{entries}")
        _forge(store, {"long": entries} | {f"runs/{n // 100}/{n}": 1 for n in range(count)})
        fresh = iter(range(999))
        calls = [
            (lambda s=store: s.hash("long"), 999),
            (lambda s=store: s.log("long", 10), 999),
            (lambda s=store, f=fresh: s.put(io.BytesIO(b"%d" % next(f)), "long"), 25),
            (lambda s=store: s.ls("runs/0/0"), 99),
            (store.ls, 1),
            (store.gc, 1),
        ]
        times = " ".join(f"{1000 * timing.per_call(*call):8.2f}" for call in calls)
        print(f"  {entries:>9,} {count:>7,} {times}  ms")


def sizes(work: Path, options: argparse.Namespace) -> None:
    print("\nsize: seconds and peak MB for put, put again and verify")
    builders = {
        "20,000 files": lambda path: data.small_files(path, 20_000),
        "200,000 files": lambda path: data.small_files(path, 200_000),
        "a 2 GB file": lambda path: data.large_files(path, 1, 2_000),
        "a 20 GB file": lambda path: data.large_files(path, 1, 20_000),
    }
    for number, (title, build) in enumerate(builders.items()):
        build((folder := work / f"size-{number}") / "data")
        commands = ("runstow put data --ref data", "runstow put data --ref data", "runstow verify")
        measured = (timing.with_peak(command, folder) for command in commands)
        print(
            f"  {title:<14}" + "".join(f"{taken:8.2f} s {peak:4.0f} MB" for taken, peak in measured)
        )
        if "GB" in title:
            timing.remove(folder)


PARTS = [histories, sizes]

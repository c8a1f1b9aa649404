"""Large stores, with logs as runstow writes them, but without an fsync for each."""

import io
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import timing
from blake3 import blake3

from runstow.store import Store
from runstow.store.core import checksums
from runstow.store.core.checksums import Record
from runstow.store.history import refs

REFS_PER_RUN = 100
# A run's other refs are those of its settings, its log, its weights and its snapshot.
_SAMPLES_PER_RUN = REFS_PER_RUN - 4


def _first_record(store: Store, ref: str) -> Record:
    with open(store.path / f"refs/{ref}.jsonl", "rb") as file:
        record = json.loads(file.readline())
    del record["sum"]
    return record


def _write_log(store: Store, model: Record, entries: int = 1) -> None:
    path = store.path / f"refs/{model['ref']}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    start = datetime.now(UTC) - timedelta(days=30)
    with open(path, "wb") as file:
        for number in range(1, entries + 1):
            time = refs.stamp(start + timedelta(seconds=number))
            identity = blake3(f"{model['ref']} {number}".encode()).hexdigest(8)
            file.write(checksums.encode(model | {"id": identity, "n": number, "time": time}))


def refs_alone(store: Store, count: int, *, long_entries: int = 0) -> None:
    """`count` refs in folders of 100, and the ref `long`. All have the same content."""
    store.put(io.BytesIO(b"x"), "first")
    model = _first_record(store, "first")
    for number in range(count):
        _write_log(store, model | {"ref": f"old/{number // REFS_PER_RUN}/{number}"})
    if long_entries:
        _write_log(store, model | {"ref": "long"}, long_entries)


def watched_runs(folder: Path, count: int) -> None:
    """Runs in `folder/runs`, each with a snapshot, reports, and 100 refs in `folder/store`.

    `recover` stores them all. Only the refs of the samples are forged, as if they were tensors.
    """
    for number in range(count):
        run = folder / f"runs/run_{number}"
        run.mkdir(parents=True)
        np.save(run / "weights.npy", np.full(9, number))
        samples = [f"sample_{index}.png" for index in range(_SAMPLES_PER_RUN)]
        for name in ("config.json", "metrics.jsonl", *samples):
            (run / name).write_text(f'{{"run": {number}, "file": "{name}"}}\n')
    timing.shell("find runs -exec touch -d '1 day ago' {} + && runstow recover runs", folder)
    store = Store(folder / "store")
    for number in range(count):
        model = _first_record(store, f"runs/run_{number}/weights.npy")
        for sample in (folder / f"runs/run_{number}").glob("sample_*"):
            data = sample.read_bytes()
            name = f"{sample.stem}.npy"
            content = {"name": name, "hash": blake3(data).hexdigest(), "size": len(data)}
            _write_log(store, model | content | {"ref": f"runs/run_{number}/{name}"})

"""How fast `runstow recover` checks each kind of JSON lines, and in how much memory."""

import argparse
import itertools
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timing
from safetensors.numpy import save

MB = 10**6
_LINES_PER_WRITE = 10_000
_CHUNKS_PER_CASE = 7
# The rows of a dataset name these cases' files over and over. A file of its own for each row would
# make this a benchmark of opening files.
_CASES_WITH_FILES = 20
_TEXT = "a red kite drifts over the harbour at dusk while the camera slowly pans to the left"


def _template(record: dict[str, object]) -> str:
    """A line as `json.dumps` writes it, in which a string such as "<step>" stands for a number."""
    line = json.dumps(record, sort_keys=True)
    return line.replace('"<', "%(").replace('>"', ")s") + "\n"


def _write_lines(path: Path, size_bytes: int, line_of: Callable[[int], str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count()
    with open(path, "w") as file:
        while file.tell() < size_bytes:
            file.write("".join(map(line_of, itertools.islice(numbers, _LINES_PER_WRITE))))


def _write_tensors(folder: Path, names: set[str]) -> None:
    data = save({"hidden": np.ones(16, np.float16)})
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _metrics_log(folder: Path, size_bytes: int) -> None:
    record = {"step": "<step>", "loss": 1.2345678, "lr": 1e-4, "grad_norm": 0.8731, "epoch": 0.25}
    template = _template(record | {"split": "train", "tokens_per_second": 41873.2})
    _write_lines(folder / "metrics.jsonl", size_bytes, lambda step: template % {"step": step})


def _census_journal(folder: Path, size_bytes: int) -> None:
    """A live layer's journal is ahead of its chunks. It is read, but nothing is merged yet."""
    scratch = folder / "l0_census_raw.tmp"
    template = _template({"row": "<row>", "prompt": _TEXT, "category": "scene", "tokens": 19})
    _write_lines(scratch / "_metadata.jsonl", size_bytes, lambda row: template % {"row": row})
    for batch in range(2):
        np.save(scratch / f"hidden_batch{batch}.npy", np.ones((8, 16), np.float16))


def _numbers_of(row: int, cases_with_files: int) -> dict[str, int]:
    case, chunk = divmod(row, _CHUNKS_PER_CASE)
    return {"case": case, "chunk": chunk, "files": case % cases_with_files}


def _write_named_files(folder: Path, patterns: list[str]) -> None:
    rows = range(_CASES_WITH_FILES * _CHUNKS_PER_CASE)
    numbers = [_numbers_of(row, _CASES_WITH_FILES) for row in rows]
    _write_tensors(folder, {pattern % each for pattern in patterns for each in numbers})


def _twins(folder: Path, size_bytes: int) -> None:
    """The two manifests have `size_bytes` together."""
    files = {
        "case_tensor_file": "cases/case_%(files)02d.safetensors",
        "tensor_file": "chunks/case_%(files)02d_seed_1/chunk_%(chunk)02d.safetensors",
    }
    keys = {"case_id": "<case>", "seed": 1, "chunk_id": "<chunk>"}
    template = _template({"schema_version": 3, **keys, **files, "prompt": _TEXT})
    manifest = folder / "manifest.jsonl"
    _write_lines(
        manifest, size_bytes // 2, lambda row: template % _numbers_of(row, _CASES_WITH_FILES)
    )
    shutil.copy(manifest, folder / "train_eval_manifest.jsonl")
    _write_named_files(folder, list(files.values()))


def _write_shard(folder: Path, size_bytes: int, cases_with_files: int) -> list[str]:
    """Returns the patterns of the files that its rows name."""
    chunk = "case_%(files)06d/chunk_%(chunk)02d.safetensors"
    files = {
        "case_tensor_file": "cases/case_%(files)06d.safetensors",
        "step_tensor_file": f"steps/{chunk}",
    }
    blocks = {str(block): f"clean_prefeature/block_{block:02d}/{chunk}" for block in range(3)}
    keys = {"case_id": "<case>", "chunk_id": "<chunk>"}
    more = {"clean_prefeature_files": blocks, "candidate_block_ids": [0, 1, 2], "prompt": _TEXT}
    template = _template({"schema_version": 4, **keys, **files, **more})
    shard = folder / "manifests/worker_00.jsonl"
    _write_lines(shard, size_bytes, lambda row: template % _numbers_of(row, cases_with_files))
    return [*files.values(), *blocks.values()]


def _shard(folder: Path, size_bytes: int) -> None:
    _write_named_files(folder, _write_shard(folder, size_bytes, _CASES_WITH_FILES))


def _shard_without_files(folder: Path, size_bytes: int) -> None:
    """As when a mount is absent: each row names files of its own, and all are missing."""
    _write_shard(folder, size_bytes, cases_with_files=10**9)


# How each kind is written, and the status with which `recover` ends.
_KINDS = {
    "metrics.jsonl": (_metrics_log, 0),
    "census journal": (_census_journal, 3),
    "twin manifests": (_twins, 0),
    "a worker's shard": (_shard, 0),
    "shard, files missing": (_shard_without_files, 3),
}


def _recover(folder: Path, flags: str, status: int) -> tuple[float, float]:
    """Seconds and peak memory in MB, with a new store, so that no verdict is remembered."""
    timing.remove(folder / "store")
    command = f"sh -c 'runstow recover run {flags}; test $? = {status}'"
    return timing.with_peak(command, folder)


def manifests(work: Path, options: argparse.Namespace) -> None:
    folder = work / "manifests"
    print("\n`runstow recover` on good JSON lines, whole process, warm cache, one run each")
    print(f"  {'':<22}{'100 MB, checked':>24}{'and stored':>12}{'1 GB, checked':>33}")
    for kind, (write, status) in _KINDS.items():
        write(folder / "run", 100 * MB)
        checked, _ = _recover(folder, "--dry-run", status)
        stored, _ = _recover(folder, "", status)
        timing.remove(folder)
        write(folder / "run", 1000 * MB)
        large, peak = _recover(folder, "--dry-run", status)
        timing.remove(folder)
        print(
            f"  {kind:<22}{checked:12.2f} s {100 / checked:4.0f} MB/s{stored:10.2f} s"
            f"{large:12.2f} s {1000 / large:4.0f} MB/s {peak:5.0f} MB"
        )


PARTS = [manifests]

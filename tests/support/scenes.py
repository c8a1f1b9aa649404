"""Run directories as jobs leave them."""

import csv
import hashlib
import io
import json
import os

import numpy as np
import pytest
from helpers import age, write
from safetensors.numpy import save as safetensors_bytes

NO_SUCH_PID = 4_999_999
NPZ = "l3_census_raw.npz"
TWINS = ("manifest.jsonl", "train_eval_manifest.jsonl")
SHARD = "manifests/worker_00.jsonl"


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def lines(rows):
    return b"".join(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)


def chop(path, size):
    os.truncate(path, os.path.getsize(path) - size)


def activations(rows, seed=0):
    generators = [np.random.default_rng([seed, field]) for field in range(2)]
    return {
        "mlp": generators[0].normal(size=(rows, 6)).astype("f4"),
        "heads": generators[1].normal(size=(rows, 2, 3)).astype("f2"),
        "position": np.arange(rows) + seed,
    }


def prompts(rows):
    return [{"row": row, "text": f"naïve {row}"} for row in range(rows)]


def layer(
    run, chunks=3, journal=None, name="l3_census_raw.tmp", fields=None, pattern="{}_chunk{:06d}.npy"
):
    """Scratch with five rows in each chunk."""
    for field, values in (fields or activations(5 * chunks)).items():
        for number in range(chunks):
            write(
                run / name / pattern.format(field, number), npy(values[5 * number : 5 * number + 5])
            )
    write(
        run / name / "_metadata.jsonl", lines(prompts(5 * chunks if journal is None else journal))
    )
    return run / name


def extractors_npz(rows, seed=0):
    fields = {
        name: v.astype("f2") if v.dtype == "f4" else v
        for name, v in activations(rows, seed).items()
    }
    np.savez(
        out := io.BytesIO(),
        _metadata=np.frombuffer(json.dumps(prompts(rows)).encode(), "u1"),
        **fields,
    )
    return out.getvalue()


def assert_layer(path, rows, fields=None, wide=()):
    fields = fields or activations(rows)
    with np.load(path) as found:
        assert sorted(found.files) == sorted([*fields, "_metadata"])
        assert json.loads(found["_metadata"].tobytes()) == prompts(rows)
        for name, values in fields.items():
            wanted = (
                values[:rows].astype("f2")
                if values.dtype == "f4" and name not in wide
                else values[:rows]
            )
            assert found[name].dtype == wanted.dtype
            np.testing.assert_array_equal(found[name], wanted)


def weights(seed, size=64):
    return safetensors_bytes({"w": np.random.default_rng(seed).normal(size=size).astype("f4")})


def twin_rows(run, count=3):
    case, rows = "cases/case_04.safetensors", []
    write(run / case, weights(100))
    for chunk in range(count):
        write(
            run / (file := f"chunks/case_04_seed_1/chunk_{chunk:02d}.safetensors"), weights(chunk)
        )
        rows.append(
            {
                "case_id": 4,
                "seed": 1,
                "chunk_id": chunk,
                "tensor_file": file,
                "case_tensor_file": case,
                "note": {"é": "雪"},
            }
        )
    for name in TWINS:
        write(run / name, lines(rows))
    return rows


def shard_rows(run, worker=0, case=0, count=3, **more):
    shared, rows = f"cases/case_{case:06d}.safetensors", []
    write(run / shared, weights(100 + case))
    for chunk in range(10 * worker, 10 * worker + count):
        step, clean = (
            f"{top}/case_{case:06d}/chunk_{chunk:02d}.safetensors"
            for top in ("steps", "clean_prefeature/block_01")
        )
        write(run / step, weights(chunk))
        write(run / clean, weights(50 + chunk))
        files = {
            "case_tensor_file": shared,
            "step_tensor_file": step,
            "clean_prefeature_files": {"1": clean},
        }
        rows.append({"case_id": case, "chunk_id": chunk, **files, **more})
    write(run / f"manifests/worker_{worker:02d}.jsonl", lines(rows))
    return rows


def torch_bytes(state):
    pytest.importorskip("torch", reason="needs the torch extra").save(state, out := io.BytesIO())
    return out.getvalue()


def checkpoint(run, step, stamp="a", point=True, listed=True):
    """One save of a training run; `point` and `listed` say how far it got."""
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    log = b"step\r\n" + b"".join(b"%d\r\n" % n for n in range(step))
    write(run / "metrics.csv", log)
    commits = {
        "metrics.csv": {
            "rows": step,
            "size_bytes": len(log),
            "sha256": hashlib.sha256(log).hexdigest(),
        }
    }
    commits["probe.csv"] = {"rows": 0, "size_bytes": 0, "sha256": None}
    known = {
        "current_step": step,
        "next_step": step + 1,
        "tokens_processed": 8 * step,
        "created_at": stamp,
        "checkpoint_schema_version": 3,
    }
    state = {
        "model_state_dict": {"w": torch.full((900,), float(step))},
        "numpy_random_state": np.arange(3),
    }
    data = torch_bytes(state | known | {"artifact_commits": commits, "compatibility": {"seed": 1}})
    path = write(run / f"checkpoints/checkpoint_step_{step:06d}.pt", data)
    record = known | {
        "checkpoint": path.name,
        "sha256": hashlib.sha256(data).hexdigest(),
        "size_bytes": len(data),
    }
    record |= {"verified": True, "compatibility_hash": hashlib.sha256(b'{"seed":1}').hexdigest()}
    if point:
        write(run / "checkpoints/latest.json", json.dumps(record))
    if point and listed:
        with open(run / "checkpoints/checkpoint_inventory.csv", "a", newline="") as file:
            table = csv.DictWriter(file, record)
            table.writerows([record] if file.tell() else [{key: key for key in record}, record])
    return record


def trainer_checkpoint(run, step, whole=True):
    write(run / f"checkpoint-{step}/model.safetensors", weights(step))
    write(run / f"checkpoint-{step}/config.json", "{}")
    if whole:
        write(run / f"checkpoint-{step}/trainer_state.json", json.dumps({"global_step": step}))
    return run / f"checkpoint-{step}"


def token_dataset(run, epochs=2):
    write(run / "tokens.npy", npy(np.arange(1, 30_001, dtype="u2")))
    for epoch in range(epochs):
        starts = np.arange(0, 30_000, 10)[:: (-1) ** epoch]
        for name, values in {
            "inst_start": starts,
            "inst_len": starts * 0 + 4,
            "resp_start": starts + 4,
            "resp_len": starts * 0 + 6,
        }.items():
            write(run / f"epoch_{epoch}/{name}.npy", npy(values))
    write(run / "metadata.json", json.dumps({"total_length": 30_000, "max_seq_len": 16}))
    age(run)


def _short_layer(run):
    chop(layer(run, chunks=2, journal=12) / "mlp_chunk000001.npy", 9)


def _torn_npz(run):
    layer(run, chunks=2, fields={"mlp": activations(10)["mlp"]})
    write(run / NPZ, b"PK\x03\x04 torn")
    write(run / f"{NPZ}.partial", b"PK")


def _torn_tails(run):
    rows = twin_rows(run, 2)
    write(run / TWINS[0], lines(rows)[:-1])
    write(run / TWINS[1], lines(rows)[:-20])


def _glued_tail(run):
    write(run / "metrics.jsonl", b'{"a":0}\n{"a":1}{"a":2}{"a')


def _glued_lines(run):
    write(run / "events.jsonl", b'{"a":0}{"a":1}\n\0\0{"a":2}\n')


def _empty_tensor(run):
    write(run / twin_rows(run, 2)[1]["tensor_file"], b"")


def _temp_files(run):
    shard_rows(run, count=1)
    write(run / f"steps/case_000000/.chunk_01.safetensors.tmp.{NO_SUCH_PID}", b"half")


def _pointer_behind(run):
    checkpoint(run, 2)
    checkpoint(run, 4, point=False)


def _damaged_checkpoint(run):
    checkpoint(run, 2)
    chop(run / "checkpoints" / checkpoint(run, 4)["checkpoint"], 40)


def _unfinished_ending(run):
    checkpoint(run, 2)
    for name in ("probe.csv", "final_checkpoint_metrics.json", "run_complete.json"):
        write(run / name, name)


def _half_trainer_checkpoint(run):
    trainer_checkpoint(run, 5)
    (trainer_checkpoint(run, 10, whole=False) / "link").symlink_to("config.json")


def _short_tokens(run):
    token_dataset(run, 1)
    chop(run / "tokens.npy", 100)


def _stale_epoch(run):
    token_dataset(run)
    age(run / "epoch_1", 500_000)


# One for each kind of repair.
WRECKS = {
    build.__name__.lstrip("_"): build
    for build in (
        *(
            _short_layer,
            _torn_npz,
            _torn_tails,
            _glued_tail,
            _glued_lines,
            _empty_tensor,
            _temp_files,
        ),
        *(
            _pointer_behind,
            _damaged_checkpoint,
            _unfinished_ending,
            _half_trainer_checkpoint,
            _short_tokens,
            _stale_epoch,
        ),
    )
}

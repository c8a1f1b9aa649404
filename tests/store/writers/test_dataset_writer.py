import json

import jobs
import numpy as np
import pytest
import scenes
from blake3 import blake3
from helpers import contents, left, recover, rot, write
from safetensors.numpy import load_file
from scenes import SHARD, TWINS

from runstow.store import ConflictError
from runstow.store.writers import (
    DatasetWriter,
    merge_shards,
)

pytestmark = pytest.mark.filterwarnings("ignore:no checkpoint was saved yet")


def test_dataset_tensors_equal_torchs_own_conversion(run, torch):
    from safetensors.torch import load_file as load_tensors

    base = torch.cat([torch.randn(999) * 1e3, torch.tensor([float("inf"), 1e-40, 3.4e38])]).reshape(
        6, -1
    )
    tensors = {
        "a": base,
        "tied": base,
        "turned": base.t(),
        "ids": torch.arange(3),
        "timestep": torch.tensor(0.1),
        "np": base.numpy()[::2],
    }
    with DatasetWriter(run) as writer:
        writer.save_case(0, {})
        path = writer.save_chunk(0, 1, tensors, seed=2, metadata={"title": "a\u2028b"})
    for name, found in load_tensors(path).items():
        given = torch.as_tensor(tensors[name])
        assert torch.equal(found, given if name in ("ids", "timestep") else given.bfloat16())
    (row,) = map(json.loads, (run / TWINS[1]).read_text().splitlines())
    assert row["blake3"][row["tensor_file"]] == blake3(path.read_bytes()).hexdigest()


def test_a_recomputed_row_must_be_the_same(run):
    jobs.dataset(run)
    before = contents(run)
    write(path := run / "chunks/case_01_seed_5/chunk_01.safetensors", b"")
    with DatasetWriter(run) as writer, pytest.raises(ConflictError, match=r"chunk_01\.safetensors"):
        writer.save_chunk(1, 1, {"x": np.ones(4)}, seed=5)
    assert path.read_bytes() == b""
    jobs.dataset(run)
    assert contents(run) == before


def test_validation_refuses_before_anything_is_written(run):
    def validate(kind, tensors):
        assert kind == "case" and np.isfinite(tensors["x"]).all()

    with DatasetWriter(run, validate=validate) as writer, pytest.raises(AssertionError):
        writer.save_case(0, {"x": np.array([np.nan])})
    assert contents(run) == {}


def test_shards_merge_unless_they_conflict(run):
    rows = [*scenes.shard_rows(run, worker=1), *scenes.shard_rows(run, worker=0)]
    write(run / "manifests/worker_02.jsonl", scenes.lines(rows[:1]))
    assert merge_shards(run) == 6 and not left(recover(run, writer_gone=True))
    write(run / SHARD, scenes.lines([rows[0] | {"x": 1}]))
    with pytest.raises(ConflictError, match=r"worker_00\.jsonl:1 and worker_01\.jsonl:1"):
        merge_shards(run)
    assert (run / TWINS[0]).read_bytes() == scenes.lines(rows[3:] + rows[:3])


def test_a_key_is_done_for_every_worker_until_it_is_forgotten(run):
    jobs.dataset(run, worker=0)
    before = contents(run)
    path = run / "steps/case_000001/chunk_01.safetensors"
    rot(path, path.stat().st_size - 1)
    with DatasetWriter(run, worker=1) as other:
        assert other.is_done(1, 1) and not other.is_done(1, 1, verify=True)
        other.save_chunk(1, 1, {"x": np.full(4, 1 / 3)}, blocks={7: {"x": np.full(2, 1)}})
    assert contents(run) == before
    with DatasetWriter(run, worker=0, dtypes={"*_id": "int32"}) as writer:
        writer.forget(1, 1)
        writer.save_chunk(1, 1, {"a_timestep": np.array([937.0])})
    assert load_file(path)["a_timestep"].tolist() == [937] and merge_shards(run) == 2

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
from runstow.store.writers import DatasetWriter, merge_shards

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
    path = write(run / "chunks/case_01_seed_5/chunk_01.safetensors", b"")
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


def _edge_floats():
    """Every sign and exponent, NaNs with payloads among them, at and around bfloat16's ties."""
    high_halves = np.arange(1 << 16, dtype="<u4") << 16
    low_halves = np.array([0, 0x7FFF, 0x8000, 0x8001], "<u4")
    return (high_halves[:, None] | low_halves).view("<f4")


def _hash_of_case(run, tensors, dtype):
    with DatasetWriter(run, dtype=dtype) as writer:
        return blake3(writer.save_case(0, tensors).read_bytes()).hexdigest(8)


# Released rows hold the hashes of their files, and a resume compares them. So neither a change
# here nor a new version of a library may change a byte.
@pytest.mark.parametrize(
    ("dtype", "digest"), [(None, "2fcd9ac0b75f3257"), ("bfloat16", "9cb2f3f3a94a78b1")]
)
def test_files_keep_their_released_bytes(run, dtype, digest):
    others = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float64 complex64"
    tensors = {name: np.arange(3).astype(name) for name in others.split()}
    tensors["turned"] = _edge_floats().T
    tensors["big-endian"] = np.arange(5, dtype=">f4")[::2]
    tensors['雪"\n'] = np.float32("-nan")
    tensors["empty"] = np.zeros((0, 2))
    assert _hash_of_case(run, tensors, dtype) == digest


@pytest.mark.parametrize(
    ("dtype", "digest"),
    [(None, "7c98b8eb33f3acda"), ("bfloat16", "ff31d3dc8f9cfa98"), ("float32", "b411bfae647f9525")],
)
def test_torchs_own_floats_keep_their_released_bytes(run, torch, dtype, digest):
    every_byte = torch.arange(256, dtype=torch.uint8)
    names = ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
    tensors = {name: every_byte.view(getattr(torch, name)) for name in names}
    tensors["bfloat16"] = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    assert _hash_of_case(run, tensors, dtype) == digest

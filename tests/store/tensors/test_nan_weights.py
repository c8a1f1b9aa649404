"""Finding NaN weights in stored files and trees."""

import io
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from helpers import DAY, ShiftedClock, bytes_read, object_path, put, repository, write

from runstow.store.repository import Node
from runstow.store.tensors.formats.safetensors import DTYPES
from runstow.store.upkeep import Upkeep

SPOILT = np.array([1, np.nan], np.float32)
SOUND = np.array([1, np.inf, -np.inf], np.float32)
CODES = {dtype: code for code, dtype in DTYPES.items()} | {"float8_e4m3fnuz": "F8_E4M3FNUZ"}


def has_nan(store, data, name="model.safetensors"):
    node = Node(name, "file", put(store, data), len(data))
    return Upkeep(repository(store).open()).has_nan(node)


def file_of(array):
    tensor = {"dtype": CODES[array.dtype.name], "shape": array.shape}
    header = json.dumps({"w": tensor | {"data_offsets": [0, array.nbytes]}}).encode()
    return len(header).to_bytes(8, "little") + header + array.tobytes()


@pytest.mark.parametrize("name", [name for name in CODES if "float" in name])
def test_each_float_dtype_agrees_with_isnan(store, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    high_bits = min(16, 8 * dtype.itemsize)
    patterns = np.arange(1 << high_bits, dtype=f"u{dtype.itemsize}")
    floats = (patterns << (8 * dtype.itemsize - high_bits)).view(dtype)
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(floats)
    numbers = floats[~is_nan]
    assert not has_nan(store, file_of(numbers))
    nans = floats[is_nan]
    for index in {0, len(nans) // 2, len(nans) - 1}:
        assert has_nan(store, file_of(np.concatenate([numbers, nans[index : index + 1]])))


def test_a_file_goes_by_its_bytes(store):
    big_endian, compressed = io.BytesIO(), io.BytesIO()
    np.save(big_endian, SPOILT.astype(">f4"))
    np.savez_compressed(compressed, text=np.array(["a", "b"]), w=SPOILT.astype(np.complex64))
    assert has_nan(store, big_endian.getvalue(), "weights.bin")
    assert has_nan(store, compressed.getvalue(), "model_best.pth.tar")
    assert not has_nan(store, SPOILT.tobytes())
    assert not has_nan(store, file_of(SPOILT)[:-1])
    assert not has_nan(store, file_of(SPOILT.view(np.int32)))


def test_only_weights_count(store):
    others = {"optimizer_states.0.v": SPOILT, "opt.state.3.sum": SPOILT, "best_loss": SPOILT[1:]}
    assert not has_nan(store, safetensors.numpy.save({"w": SOUND} | others))
    assert has_nan(store, safetensors.numpy.save({"opt.decoder.w": SPOILT} | others))
    for name in ("optimizer.bin", "rng_state_0.pth", "scheduler.pt", "rank_0_optim_states.pt"):
        assert not has_nan(store, file_of(SPOILT), name)
    assert has_nan(store, file_of(SPOILT), "model_and_optimizer.pt")


def test_a_tree_has_what_its_files_have(store, run):
    write(run / "model.safetensors", file_of(SOUND))
    write(run / "optimizer/0.safetensors", file_of(SPOILT))
    (run / "latest").symlink_to("model.safetensors")
    sound = Node("run", "tree", store.put(run))
    write(run / "ema/model.safetensors", file_of(SPOILT))
    spoilt = Node("run", "tree", store.put(run))
    upkeep = Upkeep(repository(store).open())
    assert not upkeep.has_nan(sound)
    assert upkeep.has_nan(spoilt)
    assert not upkeep.has_nan(Node("absent", "tree", "0" * 64))


def test_absent_content_is_looked_at_when_it_arrives(store):
    data = file_of(SPOILT)
    node = Node("model.pt", "file", put(store, data))
    object_path(store, node.hash).unlink()
    assert not Upkeep(repository(store).open()).has_nan(node)
    assert has_nan(store, data)


def test_a_file_is_read_once_and_its_answer_goes_with_it(store):
    data = file_of(np.append(np.ones(1 << 20, np.float32), SPOILT))
    node = Node("model.pt", "file", put(store, data, "model"))
    upkeep = Upkeep(repository(store).open())
    assert upkeep.has_nan(node)
    before = bytes_read()
    assert upkeep.has_nan(node)
    assert bytes_read() - before < 10_000
    code = f"""
import sys
from runstow.store.repository import Node, Repository
from runstow.store.upkeep import Upkeep
assert Upkeep(Repository().open()).has_nan({node!r}) and "numpy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    store.rm("model")
    Upkeep(repository(store, ShiftedClock(wall=2 * DAY)).open()).collect()
    assert not list((store.path / "cache/nans").iterdir())

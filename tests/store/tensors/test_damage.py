"""A file of any name is known by its first bytes, and is damaged only if it really is."""

import bz2
import errno
import gzip
import io
import lzma
import os
import pickle
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import scenes
from helpers import write

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import open_file
from runstow.store.tensors.formats import detect, distcp, picklewalk

pytestmark = pytest.mark.filterwarnings("ignore")

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
STATE = {"step": 3, "keys": np.arange(700), "text": "a\nb" * 40, "nested": [(1.5, None)]}


def verdict(name, data):
    """What all three checks say of these bytes, once it is clear that they agree."""
    path = str(write(name, data))
    is_sound = detect.is_sound(path)
    assert (is_sound is False) == bool(detect.damage(path))
    word = {True: "whole", False: "damaged", None: "unchecked"}[is_sound]
    return word if detect.holds_state(path) else f"{word}, no state"


def assert_whole_and_every_cut_is_damage(name, data, step=1):
    assert verdict(name, data) == "whole"
    for length in [*range(0, len(data), step), len(data) - 1]:
        assert verdict(name, data[:length]) == "damaged", length


def legacy_bytes(torch, value, **options):
    out = io.BytesIO()
    torch.save(value, out, _use_new_zipfile_serialization=False, **options)
    return out.getvalue()


def zip_bytes(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return out.getvalue()


@pytest.mark.parametrize("name", ["optimizer.bin", "a.pth.tar", "a.pkl", "A.PT", "b.bin", "last"])
def test_torch_files_under_any_name(torch, name):
    state = {"w": torch.ones(500)}
    for data in (scenes.torch_bytes(state), legacy_bytes(torch, state)):
        assert verdict(name, data) == "whole"
        assert verdict(name, data[: len(data) // 2]) == "damaged"


@pytest.mark.parametrize("protocol", [2, 4])
def test_legacy_torch_files(torch, protocol):
    weights = torch.ones(4, 5)
    state = {
        "tied": [weights, weights[1:]],
        "module": torch.nn.Linear(2, 2).bfloat16(),
        "bytes": torch.ones(3).to(torch.float8_e5m2),
        "none": torch.ones(0),
    }
    data = legacy_bytes(torch, state, pickle_protocol=protocol)
    assert_whole_and_every_cut_is_damage("old.pth", data, step=13)


def test_the_zip_that_an_unpicklable_object_leaves(torch):
    with pytest.raises((AttributeError, pickle.PicklingError)):
        torch.save({"f": lambda: 0}, "ckpt.pt")
    assert "data.pkl" in detect.damage("ckpt.pt")


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickles(protocol):
    data = pickle.dumps(STATE, protocol)
    assert verdict("random_states_0.pkl", data) == "whole"
    assert verdict("log.pkl", data * 2) == "whole"
    assert verdict("log.pkl", (data * 2)[:-9]) == "damaged"
    assert verdict("a.pkl", data + b"trailer") == "unchecked"
    for length in [0, *range(5, len(data), 97)]:
        assert verdict("random_states_0.pkl", data[:length]) == "damaged", length


def test_no_pickle_is_run():
    class Deleter:
        def __reduce__(self):
            return os.remove, (str(write("kept", b"x")),)

    assert verdict(".metadata", pickle.dumps(Deleter())) == "whole"
    with pytest.raises(UnsupportedError):
        distcp.shard_lengths(".metadata")
    assert os.path.exists("kept")


def test_a_pickle_is_walked_in_little_memory_and_for_a_limited_time(monkeypatch):
    write("big.pkl", pickle.dumps([bytes(20 << 20), list(range(30_000))]))
    tracemalloc.start()
    try:
        assert detect.is_sound("big.pkl")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(picklewalk, "MAX_OPCODES", 100)
    data = pickle.dumps([None] * 500)
    assert verdict("long.pkl", data) == "unchecked"
    assert verdict("long.pkl", data[:400]) == "damaged"


@pytest.mark.parametrize("protocol", [2, 4])
def test_pickles_of_joblib(protocol):
    joblib = pytest.importorskip("joblib", reason="needs the test extra")
    out = io.BytesIO()
    joblib.dump({"a": np.full(999, 0x42, "u1")}, out, protocol=protocol)
    assert verdict("model.pkl", out.getvalue()) == "unchecked"
    assert verdict("model.pkl", out.getvalue()[:700]) == "damaged"
    joblib.dump(STATE, "packed.pkl", compress=3)
    assert detect.damage("packed.pkl") is None


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compressed_pickles(module):
    assert verdict("a.pkl", module.compress(pickle.dumps(STATE))) == "unchecked"


def test_a_zip_of_torch_zips_is_not_mistaken_for_one_of_its_members(torch):
    weights = scenes.torch_bytes({"w": torch.ones(3)})
    members = {"data": "{}", "policy.pth": weights, "policy.optimizer.pth": weights, "v": "2"}
    data = zip_bytes(members)
    assert_whole_and_every_cut_is_damage("ppo_500_steps.zip", data, step=29)
    assert verdict("agent.zip", data) == "whole"
    assert verdict("code.zip", zip_bytes({"train.py": "pass"})) == "whole, no state"


@pytest.mark.parametrize("name", ["model.safetensors", "a.pt", "optimizer.bin", "weights.bin"])
def test_placeholders_for_weights(name):
    assert verdict(name, b"") == "damaged"
    assert verdict(name, LFS_POINTER) == "damaged"
    assert "git lfs pull" in detect.damage(name)


def test_placeholders_that_are_no_damage():
    assert verdict("user_content.pt", b"") == "unchecked"
    assert verdict("__1_0.distcp", b"") == "unchecked"
    assert verdict("_SUCCESS", b"") == "unchecked, no state"
    assert verdict("plot.png", LFS_POINTER) == "unchecked, no state"


@pytest.mark.parametrize("dtype", ["u2", "i4", "i8"])
@pytest.mark.parametrize("first", [(0, 0), (640, 5), (1152, 149), (19280, 1), (7, 123), (7, 8827)])
def test_raw_tokens_that_begin_like_something_else(dtype, first):
    tokens = np.array([*first, *first, *range(300)], dtype)
    assert verdict("train.bin", tokens.tobytes()) == "unchecked, no state"


def test_other_formats_under_the_suffixes_of_torch():
    assert verdict("easy-install.pth", b"./src\nimport site\n") == "unchecked"
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        archive.add(write("a.pt", b"x"), "a.pt")
    assert verdict("model.pth.tar", out.getvalue()) == "unchecked"


def test_exported_and_packaged_programs(torch):
    model = torch.nn.Linear(2, 2)
    exported = io.BytesIO()
    torch.export.save(torch.export.export(model, (torch.ones(2),)), exported)
    packaged = io.BytesIO()
    with torch.package.PackageExporter(packaged) as exporter:
        exporter.extern("torch.**")
        exporter.save_pickle("model", "data.pkl", model)
    for data in (exported.getvalue(), packaged.getvalue()):
        assert_whole_and_every_cut_is_damage("model.pt", data, step=101)
        assert verdict("model.pt2", data) == "whole"


def test_an_npy_header_of_python_2():
    data = scenes.npy(np.zeros((3, 2))).replace(b"(3, 2), }  ", b"(3L, 2L), }")
    assert b"3L" in data
    assert np.load(io.BytesIO(data)).shape == (3, 2)
    assert_whole_and_every_cut_is_damage("a.npy", data)


@pytest.mark.parametrize(("code", "size"), [("F8_E4M3FNUZ", 4), ("F4", 2), ("F7_NEXT", 3)])
def test_newer_types_of_safetensors(code, size):
    header = f'{{"w":{{"dtype":"{code}","shape":[4],"data_offsets":[0,{size}]}}}}'.encode()
    data = len(header).to_bytes(8, "little") + header + bytes(size)
    assert_whole_and_every_cut_is_damage("a.safetensors", data)
    assert verdict("blob", data) == "whole"


def test_distributed_checkpoints(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"a": torch.ones(9), "b": torch.ones(90), "step": 5}, checkpoint_id=tmp_path / "c")
    shard = (tmp_path / "c/__0_0.distcp").read_bytes()
    metadata = (tmp_path / "c/.metadata").read_bytes()
    assert distcp.shard_lengths(str(tmp_path / "c/.metadata")) == {"__0_0.distcp": len(shard)}
    assert_whole_and_every_cut_is_damage("__0.metadata", metadata, step=31)
    with pytest.raises(FormatError):
        distcp.shard_lengths("__0.metadata")
    assert verdict("__0_0.distcp", shard) == "whole"
    assert verdict("__0_0.distcp", shard[: len(shard) // 2]) == "damaged"
    ones = np.ones(9, "f4").tobytes()
    assert "CRC" in detect.damage(str(write("__0_0.distcp", shard.replace(ones, bytes(36), 1))))


def test_a_failed_read_of_a_zip_is_no_damage(monkeypatch):
    np.savez("whole.npz", keys=np.arange(700))
    with open_file("whole.npz") as source:
        kind = type(source)
    read = kind.read
    reads = []

    def failing_read(source, offset, size):
        reads.append(offset)
        if len(reads) == failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(source, offset, size)

    monkeypatch.setattr(kind, "read", failing_read)
    failing = 0
    assert detect.damage("whole.npz") is None
    total = len(reads)
    assert total > 3
    while failing < total:
        failing += 1
        reads.clear()
        with pytest.raises(OSError, match="Input/output error"):
            detect.damage("whole.npz")

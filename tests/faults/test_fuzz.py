"""Each parser, fed seeded mutations under a cap on memory and time: it answers, or refuses."""

import collections
import io
import os
import pickle
import random
import re
import resource
import signal
import traceback
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import scenes
from helpers import IS_LONG, put, read, write

from runstow.store import RunstowError, Store
from runstow.store.core import checksums, trees
from runstow.store.core.packed import differences
from runstow.store.producers import census_metadata, jsonl
from runstow.store.system.source import open_file
from runstow.store.tensors import show
from runstow.store.tensors.formats import detect, distcp, pickles, remainder
from runstow.watcher.agent import config

ROUNDS = 10_000 if IS_LONG else 500
_PIECES = [
    b"\0" * 8,
    b"\xff" * 8,
    b"\xff\xff\xff\x7f",
    b"-1",
    b"9" * 19,
    b"[" * 3000,
    b"(" * 300,
    b"null",
    b"1e999",
    b'"',
    b"{}",
    b"\n",
    b"\\ud800",
    b"..",
    b"@{",
    b"//",
    b"true",
    b"0",
]


def _mutated(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, piece = chance.randrange(len(data) + 1), chance.choice(_PIECES)
        match chance.randrange(6):
            case 0:
                data[at : at + 1] = chance.randbytes(1)
            case 1:
                data[at : at + len(piece)] = piece
            case 2:
                data[at:at] = piece
            case 3:
                del data[at : at + chance.choice([1, 9, 9999])]
            case 4:
                data[at:at] = data[chance.randrange(at + 1) : at][:64]
            case 5 if values := list(re.finditer(rb'[0-9]+|"[^"]*"|null', bytes(data))):
                data[slice(*chance.choice(values).span())] = piece
    return bytes(data)


def _fuzz(samples, parse):
    if (pid := os.fork()) == 0:
        chance, data, accepted = random.Random(0), b"", 0
        try:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (600 << 20),) * 2)
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            for sample in samples:
                parse(sample)
            for _ in range(ROUNDS):
                signal.setitimer(signal.ITIMER_PROF, 10)
                with suppress(RunstowError):
                    parse(data := _mutated(chance, chance.choice(samples)))
                    accepted += 1
            os._exit(0 if accepted else 2)
        except BaseException:
            traceback.print_exc()
            os.write(2, ascii(data[:900]).encode())
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


pytestmark = pytest.mark.filterwarnings("ignore")


def _tensor_file(path):
    def parse(data):
        write(path, data)
        detect.holds_state(str(path))
        damage = detect.damage(str(path))
        assert damage or detect.is_sound(str(path)) is not False
        with open_file(str(path)) as source:
            show.describe_file(source, check=True)
            contents = detect.read_if_sound(source)
            if contents:
                remainder.read(source, contents)
                remainder.digest_extras(source, contents)

    return parse


def test_npy_npz_and_safetensors(in_memory):
    packed = io.BytesIO()
    np.savez_compressed(packed, a=np.zeros((3, 2), order="F"))
    arrays = [np.ones((2, 3), ">f4", order="F"), np.zeros(2, "i2,S3"), np.float16(1)]
    _fuzz(list(map(scenes.npy, arrays)), _tensor_file(in_memory / "f.npy"))
    _fuzz([packed.getvalue(), scenes.extractors_npz(2)], _tensor_file(in_memory / "f.npz"))
    _fuzz([scenes.weights(0, 3)], _tensor_file(in_memory / "f.safetensors"))


def test_torch_zips_and_their_pickles(in_memory, torch):
    state = {
        "a": torch.ones(2, 3).t(),
        "b": [torch.nn.Linear(1, 1).bfloat16()],
        "step": 1,
        "x": np.arange(2),
        (1, 2): [collections.Counter("ab"), {1}, torch.eye(1).to_sparse()],
        "q": torch.quantize_per_tensor(torch.ones(3), 1, 0, torch.quint4x2),
    }
    state["a"].tag = torch.nn.Linear(1, 1).state_dict()
    whole = scenes.torch_bytes(state)
    parse = _tensor_file(in_memory / "f.pt")
    _fuzz([whole], parse)
    archive = zipfile.ZipFile(io.BytesIO(whole))

    def parse_with_right_crcs(data):
        out = io.BytesIO()
        with zipfile.ZipFile(out, "w") as rebuilt:
            for name in archive.namelist():
                rebuilt.writestr(name, data if name.endswith(".pkl") else archive.read(name))
        parse(out.getvalue())

    _fuzz([archive.read("archive/data.pkl")], parse_with_right_crcs)


def test_pickles():
    value = {"a": [1, 2.5, None, 1 << 70], (1, "k"): {b"x"}, "p": Path("x"), "t": ((), (True,))}
    _fuzz([pickle.dumps(value, protocol) for protocol in (2, 4, 5)], pickles.parse)


def test_pickle_files_and_legacy_torch_files(in_memory, torch):
    value = {"a": [1, 2.5, "x" * 17, 1 << 70], "p": Path("x"), "n": np.arange(2)}
    samples = [pickle.dumps(value, protocol) for protocol in (0, 2, 5)]
    _fuzz(samples, _tensor_file(in_memory / "f.pkl"))
    legacy = io.BytesIO()
    state = {"a": torch.ones(2, 3), "b": [torch.arange(2)]}
    torch.save(state, legacy, _use_new_zipfile_serialization=False)
    _fuzz([legacy.getvalue()], _tensor_file(in_memory / "f.pth"))


def test_distributed_checkpoints(in_memory, torch):
    import torch.distributed.checkpoint as dcp

    dcp.save({"a": torch.ones(2), "step": 5}, checkpoint_id=in_memory)
    metadata, shard = in_memory / ".metadata", in_memory / "__0_0.distcp"
    _fuzz([metadata.read_bytes()], lambda data: distcp.shard_lengths(str(write(metadata, data))))
    _fuzz([shard.read_bytes()], _tensor_file(shard))


def test_manifest_lines_and_census_metadata(in_memory):
    def parse_lines(data):
        for line in jsonl.read(str(write(in_memory / "f", data))):
            again = (jsonl.judge(part + b"\n") for part in line.kept.split(b"\n"))
            assert line.problem or all(part.mended is part.problem is None for part in again)

    def parse_metadata(data):
        with open_file(
            str(write(in_memory / "f", scenes.npy(np.frombuffer(data, "u1"))))
        ) as source:
            list(census_metadata.array_rows(source))

    _fuzz([scenes.lines([{"a": {"b": [1, {"c": "é\n"}]}, "n": -1.5e3}] * 3)], parse_lines)
    _fuzz([b'[{"a": [1, 2]}, 3.5, "x"]'], parse_metadata)


def _with_right_sums(data):
    return b"".join(line + checksums.ending_for(line) + b"\n" for line in data.split(b"\n") if line)


def _without_sums(data):
    return b"\n".join(line.rpartition(b',"sum"')[0] for line in data.splitlines())


def test_logs(in_memory):
    store = Store(in_memory / "store")
    for data in (b"1", b"2", b"3"):
        put(store, data, "r", meta={"step": 1})
    store.gc(keep_last=2)
    log = store.path / "refs/r.jsonl"

    def parse(data):
        log.write_bytes(data)
        [(e.time, e.meta, e.to_json()) for e in store.ls() + store.log("r")]
        store.gc(keep_last=1, dry_run=True)
        store.hash("r@{step=1}")

    whole = log.read_bytes()
    _fuzz([whole], parse)
    _fuzz([_without_sums(whole)], lambda data: parse(_with_right_sums(data)))


def test_trees():
    nodes = [
        trees.Node("a", "file", "0" * 64, 1),
        trees.Node("l", "link", target="a"),
        trees.Node("t", "tree", "1" * 64, 2),
    ]

    def parse(data):
        assert trees.encode(trees.decode(data)) == data

    _fuzz([trees.encode(nodes)], parse)


def test_specs_and_the_configuration(store):
    digest = store.put(write("d/sub/f", b"x").parent.parent, "a/b", meta={"step": 1})
    specs = [
        "a/b@{0}//sub/f",
        "ref:a/b@{step=1}",
        "a/b@{0s ago}",
        "a/b@{2999-01-05 14:00}",
        f"blake3:{digest}//sub",
    ]
    _fuzz([spec.encode() for spec in specs], lambda data: store.hash(os.fsdecode(data)))
    sample = b'min_free = "1GB"\nkeep_last = 2\n'
    sample += b'[[watch]]\npath = "x"\nname = "y"\nstall_after = "5m"\nlogs = ["a"]\n'
    _fuzz([sample], lambda data: config.load(str(write("c.toml", data))))


@pytest.mark.parametrize("area", ["packs", "pieces"])
def test_packs(in_memory, area):
    store, original = Store(in_memory / "store"), scenes.npy(np.zeros(20_000, "f4"))
    digest = put(store, original)
    store.pack(everything=True)
    path = max(store.path.glob(f"{area}/*/*"), key=lambda path: path.stat().st_size)
    path.chmod(0o600)
    whole = path.read_bytes()
    blocks, _, record = whole[: None if area == "packs" else -8].partition(b'{"v":1')

    def parse(data):
        path.write_bytes(data)
        assert read(store, digest) == original

    def parse_with_right_sums(data):
        line = _with_right_sums(data)
        parse(blocks + line + (len(line).to_bytes(8, "little") if blocks else b""))

    _fuzz([_without_sums(b'{"v":1' + record)], parse_with_right_sums)
    _fuzz([whole], parse)


def test_blocks_of_differences():
    base = np.random.default_rng(0).normal(size=9000).astype("f4").view("<u4")
    versions = [base + (base % 999 == 0), base + 1]
    samples = [differences.compress(values, base) for values in versions]

    def parse(data):
        try:
            differences.apply(memoryview(data), base.copy())
        except ValueError as error:
            # The reader turns it into damage to the piece.
            raise RunstowError from error

    _fuzz(samples, parse)

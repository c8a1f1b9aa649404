"""The fixture that has both encodings of a difference, and a look at a store's pieces.

Its ref `xor` was packed by version 0.1. Its ref `integers` has a tensor for each layout of a block.
"""

import json
import shutil

import numpy as np
from blake3 import blake3
from helpers import TESTS, object_path, put, read
from safetensors.numpy import save

FEATURE = "integer-differences"
FIXTURE = TESTS / "fixtures" / FEATURE
HISTORIES = json.loads((FIXTURE / "expected.json").read_text())


def copy_fixture(path):
    shutil.copytree(FIXTURE / "store", path)


def make_store_of_version_0_1(store):
    """The fixture as it was before it got the ref `integers`, and the feature."""
    copy_fixture(store.path)
    (store.path / "refs/integers.jsonl").unlink()
    (store.path / f"repairs/feature-{FEATURE}.jsonl").unlink()
    header = json.loads((store.path / "store.json").read_text()) | {"features": []}
    (store.path / "store.json").write_text(json.dumps(header))
    store.gc(grace=0)


def assert_reads_back(store, ref):
    found = [blake3(read(store, f"{ref}@{{{n}}}")).hexdigest() for n in range(3)]
    assert found == HISTORIES[ref]


def weights_by_step(count):
    """Weights of which each differs from the last in one value."""
    first = np.random.default_rng(0).normal(size=50_000).astype("f4")
    return [first + (np.arange(first.size) < step) for step in range(count)]


def history_with_a_frozen_tensor(count):
    """Weights by step, a tensor that never changes, and for each step a file with both."""
    steps = weights_by_step(count)
    frozen = np.random.default_rng(1).normal(size=50_000).astype("f4")
    return steps, frozen, [save({"w": values, "frozen": frozen}) for values in steps]


def pack_history(store, files, ref="r"):
    for data in files:
        put(store, data, ref)
    assert not store.pack(everything=True).problems


def path_of_piece(store, values):
    return object_path(store, blake3(values.tobytes()).hexdigest(), "pieces")


def split_piece(path):
    """The blocks of a piece's file, and its index."""
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:], "little")
    return data[:start], json.loads(data[start:-8])


def versions_of_differences(store):
    indexes = [split_piece(path)[1] for path in store.path.glob("pieces/*/*")]
    return {index["v"] for index in indexes if index["base"]}


def declared(store):
    return json.loads((store.path / "store.json").read_text())["features"]


def assert_declared_if_used(store):
    if FEATURE in versions_of_differences(store):
        assert declared(store) == [FEATURE]
        assert (store.path / f"repairs/feature-{FEATURE}.jsonl").exists()

import os

import numpy as np
import pytest
from blake3 import blake3
from helpers import bytes_read, contents, put, read, rot, write

from runstow.store import ConflictError
from runstow.store.system import progress

pytestmark = pytest.mark.filterwarnings("ignore:.*not their targets")


@pytest.mark.filterwarnings("ignore:the stream was empty")
@pytest.mark.parametrize("size", [0, 1, 1 << 20, (3 << 20) + 1])
def test_a_files_id_is_its_blake3(store, size):
    data = np.random.default_rng(size).bytes(size)
    digest = store.put(write("model.pt", data), "m")
    assert digest == blake3(data).hexdigest() == put(store, data)
    for spec in ("m", digest, digest[:8].upper(), f"blake3:{digest[:9]}"):
        assert read(store, spec) == data
    path = store.resolve("m", verify=True)
    assert (path.name, path.read_bytes(), path.stat().st_mode & 0o222) == ("model.pt", data, 0)


def test_overwriting_the_original_leaves_the_stored_copy(store):
    digest = store.put(path := write("last.ckpt", b"first"))
    with open(path, "r+b") as file:
        file.write(b"later")
    assert read(store, digest) == b"first"
    assert read(store, store.put(path)) == b"later"


def test_putting_the_same_again_adds_no_entry_and_reads_nothing(store):
    path = write("big", os.urandom(3 << 20))
    store.put(path, "r")
    before = bytes_read()
    store.put(path, "r")
    assert len(store.log("r")) == 1 and bytes_read() - before < 1 << 20


def test_a_rewrite_that_keeps_size_and_mtime_is_noticed(store):
    store.put(path := write("f", b"aaaa"), "r")
    rot(path)
    store.put(path, "r")
    assert read(store, "r") == path.read_bytes() != b"aaaa"


def test_a_file_that_changes_while_it_is_read_is_not_stored(store):
    path = write("f", bytes(3 << 20))
    with (
        progress.listening(lambda size: size > 0 and rot(path)),
        pytest.raises(ConflictError, match="changed"),
    ):
        store.put(path, "r")
    assert store.ls() == [] and not list(store.path.glob("blobs/*/*"))


def test_put_never_descends_into_the_store(store, tmp_path):
    write("data", b"x")
    assert contents(store.resolve(store.put(tmp_path))) == {"data": b"x"}


def test_what_put_cannot_keep_is_said(store):
    write("d/f", "x")
    os.symlink("../blobs/x", "d/link")
    with pytest.warns(UserWarning, match="not their targets"):
        store.put("d")
    store.put("d/f")
    with pytest.warns(UserWarning, match="already holds"):
        store.put("d/f", name="g")
    assert sorted(entry.name for entry in store.ls(unnamed=True)) == ["d", "f"]

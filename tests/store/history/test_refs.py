import json
import math
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import object_path, put, read, rot, write

from runstow.store import ConflictError, DamageError, InputError, NotFoundError, Store
from runstow.store.core import checksums

pytestmark = pytest.mark.filterwarnings("ignore:.*not their targets")
ODD_NAMES = [
    *("a b/ü=雪:x", "x@{1", "-dash", "%41", "a.jsonl/b", "tab\there\n", "9f2c41d7", "%pins/ab"),
    *(os.fsdecode(b"latin\xe9"), "x" * 255 + "/" + "é" * 127, "ref:inner", "blake3:no", "n@{0}"),
]


def test_meta_keeps_nan_and_refuses_objects(store):
    put(store, b"x", "r", meta={"loss": np.float32("nan"), "big": 2**80, "lr": [math.inf]})
    meta = store.log("r")[0].meta
    assert math.isnan(meta.pop("loss")) and meta == {"big": 2**80, "lr": [math.inf]}
    json.loads((store.path / "refs/r.jsonl").read_bytes(), parse_constant=pytest.fail)
    with pytest.raises(InputError, match="JSON"):
        put(store, b"y", "r", meta={"f": object()})


def test_odd_names_are_refs_like_any_other(store):
    for name in ODD_NAMES:
        put(store, os.fsencode(name), f"ref:{name}")
    assert [entry.ref for entry in store.ls()] == sorted(ODD_NAMES)
    for name in ODD_NAMES:
        assert read(store, f"ref:{name}") == os.fsencode(name)


@pytest.mark.parametrize(
    "name", ["", "../x", "a/../../x", "/abs", "a//b", "./", "nul\0", "x" * 256]
)
def test_a_name_that_climbs_out_is_refused(store, name):
    with pytest.raises(InputError, match="not a ref name"):
        put(store, b"x", name)
    assert not store.path.exists()


def _tree(top):
    write(top / "a/b/data", b"1")
    write(top / os.fsdecode(b"odd\xff\n"), b"2")
    write(top / "run.sh", b"#!").chmod(0o755)
    (top / "empty").mkdir()
    (top / "latest").symlink_to("a/b/data")
    (top / "out").symlink_to("/etc")
    return top


def test_a_log_cut_at_any_byte_keeps_what_was_acknowledged(store):
    put(store, b"one", "r")
    size = (log := store.path / "refs/r.jsonl").stat().st_size
    put(store, b"two", "r")
    whole = log.read_bytes()
    for end in range(size, len(whole) - 1, 7):
        log.write_bytes(whole[:end] + bytes(end % 3))
        assert read(store, "r") == b"one"
        put(store, b"three", "r")
        assert [read(store, entry.hash) for entry in store.log("r")] == [b"three", b"one"]


def test_a_damaged_head_does_not_fall_back(store):
    for data in (b"one", b"two"):
        put(store, data, "r")
    rot(log := store.path / "refs/r.jsonl", log.stat().st_size - 60)
    with pytest.raises(DamageError):
        store.resolve("r")
    with pytest.warns(UserWarning, match="damaged line"):
        assert len(store.log("r")) == 1


def test_unknown_fields_are_kept_and_unknown_features_refused(store):
    put(store, b"x", "r")
    record = json.loads((log := store.path / "refs/r.jsonl").read_bytes())
    log.write_bytes(
        checksums.encode({k: v for k, v in record.items() if k != "sum"} | {"later": 1})
    )
    assert store.log("r")[0].to_json()["later"] == 1
    header = json.loads((store.path / "store.json").read_bytes()) | {"features": ["sealed"]}
    write(store.path / "store.json", json.dumps(header))
    with pytest.raises(InputError, match="sealed"):
        Store().ls()


def test_tag_swaps_only_what_was_expected(store):
    digests = [put(store, b"%d" % n) for n in range(8)]
    store.tag("best", digests[0], expect="")
    barrier = threading.Barrier(7)

    def swap(digest):
        barrier.wait()
        try:
            return store.tag("best", digest, expect=digests[0][:8])
        except ConflictError:
            return None

    with ThreadPoolExecutor(7) as pool:
        assert list(filter(None, pool.map(swap, digests[1:]))) == [store.hash("best")]


def test_rm_retires_a_ref_and_keeps_its_history(store):
    digest = put(store, b"x", "r")
    store.rm("r")
    assert store.ls() == [] and [entry.op for entry in store.log("r")] == ["rm", "put"]
    assert store.hash("r@{1}") == digest
    with pytest.raises(NotFoundError, match="removed"):
        store.resolve("r")


def test_which_looks_into_history_and_trees(store):
    store.put(write("d/f", b"x"), "file")
    put(store, b"y", "file")
    store.put("d", "tree")
    assert sorted(holder.spec for holder in store.which("d/f")) == ["file@{1}", "tree//f"]


@pytest.mark.skipif(not (shutil.which("jq") and shutil.which("b3sum")), reason="needs jq and b3sum")
def test_jq_and_b3sum_read_the_store(store, tmp_path):
    digest = store.put(_tree(tmp_path / "t"), "t")
    assert (
        subprocess.check_output(
            ["jq", "-r", ".hash", store.path / "refs/t.jsonl"], text=True
        ).strip()
        == digest
    )
    command = ["b3sum", "--derive-key", "runstow tree 1", object_path(store, digest, "trees")]
    assert subprocess.check_output(command, text=True).startswith(digest)


def test_an_overwritten_end_of_the_head_is_no_torn_tail(store):
    for data in (b"one", b"two"):
        put(store, data, "r", meta={"a": 1, "sum": "0" * 50})
    whole = (log := store.path / "refs/r.jsonl").read_bytes()
    log.write_bytes(whole[:-8] + b"\xff" * 8)
    with pytest.raises(DamageError):
        store.resolve("r")
    log.write_bytes(whole[: whole.rindex(b"000")])
    assert read(store, "r") == b"one"

import io
import json
import math
import os
import pickle
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from blake3 import blake3
from helpers import bytes_read, cli, contents, object_path, put, read, rot, write

from runstow.store import ConflictError, DamageError, InputError, NotFoundError, Store
from runstow.store.core import trees
from runstow.store.history import records
from runstow.store.system import progress

pytestmark = pytest.mark.filterwarnings("ignore:.*not their targets")
ODD_NAMES = [
    *("a b/ü=雪:x", "x@{1", "-dash", "%41", "a.jsonl/b", "tab\there\n", "9f2c41d7", "%pins/ab"),
    *(os.fsdecode(b"latin\xe9"), "x" * 255 + "/" + "é" * 127, "ref:inner", "blake3:no", "n@{0}"),
]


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


def test_resolve_by_hash_keeps_the_name_without_the_cache(store):
    digest = store.put(write("w.safetensors", b"x"))
    shutil.rmtree(store.path / "cache")
    assert store.resolve(digest).name == "w.safetensors"


def test_selectors(store):
    digests = [
        put(store, b"%d" % step, "r", meta={"step": np.int64(step), "tag": "a//b"})
        for step in (1, 2, 3)
    ]
    second = store.log("r")[1].time
    assert (
        store.hash("r@{0}") == store.hash("r@{0s ago}") == store.hash("r@{tag=a//b}") == digests[2]
    )
    assert (
        store.hash("r@{1}")
        == store.hash("r@{step=2}")
        == store.hash(f"r@{{{second}}}")
        == digests[1]
    )
    for spec in ("r@{3}", "r@{step=9}", "r@{1h ago}", "nothing", "00000000"):
        with pytest.raises(NotFoundError):
            store.hash(spec)
    with pytest.raises(InputError, match="no selector"):
        store.hash("r@{tuesday}")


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
    "name", ["", "../x", "a/../../x", "/abs", "a//b", "a/", "nul\0", "x" * 256]
)
def test_a_name_that_climbs_out_is_refused(store, name):
    with pytest.raises(InputError, match="no ref name"):
        put(store, b"x", name)
    assert not store.path.exists()


def test_a_spec_with_two_meanings_is_refused(store):
    digest = put(store, b"x")
    put(store, b"y", digest[:8])
    with pytest.raises(InputError, match="ambiguous"):
        store.hash(digest[:8])
    assert (read(store, f"ref:{digest[:8]}"), read(store, f"blake3:{digest[:8]}")) == (b"y", b"x")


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


def _tree(top):
    write(top / "a/b/data", b"1")
    write(top / os.fsdecode(b"odd\xff\n"), b"2")
    write(top / "run.sh", b"#!").chmod(0o755)
    (top / "empty").mkdir()
    (top / "latest").symlink_to("a/b/data")
    (top / "out").symlink_to("/etc")
    return top


def test_a_tree_comes_back_whole(store, tmp_path):
    digest = store.put(top := _tree(tmp_path / "t"), "t")
    assert (
        contents(store.get("t", "copy"))
        == contents(store.resolve("t", verify=True))
        == contents(top)
    )
    assert os.access("copy/run.sh", os.X_OK) and store.put("copy") == digest
    assert read(store, "t//a/b/data") == read(store, "t//latest") == b"1"
    for spec in ("t//out/passwd", "t//../x"):
        with pytest.raises(InputError):
            store.resolve(spec)
    (top / "run.sh").chmod(0o644)
    assert store.put(top) != digest


def test_a_listing_stored_as_a_file_has_another_id(store, tmp_path):
    digest = store.put(_tree(tmp_path / "t"))
    assert put(store, object_path(store, digest, "trees").read_bytes()) != digest


@pytest.mark.parametrize("name", ["..", "a/b", ""])
def test_get_refuses_a_listing_that_climbs_out(store, name):
    listing = trees.encode([trees.Node(name, "file", put(store, b"x"), 1)])
    write(object_path(store, digest := trees.digest_of(listing), "trees"), listing)
    with pytest.raises(DamageError):
        store.get(digest, "copy")
    assert not os.path.exists("copy")


def test_put_never_descends_into_the_store(store, tmp_path):
    write("data", b"x")
    assert contents(store.resolve(store.put(tmp_path))) == {"data": b"x"}


def test_get_replaces_nothing_unasked(store):
    put(store, b"new", "r")
    path = write("f", b"old")
    with pytest.raises(InputError, match="exists"):
        store.get("r", path)
    assert store.get("r", path, overwrite=True).read_bytes() == b"new"


def test_damage_is_never_handed_out_and_put_heals_it(store):
    digest = store.put(path := write("f", b"precious"), "r")
    rot(object_path(store, digest))
    out = io.BytesIO()
    for use in (
        lambda: store.cat("r", out),
        lambda: store.get("r", "copy"),
        lambda: store.resolve("r"),
    ):
        with pytest.raises(DamageError):
            use()
    assert not out.getvalue() and not os.path.exists("copy")
    store.put(path, "r")
    assert store.resolve("r", verify=True).read_bytes() == b"precious"


def test_resolve_refuses_a_blob_that_was_written_to(store):
    put(store, b"precious", "r")
    (path := store.resolve("r")).chmod(0o600)
    path.write_bytes(b"PRECIOUS")
    with pytest.raises(DamageError):
        store.resolve("r")


def test_a_copied_store_works(store, tmp_path):
    put(store, b"x", "r")
    shutil.copytree(store.path, "moved", copy_function=shutil.copy, symlinks=True)
    assert pickle.loads(pickle.dumps(Store("moved"))).resolve("r").read_bytes() == b"x"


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
    log.write_bytes(records.encode({k: v for k, v in record.items() if k != "sum"} | {"later": 1}))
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


def test_ref_forces_a_ref_when_writing_too(store):
    put(store, b"old", "r")
    store.tag("ref:deadbeef", put(store, b"new", "ref:r"))
    assert read(store, "r") == read(store, "ref:deadbeef") == b"new"


def test_a_directory_with_someones_files_is_no_store():
    write("scratch/tmp/notes.txt", "precious")
    with pytest.raises(InputError, match="not empty"):
        Store("scratch").init()


def test_an_overwritten_end_of_the_head_is_no_torn_tail(store):
    for data in (b"one", b"two"):
        put(store, data, "r", meta={"a": 1, "sum": "0" * 50})
    whole = (log := store.path / "refs/r.jsonl").read_bytes()
    log.write_bytes(whole[:-8] + b"\xff" * 8)
    with pytest.raises(DamageError):
        store.resolve("r")
    log.write_bytes(whole[: whole.rindex(b"000")])
    assert read(store, "r") == b"one"


def test_what_put_cannot_keep_is_said(store):
    write("d/f", "x")
    os.symlink("../blobs/x", "d/link")
    with pytest.warns(UserWarning, match="not their targets"):
        store.put("d")
    store.put("d/f")
    with pytest.warns(UserWarning, match="already holds"):
        store.put("d/f", name="g")
    assert sorted(entry.name for entry in store.ls(unnamed=True)) == ["d", "f"]


@pytest.mark.parametrize(
    ("data", "position", "warning"),
    [(b"", 0, "was empty"), (b"weights", 7, "at its end"), (b"weights", 2, "at byte 2")],
)
def test_a_stream_that_is_empty_or_not_rewound_is_stored_with_a_warning(
    store, data, position, warning
):
    stream = io.BytesIO(data)
    stream.seek(position)
    with pytest.warns(UserWarning, match=warning) as caught:
        store.put(stream, "r")
    assert read(store, "r") == data[position:]
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_as_an_error_that_warning_leaves_the_ref_alone(store):
    put(store, b"weights", "r")
    with pytest.raises(UserWarning):
        put(store, b"", "r")
    assert read(store, "r") == b"weights"
    store.put(write("empty", b""), "r")


def test_put_warns_of_a_pipe_that_yields_nothing():
    done = cli("put", "-", "--ref", "r", input=b"")
    assert "warning: the stream was empty, so r gets an empty file" in done.err
    assert done.out.strip() == blake3(b"").hexdigest()
    assert not cli("put", "-", "--ref", "r", input=b"x").err


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_stream_that_does_not_block_is_read_to_its_end(store, buffering):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    parts = [b"one", b"two"]

    def write_when_waited_for(size_bytes):
        if size_bytes == 0 and parts:
            os.write(writer, parts.pop(0))
            if not parts:
                os.close(writer)

    with open(reader, "rb", buffering) as stream, progress.listening(write_when_waited_for):
        store.put(stream, "r")
    assert read(store, "r") == b"onetwo"

import io
import os
import pickle
import shutil

import pytest
from helpers import contents, object_path, put, read, rot, write

from runstow.store import DamageError, InputError, Store
from runstow.store.core import trees

pytestmark = pytest.mark.filterwarnings("ignore:.*not their targets")


def test_resolve_by_hash_keeps_the_name_without_the_cache(store):
    digest = store.put(write("w.safetensors", b"x"))
    shutil.rmtree(store.path / "cache")
    assert store.resolve(digest).name == "w.safetensors"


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


def test_a_directory_with_someones_files_is_no_store():
    write("scratch/tmp/notes.txt", "precious")
    with pytest.raises(InputError, match="not empty"):
        Store("scratch").init()

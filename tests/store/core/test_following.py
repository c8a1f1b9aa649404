import os
import shutil
from pathlib import Path

import pytest
from helpers import cli, contents, put, write

from runstow.store import InputError


def _link(path, target):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    os.symlink(target, path)


@pytest.fixture
def snapshot():
    """As Hugging Face's cache lays a model out."""
    write("hub/blobs/aa", b"{}")
    write("hub/blobs/bb", b"w" * 2_000_000)
    _link("hub/snapshots/rev/config.json", "../../blobs/aa")
    _link("hub/snapshots/rev/onnx/model.onnx", "../../../blobs/bb")
    return "hub/snapshots/rev"


def test_a_cache_snapshot_is_stored_as_its_plain_copy_would_be(store, snapshot):
    assert "--follow-links" in cli("put", snapshot).err
    done = cli("put", "--follow-links", snapshot, "--ref", "model")
    assert not done.err
    assert done.out.strip() == store.put(shutil.copytree(snapshot, "copy"))
    shutil.rmtree("hub")
    assert contents(store.resolve("model", verify=True)) == contents("copy")


def test_the_warning_is_for_links_that_lead_out_and_points_at_the_caller(store, snapshot, recwarn):
    write("inside/..data/x", b"x")
    _link("inside/x", "..data/x")
    store.put("inside")
    assert not recwarn
    store.put(snapshot)
    assert recwarn.pop().filename == __file__


def test_a_changed_target_is_read_again(store, snapshot):
    store.put(snapshot, "model", follow_links=True)
    write("hub/blobs/aa", b"[]")
    store.put(snapshot, "model", follow_links=True)
    assert store.open("model//config.json").read() == b"[]"


def test_links_to_folders_to_links_and_to_resolved_paths_are_followed(store, snapshot):
    _link("top/one", f"../{snapshot}")
    _link("top/two", "one")
    _link("top/file", store.resolve(put(store, b"stored")))
    _link("top/tree", store.resolve(store.put(snapshot, follow_links=True)))
    stored = store.resolve(store.put("top", follow_links=True))
    assert contents(stored) == contents(shutil.copytree("top", "copy"))


def test_the_store_is_left_out_of_a_linked_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNSTOW_STORE", str(tmp_path / "data/store"))
    write("data/x", b"x")
    _link("top/data", "../data")
    assert cli("put", "-L", "top").out == cli("put", "-L", "top").out


@pytest.mark.parametrize(
    ("links", "why"),
    [
        ({"top/a": "gone"}, "top/a leads to gone, which does not exist"),
        ({"top/a": "file/x"}, "does not exist"),
        ({"top/a": "a"}, "loop"),
        ({"top/sub/a": ".."}, "loop"),
        ({"top/a": ".."}, "loop"),
        ({"top/a": "../other", "other/b": "../top"}, "loop"),
        ({"top/a": "../store"}, "inside the store"),
        ({"top/a": "../store/store.json"}, "inside the store"),
        ({"top/a": "../pipe"}, "top/a is not a regular file"),
    ],
)
def test_a_link_without_content_is_refused_before_anything_is_stored(store, links, why):
    store.init()
    write("top/file", b"x")
    os.mkfifo("pipe")
    for path, target in links.items():
        _link(path, target)
    with pytest.raises(InputError, match=why):
        store.put("top", "r", follow_links=True)
    assert not store.ls() and not list(store.path.glob("blobs/*/*"))


def test_links_that_multiply_past_the_limit_are_refused_quickly(store):
    for level in range(40):
        for name in "ab":
            _link(f"{level}/{name}", f"../{level + 1}")
    os.mkdir("40")
    with pytest.raises(InputError, match="limit of 10,000,000 entries"):
        store.put("0", follow_links=True)

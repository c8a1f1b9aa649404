"""Transfers of packed files between two sides, of which one or both are damaged."""

import errno
import os

import pytest
import servers
from blake3 import blake3
from helpers import cli, object_path, put, read, rot, write
from packed_stores import history_with_a_frozen_tensor, pack_history, path_of_piece

from runstow.store import Store
from runstow.store.remotes.content import Copier

STEPS, FROZEN, FILES = history_with_a_frozen_tensor(3)


@pytest.fixture
def hub(tmp_path):
    return Store(tmp_path / "hub")


@pytest.fixture(params=["s3", "path"])
def url(request, hub):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(hub.path)


def _warns_of(store):
    return pytest.warns(UserWarning, match=f"--store {store.path} verify --repair")


def _history(store, count=3):
    return [read(store, f"r@{{{back}}}") for back in reversed(range(count))]


def _empty(path):
    path.unlink()
    path.touch()


def _rot_a_block(path):
    rot(path, 12)


@pytest.mark.parametrize("victim", ["recipe", "piece"])
def test_a_push_replaces_a_pack_whose_recipe_or_index_is_unreadable(store, hub, victim):
    pack_history(store, FILES)
    store.push(hub.path)
    if victim == "recipe":
        rot(object_path(hub, hub.hash("r"), "packs"))
    else:
        _empty(path_of_piece(hub, STEPS[1]))
    with _warns_of(hub):
        assert not store.push(hub.path).problems
    assert _history(hub) == FILES
    assert hub.verify(repair=True).is_sound
    assert store.push(hub.path).objects == 0


def test_a_broken_pack_does_not_hide_the_blob_beside_it(store, url):
    pack_history(store, FILES[:1])
    rot(path_of_piece(store, FROZEN))
    put(store, FILES[0], "r")
    with _warns_of(store):
        assert not store.push(url).problems
    assert read(Store("other", remote=url), "r") == FILES[0]


def test_a_repair_takes_the_remotes_blob_if_its_pack_is_broken_too(store, hub):
    pack_history(store, FILES[:1])
    store.push(hub.path)
    for side in (store, hub):
        rot(path_of_piece(side, FROZEN))
    put(hub, FILES[0], "again")
    assert Store(remote=hub.path).verify(repair=True).is_sound


def test_a_pull_reads_back_a_pack_that_it_has_completed(store, url):
    pack_history(store, FILES)
    store.push(url)
    path_of_piece(store, STEPS[2]).unlink()
    _rot_a_block(path_of_piece(store, STEPS[0]))
    with _warns_of(store):
        assert not store.pull(url).problems
    assert _history(store) == FILES


def test_a_rotten_piece_at_the_remote_holds_back_no_new_file_that_shares_it(store, hub):
    pack_history(store, FILES[:1])
    store.push(hub.path)
    rot(path_of_piece(hub, FROZEN))
    pack_history(store, FILES[1:])
    assert f"--store {hub.path} verify --repair" in cli("push", hub.path).err
    assert read(hub, "r") == FILES[2]


def test_a_pull_heals_a_store_that_has_packed_in_the_opposite_order(store, url):
    other = Store("other")
    pack_history(other, [FILES[1], FILES[0]], "theirs")
    other.push(url)
    pack_history(store, FILES[:2])
    path_of_piece(store, STEPS[1]).unlink()
    with _warns_of(store):
        assert not store.pull(url).problems
    assert _history(store, 2) == FILES[:2]


def test_a_file_that_neither_side_can_read_is_held_back(store, hub):
    pack_history(store, FILES)
    store.push(hub.path)
    for side in (store, hub):
        path_of_piece(side, STEPS[0]).unlink()
    said = cli("push", hub.path, code=3).err
    piece = path_of_piece(store, STEPS[0]).name[:12]
    assert (
        f"r is held back: the piece {piece} is missing; run `runstow --store {store.path}" in said
    )
    assert not list(hub.path.glob("blobs/*/*"))


def test_a_repair_heals_a_file_of_which_each_side_has_lost_another_piece(store, hub):
    pack_history(store, FILES)
    store.push(hub.path)
    rot(path_of_piece(hub, FROZEN))
    rot(path_of_piece(store, STEPS[2]))
    _rot_a_block(path_of_piece(store, STEPS[0]))
    assert Store(remote=hub.path).verify(repair=True).is_sound
    assert _history(store) == FILES


def test_a_bad_sector_at_the_remote_stops_no_push(store, hub, monkeypatch):
    pack_history(store, FILES)
    store.push(hub.path)
    put(store, b"new", "unrelated")
    bad_inode = path_of_piece(hub, STEPS[0]).stat().st_ino
    real_pread = os.pread

    def pread(fd, *more):
        if os.fstat(fd).st_ino == bad_inode:
            raise OSError(errno.EIO, "Input/output error")
        return real_pread(fd, *more)

    monkeypatch.setattr(os, "pread", pread)
    with pytest.warns(UserWarning, match=f"in {hub.path} .Input/output error"):
        assert not store.push(hub.path).problems
    assert _history(hub) == FILES
    assert read(hub, "unrelated") == b"new"


@pytest.mark.parametrize(
    ("area", "data"),
    [("pieces", FROZEN.tobytes()), ("pieces", STEPS[2].tobytes()), ("packs", FILES[1])],
    ids=["shared piece", "base", "recipe"],
)
def test_a_bucket_is_healed_by_deleting_the_rotten_object_and_pushing(store, bucket, area, data):
    pack_history(store, FILES)
    store.tag("oldest", "r@{2}")
    store.push(bucket)
    digest = blake3(data).hexdigest()
    key = f"{area}/{digest[:2]}/{digest}"
    servers.raw(bucket).put(key, b"rotten")
    said = cli("pull", bucket, "--store", "other", code=3).err
    assert digest[:12] in said and "delete any damaged copy" in said
    servers.raw(bucket).delete(key)
    assert store.push(bucket, "r" if area == "packs" else "oldest").objects == 1
    assert not Store("other").pull(bucket).problems
    assert _history(Store("other")) == FILES


def test_a_rotten_tree_at_the_remote_is_blamed_on_the_remote(store, hub):
    write("d/weights.safetensors", FILES[0])
    tree = store.put("d", "r")
    store.push(hub.path)
    rot(object_path(hub, tree, "trees"))
    assert f"--store {hub.path} verify --repair" in store.push(hub.path).problems[0]


def test_a_store_that_has_only_the_refs_is_told_to_pull(store, hub):
    pack_history(hub, FILES)
    store.pull(hub.path, refs_only=True)
    assert "`pull`" in store.push("./third").problems[0]


@pytest.mark.filterwarnings("error")
def test_a_file_that_is_packed_during_a_push_is_not_held_back(store, hub, monkeypatch):
    put(store, FILES[0], "r")
    send_all = Copier._send_all

    def after_a_pack(*arguments):
        Store().pack(everything=True)
        send_all(*arguments)

    monkeypatch.setattr(Copier, "_send_all", after_a_pack)
    assert not store.push(hub.path).problems
    assert read(hub, "r") == FILES[0]
    assert not list(hub.path.glob("blobs/*/*"))

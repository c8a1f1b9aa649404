"""Chains of pieces that have lost one: what `verify --repair`, `push` and `pull` bring back."""

import shutil
from pathlib import Path

import pytest
from blake3 import blake3
from helpers import cli, put, read, rot, write
from packed_stores import pack_history, path_of_piece, weights_by_step
from safetensors.numpy import save

from runstow.store import Store

STEPS = weights_by_step(4)
FILES = [save({"w": values}) for values in STEPS]


def _pack_history(store, steps, ref="r"):
    pack_history(store, [FILES[step] for step in steps], ref)


def test_a_file_heals_its_older_versions_though_its_own_base_is_lost(store):
    put(store, FILES[0], "r")
    store.put(write("1.safetensors", FILES[1]), "r")
    _pack_history(store, [2])
    store.tag("kept", "r@{2}")
    store.tag("kept", "r@{1}")
    store.rm("r")
    store.gc(grace=0)
    rot(path_of_piece(store, STEPS[2]))
    assert store.verify(repair=True).is_sound
    assert [read(store, "kept@{1}"), read(store, "kept")] == FILES[:2]
    assert not store.pack(everything=True).problems


def _leave_pieces_without_recipes(store):
    """As a `pull` does that is killed."""
    hub = Store("hub")
    _pack_history(hub, [0, 1])
    store.init()
    shutil.copytree(hub.path / "pieces", store.path / "pieces", dirs_exist_ok=True)


@pytest.mark.parametrize("harm", [rot, Path.unlink], ids=["rotten", "gone"])
def test_a_repair_clears_the_leftover_pieces_that_would_stop_a_pack(store, harm):
    _leave_pieces_without_recipes(store)
    harm(path_of_piece(store, STEPS[1]))
    put(store, FILES[0], "again")
    assert "verify --repair" in store.pack(everything=True).problems[0]
    assert "quarantined" in cli("verify", "--repair").out
    assert not store.pack(everything=True).problems
    assert read(store, "again") == FILES[0]


def test_a_repair_leaves_sound_leftover_pieces_for_the_next_pull(store):
    _leave_pieces_without_recipes(store)
    assert not store.verify(repair=True).problems
    assert path_of_piece(store, STEPS[0]).exists() and path_of_piece(store, STEPS[1]).exists()


def _assert_holds(store, steps):
    found = [read(store, blake3(FILES[step]).hexdigest()) for step in steps]
    assert found == [FILES[step] for step in steps]


@pytest.mark.parametrize("lost", [[3], [0], [1, 3], [0, 1, 2, 3]], ids=str)
def test_a_push_sends_the_pieces_that_the_remote_has_lost(store, lost):
    _pack_history(store, range(4))
    hub = Store("hub")
    store.push(hub.path)
    for step in lost:
        path_of_piece(hub, STEPS[step]).unlink()
    sent = store.push(hub.path)
    assert (sent.objects, sent.problems) == (len(lost), [])
    assert hub.verify().is_sound
    assert store.push(hub.path).objects == 0


def test_a_pull_fetches_the_pieces_that_a_repair_has_quarantined(store, bucket):
    _pack_history(store, range(4))
    store.push(bucket)
    path_of_piece(store, STEPS[1]).unlink()
    rot(path_of_piece(store, STEPS[3]))
    assert not store.verify(repair=True).is_sound
    assert not store.pull(bucket).problems
    _assert_holds(store, range(4))


@pytest.mark.filterwarnings("ignore:.* was copied unpacked")
@pytest.mark.parametrize("packed", [[], [0], [1, 0]], ids=["plain", "no base", "reversed"])
def test_a_push_heals_a_remote_that_has_packed_in_its_own_way(store, packed):
    hub = Store("hub")
    _pack_history(hub, [0, 1], "theirs")
    path_of_piece(hub, STEPS[1]).unlink()
    put(store, FILES[0], "ours")
    if packed:
        _pack_history(store, packed)
    assert not store.push(hub.path).problems
    _assert_holds(hub, packed or [0])


def test_a_pull_heals_a_file_though_the_bucket_lacks_its_lost_base(store, bucket):
    other = Store("other")
    _pack_history(other, [0])
    other.push(bucket)
    _pack_history(store, [0, 1], "ours")
    path_of_piece(store, STEPS[1]).unlink()
    with pytest.warns(UserWarning, match="verify --repair"):
        assert not store.pull(bucket).problems
    _assert_holds(store, [0])

"""A packed file that can't be healed yet: neither `gc` nor a repair takes what is left of it."""

import shutil
from pathlib import Path

import pytest
from helpers import cli, object_path, read, rot
from packed_stores import history_with_a_frozen_tensor, pack_history, path_of_piece

from runstow.store import Store

pytestmark = pytest.mark.filterwarnings("ignore:gc has kept pieces")

STEPS, FROZEN, FILES = history_with_a_frozen_tensor(3)


@pytest.fixture(autouse=True)
def _packed_history(store):
    pack_history(store, FILES)


def _recipe(store, spec):
    return object_path(store, store.hash(spec), "packs")


def _rot_the_first_byte(path):
    rot(path, 0)


@pytest.mark.parametrize("harm", [_rot_the_first_byte, Path.unlink], ids=["rotten", "gone"])
def test_gc_keeps_the_pieces_of_an_entry_that_has_lost_its_recipe(store, harm):
    recipe = _recipe(store, "r@{2}")
    shutil.copy(recipe, "kept")
    harm(recipe)
    assert not store.verify(repair=True).is_sound
    assert store.gc(grace=0).objects_removed == 0
    shutil.copy("kept", recipe)
    assert read(store, "r@{2}") == FILES[0]


def test_gc_says_why_it_keeps_pieces_that_nothing_names(store):
    assert not cli("gc", "--grace", "0").err
    _recipe(store, "r@{2}").unlink()
    assert "all that is left of a missing file" in cli("gc", "--grace", "0").err


def test_a_remote_keeps_the_remains_of_an_entry_that_has_expired_at_its_source(store):
    hub = Store("hub")
    store.push(hub.path)
    recipe = _recipe(hub, "r@{2}")
    store.gc(keep_last=1, grace=0)
    store.push(hub.path)
    _rot_the_first_byte(recipe)
    hub.verify(repair=True)
    hub.gc(grace=0)
    assert path_of_piece(hub, STEPS[0]).exists()


def test_older_entries_expire_without_the_pieces_of_a_quarantined_recipe(store):
    recipe = _recipe(store, "r")
    shutil.copy(recipe, "kept")
    _rot_the_first_byte(recipe)
    store.verify(repair=True)
    store.gc(keep_last=1, grace=0)
    assert [path_of_piece(store, values).exists() for values in STEPS] == [False, False, True]
    shutil.copy("kept", recipe)
    assert read(store, "r") == FILES[2]


def test_gc_keeps_the_base_of_a_piece_that_is_in_quarantine(store):
    store.tag("oldest", "r@{2}")
    store.rm("r")
    store.gc(grace=0)
    shutil.copy(middle := path_of_piece(store, STEPS[1]), "middle")
    rot(middle, 0)
    assert not store.verify(repair=True).is_sound
    store.gc(grace=0)
    shutil.copy("middle", middle)
    assert read(store, "oldest") == FILES[0]


def test_the_pieces_go_once_no_entry_misses_them(store):
    _rot_the_first_byte(_recipe(store, "r@{2}"))
    store.verify(repair=True)
    store.rm("r")
    store.gc(grace=0)
    assert not list(store.path.glob("pieces/*/*"))


def test_a_repair_leaves_an_intact_piece_that_has_lost_its_recipe_and_its_base(store):
    store.push("./hub")
    _rot_the_first_byte(_recipe(store, "r@{2}"))
    path_of_piece(store, STEPS[2]).unlink()
    assert not store.verify(repair=True).is_sound
    assert path_of_piece(store, STEPS[0]).exists()
    assert not store.pull("./hub").problems
    assert store.verify().is_sound

"""Chains of pieces that have lost one: what `verify --repair`, `push` and `pull` bring back."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3
from helpers import cli, object_path, put, read, rot, write
from safetensors.numpy import save

from runstow.store import Store

_FIRST = np.random.default_rng(0).normal(size=50_000).astype("f4")
# Each differs from the last in one value.
STEPS = [_FIRST + (np.arange(_FIRST.size) < step) for step in range(4)]
FILES = [save({"w": values}) for values in STEPS]


def _piece(store, step):
    return object_path(store, blake3(STEPS[step].tobytes()).hexdigest(), "pieces")


def _pack_history(store, steps, ref="r"):
    for step in steps:
        put(store, FILES[step], ref)
    assert not store.pack(everything=True).problems


def test_a_file_heals_its_older_versions_though_its_own_base_is_lost(store):
    put(store, FILES[0], "r")
    store.put(write("1.safetensors", FILES[1]), "r")
    _pack_history(store, [2])
    store.tag("kept", "r@{2}")
    store.tag("kept", "r@{1}")
    store.rm("r")
    store.gc(grace=0)
    rot(_piece(store, 2))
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
    harm(_piece(store, 1))
    put(store, FILES[0], "again")
    assert "verify --repair" in store.pack(everything=True).problems[0]
    assert "quarantined" in cli("verify", "--repair").out
    assert not store.pack(everything=True).problems
    assert read(store, "again") == FILES[0]


def test_a_repair_leaves_sound_leftover_pieces_for_the_next_pull(store):
    _leave_pieces_without_recipes(store)
    assert not store.verify(repair=True).problems
    assert _piece(store, 0).exists() and _piece(store, 1).exists()

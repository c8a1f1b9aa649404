import os
import time
from contextlib import suppress

import numpy as np
import pytest
from blake3 import blake3
from helpers import cli, object_path, peak_bytes, put, read, rot, write
from packed_stores import path_of_piece, weights_by_step
from safetensors.numpy import load, save

from runstow.store import ConflictError, DamageError, Store
from runstow.store.core.packed import differences
from runstow.store.packs.one_file import FilePacker
from runstow.store.system import disk


def _snapshots(count):
    generator = np.random.default_rng(0)
    frozen, moving = generator.normal(size=(2, 300_000)).astype("f4")
    for _ in range(count):
        moving = moving + (generator.random(moving.size) < 0.02) * np.float32(0.01)
        yield save({"frozen": frozen, "moving": moving})


def _size(store):
    return sum(
        path.stat().st_size
        for area in ("blobs", "packs", "pieces")
        for path in store.path.glob(f"{area}/*/*")
    )


@pytest.mark.parametrize("pack_each_time", [False, True])
def test_a_history_packs_to_little_and_expiry_frees_it(store, pack_each_time):
    snapshots = list(_snapshots(9))
    for data in snapshots:
        put(store, data, "r")
        store.pack(everything=pack_each_time) if pack_each_time else None
    cli("pack", "--all")
    assert _size(store) < 0.2 * sum(map(len, snapshots)) and store.verify().is_sound
    assert [store.resolve(f"r@{{{n}}}").read_bytes() for n in range(9)] == snapshots[::-1]
    store.gc(keep_last=1, grace=0)
    assert _size(store) < 0.9 * len(snapshots[0]) and read(store, "r") == snapshots[-1]


def test_gc_keeps_the_base_that_a_difference_needs(store):
    old, new = _snapshots(2)
    store.tag("kept", put(store, old, "r"))
    put(store, new, "r")
    store.pack(everything=True)
    store.rm("r")
    store.gc(grace=0)
    assert read(store, "kept") == old


def test_heads_resolved_blobs_and_noise_stay_plain(store):
    digests = [
        put(store, data, "r")
        for data in (*_snapshots(2), np.random.bytes(99_000), b"log line\n" * 9000, bytes(99_000))
    ]
    view = store.resolve("r@{3}")
    store.pack()
    assert [object_path(store, digest).exists() for digest in digests] == [
        False,
        True,
        True,
        False,
        True,
    ]
    store.pack(everything=True)
    assert (
        view.stat().st_size
        and [object_path(store, digest).exists() for digest in digests].count(True) == 1
    )


def test_one_damaged_piece_names_all_that_it_takes_and_one_file_heals_them(store):
    snapshots = list(_snapshots(3))
    for data in snapshots:
        store.put(write("w.safetensors", data), "r")
    store.pack(everything=True)
    for path in sorted(store.path.glob("pieces/*/*"), key=lambda path: path.stat().st_size)[-2:]:
        rot(path)
    with pytest.raises(DamageError):
        store.tensor("r@{2}", "moving")
    hit = [sorted(problem.refs) for problem in store.verify().problems if problem.kind == "piece"]
    assert hit == [["r", "r@{1}", "r@{2}"]] * 2
    assert store.verify(repair=True).is_sound and read(store, "r@{2}") == snapshots[0]


def test_putting_again_heals_packed_content(store):
    store.put(path := write("w.safetensors", next(_snapshots(1))), "r")
    store.pack(everything=True)
    store.put(path, "r")
    rot(max(store.path.glob("pieces/*/*"), key=lambda path: path.stat().st_size))
    store.put(path, "r")
    assert read(store, "r") == path.read_bytes()
    cli("pack", "--all", code=3)
    assert read(store, "r") == path.read_bytes() and store.verify(repair=True).is_sound


def test_memory_does_not_grow_with_the_file(store):
    for value in (1, 2):
        np.lib.format.open_memmap("big.npy", "w+", "f4", (60_000_000,))[0] = value
        store.put("big.npy", "r")
    disk.remove("big.npy")
    assert (
        max(peak_bytes("pack", "--all"), peak_bytes("diff", "r@{1}", "r"), peak_bytes("verify"))
        < 170e6
    )


def test_tensors_that_trade_places_form_no_circle(store):
    ramp = np.arange(40_000, dtype="f4") ** 1.1
    p, q, x, y = (ramp + (ramp < n) for n in (9, 99, 199, 299))
    for data in (
        snapshots := [save({"a": a, "b": b}) for a, b in ((q, p), (x, y), (p, q), (q, p), (y, x))]
    ):
        put(store, data, "r")
        assert not store.pack(everything=True).problems
    assert [read(store, entry.hash) for entry in store.log("r")] == snapshots[::-1]


def _put_history(store, count):
    snapshots = list(_snapshots(count))
    return snapshots, [put(store, data, "r") for data in snapshots]


def test_reading_back_decodes_each_difference_once(store, monkeypatch):
    _put_history(store, 5)
    applied = []
    real_apply = differences.apply
    monkeypatch.setattr(differences, "apply", lambda *given: applied.append(real_apply(*given)))
    store.pack(everything=True)
    blocks_in_tensor = 2
    assert len(applied) == 4 * blocks_in_tensor


def test_a_difference_that_does_not_read_back_leaves_its_file_plain(store, monkeypatch):
    snapshots, digests = _put_history(store, 2)
    real_compress = differences.compress
    monkeypatch.setattr(differences, "compress", lambda _, base: real_compress(base, base))
    assert store.pack(everything=True).problems
    assert object_path(store, digests[0]).read_bytes() == snapshots[0]


def test_a_base_that_rots_after_its_reading_back_spoils_no_older_file(store, monkeypatch):
    snapshots, digests = _put_history(store, 2)
    real_pack = FilePacker.pack

    def pack_then_rot(self, file, newer):
        growth_bytes = real_pack(self, file, newer)
        if newer is None:
            rot(object_path(store, file.digest), len(snapshots[1]) - 9)
        return growth_bytes

    monkeypatch.setattr(FilePacker, "pack", pack_then_rot)
    assert store.pack(everything=True).problems
    assert [read(store, digest) for digest in digests] == snapshots


def test_a_base_that_was_packed_earlier_is_decoded_though_it_is_plain_too(store):
    old, new = _snapshots(2)
    digest = put(store, new, "new")
    store.pack(everything=True)
    write(object_path(store, digest), new)
    for path in store.path.glob("pieces/*/*"):
        if path.stat().st_size > 500_000 and path.name != _hash_of_frozen(new):
            rot(path)
    store.rm("new")
    older = put(store, old, "r")
    store.tag("r", digest)
    assert store.pack("r", everything=True).problems
    assert object_path(store, older).read_bytes() == old


def _hash_of_frozen(snapshot):
    return blake3(load(snapshot)["frozen"].tobytes()).hexdigest()


def test_a_file_that_was_put_again_stays_plain_when_a_newer_one_is_packed(store):
    generator = np.random.default_rng(0)
    old, new = generator.integers(0, 256, size=(2, 100_000), dtype="u1")
    digest = put(store, save({"w": old}), "r")
    store.pack(everything=True)
    rot(path_of_piece(store, old))
    put(store, save({"w": old}), "r")
    put(store, save({"w": new}), "r")
    problems = store.pack(everything=True).problems
    assert read(store, digest) == save({"w": old})
    assert problems


def test_a_piece_that_is_written_again_in_another_width_is_still_a_base(store):
    first, second, third = weights_by_step(3)
    put(store, save({"w": first}), "floats")
    put(store, save({"w": second}), "floats")
    put(store, save({"w": second.view("u1")}), "bytes")
    store.pack("floats", everything=True)
    store.pack("bytes", everything=True)
    put(store, save({"w": third.view("u1")}), "bytes")
    assert not store.pack(everything=True).problems
    assert read(store, "floats@{1}") == save({"w": first})


def test_a_remote_may_have_a_base_in_another_width(store):
    first, second, _ = weights_by_step(3)
    hub = Store("hub")
    put(hub, save({"w": second.view("u2")}), "halves")
    hub.pack(everything=True)
    put(store, save({"w": first}), "floats")
    put(store, save({"w": second}), "floats")
    store.pack(everything=True)
    store.push(hub.path)
    assert read(hub, "floats@{1}") == save({"w": first})


def _leave_a_difference_without_its_recipe(store):
    """As a `pack` does that is killed within a commit. Its base's file is then removed."""
    first, second, _ = weights_by_step(3)
    old = put(store, save({"w": first}), "r")
    put(store, save({"w": second}), "r")
    store.tag("kept", old)
    store.pack(everything=True)
    object_path(store, old, "packs").unlink()
    put(store, save({"w": first}), "kept")
    store.rm("r")
    return first, second


def test_gc_keeps_the_base_of_a_piece_that_it_keeps_for_being_young(store):
    first, second = _leave_a_difference_without_its_recipe(store)
    os.utime(path_of_piece(store, first), (time.time() + 99,) * 2)
    store.gc(grace=0)
    assert path_of_piece(store, first).exists()
    assert path_of_piece(store, second).exists()


def test_a_file_stays_plain_if_a_base_goes_after_the_reading_back(store, monkeypatch):
    first, second = _leave_a_difference_without_its_recipe(store)
    real_read_back = FilePacker._read_back

    def read_back_then_collect(*arguments):
        real_read_back(*arguments)
        path_of_piece(store, second).unlink()

    monkeypatch.setattr(FilePacker, "_read_back", read_back_then_collect)
    with suppress(ConflictError):
        store.pack("kept", everything=True)
    assert read(store, "kept") == save({"w": first})


def test_two_damaged_pieces_in_one_chain_are_both_healed(store):
    steps = weights_by_step(3)
    for number, values in enumerate(steps):
        store.put(write(f"{number}.safetensors", save({"w": values})), "r")
    store.pack(everything=True)
    os.unlink("0.safetensors")
    for values in steps[1:]:
        rot(path_of_piece(store, values), offset=0)
    assert store.verify(repair=True).is_sound
    assert read(store, "r@{2}") == save({"w": steps[0]})
    assert not store.pack(everything=True).problems

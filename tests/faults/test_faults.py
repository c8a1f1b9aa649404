"""Every filesystem step of each operation fails, and separately dies."""

import contextlib
import itertools
import os
import shutil

import faults
import numpy as np
import packed_stores
import pytest
from helpers import (
    IS_LONG,
    age,
    contents,
    entries,
    left,
    put,
    read,
    recover,
    repository,
    undo,
    write,
)
from safetensors.numpy import save
from scenes import NPZ, WRECKS, weights
from stored_runs import attributes, snapshot

from runstow.store import NotFoundError, Store
from runstow.store.core import opening
from runstow.store.repairs.file_states import HELD_PREFIX, RESTORE_BEGUN, RESTORE_TEMP
from runstow.store.system import disk
from runstow.store.upkeep import Policy, Upkeep


@pytest.fixture
def scene(in_memory, tmp_path, monkeypatch):
    """`scene(work, check)` sweeps from the state that the test has built in `in_memory`."""
    monkeypatch.setenv("RUNSTOW_STORE", str(in_memory / "store"))

    def sweep(work, check):
        shutil.copytree(in_memory, saved := tmp_path / "saved", symlinks=True)
        faults.sweep(
            in_memory,
            lambda: shutil.copytree(saved, in_memory, symlinks=True, dirs_exist_ok=True),
            work,
            check,
        )

    return sweep


def _assert_sound_and_tidy():
    assert Store().verify().is_sound
    Store().gc(grace=0)
    result = Store().verify()
    assert result.is_sound and not result.leftovers


@pytest.mark.parametrize("is_first", [True, False])
def test_put(scene, in_memory, is_first):
    write(in_memory / "tree/big", os.urandom(1_100_000))
    write(in_memory / "tree/sub/small", b"x")
    old = [] if is_first else [put(Store(), b"old", "a/r")]

    def check(returned):
        before = [entry.hash for entry in entries(Store(), "a/r")]
        assert not opening.exists(Store()._root) or Store().verify().is_sound
        new = [Store().put(in_memory / "tree", "a/r"), *old]
        assert before == new or (before == old and not returned)
        assert [entry.hash for entry in Store().log("a/r")] == new
        _assert_sound_and_tidy()

    scene(lambda: Store().put(in_memory / "tree", "a/r"), check)


def test_tag_and_rm(scene):
    put(Store(), b"x", "r")

    def work():
        Store().tag("new/name", "r")
        Store().rm("r")

    def check(returned):
        assert [entry.ref for entry in Store().ls()] in [
            ["new/name"],
            *([] if returned else [["r"], ["new/name", "r"]]),
        ]
        if Store().ls("r"):
            work()
        _assert_sound_and_tidy()
        assert read(Store(), "new/name") == b"x"

    scene(work, check)


def _snapshots(count):
    values = np.random.default_rng(0).normal(size=(2, 9000)).astype("f4")
    return [
        save({"fixed": values[0], "moving": values[1] + (values[0] > 2) * step})
        for step in np.arange(count, dtype="f4")
    ]


def test_gc(scene, in_memory):
    for data in (snapshots := _snapshots(3)):
        write(in_memory / "tree/w.safetensors", data)
        Store().put(in_memory / "tree", "r")
    Store().pack()
    Store().resolve("r@{2}")

    def check(returned):
        for entry, data in zip(Store().log("r"), snapshots[::-1], strict=True):
            assert entry.expired or read(Store(), f"{entry.hash}//w.safetensors") == data
        assert Store().verify().is_sound
        Store().gc(keep_last=2, grace=0)
        assert [entry.expired for entry in Store().log("r")] == [False, False, True]
        _assert_sound_and_tidy()

    scene(lambda: Store().gc(keep_last=2, grace=0), check)


def test_retention(scene, in_memory):
    run = in_memory / "run"
    for step in range(3):
        shutil.rmtree(run / "work", ignore_errors=True)
        write(run / f"work/epoch_{step}.safetensors", weights(step))
        write(run / f"work/shard-{step}", f"shard {step}")
        recover(run, writer_gone=True, job_folder=str(run))

    def work():
        upkeep = Upkeep(repository().open())
        upkeep.expirer(Policy("run", keep_last=1)).turn((), gate=list)
        upkeep.collect()

    def check(returned):
        assert Store().verify().is_sound
        work()
        _assert_sound_and_tidy()
        names = [entry.ref.removeprefix("run/work/") for entry in Store().ls()]
        assert names == ["run", "epoch_2.safetensors", "shard-0", "shard-1"]
        assert [len(Store().log(f"run/work/shard-{step}")) for step in (0, 1)] == [1, 1]
        assert read(Store(), "run/work/shard-0") == b"shard 0"
        assert [entry.expired for entry in Store().log("run")] == [False, True, True]

    scene(work, check)


def test_pack(scene):
    snapshots = _snapshots(3)
    for data in snapshots:
        Store().pack(everything=True) if data is snapshots[1] else None
        put(Store(), data, "r")

    def check(returned):
        packed_stores.assert_declared_if_used(Store())
        for _ in range(2):
            assert [read(Store(), entry.hash) for entry in Store().log("r")] == snapshots[::-1]
            _assert_sound_and_tidy()
            assert not Store().pack(everything=True).problems
        assert not list(Store().path.glob("blobs/*/*"))

    scene(lambda: Store().pack(everything=True), check)


def test_recoding_old_pieces(scene):
    packed_stores.make_store_of_version_0_1(Store())

    def check(returned):
        packed_stores.assert_declared_if_used(Store())
        packed_stores.assert_reads_back(Store(), "xor")
        assert not Store().pack().problems
        assert Store().verify().is_sound
        assert packed_stores.versions_of_differences(Store()) == {packed_stores.FEATURE}
        packed_stores.assert_declared_if_used(Store())

    scene(lambda: Store().pack(), check)


def test_pull(scene, in_memory):
    source = Store(in_memory / "source")
    for data in (snapshots := _snapshots(2)):
        write(in_memory / "tree/w.safetensors", data)
        source.put(in_memory / "tree", "r")
    source.pack(everything=True)
    Store().init()

    def check(returned):
        packed_stores.assert_declared_if_used(Store())
        assert Store().verify().is_sound
        assert not Store().pull(source.path).problems
        assert [read(Store(), f"r@{{{n}}}//w.safetensors") for n in (1, 0)] == snapshots

    scene(lambda: Store().pull(source.path), check)


def _stored_run(run):
    write(run / "checkpoint-1/weights", "one")
    write(run / "config.json", "{}")
    write(run / "train.log", "a\n").chmod(0o640)
    (run / "latest").symlink_to("checkpoint-1")
    age(run)
    snapshot(run, "run")
    return contents(run), attributes(run)


def _assert_whole_or_marked(run, *states):
    """A directory that is between two states must say so, or it would get a snapshot."""
    found = contents(run)
    assert found in states or RESTORE_TEMP in found


def test_restore(scene, in_memory):
    wanted, wanted_attributes = _stored_run(run := in_memory / "run")
    shutil.rmtree(run)
    os.rename(in_memory / "store", hub := in_memory / "hub")
    Store().init()

    def restore():
        Store(remote=str(hub)).restore("run")

    def check(returned):
        _assert_whole_or_marked(run, wanted, *([] if returned else [{}]))
        assert all(data == wanted[name] for name, data in _visible(run).items())
        restore()
        found = attributes(run)
        assert contents(run) == wanted
        assert {name: found[name] for name in wanted} == {n: wanted_attributes[n] for n in wanted}
        _assert_sound_and_tidy()

    scene(restore, check)


@pytest.mark.parametrize("first", range(3 if IS_LONG else 1))
def test_forced_restore(scene, in_memory, first):
    sequels = itertools.islice(itertools.cycle(["restore", "recover", "undo"]), first, None)
    wanted, _ = _stored_run(run := in_memory / "run")
    shutil.rmtree(run / "checkpoint-1")
    write(run / "config.json", '{"edited": 1}')
    (run / "train.log").unlink()
    write(run / "train.log/inner", "in the way")
    (run / "latest").unlink()
    (run / "latest").symlink_to("nowhere")
    old = contents(run)

    def restore():
        Store().restore("run", force=True)

    def check(returned):
        _assert_whole_or_marked(run, wanted, *([] if returned else [old]))
        Store().gc(grace=0)
        then = next(sequels)
        if then == "recover":
            _repair(run)
        if then != "undo":
            restore()
            assert contents(run) == wanted
        with contextlib.suppress(NotFoundError):  # It was stopped before it changed anything.
            undo(run)
            assert RESTORE_BEGUN not in disk.list_names(f"{run}/{RESTORE_TEMP}")
        assert _visible(run) == old

    scene(restore, check)


def test_undo_of_a_restore(scene, in_memory):
    _stored_run(run := in_memory / "run")
    shutil.rmtree(run / "checkpoint-1")
    (run / "latest").unlink()
    (run / "latest").symlink_to("nowhere")
    old = contents(run)
    Store().restore("run", force=True)

    def check(returned):
        _undo_all(run)
        assert _visible(run) == old

    scene(lambda: undo(run), check)


def _visible(run):
    return {name: data for name, data in contents(run).items() if disk.TEMP_PREFIX not in name}


def _repair(run):
    return recover(run, writer_gone=True, ingest=False)


def _repaired_copy(run, tmp_path):
    shutil.copytree(run, copy := tmp_path / "copy", symlinks=True)
    recover(copy, Store(tmp_path / "other"), writer_gone=True, ingest=False)
    return contents(copy)


def _assert_old_or_new(run, old, new):
    for name, data in _visible(run).items():
        if HELD_PREFIX in name:  # on its way into the store
            assert data in old.values()
            continue
        # A tail is cut and then ended in place, so it may be seen in between.
        is_cut = name.endswith(".jsonl") and new[name].startswith(data) if name in new else False
        assert is_cut or data in (old.get(name), new.get(name)), name


def _undo_all(run):
    for _ in range(9):
        try:
            undo(run)
        except NotFoundError:
            return
    raise AssertionError("there is always more to undo")


@pytest.mark.parametrize("build", WRECKS.values(), ids=WRECKS)
def test_each_repair(scene, in_memory, tmp_path, build):
    build(run := in_memory / "run")
    old, new = contents(run), _repaired_copy(run, tmp_path)
    Store().init()

    def check(returned):
        _assert_old_or_new(run, old, new)
        Store().gc(grace=0)
        assert all(outcome.rule == "tokens-incomplete" for outcome in left(_repair(run)))
        assert contents(run) == new
        _undo_all(run)
        if NPZ in new:
            assert {n: d for n, d in contents(run).items() if n != NPZ}.items() <= old.items()
        else:
            assert contents(run) == old

    scene(lambda: _repair(run), check)


@pytest.mark.parametrize("build", WRECKS.values(), ids=WRECKS)
def test_each_undo(scene, in_memory, build):
    build(run := in_memory / "run")
    old = contents(run)
    _repair(run)
    new = contents(run)

    def check(returned):
        _undo_all(run)
        found = _visible(run)
        if NPZ in new:
            assert found.pop(NPZ) == new[NPZ] and found.items() <= old.items()
            assert "l3_census_raw.tmp/_metadata.jsonl" in found
        else:
            assert found == old

    scene(lambda: undo(run), check)


@pytest.mark.parametrize("first", [12, 24, 36])
def test_the_recovery_of_a_killed_recovery(scene, in_memory, tmp_path, first):
    WRECKS["empty_tensor"](run := in_memory / "run")
    new = _repaired_copy(run, tmp_path)
    Store().init()
    assert faults.attempt(lambda: _repair(run), first, "kill") is False

    def check(returned):
        assert not left(_repair(run)) and contents(run) == new

    scene(lambda: _repair(run), check)


def test_a_killed_repair_is_dropped_if_the_job_has_moved_on(in_memory, monkeypatch):
    monkeypatch.setenv("RUNSTOW_STORE", str(in_memory / "store"))
    for point in range(1000):
        disk.remove(str(Store().path))
        WRECKS["glued_lines"](run := in_memory / "run")
        if faults.attempt(lambda run=run: _repair(run), point, "kill") is None:
            break
        with open(run / "events.jsonl", "ab") as log:
            log.write(b'{"a":3}\n')
        _repair(run)
        assert contents(run) == {"events.jsonl": b"".join(b'{"a":%d}\n' % n for n in range(4))}
    assert 20 < point < 999

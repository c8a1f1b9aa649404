"""Power cuts, full disks and reflinks, on ext4 and XFS."""

import os
import shutil

import faults
import packed_stores
import pytest
import scenes
from helpers import age, cli, contents, entries, left, put, read, recover, undo, write
from scenes import NPZ, WRECKS
from stored_runs import attributes, snapshot

from runstow.store import Store
from runstow.store.core import opening
from runstow.store.system import disk


def _puts(image, tmp_path, weaken=lambda: None):
    for number in range(60):  # enough for one syncfs to stand for their fsyncs
        write(tmp_path / f"tree/{number % 3}/{number}", b"%d" % number)
    write(tmp_path / "file", os.urandom(1_200_000))

    def work():
        weaken()
        for name in ("file", "tree"):
            Store().put(tmp_path / name, f"a/{name}")
            Store().tag(f"tags/{name}", f"a/{name}")
            write(tmp_path / "acknowledged" / name, "")

    def check(_):
        for name in disk.list_names(str(tmp_path / "acknowledged")):
            assert entries(Store(), f"a/{name}") and entries(Store(), f"tags/{name}"), "lost"
        assert not opening.exists(Store()._root) or Store().verify().is_sound, "lost"
        assert read(Store(), Store().put(tmp_path / "file")) == (tmp_path / "file").read_bytes()

    faults.power_cuts(image, lambda: disk.remove(str(tmp_path / "acknowledged")), work, check, 5)


def test_what_was_acknowledged_survives_a_power_cut(image, tmp_path):
    _puts(image, tmp_path)


def test_that_test_fails_without_fsync(image, tmp_path):
    def weaken():
        os.fsync = lambda _: None
        disk.sync_many = lambda *_: None

    with pytest.raises(AssertionError, match="lost"):
        _puts(image, tmp_path, weaken)


@pytest.mark.parametrize("wreck", ["short_layer", "empty_tensor", "half_trainer_checkpoint"])
def test_a_repair_survives_a_power_cut(image, tmp_path, wreck):
    WRECKS[wreck](model := tmp_path / "model")
    old, run = contents(model), image.path / "run"
    recover(model, Store(tmp_path / "other"), writer_gone=True)

    def check(returned):
        assert not returned or contents(run) == contents(model)
        assert not left(recover(run, writer_gone=True)) and contents(run) == contents(model)
        assert Store().verify().is_sound
        undo(run)
        assert NPZ in contents(run) or contents(run) == old

    faults.power_cuts(
        image, lambda: WRECKS[wreck](run), lambda: recover(run, writer_gone=True), check
    )


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_restore_survives_a_power_cut(image, tmp_path, is_forced):
    model, run = tmp_path / "model", image.path / "runs/run"
    write(model / "checkpoint-1/weights", os.urandom(1_200_000))
    write(model / "config.json", "{}")
    (model / "latest").symlink_to("checkpoint-1")
    age(model)

    def prepare():
        snapshot(model, "run")
        if is_forced:
            write(run / "config.json", "mine")

    def restore():
        Store().restore("run", run, force=is_forced)

    def check(returned):
        if returned:
            assert attributes(run) == attributes(model) or is_forced
        else:
            restore()
        assert contents(run) == contents(model) and Store().verify().is_sound
        if is_forced:
            undo(run)
            assert contents(run) == {"config.json": b"mine"}

    faults.power_cuts(image, prepare, restore, check)


def test_pack_and_gc_survive_a_power_cut(image):
    snapshots = [scenes.weights(0, 30_000)[:-4] + bytes([n] * 4) for n in range(3)]

    def work():
        Store().pack(everything=True)
        Store().gc(keep_last=2, grace=0)

    def check(_):
        packed_stores.assert_declared_if_used(Store())
        assert Store().verify().is_sound
        assert [read(Store(), f"r@{{{n}}}") for n in (1, 0)] == snapshots[1:]

    faults.power_cuts(image, lambda: [put(Store(), data, "r") for data in snapshots], work, check)


def test_recoding_survives_a_power_cut(image):
    def check(_):
        packed_stores.assert_declared_if_used(Store())
        packed_stores.assert_reads_back(Store(), "xor")

    def prepare():
        packed_stores.make_store_of_version_0_1(Store())

    faults.power_cuts(image, prepare, lambda: Store().pack(), check)


def test_on_a_full_disk_nothing_is_lost_and_gc_works(image):
    for number in range(3):
        put(Store(), bytes([number]) * 3_000_000, "r")
    image.fill()
    assert "space" in cli("put", write("new", os.urandom(2_000_000)), "--ref", "r", code=1).err
    assert Store().resolve("r").stat().st_size == 3_000_000
    assert "6.0 MB" in cli("gc", "--keep-last", "1").out
    cli("put", "new", "--ref", "r")
    cli("verify")


def test_on_a_full_disk_setting_aside_works_and_publishing_says_what_it_needs(image):
    Store().init()
    WRECKS["half_trainer_checkpoint"](run := image.path / "run")
    write(run / "checkpoint-10/optimizer.pt", bytes(3_000_000))
    scenes.layer(census := image.path / "census", fields={"x": scenes.np.ones((15, 99_000), "f2")})
    before = contents(census)
    image.fill()
    assert "3.0 MB is needed" in cli("recover", census, "--writer-gone", code=3).out
    assert contents(census) == before
    cli("recover", run, "--writer-gone", "--no-ingest")
    assert os.listdir(run) == ["checkpoint-5"]


def test_a_reflink_takes_no_data_blocks_and_is_its_own_copy(image):
    if image.kind != "xfs":
        pytest.skip("ext4 has no reflinks")
    Store().init()
    path = write(image.path / "model.pt", data := os.urandom(40 << 20))
    image.settle()
    free = shutil.disk_usage(image.path).free
    Store().put(path, "r")
    assert free - shutil.disk_usage(image.path).free < 1 << 20
    with open(path, "r+b") as file:
        file.write(b"overwritten")
    assert read(Store(), "r") == data


def test_a_record_that_was_pushed_before_it_was_synced_survives_a_power_cut(
    image, tmp_path, monkeypatch
):
    remote = f"file://{tmp_path}/remote"
    put(Store(), b"first", "r")
    put(Store(), b"second", "second")
    with monkeypatch.context() as patches:
        patches.setattr(disk, "sync", lambda fd: None)
        Store().tag("r", "second")
    Store().push(remote)
    image.cut_power()
    assert read(Store(), "r") == b"second"

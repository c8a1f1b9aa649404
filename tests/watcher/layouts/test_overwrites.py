"""Checkpoints that a kill tore as the job overwrote them, and single files of a series."""

import io
import shutil
import time
import zipfile

import numpy as np
import pytest
import scenes
from aftermath import record_death, recover_dead, recover_unchanged
from helpers import age, cli, contents, left, recover, undo, versions, write
from scenes import chop


def _state(step, **more):
    return scenes.torch_bytes({"global_step": step, "optimizer": {"lr": 1}} | more)


def _save(path, data, seconds_ago=0):
    age(write(path, data), seconds_ago)
    return path


@pytest.mark.parametrize("name", ["ckpt.pt", "weights/last.pt", "last.pth.tar", "gpt2.pt"])
def test_the_newest_whole_version_is_put_back(run, name):
    for step in (100, 200):
        path = write(run / name, _state(step))
        recover(run)
    mtime_ns = path.stat().st_mtime_ns
    write(path, _state(300)[:-50])
    repaired, *others = recover_dead(run)
    assert "put back step 200" in repaired.text and not left(others)
    assert path.read_bytes() == _state(200) and path.stat().st_mtime_ns == mtime_ns
    undo(run)
    assert path.read_bytes() == _state(300)[:-50]


@pytest.mark.parametrize("name", ["features.npy", "last_hidden.pt", "model.safetensors"])
def test_an_older_result_never_passes_for_the_new_one(run, name):
    whole = {
        "features.npy": scenes.npy(np.arange(9)),
        "last_hidden.pt": scenes.torch_bytes([1]),
        "model.safetensors": scenes.weights(1),
    }[name]
    write(run / name, whole)
    recover(run)
    chop(run / name, 9)
    record_death(run, run / name)
    (outcome,) = recover_unchanged(run)
    assert "runstow get" in outcome.command and not outcome.blocks_resume


def test_a_live_jobs_open_log_protects_its_checkpoint(run):
    path = write(run / "checkpoints/ckpt.pt", _state(1))
    recover(run)
    chop(path, 50)
    with open(run / "train.log", "a"):
        assert [outcome.state for outcome in recover_unchanged(run)] == ["running"]


def test_without_a_stored_version_no_job_starts(run):
    write(run / "ckpt.pt", _state(1)[:-50])
    cli("run", run, "--", "touch", "started", code=125)
    assert (run / "ckpt.pt").exists() and not (run.parent / "started").exists()


def test_a_job_that_died_in_its_first_save_can_begin_again(run):
    record_death(run, write(run / "ckpt.pt", _state(1)[:-50]))
    assert not left(recover_dead(run)) and not (run / "ckpt.pt").exists()


def test_a_death_beside_another_whole_checkpoint_is_no_first_save(run):
    write(run / "best.pt", _state(1))
    record_death(run, write(run / "last.pt", _state(2)[:-50]))
    assert recover_unchanged(run)[0].blocks_resume


@pytest.mark.parametrize("how", ["replaced", "emptied", "elsewhere"])
def test_another_experiments_version_is_never_put_back(run, how):
    first = run.parent / "other/run" if how == "elsewhere" else run
    write(first / "ckpt.pt", _state(900))
    recover(first)
    if how == "replaced":
        shutil.rmtree(run)
    elif how == "emptied":
        (run / "ckpt.pt").unlink()
        write(run / "config.yaml", "lr: 2")
        recover(run)
    write(run / "ckpt.pt", _state(1)[:-50])
    assert recover_unchanged(run)[0].blocks_resume


def _zip(step):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("data", str(step) * 40)
    return out.getvalue()


@pytest.mark.parametrize(
    ("pattern", "build"),
    [("epoch_{}.pt", _state), ("ppo_{}00_steps.zip", _zip), ("epoch={0}-step={0}0.ckpt", _state)],
)
def test_a_torn_file_goes_only_above_a_whole_one(run, pattern, build):
    for step in (6, 8):
        write(run / pattern.format(step), build(step)[:-30])
    write(run / pattern.format(7), build(7))
    (older,) = left(recover_dead(run))
    assert older.path.endswith(pattern.format(6)) and not older.blocks_resume
    assert set(contents(run)) == {pattern.format(6), pattern.format(7)}


def test_weights_and_optimizer_are_put_back_together(run):
    _save(run / "model.pt", scenes.torch_bytes({"w": 1}), 20)
    _save(run / "optimizer.pt", _state(1), 19)
    recover(run)
    before = contents(run)
    write(run / "model.pt", scenes.torch_bytes({"w": 2}))
    recover(run)  # between the two files of a save
    write(run / "optimizer.pt", _state(2)[:-50])
    assert not left(recover_dead(run)) and contents(run) == before


ACCELERATE_FILES = ("model.safetensors", "optimizer.bin", "random_states_0.pkl")


def _accelerate_save(folder, step, files=3):
    for index, name in enumerate(ACCELERATE_FILES[:files]):
        data = scenes.weights(step) if index == 0 else _state(step)
        _save(folder / name, data, 100 - 10 * step - index)
    return folder


@pytest.mark.parametrize("files", [1, 2])
def test_a_folder_that_a_job_died_overwriting_is_put_back(run, store, files):
    folder = _accelerate_save(run / "state", 1)
    recover(run)
    before = contents(run)
    _accelerate_save(folder, 2, files)
    assert "newer than random_states_0.pkl" in recover_unchanged(run)[0].text
    record_death(run, folder / "model.safetensors")
    assert not left(recover_dead(run)) and contents(run) == before
    assert store.resolve("run/state/model.safetensors").read_bytes() == scenes.weights(1)


def test_a_copy_of_such_a_folder_may_have_its_mtimes_in_any_order(run):
    age(_accelerate_save(run / "state", 1) / "random_states_0.pkl")
    assert not recover_unchanged(run) and not recover_unchanged(run)


def test_such_a_folder_goes_if_the_job_died_in_its_first_save(run):
    write(run / "train.log", "1\n")
    folder = _accelerate_save(run / "state", 1, files=2)
    before = versions(run)
    record_death(run, folder / "optimizer.bin")
    assert not left(recover_dead(run)) and not folder.exists()
    undo(run)
    assert versions(run).keys() == before.keys()


def _now():
    """A time that lies clearly between the files before it and those after."""
    time.sleep(0.03)
    now = time.time()
    time.sleep(0.03)
    return now


@pytest.mark.parametrize("has_new_snapshot", [False, True])
@pytest.mark.parametrize("deleted", ["*", "ckpt.pt"])
def test_nothing_is_put_back_into_a_run_that_was_emptied(run, deleted, has_new_snapshot):
    write(run / "ckpt.pt", _state(100))
    write(run / "train.log", "old")
    recover(run)
    for path in list(run.glob(deleted)):
        path.unlink()
    started = _now()
    write(run / "train.log", "new")
    path = write(run / "ckpt.pt", _state(1)[:-50])
    if has_new_snapshot:
        with open(path, "ab"):
            recover(run)
    record_death(run, path, started)
    assert not left(recover_dead(run))
    assert contents(run).get("ckpt.pt") == (None if deleted == "*" else _state(100))


def test_a_first_save_of_two_files_is_set_aside_whole(run):
    for _ in range(2):
        started = _now()
        write(run / "model.pt", scenes.torch_bytes([started]))
        recover(run)
        record_death(run, write(run / "optimizer.pt", _state(1)[:-50]), started)
        assert not left(recover_dead(run)) and not contents(run)


def test_weights_that_were_saved_before_stay_when_the_first_optimizer_is_torn(run):
    started = _now()
    for epoch in range(2):
        write(run / "model.pt", scenes.torch_bytes([epoch]))
        recover(run)
    record_death(run, write(run / "optimizer.pt", _state(1)[:-50]), started)
    assert recover_unchanged(run)


@pytest.mark.parametrize(
    ("state", "seconds_later", "stays"),
    [({"w": 1}, 0, False), ({"w": 1}, 20, True), ({"optimizer": 1}, 0, True)],
)
def test_a_whole_first_folder_goes_only_if_the_job_may_have_died_in_it(
    run, state, seconds_later, stays
):
    path = write(run / "step_100/model.pt", scenes.torch_bytes(state))
    record_death(run, path, seconds_later=seconds_later)
    recover_dead(run)
    assert path.exists() == stays

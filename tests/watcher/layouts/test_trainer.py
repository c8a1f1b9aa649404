"""The Hugging Face Trainer's checkpoint-N folders."""

import os
import shutil

import pytest
from aftermath import recover_dead, recover_unchanged
from helpers import age, left, recover, versions, write
from scenes import chop, trainer_checkpoint
from snapshotting import files_in

from runstow.store.system import progress


def test_checkpoints_enter_once_and_in_order(run, store):
    for step in (100, 20, 3):  # as a copy might write them
        trainer_checkpoint(run, step)
    recover(run)
    store.tag("run/checkpoints", "run/checkpoints@{step=20}")
    age(trainer_checkpoint(run, 50))
    (run / "checkpoint-3/config.json").touch()
    for path in store.path.glob("cache/*/*"):
        if path.is_file():
            path.unlink()
    recover(run)
    assert [(entry.op, entry.meta["step"]) for entry in store.log("run/checkpoints")] == [
        ("tag", 20),
        ("agent", 100),
        ("agent", 20),
        ("agent", 3),
    ]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: write(folder / "trainer_state.json", "{"),
        lambda folder: chop(folder / "model.safetensors", 1),
        lambda folder: write(folder / "optimizer.pt", b""),
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: write(
            folder / "model.safetensors.index.json", '{"weight_map": {"w": "absent.safetensors"}}'
        ),
    ],
)
def test_a_half_written_trainer_checkpoint_goes_only_above_a_whole_one(run, damage):
    damage(trainer_checkpoint(run, 10))
    damage(trainer_checkpoint(run, 15))
    assert recover_unchanged(run)[0].blocks_resume
    before = versions(trainer_checkpoint(run, 5))
    assert not left(recover_dead(run))
    assert os.listdir(run) == ["checkpoint-5"] and versions(run / "checkpoint-5") == before


def test_a_checkpoint_that_rotation_deletes_meanwhile_is_not_an_error(run, store):
    old = trainer_checkpoint(run, 5)
    trainer_checkpoint(run, 10)

    def rotate_once_reading_begins(size_bytes):
        if size_bytes > 0:
            shutil.rmtree(old, ignore_errors=True)

    with progress.listening(rotate_once_reading_begins):
        assert not left(recover(run))
    assert [entry.meta["step"] for entry in store.log("run/checkpoints")] == [10]


def test_two_runs_with_one_name_are_both_stored(run, store):
    age(trainer_checkpoint(run / "b/out", 1))
    trainer_checkpoint(run / "a/out", 2)
    recover(run / "a/out")
    assert "--name" in recover(run / "b/out")[0].text and len(store.log("out/checkpoints")) == 2


@pytest.mark.parametrize("name", ["state.pkl", "params/0.msgpack", "model.pth.tar", "state.json"])
def test_another_framework_s_folders_are_stored_and_block_no_job(run, store, name):
    for path in ("checkpoint-1/config.json", f"checkpoint-1/{name}", "checkpoint-2/config.json"):
        write(run / path, "{}")
    assert not left(recover_dead(run))
    assert set(files_in(store, "run")) == {"checkpoint-1/config.json", f"checkpoint-1/{name}"}


def test_a_first_save_that_died_before_its_weights_is_still_the_trainer_s(run):
    for name in ("config.json", "generation_config.json", ".tmpAb12Cd", "rng_state_1.txt"):
        write(run / "checkpoint-1" / name, "{}")
    assert recover_unchanged(run)[0].blocks_resume

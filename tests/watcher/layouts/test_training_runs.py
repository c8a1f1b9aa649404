import csv
import json
import os
import shutil
import time

import numpy as np
import pytest
import scenes
from helpers import age, cli, contents, left, recover, rot, versions, write
from scenes import checkpoint, chop, token_dataset, trainer_checkpoint

from runstow.store.system import progress


def _recover(run, **mode):
    return recover(run, writer_gone=True, **mode)


def _assert_points_at(run, record):
    assert json.loads((run / "checkpoints/latest.json").read_text()) == record
    with open(run / "checkpoints/checkpoint_inventory.csv", newline="") as file:
        last = {row["checkpoint"]: row for row in csv.DictReader(file)}
    assert last[record["checkpoint"]] == {key: str(value) for key, value in record.items()}


def _unchanged(run):
    before = versions(run)
    outcomes = left(_recover(run))
    assert versions(run) == before
    return outcomes


@pytest.mark.parametrize(
    "saves", [[], [(2, "a")], [(4, "earlier")]], ids=["missing", "behind", "stale"]
)
def test_the_pointer_moves_to_the_newest_usable(run, saves):
    for step, stamp in saves:
        checkpoint(run, step, stamp)
    record = checkpoint(run, 4, point=False)
    assert not left(_recover(run))
    _assert_points_at(run, record)


def test_the_inventory_gains_its_row(run):
    checkpoint(run, 2)
    record = checkpoint(run, 4, listed=False)
    _recover(run)
    _assert_points_at(run, record)


def test_a_rollback_by_hand_stands(run):
    record = checkpoint(run, 2)
    checkpoint(run, 4)
    write(run / "checkpoints/latest.json", json.dumps(record))
    assert not _unchanged(run)


def test_a_flipped_bit_sends_the_run_one_checkpoint_back(run):
    record = checkpoint(run, 2)
    rot(path := run / "checkpoints" / checkpoint(run, 4)["checkpoint"])
    assert not left(_recover(run)) and not path.exists()
    _assert_points_at(run, record)


def test_a_checkpoint_with_a_recorded_hash_is_restored(run):
    path = run / "checkpoints" / checkpoint(run, 2)["checkpoint"]
    _recover(run)
    before = contents(run)
    write(path, b"")
    assert not left(_recover(run)) and contents(run) == before


def test_without_a_usable_checkpoint_nothing_changes(run):
    checkpoint(run, 2)
    write(run / "metrics.csv", "edited")
    (outcome,) = _unchanged(run)
    assert "no usable checkpoint" in outcome.text and outcome.blocks_resume


def test_a_finished_run_is_only_reported_on(run):
    checkpoint(run, 2)
    chop(run / "checkpoints" / checkpoint(run, 4)["checkpoint"], 9)
    for name in ("run_complete.json", "events.jsonl", "probe.csv"):
        write(run / name, "{}")
    assert [outcome.rule for outcome in _unchanged(run)] == ["damaged-file", "log-tail"]


def test_an_emptied_file_gets_the_command_for_its_stored_copy(run):
    checkpoint(run, 2)
    path = write(run / "manifest.json", '{"seed": 1}')
    _recover(run)
    write(path, "")
    (outcome,) = _unchanged(run)
    cli(*outcome.command.split()[1:])
    assert path.read_text() == '{"seed": 1}'


def test_another_programs_checkpoints_are_stored_and_left_alone(run, store):
    write(run / "checkpoints/checkpoint_step_7.pt", scenes.torch_bytes({"step": 7}))
    write(run / "run_complete.json", "{}")
    assert not _unchanged(run) and store.log("run/checkpoints")[0].meta == {"step": 7}


def test_no_pickle_is_run(run, store):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(run / "sprung"),)

    write(run / "model.pt", scenes.torch_bytes({"step": 1, "trap": Trap()}))
    assert not _unchanged(run)
    fields = store.show("run/model.pt", check=True)["fields"]
    assert fields["step"] == 1 and fields["trap"].startswith("<mkdir ")
    assert not (run / "sprung").exists()


def test_checkpoints_enter_once_and_in_order(run, store):
    for step in (100, 20, 3):  # as a copy might write them
        trainer_checkpoint(run, step)
    recover(run)
    store.tag("run/checkpoints", "run/checkpoints@{step=20}")
    age(trainer_checkpoint(run, 50))
    (run / "checkpoint-3/config.json").touch()
    for path in store.path.glob("cache/*/*"):
        path.unlink() if path.is_file() else None
    recover(run)
    assert [(e.op, e.meta["step"]) for e in store.log("run/checkpoints")] == [
        ("tag", 20),
        ("agent", 100),
        ("agent", 20),
        ("agent", 3),
    ]


def test_a_rescan_takes_back_no_rm(run, store):
    write(run / "w.safetensors", scenes.weights(0))
    recover(run)
    store.rm("run/w.safetensors")
    (run / "w.safetensors").touch()
    recover(run)
    assert store.ls() == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: write(d / "trainer_state.json", "{"),
        lambda d: chop(d / "model.safetensors", 1),
        lambda d: write(d / "optimizer.pt", b""),
        lambda d: (d / "model.safetensors").unlink(),
        lambda d: write(
            d / "model.safetensors.index.json", '{"weight_map": {"w": "absent.safetensors"}}'
        ),
    ],
)
def test_a_half_written_trainer_checkpoint_goes_only_above_a_whole_one(run, damage):
    damage(trainer_checkpoint(run, 10))
    assert _unchanged(run)[0].blocks_resume
    before = versions(trainer_checkpoint(run, 5))
    assert not left(_recover(run))
    assert os.listdir(run) == ["checkpoint-5"] and versions(run / "checkpoint-5") == before


def test_a_checkpoint_that_rotation_deletes_meanwhile_is_no_error(run, store):
    old = trainer_checkpoint(run, 5)
    trainer_checkpoint(run, 10)
    with progress.listening(lambda size: size > 0 and shutil.rmtree(old, ignore_errors=True)):
        assert not left(recover(run))
    assert [entry.meta["step"] for entry in store.log("run/checkpoints")] == [10]


def test_lightning_checkpoints_form_a_series(run, store):
    for step in (5, 9):
        write(run / "checkpoints/last.ckpt", scenes.torch_bytes({"global_step": step, "epoch": 0}))
        recover(run)
    chop(run / "checkpoints/last.ckpt", 30)
    assert "runstow get" in _unchanged(run)[0].command
    assert [entry.meta["step"] for entry in store.log("run/checkpoints")] == [9, 5]


def test_distributed_checkpoints(run, store, torch):
    from torch.distributed import checkpoint as distributed

    with pytest.warns(UserWarning):
        for folder in ("step_4", "step_8", "final"):
            distributed.save({"w": torch.rand(3)}, checkpoint_id=run / folder)
    os.utime(next(run.glob("step_8/*.distcp")), (time.time() + 1,) * 2)
    (outcome,) = _unchanged(run)
    assert "newer than its .metadata" in outcome.text
    assert [(entry.ref, entry.meta) for entry in store.ls()] == [
        ("run/checkpoints", {"step": 4}),
        ("run/final", {}),
    ]


def test_loose_files_are_stored_when_whole_and_closed(run, store):
    write(run / "a/good.npy", scenes.npy(np.arange(3)))
    write(run / "a/config.yaml", "lr: 1")
    write(run / ".git/x.npy", b"")
    write(run / "bad.safetensors", (1 << 40).to_bytes(8, "little") + b"{}")
    (run / "link.npy").symlink_to("a/good.npy")
    filling = np.lib.format.open_memmap(run / "mapped.npy", "w+", shape=(9,))
    assert [outcome.rule for outcome in _unchanged(run)] == ["damaged-file"]
    assert [entry.ref for entry in store.ls()] == ["run/a/config.yaml", "run/a/good.npy"]
    del filling
    assert recover(run)[-1].ref == "run/mapped.npy"


def _unfilled(run):
    size = (run / "tokens.npy").stat().st_size
    for length in (128, size):
        os.truncate(run / "tokens.npy", length)


@pytest.mark.parametrize(
    "damage",
    [
        _unfilled,
        lambda run: write(run / "tokens.npy", scenes.npy(np.ones(999, "u2"))),
        lambda run: chop(run / "epoch_1/resp_len.npy", 8),
        lambda run: (run / "epoch_1/inst_len.npy").unlink(),
        lambda run: write(run / "epoch_0/inst_len.npy", scenes.npy(np.full(3000, 5))),
    ],
)
def test_a_broken_token_dataset_fails_loudly(run, store, damage):
    token_dataset(run)
    recover(run)
    whole = contents(run)
    damage(run)
    assert "runstow get" in left(_recover(run))[0].command
    assert not (run / "metadata.json").exists() and contents(store.resolve("run")) == whole


def test_token_files_that_are_merely_out_of_order_stay(run):
    token_dataset(run)
    age(run / "epoch_0", 500_000)
    (run / "tokens.npy").touch()
    assert [outcome.rule for outcome in _unchanged(run)] == ["tokens-order"]


def test_logs_in_a_subfolder_belong_to_their_run(run):
    checkpoint(run, 2)
    write(run / "eval/metrics.jsonl", '{"a')
    with open(run / "train.log", "w"):
        assert _unchanged(run)[0].state == "running"
    for name in ("run_complete.json", "events.jsonl"):
        write(run / name, "{}\n")
    assert "finished" in _unchanged(run)[0].text


def test_the_temp_of_a_first_save_is_set_aside(run):
    temp = write(run / f"checkpoints/checkpoint_step_000002.pt.tmp-{scenes.NO_SUCH_PID}", "half")
    assert not left(_recover(run)) and not temp.exists()


def test_two_runs_with_one_name_are_both_stored(run, store):
    age(trainer_checkpoint(run / "b/out", 1))
    trainer_checkpoint(run / "a/out", 2)
    recover(run / "a/out")
    assert "--name" in recover(run / "b/out")[0].text and len(store.log("out/checkpoints")) == 2


def test_a_symlinked_checkpoint_folder_is_named(run):
    (run / "checkpoints").symlink_to(run.parent)
    assert "symlink" in cli("recover", run).out

"""The producers' numbers in the meta of checkpoints and snapshots."""

import json
import math
import shutil

import numpy as np
import pytest
from helpers import age, left, recover, write
from scenes import torch_bytes, trainer_checkpoint, weights
from scored_runs import callback, evaluated_checkpoint, lightning_checkpoint

from runstow.store.history.metrics import MAX_METRICS
from runstow.store.writers import Checkpointer


def _meta_by_name(store, ref):
    return {entry.name: entry.meta for entry in store.log(ref)}


def test_an_evaluation_counts_only_for_the_weights_that_it_measured(run, store):
    for step in (5, 10, 15):
        evaluated_checkpoint(run, step, {10: 0.5}, best=10 if step >= 10 else None)
    recover(run)
    best = {"best_checkpoint": "checkpoint-10"}
    stale = {"step": 15, "earlier_eval_step": 10, "earlier_eval_loss": 0.5} | best
    assert _meta_by_name(store, "run/checkpoints") == {
        "checkpoint-5": {"step": 5},
        "checkpoint-10": {"step": 10, "eval_loss": 0.5} | best,
        "checkpoint-15": stale,
    }
    assert store.log("run")[0].meta == stale | {"checkpoint": "checkpoint-15"}


def test_each_evaluation_set_counts_and_losses_outlast_the_limit(run, store):
    classes = {f"eval_a_f1_{number}": 0.5 for number in range(200)}
    history = [{"step": 1, "loss": 3.0}, {"step": 1} | classes, {"step": 1, "eval_b_loss": 2.0}]
    state = {"global_step": 1, "log_history": history}
    write(trainer_checkpoint(run, 1) / "trainer_state.json", json.dumps(state))
    recover(run)
    meta = store.log("run/checkpoints")[0].meta
    assert (meta["eval_b_loss"], meta["eval_a_f1_0"], len(meta)) == (2.0, 0.5, 1 + MAX_METRICS)


@pytest.mark.parametrize("history", [None, 7, [3, {"step": [], "eval_loss": "low"}], {"a": 1}])
def test_a_state_of_another_shape_is_stored_without_metrics(run, store, history):
    state = {"global_step": 1, "log_history": history, "best_model_checkpoint": 4}
    write(trainer_checkpoint(run, 1) / "trainer_state.json", json.dumps(state))
    assert not left(recover(run))
    assert store.log("run/checkpoints")[0].meta == store.log("run")[0].meta == {"step": 1}


def test_a_file_whose_numbers_can_t_be_read_is_stored(run, store):
    np.savez(run / "arrays.npz", loss=np.zeros(3))
    shutil.move(run / "arrays.npz", run / "ckpt.pt")  # a zip, but not torch's
    assert not left(recover(run))
    assert store.log("run/ckpt.pt")[0].meta == store.log("run")[0].meta == {}


def test_a_plain_file_gives_its_top_level_numbers_of_every_kind(run, store, torch):
    numbers = {
        "iter_num": 2000,
        "best_val_loss": torch.tensor(1.5),
        "view": torch.arange(5)[3],
        "half": torch.tensor(0.25, dtype=torch.bfloat16),
        "accuracy": np.float64(0.75),
        "top5": np.float32(0.5),
        "worst": math.inf,
    }
    others = {
        "model": {"w": torch.ones(3), "gain": torch.tensor(2.0)},
        "bn.num_batches_tracked": torch.tensor(7),
        "row": torch.ones(1),
        "done": True,
        "flag": torch.tensor(True),
        "note": "text",
        "seed": 1 << 100,
        "k" * 101: 1,
    }
    write(run / "ckpt.pt", torch_bytes(numbers | others))
    recover(run)
    wanted = {key: float(value) for key, value in numbers.items()}
    assert store.log("run/ckpt.pt")[0].meta == wanted
    assert store.log("run")[0].meta == wanted | {"step": 2000, "checkpoint": "ckpt.pt"}


def test_no_number_takes_a_key_that_runstow_acts_on(run, store, tmp_path):
    data = torch_bytes({"step": 999, "final": 1, "best_checkpoint": 2})
    write(run / "checkpoints/epoch_3.pt", data)
    recover(run)
    renamed = {"saved_step": 999, "saved_final": 1, "saved_best_checkpoint": 2}
    assert store.log("run/checkpoints/epoch_3.pt")[0].meta == renamed
    assert store.log("run")[0].meta["step"] == 3
    store.restore("run/checkpoints", tmp_path / "back")
    assert (tmp_path / "back/epoch_3.pt").read_bytes() == data


def test_a_snapshot_keeps_the_metrics_only_while_their_checkpoint_stays(run, store):
    age(write(run / "model_best.pth.tar", torch_bytes({"acc": 0.9})))
    recover(run)
    write(run / "train.log", "more\n")
    write(run / "final/model.safetensors", weights(1))
    recover(run)
    write(run / "model_best.pth.tar", torch_bytes({"weights": [1]}))
    recover(run)
    assert [entry.meta.get("acc") for entry in store.log("run")] == [None, 0.9, 0.9]


def test_lightning_s_score_counts_only_for_the_step_that_earned_it(run, store, torch):
    folder = run / "checkpoints"
    state = callback("val/loss", {"epoch=0.ckpt": torch.tensor(0.5)})
    age(lightning_checkpoint(folder / "last.ckpt", 10, state | {"last_model_path": "last.ckpt"}))
    age(lightning_checkpoint(folder / "epoch=0.ckpt", 10, state))
    recover(run)
    lightning_checkpoint(folder / "last.ckpt", 20, state)
    recover(run)
    entries = store.log("run/checkpoints")
    assert [(entry.name, entry.meta.get("val/loss")) for entry in entries] == [
        ("last.ckpt", None),
        ("last.ckpt", 0.5),
        ("epoch=0.ckpt", 0.5),
    ]
    assert entries[0].meta["earlier_val/loss"] == 0.5
    assert entries[0].meta["best_checkpoint"] == "epoch=0.ckpt"


def test_two_callbacks_files_of_one_name_are_told_apart(run, store):
    states = [
        callback("loss", {"best.ckpt": 0.5}, "/then/run/by_loss"),
        callback("error", {"best.ckpt": 0.25}, "/then/run/by_error"),
    ]
    lightning_checkpoint(run / "by_loss/best.ckpt", 10, states[0])
    lightning_checkpoint(run / "by_error/best.ckpt", 20, *states)
    recover(run)
    assert store.log("run/by_error/checkpoints")[0].meta == {
        "epoch": 0,
        "step": 20,
        "earlier_loss": 0.5,
        "error": 0.25,
        "best_checkpoint": "../by_loss/best.ckpt",
    }


def test_the_checkpointer_and_the_agent_record_the_same_numbers(run, store, torch):
    with Checkpointer(run, ref="mine", store=store) as checkpointer:
        checkpointer.save(4, {"model_state_dict": {}, "val_loss": torch.tensor(0.5)})
    recover(run)
    wanted = {"step": 4, "val_loss": 0.5}
    assert store.log("mine")[0].meta == store.log("run/checkpoints")[0].meta == wanted

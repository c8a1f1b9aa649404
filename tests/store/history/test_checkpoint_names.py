"""Which names mean a checkpoint, and of which step."""

import pytest

from runstow.store.history.checkpoint_names import checkpoints_among


@pytest.mark.parametrize(
    ("file", "path", "family", "step"),
    [
        ("epoch_7.pt", "epoch_7.pt", "epoch_#.pt", 7),
        ("best_val_step_70.pt", "best_val_step_70.pt", "best_val_step_#.pt", 70),
        ("l3_step_70.npy", "l3_step_70.npy", "l3_step_#.npy", 70),
        ("ppo_2000_steps.zip", "ppo_2000_steps.zip", "ppo_#_steps.zip", 2000),
        ("epoch=2-step=30-a=0.5.ckpt", "epoch=2-step=30-a=0.5.ckpt", "epoch=#-step=#-a=#.ckpt", 30),
        ("global_step70/rank_1.pt", "global_step70", "global_step#", 70),
        ("checkpoint-9/global_step9/a.pt", "checkpoint-9", "checkpoint-#", 9),
        ("70/_CHECKPOINT_METADATA", "70", "#", 70),
        ("checkpoints/70/state/0", "checkpoints/70", "checkpoints/#", 70),
        ("ckpt/step_1.pt", "ckpt/step_1.pt", "ckpt/step_#.pt", 1),
        ("bert_epoch3/ckpt.pt", "bert_epoch3/ckpt.pt", "bert_epoch3/ckpt.pt", None),
        ("final/spiece.model", "final", "final", None),
        ("any/random_states_0.pkl", "any", "any", None),
    ],
)
def test_a_checkpoint_is_known_by_its_name(file, path, family, step):
    assert checkpoints_among([file]) == {file: (path, family, step)}


@pytest.mark.parametrize(
    "file",
    ["l0_features.safetensors", "3/shard.npy", "eval_epoch_3.json", "step_5.png", "footstep1.bin"],
)
def test_layers_shards_and_samples_are_not_checkpoints(file):
    assert checkpoints_among([file]) == {}


def test_a_shard_s_number_is_not_a_step():
    assert checkpoints_among(["ckpt-00001-of-00004.bin"])["ckpt-00001-of-00004.bin"].step is None

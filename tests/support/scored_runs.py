"""Checkpoints with metrics, as the Trainer, Lightning and plain scripts save them."""

import json

from helpers import write
from scenes import torch_bytes, trainer_checkpoint


def evaluated_checkpoint(run, step, losses, best=None):
    """A Trainer's checkpoint. `losses` has all evaluations by step, and `best` is a step."""
    history = [
        {"step": at, "eval_loss": loss, "eval_runtime": 0.1, "eval_samples_per_second": 80.0}
        for at, loss in losses.items()
        if at <= step
    ]
    state = {
        "global_step": step,
        "log_history": history,
        "best_model_checkpoint": best and f"/elsewhere/out/checkpoint-{best}",
    }
    folder = trainer_checkpoint(run, step)
    write(folder / "trainer_state.json", json.dumps(state))
    return folder


def callback(monitor, best_k, folder="/then/run/checkpoints"):
    """A ModelCheckpoint's state. `best_k` has the scores by file name, in the order of saving."""
    paths = {f"{folder}/{name}": score for name, score in best_k.items()}
    return {
        "monitor": monitor,
        "best_model_path": min(paths, key=paths.get),
        "current_score": list(paths.values())[-1],
        "dirpath": folder,
        "best_k_models": paths,
    }


def lightning_checkpoint(path, step, *states):
    callbacks = {f"ModelCheckpoint{number}": state for number, state in enumerate(states)}
    return write(path, torch_bytes({"epoch": 0, "global_step": step, "callbacks": callbacks}))

"""A script that overwrites one ckpt.pt in place."""

import os
import sys

import reporting
import small_model
import torch


def main(folder, steps):
    model, optimizer = small_model.build()
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, "ckpt.pt")
    done = 0
    if os.path.exists(path):
        state = torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"])
        done = state["global_step"]

    for step in range(done + 1, steps + 1):
        reporting.step(step)
        small_model.train_one_step(model, optimizer)
        if step % reporting.SAVE_EVERY == 0:
            state = {
                "global_step": step,
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "random": torch.get_rng_state(),
            }
            reporting.saving(step)
            torch.save(state, path)
            reporting.saved(step)
    small_model.report_weights(model)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

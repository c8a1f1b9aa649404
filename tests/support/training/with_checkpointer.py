"""A job whose checkpoints have a `latest.json`, an inventory, and the hash of its CSV so far."""

import sys
import warnings

import reporting
import small_model

from runstow.store.writers import Checkpointer


def main(folder, steps):
    model, optimizer = small_model.build()
    with Checkpointer(folder, compatibility={"data_hash": "random"}) as saver:
        # It would only warn if it had to fall back on an older checkpoint, or start the CSV over.
        with warnings.catch_warnings(action="error"):
            state = saver.load()
        if state:
            model.load_state_dict(state["model_state_dict"])
            optimizer.load_state_dict(state["optimizer_state_dict"])

        for step in range(state["next_step"] if state else 1, steps + 1):
            reporting.step(step)
            saver.log({"step": step, "loss": small_model.train_one_step(model, optimizer)})
            if step % reporting.SAVE_EVERY == 0:
                parts = {"model_state_dict": model, "optimizer_state_dict": optimizer}
                reporting.saving(step)
                saver.save(step, {key: part.state_dict() for key, part in parts.items()})
                reporting.saved(step)
    small_model.report_weights(model)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

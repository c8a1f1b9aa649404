"""A JAX job on Orbax's CheckpointManager, which saves in the background and keeps two."""

import os
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import reporting

WIDTH = 256


@jax.jit
def _train_one_step(state, batch):
    def loss(weights):
        return ((batch @ weights - batch[:, ::-1]) ** 2).mean()

    momentum = 0.9 * state["momentum"] + jax.grad(loss)(state["weights"])
    return {"weights": state["weights"] - 0.1 * momentum, "momentum": momentum}


def _random(seed, rows):
    return np.random.default_rng(seed).standard_normal((rows, WIDTH), dtype=np.float32)


def main(folder, steps):
    state = jax.device_put({"weights": _random(0, WIDTH), "momentum": 0 * _random(0, WIDTH)})
    begun = []
    background = ocp.AsyncOptions(post_finalization_callback=lambda: reporting.saved(begun[-1]))
    options = ocp.CheckpointManagerOptions(max_to_keep=2, async_options=background)
    with ocp.CheckpointManager(os.path.abspath(folder), options=options) as manager:
        done = manager.latest_step() or 0
        if done:
            state = manager.restore(done, args=ocp.args.StandardRestore(state))

        for step in range(done + 1, steps + 1):
            reporting.step(step)
            state = _train_one_step(state, _random(step, 8))
            if step % reporting.SAVE_EVERY == 0:
                manager.wait_until_finished()
                begun.append(step)
                reporting.saving(step)
                manager.save(step, args=ocp.args.StandardSave(state))
    reporting.weights([np.asarray(state["weights"])])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

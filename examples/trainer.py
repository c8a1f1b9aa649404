"""A stand-in for a training job. It knows nothing of runstow, and resumes from its newest save."""

import hashlib
import sys
import time
from pathlib import Path

import numpy as np

STEPS = 60
SAVE_EVERY = 10
SECONDS_PER_STEP = 0.1


def train_one_step(weights: np.ndarray, step: int) -> float:
    """Learn to reverse a vector. Returns the loss."""
    batch = np.random.default_rng(step).standard_normal((64, len(weights)))
    error = batch @ weights - batch[:, ::-1]
    weights -= 0.1 * batch.T @ error / len(batch)
    return float(np.mean(error**2))


def checksum(weights: np.ndarray) -> str:
    return hashlib.sha256(weights.tobytes()).hexdigest()[:12]


def first_weights() -> np.ndarray:
    return np.zeros((128, 128))


def main(run: Path) -> None:
    run.mkdir(parents=True, exist_ok=True)
    weights = first_weights()
    done = 0
    saves = sorted(run.glob("step_*.npz"))
    if saves:
        with np.load(saves[-1]) as state:
            weights = state["weights"]
            done = int(state["step"])
    print(f"starting at step {done + 1}", flush=True)

    for step in range(done + 1, STEPS + 1):
        loss = train_one_step(weights, step)
        time.sleep(SECONDS_PER_STEP)
        with open(run / "train.log", "a") as log:
            print(f"step {step} loss {loss:.4f}", file=log)
        if step % SAVE_EVERY == 0:
            np.savez(run / f"step_{step:03}.npz", weights=weights, step=step)
            for old in sorted(run.glob("step_*.npz"))[:-2]:
                old.unlink()
            print(f"saved step {step}, loss {loss:.4f}", flush=True)
    print(f"finished with the weights {checksum(weights)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

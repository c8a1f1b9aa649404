"""A job that saves 200 MB checkpoints and appends to its log, as fast as it can."""

import os
import sys

import numpy as np

os.chdir(sys.argv[1])
weights = np.arange(50_000_000, dtype=np.float32)
for step in range(8):
    weights[0] = step
    with open("save.tmp", "wb") as file:
        np.save(file, weights)
        file.flush()
        os.fsync(file.fileno())
    os.replace("save.tmp", f"step_{step}.npy")
    for _ in range(200):
        with open("metrics.jsonl", "a") as file:
            file.write('{"loss": 1}\n')

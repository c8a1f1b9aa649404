"""A stand-in for a census extractor: it knows nothing of runstow, and never reaches its merge."""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np

ROWS = 64


def activations(chunk: int) -> np.ndarray:
    return np.random.default_rng(chunk).standard_normal((ROWS, 512), dtype=np.float32)


def main(run: Path) -> None:
    scratch = run / "census/l0_census_raw.tmp"
    scratch.mkdir(parents=True)
    with (
        open(scratch / "_metadata.jsonl", "a") as journal,
        open(run / "manifest.jsonl", "a") as log,
    ):
        for chunk in itertools.count():
            journal.writelines(json.dumps({"row": chunk * ROWS + n}) + "\n" for n in range(ROWS))
            journal.flush()
            log.write(f'{{"chunk": {chunk}, ')
            log.flush()
            print(chunk, flush=True)
            time.sleep(0.2)  # the forward pass
            for field in ("last_token", "mean_tokens"):
                np.save(scratch / f"{field}_chunk{chunk:06d}.npy", activations(chunk))
            log.write('"done": true}\n')


if __name__ == "__main__":
    main(Path(sys.argv[1]))

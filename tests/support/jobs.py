"""Small jobs on the writers. Each one resumes, and gives the same result however often it dies."""

import random

import numpy as np
import scenes

from runstow.store.writers import CensusWriter, Checkpointer, DatasetWriter


def census(folder, **options):
    fields = scenes.activations(11)
    with CensusWriter(folder, 3, chunk_rows=4, **options) as writer:
        for start in range(writer.rows, 11, 2):
            batch = {name: values[start : start + 2] for name, values in fields.items()}
            writer.append(scenes.prompts(11)[start : start + 2], batch)
        return writer.finish()


def dataset(folder, worker=None, **options):
    key = {"seed": 5} if worker is None else {}
    with DatasetWriter(folder, worker=worker, **options) as writer:
        writer.save_case(1, {"text": np.ones(3)})
        for chunk in range(2):
            if not writer.is_done(1, chunk, **key):
                blocks = None if worker is None else {7: {"x": np.full(2, chunk)}}
                writer.save_chunk(1, chunk, {"x": np.full(4, chunk / 3)}, blocks=blocks, **key)
        return writer.publish()


def training(folder, **options):
    import torch

    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    with Checkpointer(folder, compatibility={"data_hash": "abc"}, **options) as saver:
        state = saver.load() or {"next_step": 1, "weights": torch.zeros(3)}
        weights = state["weights"]
        for step in range(state["next_step"], 5):
            weights = weights + torch.rand(3) + random.random() + np.random.normal()
            saver.log({"step": step, "loss": weights.sum()})
            if step % 2 == 0:
                saver.save(step, {"weights": weights})
    return weights.tolist()

"""A DeepSpeed job on the CPU, with ZeRO stage 1. It resumes from the save that `latest` names."""

import os
import sys

import deepspeed
import reporting
import small_model
import torch

_CONFIG = {"train_batch_size": 8, "zero_optimization": {"stage": 1, "reduce_bucket_size": 10**6}}


def main(folder, steps):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    # One rank has no use for this extension, which takes a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    model, optimizer = small_model.build()
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=_CONFIG)
    engine.load_checkpoint(folder)

    for step in range(engine.global_steps + 1, steps + 1):
        reporting.step(step)
        engine.backward(small_model.loss_on(engine, small_model.batch_of(step)))
        engine.step()
        if step % reporting.SAVE_EVERY == 0:
            reporting.saving(step)
            engine.save_checkpoint(folder)
            reporting.saved(step)
    small_model.report_weights(model)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

"""Two ranks on `torch.distributed.checkpoint`, which keep two saves and resume from the highest."""

import glob
import os
import shutil
import sys
import tempfile

import reporting
import small_model
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

_RANKS = 2


def _saved_steps(folder):
    return sorted(int(name.removeprefix("step-")) for name in glob.glob("step-*", root_dir=folder))


def _state(model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def _load(model, optimizer, path):
    state = _state(model, optimizer)
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def _train(rank, meeting_place, folder, steps):
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{meeting_place}", rank=rank, world_size=_RANKS
    )
    model, optimizer = small_model.build()
    model = torch.nn.parallel.DistributedDataParallel(model)
    done = max(_saved_steps(folder), default=0)
    if done:
        _load(model, optimizer, f"{folder}/step-{done}")

    for step in range(done + 1, steps + 1):
        if rank == 0:
            reporting.step(step)
        small_model.loss_on(model, small_model.batch_of(step * _RANKS + rank)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % reporting.SAVE_EVERY:
            continue
        if rank == 0:
            reporting.saving(step)
        torch.distributed.barrier()
        dcp.save(_state(model, optimizer), checkpoint_id=f"{folder}/step-{step}")
        if rank == 0:
            reporting.saved(step)
            for old in _saved_steps(folder)[:-2]:
                shutil.rmtree(f"{folder}/step-{old}")
    if rank == 0:
        small_model.report_weights(model)
    torch.distributed.barrier()


def main(folder, steps):
    with tempfile.TemporaryDirectory() as temporary:
        arguments = (os.path.join(temporary, "ranks"), folder, steps)
        torch.multiprocessing.start_processes(_train, arguments, _RANKS, start_method="fork")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

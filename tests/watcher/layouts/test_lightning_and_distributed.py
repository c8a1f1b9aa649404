"""Lightning's .ckpt files, and the folders of torch.distributed.checkpoint."""

import job_records
import pytest
import scenes
from aftermath import recover_dead
from helpers import age, artifacts, left, recover, write
from scenes import chop


def test_lightning_checkpoints_form_a_series(run, store):
    for step in (5, 9):
        write(run / "checkpoints/last.ckpt", scenes.torch_bytes({"global_step": step, "epoch": 0}))
        recover(run)
    chop(run / "checkpoints/last.ckpt", 30)
    assert "put back step 9" in recover_dead(run)[0].text
    assert [entry.meta["step"] for entry in store.log("run/checkpoints")] == [9, 5]


def test_a_last_ckpt_that_a_death_tore_before_it_was_stored_becomes_the_newest_whole_one(run):
    saves = {step: scenes.torch_bytes({"global_step": step}) for step in (9, 10, 11)}
    for step, data in saves.items():
        write(run / f"checkpoints/epoch=0-step={step}.ckpt", data)
    chop(run / "checkpoints/epoch=0-step=11.ckpt", 30)
    last = write(run / "checkpoints/last.ckpt", saves[10][:-30])
    assert [outcome.path for outcome in left(recover(run, writer_gone=True))] == [str(last)]

    job_records.record(run, "died")

    assert not left(recover(run, writer_gone=True))
    assert last.read_bytes() == saves[10]


def test_distributed_checkpoints(run, store, torch):
    from torch.distributed import checkpoint as distributed

    with pytest.warns(UserWarning):
        for folder in ("step_4", "step_8", "final"):
            distributed.save({"w": torch.rand(3)}, checkpoint_id=run / folder)
    age(next(run.glob("step_4/*.distcp")), seconds=-1)  # as a copy may leave it
    chop(next(run.glob("step_8/*.distcp")), 100)
    assert not left(recover_dead(run)) and not (run / "step_8").exists()
    assert [(entry.ref, entry.meta) for entry in artifacts(store)] == [
        ("run/checkpoints", {"step": 4}),
        ("run/final", {}),
    ]

"""A checkpoint-N folder without trainer_state.json may be a finished model."""

import json

import pytest
import scenes
from helpers import age, cli, contents, left, recover, undo, write
from scenes import trainer_checkpoint

from runstow.store import NotFoundError, Store
from runstow.store.history import journal

REF = "run/checkpoint-1200"


@pytest.fixture
def model(run):
    """A folder with weights and no trainer state, above a whole checkpoint."""
    trainer_checkpoint(run, 1000)
    return trainer_checkpoint(run, 1200, whole=False)


def _assert_stored_and_left(run, store, model):
    before = contents(run)
    assert not left(recover(run, writer_gone=True))
    assert contents(run) == before and contents(store.resolve(REF)) == contents(model)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("trainer_state.json", '{"global_step": 1200}'),
        ("all_results.json", "{}"),
        ("completed", ""),
    ],
)
def test_in_a_finished_run_it_is_stored_and_left(run, store, model, name, text):
    write(run / name, text)
    _assert_stored_and_left(run, store, model)
    assert store.log("run/checkpoints")[0].meta["step"] == 1000


def test_an_adapter_in_a_subfolder_is_a_model(run, store, model):
    (model / "adapter_model").mkdir()
    (model / "model.safetensors").rename(model / "adapter_model/adapter_model.safetensors")
    write(run / "train_results.json", "{}")
    _assert_stored_and_left(run, store, model)


def test_where_no_folder_has_the_state_all_are_models(run, store, model):
    (run / "checkpoint-1000/trainer_state.json").unlink()
    _assert_stored_and_left(run, store, model)
    assert store.resolve("run/checkpoint-1000")


def test_the_trainers_own_first_save_is_not_a_model(run):
    folder = trainer_checkpoint(run, 5, whole=False)
    for name in ("training_args.bin", "optimizer.pt"):
        write(folder / name, scenes.torch_bytes({}))
    assert left(recover(run, writer_gone=True))[0].blocks_resume


def test_a_job_that_exits_0_has_finished_and_later_passes_know_it(run, store, model):
    model.rename("staged")
    cli("run", run, "--", "mv", "staged", model)
    for path in store.path.glob("cache/sites/*"):
        path.unlink()
    _assert_stored_and_left(run, store, model)


def test_damage_in_a_finished_run_is_reported_and_left(run, model):
    scenes.chop(model / "model.safetensors", 4)
    write(run / "all_results.json", "{}")
    assert left(recover(run, writer_gone=True)) and model.exists()


@pytest.mark.parametrize("state", [{"global_step": 1000}, {}])
def test_the_results_of_a_run_that_was_resumed_since_do_not_count(run, model, state):
    age(write(run / "trainer_state.json", json.dumps(state)), 3600)
    recover(run, writer_gone=True)
    assert not model.exists()


def test_after_a_crash_it_keeps_a_ref_until_the_run_passes_it(run, store, model, monkeypatch):
    (model / "link").symlink_to("config.json")
    write(model / "tools/convert.sh", "#!/bin/sh").chmod(0o755)
    digest = Store(run.parent / "other").put(model)
    recover(run, writer_gone=True, ingest=False)
    assert not model.exists() and store.hash(REF) == digest
    monkeypatch.setattr(journal, "KEEP_SECONDS", 0)
    trainer_checkpoint(run, 1100)
    recover(run)
    store.gc(grace=0)
    assert store.resolve(f"{REF}//model.safetensors").read_bytes() == scenes.weights(1200)
    trainer_checkpoint(run, 1200)
    recover(run)
    with pytest.raises(NotFoundError, match="removed"):
        store.resolve(REF)


def test_a_ref_that_a_person_has_put_again_stays(run, store, model):
    recover(run, writer_gone=True)
    undo(run)
    store.put(model, REF)
    recover(run, writer_gone=True, retry=True)
    trainer_checkpoint(run, 1300)
    recover(run)
    assert store.resolve(REF)


def test_a_folder_with_optimizer_state_gets_no_ref(run, store, model):
    write(model / "optimizer.pt", scenes.torch_bytes({}))
    recover(run, writer_gone=True)
    assert not model.exists() and not store.ls(REF)


def test_a_script_that_hides_its_trainers_death_makes_no_model(run, store, model):
    write(model / "optimizer.pt", scenes.torch_bytes({}))
    model.rename("staged")
    cli("run", run, "--", "sh", "-c", f"mv staged {model}; touch {run}/all_results.json")
    assert not model.exists() and not store.ls(REF)


def test_a_new_run_under_an_archived_runs_name_retires_nothing(run, store, model, tmp_path):
    before = contents(run)
    recover(run, writer_gone=True)
    (tmp_path / "archive").mkdir()
    archived = run.rename(tmp_path / "archive/run")
    trainer_checkpoint(run, 1500)
    recover(run)
    assert store.resolve(REF)
    with pytest.raises(NotFoundError):
        undo(run)
    undo(archived)
    assert contents(archived) == before

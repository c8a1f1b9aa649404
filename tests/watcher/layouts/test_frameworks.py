"""The numbered folders and the exports of each framework, in the order in which it writes them."""

import json
import os

import pytest
import scenes
from aftermath import record_death, recover_dead, recover_unchanged
from helpers import age, artifacts, contents, left, recover, write
from scenes import chop, trainer_checkpoint
from snapshotting import files_in

from runstow.store import NotFoundError

# Each one's folder, and its files in their order.
SAVES = {
    "trainer": (
        "checkpoint-{}",
        "config.json model.safetensors training_args.bin optimizer.pt trainer_state.json",
    ),
    "accelerate": (
        "checkpoints/checkpoint_{}",
        "model.safetensors optimizer.bin random_states_0.pkl custom_checkpoint_0.pkl",
    ),
    "deepspeed": (
        "global_step{}",
        "mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_optim_states.pt ../latest",
    ),
    "script": ("checkpoint-{}", "model.pt optimizer.pt"),
    "script with steps": ("step_{}", "model.pt optimizer.pt"),
}


def _save(run, framework, step, files=None):
    pattern, names = SAVES[framework]
    folder = run / pattern.format(step)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names.split()[:files]:
        if name.endswith(".json"):
            write(folder / name, json.dumps({"global_step": step}))
        elif name.endswith(".safetensors"):
            write(folder / name, scenes.weights(step))
        elif name.endswith("latest"):
            write(run / "latest", folder.name)
        else:
            write(folder / name, scenes.torch_bytes({"step": step}))
    return folder


@pytest.mark.parametrize("framework", SAVES)
def test_a_save_that_stopped_after_any_file_is_set_aside(run, store, framework):
    _save(run, framework, 10)
    before = contents(run)
    recover(run)
    stored = files_in(store, "run")
    for files in range(len(SAVES[framework][1].split())):
        folder = _save(run, framework, 20, files)
        assert left(recover(run))[0].state == "waiting"
        assert files_in(store, "run") == stored
        assert not left(recover_dead(run)) and not folder.exists() and contents(run) == before
    name = str(_save(run, framework, 20).relative_to(run))
    assert not recover_unchanged(run)
    assert contents(store.resolve(f"run//{name}")) == contents(run / name)


@pytest.mark.parametrize("framework", SAVES)
def test_a_first_save_goes_if_the_job_died_in_it(run, framework):
    folder = _save(run, framework, 10, files=1)
    record_death(run, folder)
    assert not left(recover_dead(run)) and not folder.exists()


@pytest.mark.parametrize("framework", SAVES)
def test_a_whole_first_save_stays_though_the_job_died_just_after(run, framework):
    record_death(run, _save(run, framework, 10))
    assert not recover_unchanged(run)


@pytest.mark.parametrize("framework", SAVES)
def test_a_first_save_goes_if_it_is_damaged(run, framework):
    folder = _save(run, framework, 10)
    chop(next(folder.glob("*optim*")), 30)
    assert not left(recover_dead(run)) and not folder.exists() and not (run / "latest").exists()


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
def test_the_only_folder_of_a_run_that_had_others_is_no_first_save(run, framework):
    earlier = _save(run, framework, 10)
    recover(run)
    earlier.rename(run.parent / "rotated")
    folder = _save(run, framework, 20, files=2)
    chop(folder / "model.safetensors", 9)
    record_death(run, folder)
    assert recover_unchanged(run)[0].blocks_resume


def test_files_keep_their_own_refs(run, store):
    _save(run, "deepspeed", 10)
    _save(run, "accelerate", 0)
    recover(run)
    assert {entry.ref for entry in artifacts(store)} == {
        "run/checkpoints/checkpoint_0/model.safetensors",
        "run/global_step10/mp_rank_00_model_states.pt",
        "run/global_step10/zero_pp_rank_0_mp_rank_00_optim_states.pt",
    }


def test_results_that_came_later_are_not_missed_in_the_newest_folder(run):
    write(_save(run, "script with steps", 10) / "features.pt", scenes.torch_bytes([1]))
    _save(run, "script with steps", 20)
    assert not recover_unchanged(run)


def test_latest_moves_back_from_a_damaged_step(run):
    _save(run, "deepspeed", 10)
    write(next(_save(run, "deepspeed", 20).glob("*optim*")), b"")
    assert not left(recover_dead(run))
    assert (run / "latest").read_text() == "global_step10" and len(os.listdir(run)) == 2


def test_an_empty_latest_is_written_again(run):
    _save(run, "deepspeed", 10)
    write(run / "latest", "")
    assert not left(recover_dead(run)) and (run / "latest").read_text() == "global_step10"


def test_a_latest_that_a_person_moved_back_loses_nothing(run):
    age(_save(run, "deepspeed", 10))
    age(_save(run, "deepspeed", 20))
    write(run / "latest", "global_step10\n")
    assert not recover_unchanged(run)


def test_a_job_may_ask_for_no_latest(run, store):
    for step in (10, 20):
        _save(run, "deepspeed", step, files=2)
    assert not recover_unchanged(run) and len(files_in(store, "run")) == 4


def test_a_missing_rank_counts_only_after_a_death(run):
    for step, ranks in ((10, 2), (20, 1)):
        for rank in range(ranks):
            write(trainer_checkpoint(run, step) / f"rng_state_{rank}.pth", scenes.torch_bytes({}))
    assert not recover_unchanged(run)
    record_death(run, run / "checkpoint-20")
    assert "rng_state_1.pth" in recover_dead(run)[0].text and os.listdir(run) == ["checkpoint-10"]


def test_another_nodes_folders_are_whole(run, store):
    for step in (10, 20):
        path = write(run / f"checkpoint-{step}/rng_state_8.pth", scenes.torch_bytes({}))
        record_death(run, path)
        assert not recover_unchanged(run)
    assert len(files_in(store, "run")) == 2


@pytest.mark.parametrize(
    "name", ["checkpoint-20/checkpoint-is-incomplete.txt", "checkpoint-20/optimizer_0/__0_0.distcp"]
)
def test_what_else_shows_a_trainers_folder_to_be_half_written(run, name):
    write(trainer_checkpoint(run, 10) / "user_content.pt", b"")
    trainer_checkpoint(run, 20)
    write(run / name, b"")
    assert not left(recover_dead(run)) and os.listdir(run) == ["checkpoint-10"]


def test_the_trainers_staging_folder_is_never_stored(run, store):
    trainer_checkpoint(run, 20).rename(run / "tmp-checkpoint-20")
    recover(run)
    assert not artifacts(store)
    assert not left(recover_dead(run)) and not os.listdir(run)


def test_orbaxs_temp_folders_are_left_alone(run, store):
    write(run / "checkpoints/10/_CHECKPOINT_METADATA", "{}")
    write(run / "checkpoints/20.orbax-checkpoint-tmp/state.npy", b"")
    write(run / "checkpoints/20.orbax-checkpoint-tmp/metrics.jsonl", b'{"a')
    assert not recover_unchanged(run)
    assert set(files_in(store, "run")) == {"checkpoints/10/_CHECKPOINT_METADATA"}


SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
INDEX = "model.safetensors.index.json"


def _export(folder):
    write(folder / "config.json", "{}")
    for seed, name in enumerate(SHARDS):
        write(folder / name, scenes.weights(seed))
    write(folder / INDEX, json.dumps({"weight_map": dict(enumerate(SHARDS))}))


@pytest.mark.parametrize("harm", [os.unlink, lambda path: chop(path, 5)])
@pytest.mark.parametrize("name", [SHARDS[1], INDEX])
def test_an_export_is_stored_only_when_it_is_whole(run, store, name, harm):
    _export(run)
    harm(run / name)
    assert recover_unchanged(run) and set(files_in(store, "run")) == {"config.json"}
    with pytest.raises(NotFoundError):
        store.resolve(f"run/{SHARDS[0]}")
    _export(run)
    assert not recover_unchanged(run) and store.resolve(f"run/{SHARDS[0]}")


def test_a_download_may_have_the_index_of_a_second_format(run):
    _export(run)
    write(run / "pytorch_model.bin.index.json", '{"weight_map": {"w": "pytorch_model-1.bin"}}')
    assert not recover_unchanged(run)

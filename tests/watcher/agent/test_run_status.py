"""The runs that `status` lists."""

import shutil

import numpy as np
import scenes
from helpers import DAY, ShiftedClock, cli, recover, repository, write
from safetensors.numpy import save as safetensors_bytes

from runstow.watcher.agent.status import status


def runs(seconds_later=0):
    later = repository(clock=ShiftedClock(seconds_later))
    return {run["name"]: run for run in status(later)["runs"]}


def test_parts_count_as_their_run(run):
    scenes.trainer_checkpoint(run / "gpt", 5)
    write(run / "gpt/final/model.safetensors", scenes.weights(1))
    write(run / "gpt/eval/scores.npy", b"torn")
    write(run / "sweep.yaml", "lr: 1")
    recover(run, writer_gone=True)
    [(name, found)] = runs().items()
    assert (name, found["state"], found["newest"]["meta"]["step"]) == ("run/gpt", "attention", 5)
    assert found["attention"][0]["path"] == str(run / "gpt/eval/scores.npy")


def test_a_run_of_an_unknown_framework_is_listed(run):
    write(run / "ckpt_step_7.msgpack", "x")
    write(run / "a.tmp", "123")
    recover(run)
    assert runs()["run"]["left_out"]["bytes"] == 3
    said = cli("status").out
    assert "step 7" in said and "run: not in its snapshot: 1 file, 3 B (temporary: a.tmp)" in said


def test_a_run_whose_directory_is_gone_is_listed_until_it_is_removed(run, store):
    scenes.trainer_checkpoint(run / "gpt", 5)
    recover(run)
    shutil.rmtree(run / "gpt")
    store.gc(grace=0)
    [found] = runs().values()
    assert (found["gone"], found["path"], found["state"]) == (True, str(run / "gpt"), "ok")
    assert "run/gpt  gone" in cli("status").out
    store.rm("run/gpt", recursive=True)
    assert runs() == {}


def test_so_is_one_that_has_no_snapshot(run, store):
    scenes.trainer_checkpoint(run / "gpt", 5)
    write(run / "gpt/final/model.safetensors", scenes.weights(1))
    recover(run)
    store.rm("run/gpt")
    shutil.rmtree(run / "gpt")
    assert [(name, found["path"]) for name, found in runs().items()] == [
        ("run/gpt", str(run / "gpt"))
    ]


def test_it_says_from_which_step_on_weights_have_nan(run):
    for step, value in enumerate([1, np.nan, np.nan]):
        weights = safetensors_bytes({"w": np.full(4 + step, value, "f4")})
        write(run / f"step_{step}.safetensors", weights)
    recover(run)
    assert "run: its weights have NaN from step 1 on" in cli("status").out


def test_a_model_in_an_unknown_format_is_listed_and_a_tag_is_not(run, store):
    write(run / "llama/q4.gguf", "x")
    write(run / "gpt/ckpt.bin", "x")
    write(run / "plots/loss.png", "x")
    recover(run)
    store.tag("keep", "run/gpt")
    assert list(runs()) == ["run/gpt", "run/llama"]
    shutil.rmtree(run)
    assert {name: each["gone"] for name, each in runs().items()} == {
        "run/gpt": True,
        "run/llama": True,
    }


def test_a_waiting_repair_reads_as_not_yet_done_and_its_quiet_time_is_current(run):
    write(run / "metrics.jsonl", '{"step": 1}\n{"st')
    [outcome] = [outcome for outcome in recover(run) if outcome.is_left]
    assert outcome.text.startswith("will cut a torn tail at line 2 (quiet for ")
    [item] = runs(seconds_later=180)["run"]["waiting"]
    assert item["text"] == "will cut a torn tail at line 2 (quiet for 3m of 5m)"
    assert round(item["due"] - item["quiet_since"]) == 300
    [item] = runs(seconds_later=3 * DAY)["run"]["waiting"]
    assert item["text"].endswith("(quiet for 3d, so the wait is over)")

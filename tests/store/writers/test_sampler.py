import os

import faults
import numpy as np
import pytest
import scenes
from helpers import cli, contents, left, recover, write

from runstow.store.writers import sample_tokens


def test_a_request_that_gives_the_same_bytes_is_remembered_too(store):
    _tokenized()
    for length, was_stored in ((0, False), (1, False), (1, True), (0, True)):
        sampled = sample_tokens("tokenized", "out", min_resp_length=length, ref="r")
        assert sampled.was_stored == was_stored
        if length == 0 and not was_stored:
            os.chmod("out", 0o750)
    assert len({entry.hash for entry in store.log("r")}) == 1
    assert os.stat("out").st_mode & 0o777 == 0o750


def _tokenized(folder="tokenized"):
    write(
        f"{folder}/tokenizer_info.json",
        '{"vocab_size": 300, "model_max_length": 1000000000000000019884624838656}',
    )
    for name, rows in (("chat__a", 9), ("math__b", 5)):
        asked, answered = np.arange(rows) + 1, np.arange(rows) % 4 + 1
        starts = np.cumsum(asked + answered) - asked - answered
        columns = {
            "inst_start": starts,
            "inst_len": asked,
            "resp_start": starts + asked,
            "resp_len": answered,
        }
        for column, values in (
            columns | {"tokens": np.arange((asked + answered).sum()) + 1}
        ).items():
            write(f"{folder}/{name}/{column}.npy", scenes.npy(values.astype("u4")))
    write(
        "prefix_config.yaml",
        "- prefix: chat\r\n  max_per_file: 3\r\n"
        "- {prefix: math, repeat: 9, long_context: drop}\r\n",
    )


SAMPLE = [
    "sample-tokens",
    "--tokenized-path",
    "tokenized",
    "--output-path",
    "out",
    "--context-size",
    "6",
]


def test_sampling_replaces_its_output_whole(store):
    _tokenized()
    cli(*SAMPLE, "--epochs", "5")
    assert "Unique rows sampled: 5 out of 5" in cli(*SAMPLE, "--epochs", "2", "--seed", "1").out
    assert sorted(os.listdir("out")) == ["epoch_0", "epoch_1", "metadata.json", "tokens.npy"]
    starts, lengths = (np.load(f"out/epoch_1/{name}.npy") for name in ("inst_start", "resp_len"))
    rows, counts = np.unique(starts, return_counts=True)
    assert rows.tolist() == [2, 6, 12, 68, 72]
    assert counts.tolist() == [1, 1, 1, 9, 9]
    assert lengths.max() == 3
    assert np.load("out/tokens.npy").dtype == np.uint16
    assert not left(recover("out", writer_gone=True))
    write("out/notes.txt", "mine")
    assert "notes.txt" in cli(*SAMPLE, code=1).err


def test_a_backup_of_an_index_is_not_replaced(store):
    _tokenized()
    cli(*SAMPLE)
    write("out/epoch_0/inst_len.bak", "mine")
    assert "epoch_0/inst_len.bak" in cli(*SAMPLE, code=1).err


def test_an_identical_request_is_answered_from_the_store(store):
    _tokenized()
    first = cli(*SAMPLE, "--ref", "sampled")
    result, source = contents("out"), store.put("tokenized", "input")
    assert "taken" not in cli(*SAMPLE, "--ref", "sampled", "--seed", "7").err
    again = cli(*SAMPLE, "--ref", "./sampled/", "--tokenized-path", "input")
    assert "taken from the store" in again.err and again.out == first.out
    assert contents("out") == result == contents(store.resolve("sampled"))
    assert (
        store.show("sampled")["from"][0]["hash"] == store.log("sampled")[0].meta["input"] == source
    )


def _sampling_over_an_old_output(output):
    _tokenized()

    def sample(folder, epochs):
        sample_tokens("tokenized", folder, "prefix_config.yaml", epochs=epochs)
        return contents(folder)

    old, new = sample("old", 2), sample("new", 1)

    def check(returned):
        assert contents(output) == new or (contents(output) == old and not returned)
        assert sample(output, 1) == new and set(os.listdir(output.parent)) <= {"out", "lost+found"}

    return lambda: sample(output, 2), lambda: sample(output, 1), check


def test_sampling_stopped_at_every_step(in_memory):
    faults.sweep(in_memory, *_sampling_over_an_old_output(in_memory / "out"))


def test_sampling_through_a_power_cut(image):
    faults.power_cuts(image, *_sampling_over_an_old_output(image.path / "out"))


def test_a_rule_that_matches_no_task_is_named():
    _tokenized()
    write("prefix_config.yaml", "- prefix: Math\n- prefix: math*\n- prefix: code\n- prefix: chat\n")
    with pytest.warns(UserWarning) as caught:
        sample_tokens("tokenized", "out", "prefix_config.yaml", epochs=1)
    case, pattern, absent = (str(warning.message) for warning in caught)
    assert "'Math' matches no task; upper and lower case count" in case
    assert "'math*' matches no task; it is the start of a name" in pattern
    assert "'code' matches no task; the tasks are chat" in absent

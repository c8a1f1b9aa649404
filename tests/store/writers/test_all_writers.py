"""What holds for every writer: it resumes after any crash, publishes, and holds its folder."""

import functools
import re
import runpy

import faults
import jobs
import numpy as np
import pytest
import scenes
from helpers import TESTS, contents, left, recover, write

from runstow.store import ConflictError, Store
from runstow.store.writers import CensusWriter

pytestmark = pytest.mark.filterwarnings("ignore:no checkpoint was saved yet")
JOBS = {
    "census": jobs.census,
    "twins": jobs.dataset,
    "shard": functools.partial(jobs.dataset, worker=0),
    "training": jobs.training,
}


def _result(job, folder):
    """What a job returns and leaves. Checkpoints hold the time, so only their names count."""
    returned = job(folder)
    return returned, _comparable_files(folder)


def _comparable_files(folder):
    files = contents(folder)
    for name in files:
        if name.startswith("checkpoints/"):
            files[name] = None
    return files


@pytest.fixture(params=JOBS)
def job(request):
    if request.param == "training":
        request.getfixturevalue("torch")
    return JOBS[request.param]


@pytest.mark.parametrize("with_recovery", [False, True])
def test_a_job_stopped_at_every_step_resumes_to_the_same_result(
    job, in_memory, tmp_path, with_recovery, monkeypatch
):
    monkeypatch.setenv("RUNSTOW_STORE", str(in_memory / "store"))
    unbroken = _result(job, tmp_path / "unbroken")
    run = in_memory / "run"

    def check(_):
        if with_recovery and run.exists():
            outcomes = recover(run, Store(in_memory / "store"), writer_gone=True, ingest=False)
            assert not any(outcome.blocks_resume for outcome in left(outcomes))
        assert _result(job, run) == unbroken

    faults.sweep(in_memory, lambda: None, lambda: job(run), check, kills_only=with_recovery)


def test_a_job_resumes_through_a_power_cut(job, image, tmp_path):
    unbroken = _result(job, tmp_path / "unbroken")
    unbroken_files = _comparable_files(tmp_path / "unbroken")
    run = image.path / "run"

    def check(returned):
        if returned:
            assert _comparable_files(run) == unbroken_files
        assert _result(job, run) == unbroken

    faults.power_cuts(image, lambda: None, lambda: job(run), check)


def test_a_job_publishes_with_its_lineage_and_leaves_nothing_to_repair(job, run, store):
    source = store.put(write("prompts.txt", "x"), "prompts")
    for _ in range(2):
        job(run, ref="result", made_from=["prompts"])
    assert store.show("result")["from"] == [{"spec": "prompts", "hash": source}]
    assert len(store.log("result")) == (2 if job is jobs.training else 1)
    assert not recover(run, writer_gone=True, ingest=False)


def test_a_writer_holds_its_directory_and_its_layer(run):
    scenes.WRECKS["glued_tail"](run)
    with CensusWriter(run, 3), CensusWriter(run, 4):
        assert left(recover(run, writer_gone=True))[0].state == "running"
        with pytest.raises(ConflictError):
            CensusWriter(run, 3)
    assert not left(recover(run, writer_gone=True))


def _tokenized(folder="tokenized"):
    """Write the inputs that the manual's sampler example reads."""
    write(
        f"{folder}/tokenizer_info.json",
        '{"vocab_size": 300, "model_max_length": 1000000000000000019884624838656}',
    )
    for name, rows in (("chat__a", 9), ("math__b", 5)):
        asked = np.arange(rows) + 1
        answered = np.arange(rows) % 4 + 1
        starts = np.cumsum(asked + answered) - asked - answered
        columns = {
            "inst_start": starts,
            "inst_len": asked,
            "resp_start": starts + asked,
            "resp_len": answered,
            "tokens": np.arange((asked + answered).sum()) + 1,
        }
        for column, values in columns.items():
            write(f"{folder}/{name}/{column}.npy", scenes.npy(values.astype("u4")))
    write(
        "prefix_config.yaml",
        "- prefix: chat\r\n  max_per_file: 3\r\n"
        "- {prefix: math, repeat: 9, long_context: drop}\r\n",
    )


def test_the_examples_in_the_manual_run_and_resume(store, torch):
    _tokenized()
    manual = (TESTS.parent / "docs/writers.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    for example in examples * 2:
        runpy.run_path(str(write("example.py", example)))
    assert len(examples) == 4 and len(store.ls()) == 5

import csv
import functools
import json
import os
import re
import runpy

import faults
import jobs
import numpy as np
import pytest
import scenes
from blake3 import blake3
from helpers import TESTS, cli, contents, left, recover, rot, write
from safetensors.numpy import load_file
from scenes import NPZ, SHARD, TWINS

from runstow.store import ConflictError, InputError, Store
from runstow.store.writers import (
    CensusWriter,
    Checkpointer,
    DatasetWriter,
    ResumeError,
    check_resume,
    fingerprint,
    merge_shards,
    sample_tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore:no checkpoint was saved yet")
JOBS = {
    "census": jobs.census,
    "twins": jobs.dataset,
    "shard": functools.partial(jobs.dataset, worker=0),
    "training": jobs.training,
}


def _result(job, folder):
    """Checkpoints hold the time of day, so they count by their names and the final weights."""
    returned = job(folder)
    return returned, {
        name: None if name.startswith("checkpoints/") else data
        for name, data in contents(folder).items()
    }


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
    unbroken, run = _result(job, tmp_path / "unbroken"), in_memory / "run"

    def check(_):
        if with_recovery and run.exists():
            assert not any(
                outcome.blocks_resume
                for outcome in left(
                    recover(run, Store(in_memory / "store"), writer_gone=True, ingest=False)
                )
            )
        assert _result(job, run) == unbroken

    faults.sweep(in_memory, lambda: None, lambda: job(run), check, kills_only=with_recovery)


def test_a_job_resumes_through_a_power_cut(job, image, tmp_path):
    unbroken, run = _result(job, tmp_path / "unbroken"), image.path / "run"

    def check(returned):
        assert not returned or _result(lambda _: unbroken[0], run) == unbroken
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


def test_the_census_writer_goes_on_from_the_extractors_scratch(run):
    scenes.layer(run, 2, journal=7, name="l3_census_raw_abcd1234", pattern="{}_batch{}.npy")
    jobs.census(run)
    assert os.listdir(run) == [NPZ]
    scenes.assert_layer(run / NPZ, 11)


def test_a_batch_that_does_not_fit_is_refused_and_costs_no_row(run, torch):
    reused = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True).t()
    with CensusWriter(run, 0) as writer:
        writer.append([1, 2, 3], {"x": reused})
        reused.data.zero_()
        for rows, fields in (
            ([1], {"x": reused}),
            ([1, 2, 3], {"y": reused}),
            ([1], {"x": np.ones((1, 5), "f4")}),
        ):
            with pytest.raises(InputError):
                writer.append(rows, fields)
        writer.finish()
    assert np.load(run / "l0_census_raw.npz")["x"].tolist() == [[1, 1]] * 3


def test_dataset_tensors_equal_torchs_own_conversion(run, torch):
    from safetensors.torch import load_file as load_tensors

    base = torch.cat([torch.randn(999) * 1e3, torch.tensor([float("inf"), 1e-40, 3.4e38])]).reshape(
        6, -1
    )
    tensors = {
        "a": base,
        "tied": base,
        "turned": base.t(),
        "ids": torch.arange(3),
        "timestep": torch.tensor(0.1),
        "np": base.numpy()[::2],
    }
    with DatasetWriter(run) as writer:
        writer.save_case(0, {})
        path = writer.save_chunk(0, 1, tensors, seed=2, metadata={"title": "a\u2028b"})
    for name, found in load_tensors(path).items():
        given = torch.as_tensor(tensors[name])
        assert torch.equal(found, given if name in ("ids", "timestep") else given.bfloat16())
    (row,) = map(json.loads, (run / TWINS[1]).read_text().splitlines())
    assert row["blake3"][row["tensor_file"]] == blake3(path.read_bytes()).hexdigest()


def test_a_recomputed_row_must_be_the_same(run):
    jobs.dataset(run)
    before = contents(run)
    write(path := run / "chunks/case_01_seed_5/chunk_01.safetensors", b"")
    with DatasetWriter(run) as writer, pytest.raises(ConflictError, match=r"chunk_01\.safetensors"):
        writer.save_chunk(1, 1, {"x": np.ones(4)}, seed=5)
    assert path.read_bytes() == b""
    jobs.dataset(run)
    assert contents(run) == before


def test_validation_refuses_before_anything_is_written(run):
    def validate(kind, tensors):
        assert kind == "case" and np.isfinite(tensors["x"]).all()

    with DatasetWriter(run, validate=validate) as writer, pytest.raises(AssertionError):
        writer.save_case(0, {"x": np.array([np.nan])})
    assert contents(run) == {}


def test_shards_merge_unless_they_conflict(run):
    rows = [*scenes.shard_rows(run, worker=1), *scenes.shard_rows(run, worker=0)]
    write(run / "manifests/worker_02.jsonl", scenes.lines(rows[:1]))
    assert merge_shards(run) == 6 and not left(recover(run, writer_gone=True))
    write(run / SHARD, scenes.lines([rows[0] | {"x": 1}]))
    with pytest.raises(ConflictError, match=r"worker_00\.jsonl:1 and worker_01\.jsonl:1"):
        merge_shards(run)
    assert (run / TWINS[0]).read_bytes() == scenes.lines(rows[3:] + rows[:3])


def test_the_checkpointer_falls_back_but_never_starts_over(run, torch):
    weights = jobs.training(run)
    rot(run / "checkpoints/checkpoint_step_000004.pt")
    with pytest.warns(UserWarning) as said:
        assert jobs.training(run) == weights
    assert "resuming from checkpoint_step_000002" in str(said[0].message)
    assert (
        Store().resolve(re.search("cat (\\w+)", str(said[1].message))[1]).read_text().count("\n")
        == 5
    )
    with Checkpointer(run) as saver, pytest.raises(ResumeError, match="load"):
        saver.log({"step": 1, "loss": 0})
    write(run / "metrics.csv", "edited")
    with pytest.raises(ResumeError, match="no usable checkpoint"):
        jobs.training(run)


def test_a_mismatch_names_its_fields(run, torch):
    saved = {"data_hash": "a", "git_commit": "1", "torch_version": torch.__version__}
    with Checkpointer(run, compatibility=saved) as saver:
        saver.save(3, {"lr": np.float32(0.5), "counts": np.arange(3)})

    def check(compatibility, **options):
        with Checkpointer(run, compatibility=saved | compatibility, **options) as saver:
            step = check_resume(run, compatibility=saved | compatibility, **options)["current_step"]
            return step, saver.load()["counts"].tolist()

    with pytest.warns(UserWarning, match="other code"):
        assert check({}) == check({"git_commit": "2"}, allow_code_change=True) == (3, [0, 1, 2])
    with pytest.raises(ResumeError, match="git_commit was '1', and is '2'"):
        check({"git_commit": "2"})
    with pytest.raises(ResumeError, match="data_hash"):
        check({"data_hash": "b"}, allow_code_change=True)
    with pytest.raises(ResumeError, match="data_version"):
        check({"data_version": 2}, allow_code_change=True)
    with pytest.raises(ResumeError, match="lacks optimizer_state_dict"):
        check({}, required=["optimizer_state_dict"])


def test_what_could_not_be_loaded_is_not_saved(run, torch):
    with Checkpointer(run) as saver:
        for value in (run, np.array(["cat"])):
            with pytest.raises(InputError, match="weights_only"):
                saver.save(1, {"odd": value})
        saver.log({"a": "=1+1", "b": 'x,"y"\n'})
        saver.log({"b": "-2.5", "a": -1})
        with pytest.raises(InputError, match="differs in c"):
            saver.log([{"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}])
    with open(run / "metrics.csv", newline="") as file:
        assert list(csv.reader(file)) == [["a", "b"], ["'=1+1", 'x,"y"\n'], ["-1", "-2.5"]]
    assert os.listdir(run / "checkpoints") == []


def test_checkpoints_that_are_out_of_sight_are_no_fresh_start(run, torch):
    weights = jobs.training(run, ref="r")
    (run / "checkpoints").rename("away")
    with pytest.raises(ResumeError, match="runstow get"):
        jobs.training(run, ref="r")
    (run / "checkpoints").symlink_to("unmounted")
    with pytest.raises(ResumeError, match="symlink"):
        jobs.training(run)
    Store().get("r", "elsewhere/checkpoints/"), Store().get("r/metrics.csv", "elsewhere/")
    assert (run / "metrics.csv").read_bytes() == Store().resolve("r/metrics.csv").read_bytes()
    assert jobs.training("elsewhere") == weights


def test_fingerprints_see_every_value_and_no_order():
    assert fingerprint({"a": {"q", "k"}, "b": 1}) == fingerprint({"b": 1, "a": {"k", "q"}})
    assert fingerprint(np.arange(5000) == 2000) != fingerprint(np.arange(5000) == 2001)
    with pytest.raises(InputError):
        fingerprint([object()])


@pytest.mark.parametrize(
    "damage",
    [
        lambda run: write(run / NPZ, b"PK torn"),
        lambda run: (scenes.layer(run, 2), write(run / NPZ, scenes.extractors_npz(50, seed=1))),
        lambda run: write(
            scenes.layer(run) / "_fields.json", '["gone", "heads", "mlp", "position"]'
        ),
    ],
)
def test_the_census_writer_drops_no_rows_unasked(run, damage):
    damage(run)
    before = contents(run)
    with pytest.raises(ConflictError, match="move it away"):
        CensusWriter(run, 3)
    assert contents(run) == before


def test_census_metadata_is_strict_json(run):
    with CensusWriter(run, 3) as writer:
        writer.append([{"loss": np.nan}], {"x": np.ones(1)})
        writer.finish()
    assert np.load(run / NPZ)["_metadata"].tobytes() == b'[{"loss": null}]'


def test_a_key_is_done_for_every_worker_until_it_is_forgotten(run):
    jobs.dataset(run, worker=0)
    before = contents(run)
    path = run / "steps/case_000001/chunk_01.safetensors"
    rot(path, path.stat().st_size - 1)
    with DatasetWriter(run, worker=1) as other:
        assert other.is_done(1, 1) and not other.is_done(1, 1, verify=True)
        other.save_chunk(1, 1, {"x": np.full(4, 1 / 3)}, blocks={7: {"x": np.full(2, 1)}})
    assert contents(run) == before
    with DatasetWriter(run, worker=0, dtypes={"*_id": "int32"}) as writer:
        writer.forget(1, 1)
        writer.save_chunk(1, 1, {"a_timestep": np.array([937.0])})
    assert load_file(path)["a_timestep"].tolist() == [937] and merge_shards(run) == 2


def test_a_request_that_gives_the_same_bytes_is_remembered_too(store):
    _tokenized()
    for length, was_stored in ((0, False), (1, False), (1, True), (0, True)):
        assert (
            sample_tokens("tokenized", "out", min_resp_length=length, ref="r").was_stored
            == was_stored
        )
        os.chmod("out", 0o750) if length == 0 and not was_stored else None
    assert (
        len({entry.hash for entry in store.log("r")}) == 1
        and os.stat("out").st_mode & 0o777 == 0o750
    )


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
    assert (rows.tolist(), counts.tolist()) == (
        [2, 6, 12, 68, 72],
        [1, 1, 1, 9, 9],
    ) and lengths.max() == 3
    assert np.load("out/tokens.npy").dtype == np.uint16 and not left(
        recover("out", writer_gone=True)
    )
    write("out/notes.txt", "mine")
    assert "notes.txt" in cli(*SAMPLE, code=1).err


def test_an_identical_request_is_answered_from_the_store(store):
    _tokenized()
    first = cli(*SAMPLE, "--ref", "sampled")
    result, source = contents("out"), store.put("tokenized", "input")
    assert "taken" not in cli(*SAMPLE, "--ref", "sampled", "--seed", "7").err
    again = cli(*SAMPLE, "--ref", "sampled", "--tokenized-path", "input")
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


def test_the_examples_in_the_manual_run_and_resume(store, torch):
    _tokenized()
    examples = re.findall(
        r"```python\n(.*?)```", (TESTS.parent / "docs/writers.md").read_text(), re.DOTALL
    )
    for example in examples * 2:
        runpy.run_path(str(write("example.py", example)))
    assert len(examples) == 4 and len(store.ls()) == 5

"""What a snapshot has, what it costs, and what its entry says."""

import os
import shutil
import time

import numpy as np
import pytest
import scenes
from helpers import bytes_read, cli, left, put, recover, repository, write
from safetensors.numpy import save as safetensors_bytes
from snapshotting import files_in, listing_of, snapshots_of

from runstow.watcher.recovery.snapshots import reading
from runstow.watcher.recovery.snapshots.reports import SnapshotReports


def report_of(run):
    return SnapshotReports(repository().open()).read(str(run))


def objects_in(store):
    return {path for area in ("blobs", "trees") for path in (store.path / area).glob("*/*")}


def test_it_has_every_file_whatever_its_suffix(run, store):
    names = ["ckpt.msgpack", "final/chat_template.jinja", "eval.parquet", "a/b/naïve \n.gguf"]
    for name in names:
        write(run / name, name)
    write(run / "train.sh", "#!/bin/sh").chmod(0o750)
    (run / "last").symlink_to("ckpt.msgpack")
    (run / "empty").mkdir()
    os.utime(run / "eval.parquet", ns=(5, 5))
    recover(run)
    [snapshot] = snapshots_of("run")
    assert snapshot.node.hash == store.put(run)
    listing = listing_of("run")
    assert listing["eval.parquet"].mtime_ns == 5 and listing["train.sh"].mode == 0o750


def test_what_is_left_out_is_counted(run, store):
    for name in ("ckpt.bin", "a.tmp", ".env", ".cache/x", "wandb/run/1", "wandb/2", "z/.zarray"):
        write(run / name, "12345")
    os.mkfifo(run / "pipe")
    outcomes = recover(run, watch={"ignore": ("wandb",)})
    assert sorted(files_in(store, "run")) == ["ckpt.bin", "z/.zarray"]
    assert outcomes[-1].text == (
        "not in its snapshot: 6 files, 25 B"
        " (temporary: a.tmp; special: pipe; hidden: .cache/x; ignored: wandb)"
    )


def test_nothing_new_adds_no_entry_and_reads_no_file(run, store):
    write(run / "ckpt.bin", os.urandom(3 << 20))
    recover(run)
    write(run / "a.tmp", "x")
    before = bytes_read()
    recover(run)
    assert bytes_read() - before < 1 << 20
    assert len(snapshots_of("run")) == 1


def test_a_file_with_a_ref_of_its_own_is_read_once(run, store):
    store.init()
    write(run / "w.safetensors", scenes.weights(0, 1 << 20))
    before = bytes_read()
    recover(run)
    assert bytes_read() - before < 6 << 20
    assert store.hash("run//w.safetensors") == store.hash("run/w.safetensors")


def test_one_new_file_costs_one_file_and_the_listings_above_it(run, store):
    write(run / "ckpt.bin", "x")
    for number in range(300):
        write(run / f"data/{number // 10}/{number}.bin", str(number))
    recover(run)
    before = objects_in(store)
    write(run / "data/7/new.bin", "new")
    recover(run)
    # The file; and for each of three folders two listings, of which one has its attributes.
    assert len(objects_in(store) - before) <= 1 + 3 * 3


def test_a_new_mtime_changes_no_hash(run, store):
    write(run / "ckpt.bin", "x")
    recover(run)
    os.utime(run / "ckpt.bin", ns=(7, 7))
    recover(run)
    new, old = snapshots_of("run")
    assert new.node == old.node and listing_of("run")["ckpt.bin"].mtime_ns == 7


def test_runs_inside_a_run_have_their_own(run, store):
    for name in ("ckpt.bin", "logs/a", "fold_1/ckpt.bin", "fold_1/logs/b"):
        write(run / name, name)
    recover(run)
    assert sorted(files_in(store, "run")) == ["ckpt.bin", "logs/a"]
    assert sorted(files_in(store, "run/fold_1")) == ["ckpt.bin", "logs/b"]
    assert snapshots_of("run")[0].apart == ["fold_1"]


def test_a_ref_of_the_runs_name_keeps_its_meaning(run, store):
    digest = put(store, b"mine", "run")
    write(run / "ckpt.bin", "x")
    recover(run)
    assert store.hash("run") == digest
    assert snapshots_of("run")[0].move.ref == "run/.snapshot"


def test_a_dataset_keeps_its_name(run, store):
    scenes.token_dataset(run)
    recover(run)
    assert "snapshot" not in store.log("run")[0].to_json()
    assert "tokens.npy" in files_in(store, "run")


@pytest.mark.parametrize("has_cache", [True, False])
def test_an_rm_stands_until_the_run_changes(run, store, has_cache):
    write(run / "ckpt.bin", "x")
    recover(run)
    store.rm("run")
    if not has_cache:
        shutil.rmtree(store.path / "cache")
    recover(run)
    assert store.ls() == []
    write(run / "ckpt.bin", "y")
    recover(run)
    assert files_in(store, "run") == {"ckpt.bin": b"y"}


def test_a_half_restored_directory_gets_none(run, store):
    write(run / "ckpt.bin", "x")
    (run / ".runstow-tmp-restore").mkdir()
    assert "restore" in left(recover(run))[-1].text
    assert snapshots_of("run") == []


def test_no_space_needs_attention_until_there_is_some(run, store):
    write(run / "ckpt.bin", "x")
    [outcome] = left(recover(run, min_free=10**18))
    assert "no snapshot was taken (1 B new): no space" in outcome.text
    assert report_of(run)["attention"]
    recover(run)
    assert report_of(run)["attention"] == [] and snapshots_of("run")


def test_a_save_during_the_reading_gives_one_consistent_snapshot(run, store, monkeypatch):
    def save(step):
        write(run / f"ckpt_step_{step}.bin", str(step))
        write(run / "latest", str(step))
        write(run / "loss.csv", "row\n" * step)
        (run / f"ckpt_step_{step - 1}.bin").unlink(missing_ok=True)

    def save_and_read(reader, read=reading.Reader.read_saves):
        if not (run / "ckpt_step_2.bin").exists():
            save(2)
        return read(reader)

    save(1)
    monkeypatch.setattr(reading.Reader, "read_saves", save_and_read)
    recover(run)
    wanted = {"ckpt_step_2.bin": b"2", "latest": b"2", "loss.csv": b"row\nrow\n"}
    assert files_in(store, "run") == wanted
    assert not store.verify().problems


class TestWhatIsUnfinished:
    """It keeps its last whole version, or is absent."""

    def test_a_file_that_is_open(self, run, store):
        write(run / "ckpt.bin", "whole")
        recover(run)
        with open(run / "ckpt.bin", "wb", 0) as file, open(run / "train.log", "wb", 0) as log:
            file.write(b"ha")
            log.write(b"saving\n")
            recover(run)
        assert files_in(store, "run") == {"ckpt.bin": b"whole", "train.log": b"saving\n"}

    @pytest.mark.parametrize("name", ["ckpt.pt", "model_best.pth.tar", "optimizer.bin"])
    @pytest.mark.parametrize("length", [0, 2, 300])
    def test_a_torn_torch_file(self, run, store, name, length):
        whole = write(run / name, scenes.torch_bytes({"step": 1})).read_bytes()
        recover(run)
        write(run / name, scenes.torch_bytes({"step": 2})[:length])
        write(run / "train.log", "saving")
        recover(run)
        assert files_in(store, "run")[name] == whole

    def test_a_file_of_no_known_format_that_a_kill_cut_short(self, run, store):
        write(run / "ckpt.bin", "whole")
        recover(run)
        write(run / "ckpt.bin", "ha")
        recover(run, job_killed_at=time.time())
        write(run / "train.log", "later")
        recover(run)
        assert files_in(store, "run") == {"ckpt.bin": b"whole", "train.log": b"later"}

    def test_a_folder_with_only_some_of_the_files_of_the_one_before(self, run, store):
        for name in ("step_1/weights", "step_1/moments", "step_2/weights"):
            write(run / name, name)
        recover(run)
        assert sorted(files_in(store, "run")) == ["step_1/moments", "step_1/weights"]
        assert report_of(run)["left_out"]["examples"] == {"unfinished": "step_2"}

    @pytest.mark.parametrize("so_far", ["", "rank_0/", ".tmpa1B2c3", "scores.txt"])
    @pytest.mark.parametrize(
        ("name", "keeps_last"),
        [("checkpoint_{}", True), ("checkpoint_{}", False), ("ckpts/{}", False), ("{}", True)],
    )
    def test_a_step_folder_that_has_no_weights_yet(self, run, store, name, so_far, keeps_last):
        old, new = name.format(1), name.format(2)
        for member in ("weights", "scores.txt", "_CHECKPOINT_METADATA"):
            write(run / old / member, member)
        recover(run, job_folder=str(run))
        if not keeps_last:
            shutil.rmtree(run / old)
        folder, _, file_name = so_far.rpartition("/")
        (run / new / folder).mkdir(parents=True)
        if file_name:
            write(run / new / file_name, "x")
        write(run / "train.log", "saving")
        recover(run, job_folder=str(run))
        assert new not in listing_of("run") and f"{old}/weights" in files_in(store, "run")

    @pytest.mark.parametrize("is_closed", [True, False])
    @pytest.mark.parametrize("second", [{"d/a": "short", "d/b": "x"}, {"d/c": "in one file"}])
    def test_not_a_smaller_checkpoint_that_its_marker_closed(self, run, store, second, is_closed):
        for name in ("d/a", "d/b", "_CHECKPOINT_METADATA", "commit_success.txt"):
            write(run / "1" / name, "the first")
        recover(run)
        for name, data in (second | {"_CHECKPOINT_METADATA": "the second"}).items():
            write(run / "2" / name, data)
        if is_closed:
            write(run / "2/commit_success.txt", "done")
        recover(run, job_killed_at=time.time())
        assert ("2" in listing_of("run")) == is_closed

    @pytest.mark.parametrize("sign", ["the one before is deleted", "the next is begun"])
    def test_not_the_only_folder_of_a_job_that_is_rotating(self, run, store, sign):
        write(run / "train.log", "1")
        write(run / "step_1/weights", "1")
        recover(run, job_killed_at=time.time())
        assert "step_1" not in listing_of("run")
        if sign == "the next is begun":
            (run / "step_2").mkdir()
            whole = "step_1/weights"
        else:
            write(run / "step_2/weights", "2")
            shutil.rmtree(run / "step_1")
            whole = "step_2/weights"
        recover(run, job_killed_at=time.time())
        assert sorted(files_in(store, "run")) == [whole, "train.log"]

    def test_a_folder_that_a_kill_left_emptied_for_the_next_save(self, run, store):
        write(run / "ckpt_step_1.bin", "1")
        write(run / "last/weights", "whole")
        recover(run)
        (run / "last/weights").unlink()
        recover(run, job_killed_at=time.time())
        assert files_in(store, "run")["last/weights"] == b"whole"

    def test_not_an_empty_step_folder_of_a_job_that_succeeded(self, run, store):
        write(run / "ckpt.bin", "x")
        (run / "epoch_3").mkdir()
        recover(run, job_succeeded=True)
        write(run / "train.log", "later")
        recover(run)
        assert "epoch_3" in listing_of("run")

    def test_the_only_checkpoint_was_deleted_to_make_room(self, run, store):
        write(run / "ckpt_step_1.bin", "1")
        recover(run)
        (run / "ckpt_step_1.bin").unlink()
        write(run / "train.log", "saving")
        with open(run / "ckpt_step_2.bin", "wb"):
            recover(run)
        assert sorted(files_in(store, "run")) == ["ckpt_step_1.bin", "train.log"]

    def test_a_torn_line_of_a_live_log(self, run, store):
        write(run / "ckpt.bin", "x")
        with open(run / "metrics.jsonl", "wb", 0) as log:
            log.write(b'{"a": 1}\n{"a"')
            recover(run)
        assert files_in(store, "run")["metrics.jsonl"] == b'{"a": 1}\n'


class TestExperiments:
    @staticmethod
    def count(name="run"):
        return len({snapshot.experiment for snapshot in snapshots_of(name)})

    def test_steps_that_fall_back_begin_one(self, run):
        counts = []
        for step in (10, 500, 20, 30):
            write(run / f"ckpt_step_{step}.bin", str(step))
            os.utime(run / f"ckpt_step_{step}.bin", (len(counts), len(counts)))
            recover(run)
            counts.append(self.count())
        assert counts == [1, 1, 2, 2]
        assert [snapshot.move.meta["step"] for snapshot in snapshots_of("run")] == [30, 20, 500, 10]

    def test_the_step_of_an_overwritten_file_is_read_from_it(self, run):
        for step in (10, 20, 5):
            write(run / "ckpt.pt", scenes.torch_bytes({"iter_num": step}))
            recover(run)
        assert [snapshot.move.meta["step"] for snapshot in snapshots_of("run")] == [5, 20, 10]
        assert self.count() == 2

    def test_another_directory_of_the_same_name_begins_one(self, tmp_path):
        for name, step in (("a", 1), ("b", 2)):
            recover(write(tmp_path / name / f"output/ckpt_step_{step}.bin", name).parent)
        assert self.count("output") == 2

    def test_a_directory_that_was_copied_back_does_not(self, run, tmp_path):
        write(run / "ckpt_step_1.bin", "1")
        recover(run)
        shutil.copytree(run.rename(tmp_path / "away"), run)
        recover(run)
        write(run / "ckpt_step_2.bin", "2")
        recover(run)
        assert len(snapshots_of("run")) == 2 and self.count() == 1


def test_the_step_from_which_weights_have_nan_is_noted(run):
    seen = []
    for step, value in enumerate([1, np.nan, np.nan, 2]):
        weights = safetensors_bytes({"w": np.full(4 + step, value, "f4")})
        write(run / f"epoch_{step}.safetensors", weights)
        recover(run)
        nan_weights = report_of(run)["nan_weights"]
        seen.append(nan_weights and nan_weights["step"])
    assert seen == [None, 1, 1, None]


def test_run_takes_one_when_its_job_ends(run, store):
    cli("run", run, "--min-free", "0", "--", "sh", "-c", "mkdir run/a; echo 1 > run/a/step")
    assert files_in(store, "run") == {"a/step": b"1\n"}
    assert snapshots_of("run")[0].scope == "job"


def test_run_leaves_out_what_it_is_told_to_ignore(run, store):
    for name in ("ckpt.bin", "wandb/x", "data/y"):
        write(run / name, name)
    cli("run", run, "--min-free", "0", "--ignore", "wandb", "--ignore", "data", "--", "true")
    assert list(files_in(store, "run")) == ["ckpt.bin"]


def test_a_selector_restores_the_runs_inside_as_the_same_pass_saw_them(run, store, tmp_path):
    for version in ("old", "new!"):
        for name in ("ckpt.bin", "fold_1/ckpt.bin", "fold_1/inner/ckpt.bin"):
            write(run / name, version)
        recover(run)
    for spec, version in (("run@{1}", "old"), ("run@{0}", "new!")):
        store.restore(spec, tmp_path / version)
        assert [path.read_text() for path in (tmp_path / version).rglob("*.bin")] == [version] * 3

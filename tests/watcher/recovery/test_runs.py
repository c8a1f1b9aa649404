"""Where the lines between runs fall."""

import os

import pytest
from helpers import repository, write

from runstow.watcher.recovery import runs
from runstow.watcher.recovery.runs import Runs
from runstow.watcher.settings import Watch

# The files in a watch, the folder that is asked about, and its run.
CASES = {
    "trainer": (["a/checkpoint-5/m.bin", "a/logs/x"], "a/logs", ("a", "run")),
    "inside a step folder": (["a/checkpoint-5/global_step5/x"], "a/checkpoint-5", ("a", "run")),
    "lightning": (["v0/checkpoints/last.ckpt"], "v0/checkpoints", ("v0", "run")),
    "orbax": (["a/70/_CHECKPOINT_METADATA", "a/70/d/x"], "a/70/d", ("a", "run")),
    "one file": (["a/ckpt.pt", "a/final/x"], "a/final", ("a", "run")),
    "census": (["a/l0_census_raw.npz", "a/plots/x"], "a/plots", ("a", "run")),
    "the nearest run": (["a/ckpt.pt", "a/b/epoch_1.pt", "a/b/c/x"], "a/b/c", ("a/b", "run")),
    "numbered trials": (["sweep/0/x", "sweep/1/x"], "sweep/1", ("sweep/1", "folder")),
    "a count in a run's name": (["bert_epoch3/ckpt.pt"], "bert_epoch3", ("bert_epoch3", "run")),
    "no run": (["notes/a/x"], "notes/a", ("notes/a", "folder")),
}


@pytest.mark.parametrize(("files", "folder", "wanted"), CASES.values(), ids=CASES)
def test_the_run_around_a_folder(run, files, folder, wanted):
    for name in files:
        write(run / name, "x")
    found = Runs(repository(), Watch("w", str(run)), "").around(str(run / folder))
    path, scope = wanted
    assert found == (str(run / path), f"w/{path}", scope)


def test_a_jobs_directory_is_one_run_whatever_is_in_it(run):
    write(run / "job/fold_1/ckpt.pt", "x")
    of_job = Runs(repository(), Watch("w", str(run)), str(run / "job"))
    assert of_job.around(str(run / "job/fold_1")) == (str(run / "job"), "w/job", "job")


def test_a_folder_of_runs_is_listed_again_only_once_it_has_changed(run, monkeypatch):
    def run_around_logs():
        return Runs(repository(), Watch("w", str(run)), "").around(str(run / "logs")).path

    write(run / "logs/x", "x")
    os.utime(run, (0, 0))  # so that a change in the same tick shows
    monkeypatch.setattr(runs, "_COARSEST_TIME_NS", 0)
    assert run_around_logs() == str(run / "logs")
    with monkeypatch.context() as patches:
        patches.delattr(runs, "_files_and_folders")
        assert run_around_logs() == str(run / "logs")
    write(run / "ckpt.pt", "x")
    assert run_around_logs() == str(run)

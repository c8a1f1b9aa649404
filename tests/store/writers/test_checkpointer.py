"""The Checkpointer: what it resumes from, and what it refuses."""

import csv
import os
import re

import jobs
import numpy as np
import pytest
from helpers import rot, write

from runstow.store import InputError, Store
from runstow.store.writers import Checkpointer, ResumeError, check_resume, fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:no checkpoint was saved yet")


def test_the_checkpointer_falls_back_but_never_starts_over(run, torch):
    weights = jobs.training(run)
    rot(run / "checkpoints/checkpoint_step_000004.pt")
    with pytest.warns(UserWarning) as said:
        assert jobs.training(run) == weights
    fell_back, cut_log = said[:2]
    assert "resuming from checkpoint_step_000002" in str(fell_back.message)
    digest = re.search(r"cat (?P<hash>\w+)", str(cut_log.message))["hash"]
    assert Store().resolve(digest).read_text().count("\n") == 5
    assert fell_back.filename == cut_log.filename == jobs.__file__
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

    with pytest.warns(UserWarning, match="other code") as said:
        assert check({}) == check({"git_commit": "2"}, allow_code_change=True) == (3, [0, 1, 2])
    assert {warning.filename for warning in said} == {__file__}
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


def test_checkpoints_that_are_out_of_sight_do_not_restart_the_run(run, torch):
    weights = jobs.training(run, ref="r")
    (run / "checkpoints").rename("away")
    with pytest.raises(ResumeError, match="runstow get"):
        jobs.training(run, ref="r")
    (run / "checkpoints").symlink_to("unmounted")
    with pytest.raises(ResumeError, match="symlink"):
        jobs.training(run)
    Store().get("r", "elsewhere/checkpoints/")
    Store().get("r/metrics.csv", "elsewhere/")
    assert (run / "metrics.csv").read_bytes() == Store().resolve("r/metrics.csv").read_bytes()
    assert jobs.training("elsewhere") == weights


def test_fingerprints_see_every_value_and_no_order():
    assert fingerprint({"a": {"q", "k"}, "b": 1}) == fingerprint({"b": 1, "a": {"k", "q"}})
    assert fingerprint(np.arange(5000) == 2000) != fingerprint(np.arange(5000) == 2001)
    with pytest.raises(InputError):
        fingerprint([object()])

"""A run's repairs follow it when it is renamed or moved."""

import shutil
import time

import pytest
import scenes
from helpers import age, cli, cli_json, contents, left, recover, undo
from scenes import NPZ, WRECKS

from runstow.store import NotFoundError
from runstow.store.system import disk


@pytest.mark.parametrize("wreck", ["half_trainer_checkpoint", "glued_tail", "pointer_behind"])
@pytest.mark.parametrize("new", ["renamed", "archive/2026/renamed"])
def test_repairs_and_undo_follow_a_rename(run, tmp_path, wreck, new):
    WRECKS[wreck](run / "inner")
    before = contents(run)
    recover(run, writer_gone=True)
    (moved := tmp_path / new).parent.mkdir(parents=True, exist_ok=True)
    run.rename(moved)
    (repair,) = cli_json("repairs", moved)
    assert repair["dir"] == str(moved / "inner")
    undo(moved)
    assert contents(moved) == before
    moved = moved.rename(tmp_path / "again")
    assert "undone" in left(recover(moved, writer_gone=True))[0].text
    assert contents(moved) == before
    assert [repair["state"] for repair in cli_json("repairs", moved)] == ["undone"]


@pytest.mark.parametrize("has_identity", [True, False], ids=["to another disk", "older records"])
def test_a_file_that_the_repair_left_shows_where_it_went(run, in_memory, monkeypatch, has_identity):
    WRECKS["glued_tail"](run)
    before = contents(run)
    with monkeypatch.context() as patch:
        if not has_identity:
            patch.setattr(disk, "birth_ns", lambda _: 0)
        recover(run, writer_gone=True)
    shutil.move(run, moved := in_memory / "moved")
    undo(moved)
    shutil.move(moved, again := run.with_name("again"))
    assert "undone" in left(recover(again, writer_gone=True))[0].text
    assert contents(again) == before


def test_a_new_run_under_the_old_name_inherits_nothing(run):
    WRECKS["half_trainer_checkpoint"](run)
    before = contents(run)
    recover(run, writer_gone=True)
    old = run.rename(run.with_name("run-old"))
    scenes.trainer_checkpoint(run, 1)
    assert cli("repairs", run).out == ""
    with pytest.raises(NotFoundError):
        undo(run)
    undo(old)
    assert contents(old) == before


def test_a_renamed_run_keeps_its_count_and_its_partial_mark(run, store):
    scenes.layer(run, journal=18)
    age(run)
    recover(run)
    recover(run.rename(run.with_name("renamed")))
    assert store.log(f"renamed/{NPZ}")[0].meta["partial"] is True
    assert [(each["name"], each["repairs"]) for each in cli_json("status")[0]["runs"]] == [
        ("renamed", 2)
    ]


def test_a_twin_copy_inherits_no_undo(run):
    WRECKS["glued_tail"](run / "a")
    shutil.copytree(run / "a", run / "b")
    time.sleep(0.05)  # creation times are only as fine as the kernel's tick
    recover(run / "a", writer_gone=True)
    undo(run / "a")
    shutil.rmtree(run / "a")
    assert not left(recover(run / "b", writer_gone=True))


def test_a_folder_that_was_set_aside_comes_back_on_another_disk(run, in_memory):
    WRECKS["half_trainer_checkpoint"](run)
    before = contents(run)
    recover(run, writer_gone=True)
    undo(moved := shutil.move(run, in_memory / "moved"))
    assert contents(moved) == before

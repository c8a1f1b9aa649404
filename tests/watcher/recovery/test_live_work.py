"""Copies, jobs that wake up, and files that only look like a job's: none is harmed."""

import json
import os
import random
import shutil
import time

import pytest
import scenes
from helpers import (
    DAY,
    ShiftedClock,
    age,
    agent,
    cli,
    contents,
    entries,
    left,
    recover,
    undo,
    wait_for,
    write,
)
from scenes import NPZ, WRECKS, trainer_checkpoint

from runstow.store import Store
from runstow.store.history import journal
from runstow.store.repairs import steps
from runstow.store.system import disk, mounts

HOUR = 3600


def _repaired(outcomes):
    return [outcome.rule for outcome in outcomes if outcome.state == "repaired"]


def _healthy_scenes(top):
    for step in (100, 200, 300):
        write(trainer_checkpoint(top / "trainer", step) / "optimizer.pt", scenes.torch_bytes({}))
    for step in (2, 4):
        scenes.checkpoint(top / "pointer", step)
        scenes.checkpoint(top / "finished", step)
        write(top / f"lightning/checkpoints/{step}.ckpt", scenes.torch_bytes({"global_step": step}))
    for name in ("final_checkpoint_metrics.json", "run_complete.json", "events.jsonl"):
        write(top / "finished" / name, "{}\n")
    scenes.twin_rows(top / "twins")
    for worker in (0, 1):
        scenes.shard_rows(top / "shards", worker=worker, case=worker)
    scenes.token_dataset(top / "tokens")
    scenes.layer(top / "census", name="l4_census_raw")
    write(top / "census" / NPZ, scenes.extractors_npz(15))
    scenes.layer(top / "paused")
    write(top / "plain/metrics.jsonl", scenes.lines(scenes.prompts(40)))


@pytest.mark.parametrize("seed", [0, 1])
def test_healthy_runs_that_are_copied_in_with_old_mtimes_arrive_unchanged(run, tmp_path, seed):
    _healthy_scenes(source := tmp_path / "source")
    age(source, 2 * DAY)
    files = sorted(path for path in source.rglob("*") if path.is_file())
    random.Random(seed).shuffle(files)
    with agent(run):
        for path in files:
            copy = run / path.relative_to(source)
            data = path.read_bytes()
            for part in (data[: len(data) // 2], data):  # as a download that is resumed
                write(copy, part)
                shutil.copystat(path, copy)
                for folder in copy.relative_to(run).parents:
                    shutil.copystat(source / folder, run / folder)
                # The agent looks when it can. This look comes after every single step.
                recover(run / copy.relative_to(run).parts[0], unattended=True, ingest=False)
        write(run / "last.npy", scenes.npy([1]))
        wait_for(lambda: entries(Store(), "run/last.npy"))
    (run / "last.npy").unlink()
    assert contents(run) == contents(source)
    assert cli("repairs").out == ""


@pytest.mark.parametrize("build", WRECKS.values(), ids=WRECKS)
def test_the_agent_waits_for_files_whose_mtimes_were_set_back(run, build):
    build(run)
    for path in [*run.rglob("*"), run]:
        then = path.lstat().st_mtime - DAY
        os.utime(path, (then, then), follow_symlinks=False)
    assert not _repaired(recover(run, unattended=True))
    assert _repaired(recover(run))


def test_a_new_folder_is_a_sign_of_life(run):
    trainer_checkpoint(run, 100)
    age(run, 7 * HOUR)
    (run / "checkpoint-200").mkdir()
    assert [outcome.state for outcome in left(recover(run))] == ["waiting"]
    age(run, 7 * HOUR)
    assert _repaired(recover(run)) == ["trainer-half"]


def test_a_dataset_whose_first_file_has_just_arrived_is_left_alone(run):
    scenes.twin_rows(run)
    (run / scenes.TWINS[1]).unlink()
    age(run)
    os.utime(run)
    assert not _repaired(recover(run))


def test_a_copied_checkpoint_is_stored_only_once_the_copy_has_settled(run, store):
    age(trainer_checkpoint(run, 100))
    recover(run, unattended=True)
    assert not entries(store, "run/checkpoints")
    recover(run, unattended=True, clock=ShiftedClock(wall=11))
    assert len(entries(store, "run/checkpoints")) == 1


def _look_later(run, start, seconds):
    clock = ShiftedClock(wall=start + seconds - time.time())
    return _repaired(recover(run, unattended=True, clock=clock))


def test_its_own_repairs_restart_no_wait_and_end_none(run):
    WRECKS["torn_tails"](run)
    age(run)  # only the ctimes say that it has just arrived
    start = time.time()
    time.sleep(1.5)  # the repairs' own ctimes are later by this much
    assert _look_later(run, start, 301) == ["log-tail"] * 2
    assert _look_later(run, start, 6 * HOUR - 60) == []
    assert _look_later(run, start, 6 * HOUR + 0.1) == ["twin"]


@pytest.mark.parametrize("kind", ["ext4", "nfs4"])
def test_its_own_changes_to_a_folder_restart_no_wait(run, store, monkeypatch, kind):
    monkeypatch.setattr(mounts, "mount_of", lambda _: mounts.Mount(kind, frozenset()))
    WRECKS["half_trainer_checkpoint"](run)
    scenes.layer(run)
    age(run)
    outcomes = recover(run, watch={"single_host": True})
    assert sorted(_repaired(outcomes)) == ["census-clear", "census-publish", "trainer-half"]


def _after_the_journal(monkeypatch, act):
    begin = journal.Journal.begin

    def begin_then_act(*arguments):
        begin(*arguments)
        monkeypatch.setattr(journal.Journal, "begin", begin)
        act()

    monkeypatch.setattr(journal.Journal, "begin", begin_then_act)


def _after_the_last_check(monkeypatch, path, act):
    check = steps._require_no_writer

    def check_then_act(checked_path, status):
        check(checked_path, status)
        if checked_path == str(path):
            monkeypatch.setattr(steps, "_require_no_writer", check)
            act()

    monkeypatch.setattr(steps, "_require_no_writer", check_then_act)


_TARGETS = {
    "half_trainer_checkpoint": "checkpoint-10/model.safetensors",
    "glued_lines": "events.jsonl",
    "glued_tail": "metrics.jsonl",
    "pointer_behind": "checkpoints/latest.json",
    "short_layer": "l3_census_raw.tmp/mlp_chunk000000.npy",
}


@pytest.mark.parametrize("wreck", _TARGETS)
@pytest.mark.parametrize("how", ["in place", "by rename"])
@pytest.mark.parametrize("when", ["after the journal", "after the last check"])
def test_a_file_that_is_saved_during_a_repair_stays(run, store, monkeypatch, wreck, how, when):
    WRECKS[wreck](run)
    age(run)
    path = run / _TARGETS[wreck]
    new = b"\n" * path.stat().st_size
    if wreck == "short_layer":
        age(run, 600)
        recover(run)  # publishes, and leaves the scratch

    def save():
        if how == "in place":
            write(path, new)
        else:
            write(run.parent / "saved", new).rename(path)

    if when == "after the journal":
        _after_the_journal(monkeypatch, save)
    else:
        _after_the_last_check(monkeypatch, path, save)
    before = contents(run)
    outcomes = recover(run, writer_gone=True, ingest=False)
    assert "changed meanwhile" in left(outcomes)[0].text
    assert path.read_bytes() == new and store.verify().is_sound
    if wreck != "short_layer":  # whose other chunks are in the .npz
        assert contents(run) == before | {_TARGETS[wreck]: new}


def test_a_file_that_is_opened_during_a_repair_stays(run, monkeypatch):
    WRECKS["half_trainer_checkpoint"](run)
    before, opened = contents(run), []
    path = run / "checkpoint-10/model.safetensors"
    _after_the_last_check(monkeypatch, path, lambda: opened.append(os.open(path, os.O_WRONLY)))
    recover(run, writer_gone=True)
    assert os.path.samestat(os.fstat(opened[0]), path.stat()) and contents(run) == before
    os.close(opened[0])


def test_a_save_that_ends_during_a_repair_is_whole(run, monkeypatch):
    WRECKS["half_trainer_checkpoint"](run)
    before = contents(run)
    _after_the_journal(monkeypatch, lambda: write(run / "checkpoint-10/trainer_state.json", "{}"))
    recover(run, writer_gone=True)
    assert contents(run) == before | {"checkpoint-10/trainer_state.json": b"{}"}


def test_undo_brings_back_what_an_abandoned_repair_took(run, monkeypatch):
    WRECKS["half_trainer_checkpoint"](run)
    monkeypatch.setattr(steps, "_bring_back", lambda *_: None)  # as if killed there
    _after_the_journal(monkeypatch, lambda: write(run / "checkpoint-10/model.safetensors", "new"))
    before = contents(run)
    recover(run, writer_gone=True)
    undo(run)
    assert contents(run) == before | {"checkpoint-10/model.safetensors": b"new"}


def test_files_are_replaced_where_names_cannot_be_exchanged(run, monkeypatch):
    monkeypatch.setattr(disk, "exchange", lambda *_: False)
    WRECKS["glued_lines"](run)
    recover(run, writer_gone=True)
    assert contents(run) == {"events.jsonl": b'{"a":0}\n{"a":1}\n{"a":2}\n'}


@pytest.mark.parametrize(
    ("data", "is_reported"), [(b'{}\n{"a": 1}', False), (b'{}\n{"a', True), (b"{}{}\n", True)]
)
def test_a_read_only_log_is_never_changed(run, store, data, is_reported):
    path = write(run / "manifest.jsonl", data)
    path.chmod(0o444)
    outcomes = left(recover(run, writer_gone=True))
    assert ["read-only" in outcome.text for outcome in outcomes] == [True] * is_reported
    assert path.read_bytes() == data
    assert is_reported or store.resolve("run/manifest.jsonl").read_bytes() == data


def test_a_hard_linked_log_is_mended_in_a_copy_and_so_is_it_undone(run, tmp_path):
    outside = write(tmp_path / "cache", torn := b'{}\n{"a')
    (path := run / "manifest.jsonl").hardlink_to(outside)
    age(run, 600)
    assert not _repaired(recover(run))  # replacing a file waits longer than cutting it
    recover(run, writer_gone=True)
    assert (path.read_bytes(), outside.read_bytes()) == (b"{}\n", torn)
    write(path, torn)
    recover(run, writer_gone=True)
    (snapshot := tmp_path / "snapshot").hardlink_to(path)
    undo(run)
    assert (path.read_bytes(), snapshot.read_bytes()) == (torn, b"{}\n")


def _as_agent(run):
    return recover(run, unattended=True, watch={"stall_after": 0, "abandon_after": 0})


@pytest.mark.parametrize("folder", ["data", "repo/tests", "trained/code/tests"])
def test_the_agent_ends_no_log_that_it_never_saw_grow(run, store, folder):
    store.init()
    trainer_checkpoint(run / "trained", 5)
    for checkout in ("repo", "trained/code"):
        write(run / checkout / ".git/HEAD", "")
    path = write(run / folder / "events.jsonl", "")
    for data in (b"", b'{"a": 1}', b'{"a": 1}\n{"a": 2}'):  # checked out, and then edited
        write(path, data)
        assert not left(_as_agent(run)) and path.read_bytes() == data
    assert store.resolve(f"run/{folder}/events.jsonl").read_bytes() == data


def test_the_agent_ends_a_log_that_grew_or_is_a_runs(run, store):
    store.init()
    grown = write(run / "plain/metrics.jsonl", "{}\n")
    _as_agent(run)
    write(grown, "{}\n{}")
    trainer_checkpoint(run / "trained", 5)
    owned = write(run / "trained/logs/metrics.jsonl", "{}\n{}")
    _as_agent(run)
    assert grown.read_text() == owned.read_text() == "{}\n{}\n"


def test_the_agent_only_reports_a_torn_log_in_a_checkout(run):
    write(run / ".git/HEAD", "")
    path = write(run / "tests/events.jsonl", '{}\n{"a')
    (outcome,) = left(_as_agent(run))
    assert outcome.state == "attention" and path.read_text() == '{}\n{"a'


def _attempt(run, name, configuration="same", **saves):
    write(run / name / "manifest.json", json.dumps({"configuration_hash": configuration}))
    for step in saves.get("steps", ()):
        scenes.checkpoint(run / name, step, point=saves.get("point", True))


@pytest.mark.parametrize("steps", [[], [2]], ids=["just begun", "resumable"])
def test_a_run_that_a_newer_sibling_has_replaced_is_not_revived(run, steps):
    _attempt(run, "run_9", steps=[2], point=False)
    _attempt(run, "run_10", steps=steps)
    before = contents(run)
    (outcome,) = left(recover(run, writer_gone=True))
    assert "run_10" in outcome.text and not outcome.blocks_resume and contents(run) == before


@pytest.mark.parametrize(("name", "configuration"), [("run_1", "same"), ("run_3", "other")])
def test_an_older_or_another_sibling_stops_no_repair(run, name, configuration):
    _attempt(run, "run_2", steps=[2], point=False)
    _attempt(run, name, configuration)
    assert _repaired(recover(run, writer_gone=True)) == ["pointer"]


def test_siblings_without_a_manifest_are_told_by_their_checkpoints(run):
    for name in ("run_b", "run_a"):
        scenes.checkpoint(run / name, 2, point=False)
    age(run / "run_b")
    recover(run, writer_gone=True)
    assert [path.parts[-3] for path in run.glob("*/checkpoints/latest.json")] == ["run_a"]


def test_a_recovered_layer_gets_the_mode_that_its_job_meant(run):
    for path in scenes.layer(run).iterdir():
        path.chmod(0o664)
    age(run)
    write(run / "l3_census_raw.tmp/tmpa1b2c3d4.npy", b"").chmod(0o600)
    recover(run, writer_gone=True)
    assert (run / NPZ).stat().st_mode & 0o777 == 0o664


def test_a_download_is_not_a_log_that_grows(run, store):
    store.init()
    data = scenes.lines(scenes.prompts(9))[:-1]
    with open(run / "manifest.jsonl", "wb", 0) as download:
        for start in range(0, len(data), 50):
            _as_agent(run)
            download.write(data[start : start + 50])
    _as_agent(run)
    assert contents(run) == {"manifest.jsonl": data}


def test_a_watch_inside_a_checkout_is_in_that_checkout(run):
    write(run / ".git/HEAD", "")
    path = write(run / "data/events.jsonl", '{}\n{"a')
    assert left(_as_agent(run / "data")) and path.read_text() == '{}\n{"a'


def test_run_leaves_the_fixtures_of_a_checkout_alone(run):
    write(run / ".git/HEAD", "")
    write(run / "tests/events.jsonl", "{}")
    write(run / "tests/metrics.jsonl", '{}\n{"a')
    own = write(run / "metrics.jsonl", '{}\n{"a')
    before = contents(run / "tests")
    cli("run", run, "--", "true")
    assert contents(run / "tests") == before and own.read_text() == "{}\n"


def test_no_row_is_dropped_from_a_read_only_manifest(run):
    write(run / scenes.twin_rows(run)[0]["tensor_file"], b"")
    for name in scenes.TWINS:
        (run / name).chmod(0o444)
    before = contents(run)
    assert "read-only" in left(recover(run, writer_gone=True))[0].text and contents(run) == before


def test_no_run_is_revived_beside_one_that_can_be_resumed(run):
    _attempt(run, "run_1", steps=[2])
    age(run)
    _attempt(run, "run_2", steps=[2], point=False)
    assert not _repaired(recover(run, writer_gone=True))

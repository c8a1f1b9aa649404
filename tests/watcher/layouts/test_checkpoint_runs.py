"""Runs with numbered checkpoints, a pointer and an inventory."""

import csv
import json

import pytest
import scenes
from aftermath import recover_dead, recover_unchanged
from helpers import cli, contents, left, rot, write
from scenes import checkpoint, chop


def _assert_points_at(run, record):
    assert json.loads((run / "checkpoints/latest.json").read_text()) == record
    with open(run / "checkpoints/checkpoint_inventory.csv", newline="") as file:
        last = {row["checkpoint"]: row for row in csv.DictReader(file)}
    assert last[record["checkpoint"]] == {key: str(value) for key, value in record.items()}


@pytest.mark.parametrize(
    "saves", [[], [(2, "a")], [(4, "earlier")]], ids=["missing", "behind", "stale"]
)
def test_the_pointer_moves_to_the_newest_usable(run, saves):
    for step, stamp in saves:
        checkpoint(run, step, stamp)
    record = checkpoint(run, 4, point=False)
    assert not left(recover_dead(run))
    _assert_points_at(run, record)


def test_the_inventory_gains_its_row(run):
    checkpoint(run, 2)
    record = checkpoint(run, 4, listed=False)
    recover_dead(run)
    _assert_points_at(run, record)


def test_a_rollback_by_hand_stands(run):
    record = checkpoint(run, 2)
    checkpoint(run, 4)
    write(run / "checkpoints/latest.json", json.dumps(record))
    assert not recover_unchanged(run)


def test_a_flipped_bit_sends_the_run_one_checkpoint_back(run):
    record = checkpoint(run, 2)
    path = run / "checkpoints" / checkpoint(run, 4)["checkpoint"]
    rot(path)
    assert not left(recover_dead(run)) and not path.exists()
    _assert_points_at(run, record)


def test_a_checkpoint_with_a_recorded_hash_is_restored(run):
    path = run / "checkpoints" / checkpoint(run, 2)["checkpoint"]
    recover_dead(run)
    before = contents(run)
    write(path, b"")
    assert not left(recover_dead(run)) and contents(run) == before


def test_without_a_usable_checkpoint_nothing_changes(run):
    checkpoint(run, 2)
    write(run / "metrics.csv", "edited")
    (outcome,) = recover_unchanged(run)
    assert "no usable checkpoint" in outcome.text and outcome.blocks_resume


def test_a_finished_run_is_only_reported_on(run):
    checkpoint(run, 2)
    chop(run / "checkpoints" / checkpoint(run, 4)["checkpoint"], 9)
    for name in ("run_complete.json", "events.jsonl", "probe.csv"):
        write(run / name, "{}")
    assert [outcome.rule for outcome in recover_unchanged(run)] == ["damaged-file", "log-tail"]


def test_an_emptied_file_gets_the_command_for_its_stored_copy(run):
    checkpoint(run, 2)
    path = write(run / "manifest.json", '{"seed": 1}')
    recover_dead(run)
    write(path, "")
    (outcome,) = recover_unchanged(run)
    cli(*outcome.command.split()[1:])
    assert path.read_text() == '{"seed": 1}'


def test_another_programs_checkpoints_are_stored_and_left_alone(run, store):
    write(run / "checkpoints/checkpoint_step_7.pt", scenes.torch_bytes({"step": 7}))
    write(run / "run_complete.json", "{}")
    assert not recover_unchanged(run) and store.log("run/checkpoints")[0].meta == {"step": 7}


def test_logs_in_a_subfolder_belong_to_their_run(run):
    checkpoint(run, 2)
    write(run / "eval/metrics.jsonl", '{"a')
    with open(run / "train.log", "w"):
        assert recover_unchanged(run)[0].state == "running"
    for name in ("run_complete.json", "events.jsonl"):
        write(run / name, "{}\n")
    assert "finished" in recover_unchanged(run)[0].text


def test_the_temp_of_a_first_save_is_set_aside(run):
    temp = write(run / f"checkpoints/checkpoint_step_000002.pt.tmp-{scenes.NO_SUCH_PID}", "half")
    assert not left(recover_dead(run)) and not temp.exists()


def test_a_symlinked_checkpoint_folder_is_named(run):
    (run / "checkpoints").symlink_to(run.parent)
    assert "symlink" in cli("recover", run).out


@pytest.mark.parametrize(
    ("last_writes", "rules"),
    [(["run_complete.json"], ["pointer-superseded"]), (["run_complete.json", "events.jsonl"], [])],
)
def test_an_older_sibling_is_a_rival_until_it_is_finished(run, last_writes, rules):
    checkpoint(run / "run_1", 2)
    for name in last_writes:
        write(run / "run_1" / name, "{}\n")
    checkpoint(run / "run_2", 2, point=False)
    assert [outcome.rule for outcome in left(recover_dead(run / "run_2"))] == rules

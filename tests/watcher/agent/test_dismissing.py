"""Dismissed findings need no attention until their files change. Nothing else changes."""

import logging
import shutil

import pytest
import scenes
from helpers import age, artifacts, cli, cli_json, left, recover, repository, write

from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.watcher.agent import metrics
from runstow.watcher.agent.directory_state import DirectoryState
from runstow.watcher.agent.dismissing import dismiss, take_back
from runstow.watcher.agent.status import status


@pytest.fixture
def torn(run):
    scenes.trainer_checkpoint(run, 5)
    path = write(run / "eval/scores.npy", b"torn")
    age(run)
    recover(run)
    return path


def counts():
    state = status(repository())
    return state["needs_attention"], state["dismissed"]


def test_a_dismissed_finding_needs_no_attention_anywhere(run, torn, store, caplog):
    assert counts() == (1, 0)
    dismiss(repository(), str(torn))
    assert counts() == (0, 1)
    [found] = status(repository())["runs"]
    assert (found["state"], found["dismissed"][0]["path"]) == ("ok", str(torn))
    gauge = f'runstow_attention_findings{{store="{store.path}"}} 0.0'
    assert gauge in metrics.render(status(repository())).decode()

    outcomes = recover(run, unattended=True)
    assert not left(outcomes) and "dismissed" in [outcome.state for outcome in outcomes]
    with caplog.at_level(logging.INFO, "runstow"):
        DirectoryState(str(run)).note_repair(outcomes, 0)
    assert not caplog.records
    assert counts() == (0, 1)
    assert not any("scores" in entry.ref for entry in artifacts(store))


def test_it_outlives_the_caches(run, torn, store):
    dismiss(repository(), str(run))
    shutil.rmtree(store.path / "cache")
    assert not left(recover(run))
    assert counts() == (0, 1)


def test_it_comes_back_when_its_file_changes_and_not_for_another(run, torn):
    dismiss(repository(), str(run))
    write(run / "train.log", "more")
    assert counts() == (0, 1)
    write(torn, b"tear")
    assert counts() == (1, 0)
    assert [outcome.path for outcome in left(recover(run, writer_gone=True))] == [str(torn)]


def test_a_directory_stands_for_its_present_findings_however_many(run, torn):
    for number in range(150):
        write(run / f"eval/{number}.npy", b"torn")
    recover(run, writer_gone=True)
    assert len(dismiss(repository(), str(run))) == 151
    later = write(run / "eval/later.npy", b"torn")
    assert [outcome.path for outcome in left(recover(run, writer_gone=True))] == [str(later)]
    assert counts() == (1, 151)
    take_back(repository(), str(torn))
    assert counts() == (2, 150)


def test_run_still_refuses_an_unsafe_resume_point(run):
    write(run / "metrics.jsonl", '{"step": 1}\nnonsense\n{"step": 2}\n')
    recover(run, writer_gone=True)
    dismiss(repository(), str(run))
    assert counts() == (0, 1)
    assert "unsafe" in cli("run", run, "--", "touch", "started", code=125).err
    assert not (run.parent / "started").exists()


def test_no_repair_is_suppressed(run, torn):
    log = write(run / "metrics.jsonl", '{"step": 1}\n{"st')
    recover(run)
    with pytest.raises(NotFoundError, match="waiting can't be dismissed"):
        dismiss(repository(), str(log))
    dismiss(repository(), str(run))
    recover(run, writer_gone=True)
    assert log.read_text() == '{"step": 1}\n'


def test_a_path_without_findings_is_refused(run, torn):
    with pytest.raises(NotFoundError, match="needs attention"):
        dismiss(repository(), str(run / "ev"))
    with pytest.raises(NotFoundError, match="is dismissed"):
        take_back(repository(), str(run))
    with pytest.raises(InputError, match="empty"):
        dismiss(repository(), "")


def test_a_damaged_list_dismisses_nothing_and_is_named(run, torn, store):
    dismiss(repository(), str(run))
    write(store.path / "dismissed.json", "[{")
    assert [outcome.path for outcome in left(recover(run))] == [str(torn)]
    assert "dismissed.json can't be read" in status(repository())["problems"][0]
    with pytest.raises(DamageError):
        dismiss(repository(), str(run))


def test_the_command_by_a_relative_path_through_a_symlink(run, torn):
    (run.parent / "link").symlink_to(run)
    [said] = cli_json("dismiss", "link/eval/scores.npy")
    assert (said["state"], said["path"]) == ("dismissed", str(torn))
    assert "dismissed  run/eval/scores.npy" in cli("recover", run).out
    assert "attention  run/eval/scores.npy" in cli("dismiss", "link", "--undo").out
    assert counts() == (1, 0)

"""A run directory's listing."""

import gc
import weakref

import pytest
import scenes
from helpers import ShiftedClock, age, entries, recover, repository, write
from scenes import WRECKS

from runstow.watcher.layouts import logs
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.settings import Mode, Watch


@pytest.mark.parametrize("wreck", WRECKS)
def test_a_listing_is_freed_without_the_garbage_collector(run, store, wreck):
    WRECKS[wreck](run)
    recovery = Pass(repository(store).create(), Watch("run", str(run)), Mode(min_free=0))
    listings = []
    gc.disable()
    try:
        for directory in recovery.directories(str(run)):
            recovery.tend(directory)
            listings.append(weakref.ref(directory))
        del directory
        assert [listing() for listing in listings] == [None] * len(listings)
    finally:
        gc.enable()


def test_a_layout_that_reads_a_file_that_was_never_there_is_reported(run, store, monkeypatch):
    write(run / "metrics.jsonl", "{}\n")
    write(run / "w.npy", scenes.npy([1]))
    monkeypatch.setattr(logs, "look", lambda view, names: view.damage(f"{run}/absent.npy"))
    outcomes = recover(run, writer_gone=True)
    [report] = [outcome for outcome in outcomes if outcome.state == "attention"]
    assert "absent.npy" in report.text
    assert entries(store, "run/w.npy")


def test_a_layout_whose_files_keep_vanishing_is_not_reported(run, store, monkeypatch):
    def look_at_a_rotating_log(view, names):
        [name] = names
        (run / name).rename(run / f"x{name}")
        raise FileNotFoundError(name)

    write(run / "metrics.jsonl", "{}\n")
    monkeypatch.setattr(logs, "claim", lambda view, free: free)
    monkeypatch.setattr(logs, "look", look_at_a_rotating_log)
    assert recover(run, writer_gone=True, ingest=False) == []
    assert (run / "xxxxmetrics.jsonl").exists()
    [note] = recover(run, writer_gone=True)
    assert note.state == "note" and "no snapshot was taken" in note.text


def test_time_spent_in_the_queue_does_not_count_as_quiet(run, store):
    clock = ShiftedClock()
    mode = Mode(unattended=True, min_free=0)
    recovery = Pass(repository(store, clock).create(), Watch("run", str(run)), mode)
    age(scenes.trainer_checkpoint(run, 200), 1000)
    visit = recovery.repair(next(recovery.directories(str(run))))
    age(scenes.trainer_checkpoint(run, 100), 2000)
    clock.pass_time(60)
    recovery.store(visit)
    assert [outcome.state for outcome in visit.outcomes] == ["deferred"]
    recover(run, clock=clock, unattended=True)
    assert [entry.meta["step"] for entry in store.log("run/checkpoints")] == [200, 100]


def test_another_directorys_unreadable_journal_does_not_stop_storing(run, store):
    WRECKS["glued_tail"](run / "a")
    recover(run / "a", writer_gone=True)
    [journal] = (store.path / "repairs").iterdir()
    journal.unlink()
    journal.mkdir()
    write(run / "b/w.npy", scenes.npy([1]))
    assert [outcome.ref for outcome in recover(run / "b")] == ["b/w.npy", "b"]

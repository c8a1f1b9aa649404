"""A folder's many small files are stored together, with the results of storing each alone."""

import os
import shutil

import faults
import pytest
import scenes
from helpers import age, artifacts, entries, left, read, recover, without_snapshots, write

from runstow.store import Store
from runstow.store.core import ingest, opening
from runstow.watcher.recovery import passes, storing


def _write_tensors(run, count):
    wanted = {f"run/f{number}.npy": scenes.npy([number]) for number in range(count)}
    for ref, data in wanted.items():
        write(run.parent / ref, data)
    age(run)
    return wanted


def _stored(store):
    return {entry.ref: read(store, entry.ref) for entry in artifacts(store)}


def _assert_each_is_stored_once(wanted):
    assert _stored(Store()) == wanted
    assert all(len(entries(Store(), ref)) == 1 for ref in wanted)
    assert Store().verify().is_sound


def test_they_share_their_syncs(run, store, monkeypatch):
    wanted = _write_tensors(run, 120)
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    monkeypatch.setattr(storing, "_USUAL_IN_A_GROUP", 50)
    outcomes = without_snapshots(recover(run))
    assert sorted(outcome.ref for outcome in outcomes) == sorted(wanted)
    assert len(synced) < 3 * len(wanted)  # Alone, each takes eight.
    _assert_each_is_stored_once(wanted)
    assert recover(run) == []


def test_they_get_the_entries_that_each_would_get_alone(run, store, tmp_path, monkeypatch):
    def lasting_fields(store):
        changing = ("id", "time", "store", "sum")
        rows = [entry.to_json() for entry in artifacts(store)]
        return [{key: row[key] for key in row if key not in changing} for row in rows]

    _write_tensors(run, 9)
    write(run / "metrics.jsonl", '{"loss": 1}\n')
    recover(run)
    monkeypatch.setattr(storing, "_LEAST_IN_A_GROUP", 999)
    recover(run, Store(tmp_path / "other"))
    assert lasting_fields(store) == lasting_fields(Store(tmp_path / "other"))


def test_one_that_is_open_or_changes_does_not_hold_back_the_rest(run, store, monkeypatch):
    wanted = _write_tensors(run, 10)
    add_files = ingest.Intake.add_unchanged_files

    def change_one_first(*arguments):
        write(run / "f2.npy", scenes.npy([99]))
        return add_files(*arguments)

    with monkeypatch.context() as patches, open(run / "f1.npy", "ab"):
        patches.setattr(ingest.Intake, "add_unchanged_files", change_one_first)
        recover(run)
    assert wanted.keys() - _stored(store).keys() == {"run/f1.npy", "run/f2.npy"}
    recover(run)
    _assert_each_is_stored_once(wanted | {"run/f2.npy": scenes.npy([99])})


def test_without_space_each_is_named(run, store):
    wanted = _write_tensors(run, 9)
    refused = left(without_snapshots(recover(run, min_free=10**18)))
    assert len(refused) == len(wanted) and all("no space" in each.text for each in refused)
    assert store.ls() == []


def test_a_removed_ref_stays_removed(run, store):
    wanted = _write_tensors(run, 9)
    recover(run)
    store.rm("run/f3.npy")
    shutil.rmtree(store.path / "cache")
    recover(run)
    assert wanted.keys() - _stored(store).keys() == {"run/f3.npy"}


def test_a_fault_at_any_step_loses_and_repeats_nothing(in_memory, monkeypatch):
    monkeypatch.setenv("RUNSTOW_STORE", str(in_memory / "store"))
    monkeypatch.setattr(storing, "_LEAST_IN_A_GROUP", 2)
    run = in_memory / "run"
    wanted = {}

    def prepare():
        wanted.update(_write_tensors(run, 2))
        Store().init()

    def check(_):
        assert Store().verify().is_sound
        assert not left(recover(run))
        _assert_each_is_stored_once(wanted)

    faults.sweep(in_memory, prepare, lambda: recover(run), check)


@pytest.mark.parametrize("count", [9, 60], ids=["by fsync", "by syncfs"])
def test_what_was_reported_as_stored_survives_a_power_cut(image, tmp_path, count):
    run = tmp_path / "run"
    wanted = _write_tensors(run, count)

    def check(has_returned):
        assert not opening.exists(Store()._root) or Store().verify().is_sound
        if not has_returned:
            recover(run)
        _assert_each_is_stored_once(wanted)

    def store_without_a_snapshot():
        """It would sync the same filesystem afterwards."""
        passes.Pass._take_snapshots = lambda *_: ()
        recover(run)

    faults.power_cuts(image, lambda: None, store_without_a_snapshot, check, count=2)

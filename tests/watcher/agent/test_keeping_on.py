"""One trouble does not stop the keeping of everything else."""

import logging
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import scenes
from helpers import (
    RUNSTOW,
    ShiftedClock,
    artifacts,
    background,
    cli,
    entries,
    left,
    recover,
    repository,
    wait_for,
    write,
)
from scenes import WRECKS
from schedulers import SteppedScheduler

from runstow.store import ConflictError, Store
from runstow.store.tensors.formats import detect
from runstow.watcher import watches
from runstow.watcher.agent.events import Hints
from runstow.watcher.agent.job import Job
from runstow.watcher.layouts.census import CensusLayout
from runstow.watcher.recovery import margin
from runstow.watcher.settings import Config, Watch


def test_a_sparse_file_sets_no_margin(run, store):
    np.lib.format.open_memmap(run / "huge.npy", "w+", np.uint8, (900 * 10**9,))
    recover(run, min_free=None)
    assert margin.margin_bytes(repository(store), None) == margin.LEAST_BYTES


def test_the_margin_follows_the_largest_save_that_still_exists(run, store):
    root = repository(store).create()
    for name, size_bytes in (("a", 9 * 10**9), ("b", 4 * 10**9)):
        margin.note_save(root, str(write(run / name, "")), size_bytes)
    assert margin.margin_bytes(root, None) == 18 * 10**9
    (run / "a").unlink()
    assert margin.margin_bytes(root, None) == 8 * 10**9
    margin.note_save(root, str(run / "b"), 100)
    assert margin.margin_bytes(root, None) == margin.LEAST_BYTES


def test_a_runs_largest_save_counts_for_as_long_as_its_directory_lasts(run, store):
    root = repository(store).create()
    for size_bytes in (9 * 10**9, 0):
        margin.note_save(root, str(run), size_bytes)
    assert margin.margin_bytes(root, None) == 18 * 10**9
    run.rename("old")
    run.mkdir()
    margin.note_save(root, str(run), 0)
    assert margin.margin_bytes(root, None) == margin.LEAST_BYTES


def _fail(*_):
    raise ZeroDivisionError("a fault in a layout")


@pytest.mark.parametrize("function", ["claim", "look"])
def test_a_layout_that_fails_stops_no_other_and_starts_no_job(run, store, monkeypatch, function):
    scenes.layer(run)
    WRECKS["half_trainer_checkpoint"](run)
    monkeypatch.setattr(CensusLayout, function, _fail)
    outcome = next(each for each in left(recover(run, writer_gone=True)) if each.failed)
    assert "a fault in a layout" in outcome.text and outcome.blocks_resume
    assert not (run / "checkpoint-10").exists() and entries(store, "run/checkpoints")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    job = Job(
        repository(store), watches.around(repository(store), str(run)), str(run), Config(), print
    )
    with pytest.raises(ConflictError, match="not started"):
        job.run(["touch", "started"])
    assert not os.path.exists("started")


def test_a_file_that_cannot_be_checked_stops_no_other(run, store, monkeypatch):
    for step in (1, 2):
        scenes.trainer_checkpoint(run, step)
        write(run / f"{step}.npy", scenes.npy([step]))
    check, bad = detect.check, ("2.npy", "checkpoint-2/model.safetensors")
    monkeypatch.setattr(
        detect, "check", lambda path: _fail() if path.endswith(bad) else check(path)
    )
    assert len(left(recover(run, writer_gone=True))) == 2
    assert [entry.ref for entry in artifacts(store)] == ["run/1.npy", "run/checkpoints"]
    assert (run / "checkpoint-2").exists()


def test_a_token_dataset_of_another_kind_stops_nothing_beside_it(run, store):
    scenes.token_dataset(run, 1)
    write(run / "epoch_0/inst_len.npy", scenes.npy(np.ones(3000, "f4")))
    write(run / "w.safetensors", scenes.weights(0))
    cli("recover", run, "--writer-gone", code=3)
    assert store.resolve("run/w.safetensors")


@pytest.fixture
def clock():
    return ShiftedClock()


@pytest.fixture
def scheduler(run, store, clock):
    watch = Watch("run", str(run), stall_after=9999, abandon_after=9999)
    with closing(SteppedScheduler(repository(store, clock).create(), watch)) as scheduler:
        scheduler.step()
        yield scheduler


def test_it_goes_on_when_the_clock_is_set_back(scheduler, run, store, clock):
    clock.wall -= 3600
    write(run / "w.npy", scenes.npy([1]))
    wait_for(lambda: scheduler.step() and entries(store, "run/w.npy"), 20)


@pytest.mark.parametrize("seconds", [-86_400, 86_400])
def test_setting_the_clock_neither_ends_nor_lengthens_a_wait(scheduler, run, clock, seconds):
    WRECKS["half_trainer_checkpoint"](run)
    wait_for(lambda: scheduler.step() and "Waiting" in cli("status").out)
    clock.wall += seconds
    scheduler._known[str(run)].due = 1
    scheduler._schedule(str(run))
    clock.steady += 9000
    scheduler.step()
    assert (run / "checkpoint-10").exists()
    clock.steady += 1000
    scheduler.step()
    assert not (run / "checkpoint-10").exists()


def test_a_write_to_a_log_is_a_hint_but_wakes_nobody(run, store):
    log = write(run / "metrics.jsonl", "{}\n")
    woken = threading.Event()
    hints = Hints(str(run), str(store.path), ShiftedClock(), woken.set)
    try:
        write(log, "{}\n{}\n")
        assert wait_for(hints.take) == {str(run): False} and not woken.is_set()
        write(log, "{}\n")
        write(run / "ckpt.pt", "x")
        assert woken.wait(30)
    finally:
        hints.stop()


def test_an_overflow_of_events_is_no_lasting_trouble(scheduler, run):
    watchdog = logging.getLogger("watchdog.observers.inotify")
    watchdog.warning("Inotify queue overflowed; reconciling recursive watches below %r", str(run))
    assert scheduler._hints.lost
    scheduler.step()
    assert not scheduler.problem
    watchdog.warning("Unable to watch %r: %s", f"{run}-other/a", "no space")
    scheduler.step()
    assert not scheduler.problem


def test_a_full_watch_table_is_tried_again(scheduler, run, clock):
    logging.getLogger("watchdog").warning("Unable to watch %r: %s", f"{run}/a", "no space")
    scheduler.step()
    assert "only scanned" in scheduler.problem
    clock.steady += 601
    scheduler.step()
    assert not scheduler.problem


def _saving_on_sigterm(run):
    scenes.trainer_checkpoint(run.parent / "staged", 7)
    script = f"trap 'mv staged/checkpoint-7 {run}; exit 9' TERM; echo; while sleep 0.05; do :; done"
    command = [*RUNSTOW, "run", run, "--min-free", "0", "--", "sh", "-c", script]
    return background(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_what_a_job_saves_on_sigterm_is_stored_and_pushed_however_long_it_takes(run, store):
    (hub := Store("hub")).init()
    cli("remote", hub.path)
    with _saving_on_sigterm(run) as process:
        process.stdout.readline()
        with repository(store).open().lock("agent-entry"):  # as a slow disk would
            process.terminate()
            assert "signal again" in process.stderr.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(3.5)
        assert process.wait(60) == 9
    assert hub.resolve("run/checkpoints@{step=7}")


def test_a_second_signal_stops_it_and_it_says_what_it_left(run, store):
    store.init()
    with _saving_on_sigterm(run) as process, repository(store).lock("agent-entry"):
        process.stdout.readline()
        process.terminate()
        process.stderr.readline()
        time.sleep(0.6)  # sooner, it would count as the same signal
        process.terminate()
        assert process.wait(30) == 9
        assert f"not stored: {run}/checkpoint-7" in process.stderr.read()


def test_a_second_signal_stops_it_while_the_remote_hangs(run, store, monkeypatch):
    servers = pytest.importorskip("servers", reason="needs the test extra")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        for name, value in servers.environment(mute.getsockname()[1]).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RUNSTOW_REMOTE", "s3://bucket/mute")
        with _saving_on_sigterm(run) as process:
            process.stdout.readline()
            process.terminate()
            wait_for((store.path / "refs/run/checkpoints.jsonl").exists)
            time.sleep(0.6)
            process.terminate()
            assert process.wait(30) == 9
            assert "not all is pushed" in process.stderr.read()


def test_a_trainer_that_outlives_its_signalled_script_is_waited_for(run, store):
    scenes.trainer_checkpoint(run.parent / "staged", 7)
    save = f"sleep 1; mv staged/checkpoint-7 {run}; exit"
    write("train.sh", f"trap '{save}' TERM; echo; while :; do sleep 0.05; done")
    command = [*RUNSTOW, "run", run, "--min-free", "0", "--", "sh", "-c", "sh train.sh; true"]
    with background(*command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) == -signal.SIGTERM
    assert store.resolve("run/checkpoints@{step=7}")

"""The watch loop: its workers don't hold each other up, and a hang in any of them shows."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import scenes
from helpers import (
    RUNSTOW,
    agent,
    artifacts,
    background,
    cli,
    cli_json,
    entries,
    repository,
    wait_for,
    write,
)
from scenes import WRECKS
from schedulers import SteppedScheduler

from runstow.watcher.agent import copying, directory_state
from runstow.watcher.agent.scheduler import Scheduler
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.settings import Watch

_SHORT_WAITS = ("--stall-after", "0.2s", "--abandon-after", "0.4s")
# An agent in which one method hangs, once there is a file named `hang`.
_HANGING_AGENT = """
import os, sys, threading
from runstow.cli.main import main
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.recovery.passes import Pass

class_name, name = sys.argv.pop(1).split(".")
owner = globals()[class_name]
method = getattr(owner, name)

def hanging(*arguments, **keywords):
    if os.path.exists("hang"):
        open("hung", "w").close()
        threading.Event().wait()
    return method(*arguments, **keywords)

setattr(owner, name, hanging)
main()
"""


@contextmanager
def _long_copy(store, path):
    """A running agent's copy of a new file, which shows progress and lasts as long as the block."""
    data = scenes.npy([len(str(path))])
    with repository(store).open().lock("agent-entry"):
        write(path, data)
        wait_for(lambda: any(blob.read_bytes() == data for blob in store.path.glob("blobs/*/*")))
        yield


@pytest.fixture
def systemd(monkeypatch):
    """The socket of a systemd whose watchdog has a period of 0.4 seconds."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("notify")
        monkeypatch.setenv("NOTIFY_SOCKET", "notify")
        monkeypatch.setenv("WATCHDOG_USEC", "400000")
        yield manager


def _hears(systemd, message, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        systemd.settimeout(max(0.01, deadline - time.monotonic()))
        try:
            if systemd.recv(999) == message:
                return True
        except TimeoutError:
            break
    return False


@pytest.mark.parametrize("other", ["b", "a/inner"], ids=["beside it", "below it"])
def test_another_run_is_repaired_and_stored_while_a_copy_is_blocked(run, store, other):
    write("hang", "")
    write(run / "a/w.npy", scenes.npy([1]))
    arguments = ["Pass.store", "agent", run, "--min-free", "0", *_SHORT_WAITS]
    with background(sys.executable, "-c", _HANGING_AGENT, *arguments):
        wait_for(lambda: os.path.exists("hung"))
        os.unlink("hang")
        WRECKS["half_trainer_checkpoint"](run / other)
        wait_for(lambda: not (run / other / "checkpoint-10").exists())
        wait_for(lambda: entries(store, f"run/{other}/checkpoints"))
        assert not entries(store, "run/a/w.npy")


def test_a_directory_is_repaired_only_after_its_own_copy(run, store):
    with agent(run, *_SHORT_WAITS):
        with _long_copy(store, run / "w.npy"):
            WRECKS["glued_tail"](run)
            time.sleep(1.5)
            assert cli_json("repairs") == []
        wait_for(lambda: cli_json("repairs"))


def test_a_repair_that_a_copy_has_held_up_is_made_as_soon_as_that_ends(run, store, monkeypatch):
    # So the pause after each look is as long as in a huge directory.
    monkeypatch.setattr(directory_state, "BUSY_SHARE", 1e-9)
    write(run / "w.npy", scenes.npy([1]))
    watch = Watch("run", str(run), stall_after=0)
    scheduler = SteppedScheduler(repository(store).create(), watch)

    def end_the_job_during_the_copy(_pass, _visit):
        monkeypatch.setattr(Pass, "store", store_visit)
        WRECKS["glued_tail"](run)
        scheduler.note_job_end(str(run))
        scheduler.step()
        assert cli_json("repairs") == []

    store_visit = Pass.store
    monkeypatch.setattr(Pass, "store", end_the_job_during_the_copy)
    with closing(scheduler):
        scheduler.step()
    assert cli_json("repairs")


def test_a_checkpoint_does_not_wait_for_all_that_the_last_visit_has_cost(run, store, monkeypatch):
    monkeypatch.setattr(directory_state, "_MOST_LISTINGS_COUNTED", 10**9)
    write(run / "w.npy", scenes.npy([1]))
    watch = Watch("run", str(run), stall_after=0)
    with closing(SteppedScheduler(repository(store).create(), watch)) as scheduler:
        scheduler.step()
        scheduler._known[str(run)].lengthen_pause(cpu_seconds=100)
        write(run / "step_1.safetensors", scenes.weights(1))
        wait_for(lambda: scheduler.step() and entries(store, "run/step_1.safetensors"))


def test_what_finds_the_queue_full_is_stored_later(run, store, monkeypatch):
    monkeypatch.setattr(copying, "MAX_WAITING", 2)
    for number in range(7):
        write(run / f"{number}/w.npy", scenes.npy([number]))
    watch = Watch("run", str(run), stall_after=0)
    with closing(SteppedScheduler(repository(store).create(), watch)) as scheduler:
        scheduler.is_copying = False
        scheduler.step()
        assert scheduler.copies.room() == 0 and scheduler.last_scan is None
        assert len(cli_json("status")[0]["runs"]) == 6  # all that had to queue
        scheduler.is_copying = True
        wait_for(lambda: scheduler.step() and scheduler.last_scan)
        assert len(artifacts(store)) == 7


@pytest.mark.parametrize(("quick_seconds", "looks"), [(999, 2), (0, 7)], ids=["quick", "slow"])
def test_a_scan_waits_for_room_only_behind_a_quick_copy(
    run, store, monkeypatch, quick_seconds, looks
):
    monkeypatch.setattr(copying, "MAX_WAITING", 2)
    for number in range(7):
        write(run / f"{number}/w.npy", scenes.npy([number]))
    opened = repository(store).create()
    watch = Watch("run", str(run), stall_after=0)
    with closing(SteppedScheduler(opened, watch)) as scheduler:
        scheduler.copies.quick_until = opened.clock.monotonic() + quick_seconds
        for _ in range(20):
            Scheduler.step(scheduler)
        assert len(scheduler._known.keys() - {str(run)}) == looks
        wait_for(lambda: scheduler.step() and scheduler.last_scan)
        assert len(artifacts(store)) == 7


def test_retention_goes_on_during_a_long_pack(run, store):
    write("hang", "")
    write("agent.toml", f'pack = true\nkeep_last = 1\n[[watch]]\npath = "{run}"\n')
    arguments = ["Maintenance._pack", "agent", "--config", "agent.toml", "--min-free", "0"]
    with background(sys.executable, "-c", _HANGING_AGENT, *arguments):
        wait_for(lambda: os.path.exists("hung"))
        write(run / "w.npy", scenes.npy([1]))
        wait_for(lambda: entries(store, "run/w.npy"))
        write(run / "w.npy", scenes.npy([2]))
        wait_for(lambda: any(entry.expired for entry in store.log("run/w.npy")))


def test_the_watchdog_is_fed_from_within_long_work(run, store, systemd):
    store.init()
    with background(*RUNSTOW, "agent", run, "--min-free", "0"):
        assert _hears(systemd, b"READY=1", 60)
        with _long_copy(store, run / "w.npy"):
            # These are more messages than the socket can have held back.
            assert all(_hears(systemd, b"WATCHDOG=1", 30) for _ in range(20))


@pytest.mark.parametrize("method", ["Pass.repair", "Pass.store", "Maintenance.step"])
def test_a_hung_worker_starves_the_watchdog_but_lets_the_agent_stop(run, store, systemd, method):
    command = [sys.executable, "-c", _HANGING_AGENT, method, "agent", run, "--min-free", "0"]
    with background(*command) as process:
        assert _hears(systemd, b"WATCHDOG=1", 60)
        write("hang", "")
        write(run / "w.npy", scenes.npy([1]))
        wait_for(lambda: not _hears(systemd, b"WATCHDOG=1", 2) and os.path.exists("hung"), 30)
        assert not _hears(systemd, b"WATCHDOG=1", 1)
        process.terminate()
        assert _hears(systemd, b"STOPPING=1", 30)
        assert process.wait(30) == 0


def test_sigterm_stops_a_long_copy(run, store):
    with agent(run) as process, _long_copy(store, run / "w.npy"):
        process.terminate()
        assert process.wait(10) == 0
    assert store.ls() == [] and os.listdir(store.path / "tmp") == []
    assert "agent  stopped" in cli("status").out


def test_sighup_does_not_wait_for_a_long_copy_nor_lose_it(run, store):
    with agent(run) as process:
        with _long_copy(store, run / "w.npy"):
            process.send_signal(signal.SIGHUP)
            wait_for(lambda: Path("agent.log").read_text().count("watching") == 2)
        wait_for(lambda: entries(store, "run/w.npy"))


def test_beside_a_job_all_helper_threads_have_the_lowest_priority(run, store):
    command = [*RUNSTOW, "run", run, "--min-free", "0", "--", "cat"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    write(run / "w.npy", scenes.npy([1]))
    with background(*command, stdin=subprocess.PIPE, env=environment) as process:
        wait_for(lambda: entries(store, "run/w.npy"))
        helpers = set(map(int, os.listdir(f"/proc/{process.pid}/task"))) - {process.pid}
        assert {os.getpriority(os.PRIO_PROCESS, thread) for thread in helpers} == {19}
        assert os.getpriority(os.PRIO_PROCESS, process.pid) == os.getpriority(os.PRIO_PROCESS, 0)
        process.stdin.close()
        assert process.wait(30) == 0

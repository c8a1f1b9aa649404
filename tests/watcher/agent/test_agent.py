import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import scenes
from helpers import (
    RUNSTOW,
    SUPPORT,
    ShiftedClock,
    age,
    agent,
    artifacts,
    background,
    cli,
    cli_json,
    entries,
    needs_root,
    object_path,
    put,
    recover,
    repository,
    rot,
    versions,
    wait_for,
    write,
)
from prometheus_client.parser import text_string_to_metric_families
from scenes import NPZ, WRECKS
from schedulers import SteppedScheduler
from watchdog import events as kinds

from runstow.store import InputError
from runstow.store.system import disk
from runstow.watcher.agent import config, events
from runstow.watcher.settings import Watch


def _status():
    return subprocess.run([*RUNSTOW, "status"], capture_output=True, text=True).stdout


def test_it_recovers_a_killed_extractor_unattended(run, store):
    job = "import sys, scenes, pathlib; d = scenes.layer(pathlib.Path(sys.argv[1]), journal=17);"
    job += "f = open(d / '_metadata.jsonl', 'a'); print(flush=True); input()"
    command = [sys.executable, "-c", job, run / "census"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": SUPPORT}
    with background(*command, **pipes) as writer:
        writer.stdout.readline()
        with agent(f"runs={run}", "--stall-after", "0.2s", "--abandon-after", "0.4s") as process:
            wait_for(lambda: "running" in _status().partition("RUN")[2])
            assert not (run / "census" / NPZ).exists()
            writer.kill()
            WRECKS["torn_tails"](run / "teacher")
            wait_for(
                lambda: entries(store, f"runs/census/{NPZ}") and os.listdir(run / "census") == [NPZ]
            )
            wait_for(lambda: len(cli_json("repairs")) == 5)
            process.terminate()
            assert process.wait(30) == 0
    scenes.assert_layer(store.resolve(f"runs/census/{NPZ}"), 15)
    assert "agent  stopped" in cli("status").out


def test_on_its_default_waits_it_changes_nothing_of_a_fresh_run(run, store):
    for name, build in WRECKS.items():
        if name not in ("short_tokens", "stale_epoch"):  # those are dated a day back
            build(run / name)
    before = versions(run)
    with agent(run):
        assert versions(run) == before
    assert "Waiting:" in cli("status", code=3).out  # 3, because the agent was killed


def test_one_runs_trouble_is_logged_once_and_stops_no_other(run, store):
    age(write(run / "a/bad.npy", b"junk"))
    with agent(run, "--stall-after", "0.2s"):
        wait_for(lambda: "bad.npy" in Path("agent.log").read_text())
        for number in range(3):
            write(run / f"a/{number}.npy", scenes.npy([number]))
            wait_for(lambda number=number: entries(store, f"run/a/{number}.npy"))
        assert "bad.npy" in cli("status", code=3).out
        (run / "a/bad.npy").unlink()
        wait_for(lambda: "no longer" in Path("agent.log").read_text())
    assert Path("agent.log").read_text().count("bad.npy") == 1


def test_sighup_reloads_and_survives_a_bad_file(run, store, tmp_path):
    write(tmp_path / "other/w.npy", scenes.npy([1]))
    path = write("agent.toml", '[[watch]]\npath = "run"\n')
    with agent("--config", path) as process:
        write(path, "keep_last = 'many'")
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: "keep_last" in Path("agent.log").read_text())
        write(path, '[[watch]]\npath = "other"\nname = "run"\n')
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: entries(store, "run/w.npy"))


def test_retention_spares_heads_and_what_people_named(run, store):
    with agent(run, "--keep-last", "2"):
        for step in range(1, 6):
            write(run / "w.tmp", scenes.weights(step)).rename(run / "w.safetensors")
            wait_for(lambda step=step: len(entries(store, "run/w.safetensors")) == step)
            store.put(run / "w.safetensors", "run/w.safetensors") if step == 1 else None
            store.tag("best", "run/w.safetensors") if step == 2 else None
        third = store.log("run/w.safetensors")[2].hash
        wait_for(lambda: not object_path(store, third).exists())
    assert [e.expired for e in store.log("run/w.safetensors")] == [False, False, True, True, False]
    assert store.resolve("best").read_bytes() == scenes.weights(2)


def test_max_store_size_takes_the_oldest_first(run, store):
    for step in (1, 2, 3):
        write(
            scenes.trainer_checkpoint(run, step) / "model.safetensors",
            scenes.weights(step, 100_000),
        )
        shutil.rmtree(run / f"checkpoint-{step - 1}", ignore_errors=True)
        recover(run)
    with agent(
        run, "--stall-after=1s", "--config", write("agent.toml", 'max_store_size = "900kB"')
    ):
        wait_for(
            lambda: [e.expired for e in entries(store, "run/checkpoints")] == [False, False, True]
        )


def test_what_would_not_leave_min_free_is_reported(run, store):
    write(run / "w.safetensors", scenes.weights(0))
    assert "min_free" in cli("recover", run, "--min-free", "999PB", code=3).out
    assert "not stored" in cli("status", code=3).out and store.ls() == []


def test_it_scrubs_packs_and_writes_metrics(run, store):
    rot(object_path(store, put(store, b"rotten 54", "old")))
    packable = put(store, bytes(200_000), "zeros")
    put(store, b"head", "zeros")
    repository(store).cache("scrub").write([int(store.hash("old")[:2], 16), 0])
    settings = 'pack = true\nmetrics_file = "m.prom"\nscan_every = "1s"'

    def metrics():
        text = Path("m.prom").read_text() if os.path.exists("m.prom") else ""
        return {
            s.name: s.value
            for family in text_string_to_metric_families(text)
            for s in family.samples
        }

    with agent(run, "--config", write("agent.toml", settings)):
        wait_for(
            lambda: metrics().get("runstow_attention_findings") and metrics()["runstow_saved_bytes"]
        )
    assert metrics()["runstow_last_scan_timestamp_seconds"] > time.time() - 600
    assert object_path(store, packable, "packs").exists() and "verify --repair" in _status()


def test_watches_that_share_a_name_or_nest_are_refused(run, store):
    (run / "inner/run").mkdir(parents=True)
    with agent(f"top={run}"):
        assert "overlap" in cli("agent", run / "inner", code=1).err
    os.mkdir("top")
    assert "runstow unwatch top" in cli("agent", "top", code=1).err
    write(run / "inner/w.npy", scenes.npy([1]))
    cli("recover", run / "inner", "--name", "ignored")
    cli("unwatch", "top")
    cli("recover", run / "inner", "--name", "given")
    assert [entry.ref for entry in artifacts(store)] == ["given/w.npy", "top/inner/w.npy"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("stall_afer = '5m'", "stall_afer: no such key; did you mean stall_after"),
        ("stall_after = 5", "stall_after: it must be a duration"),
        ("min_free = 'lots'", "min_free: 'lots' is not a size"),
        ("keep_last = 0", "keep_last"),
        ("[watch]\npath = 'x'", "[[watch]]"),
        ("[[watch]]\nname = 'x'", "watch 1: path"),
        ("[[watch]]\npath = 'x'\nname = '../y'", "watch 1: name"),
        ("[[watch]]\npath = 'x'\npack = true", "above the first"),
        ("pack = ", "line 1"),
    ],
)
def test_configuration_errors_name_the_key(text, says):
    with pytest.raises(InputError) as caught:
        config.load(str(write("agent.toml", text + "\n")))
    assert says in str(caught.value)


def test_a_configuration_saved_on_windows_means_the_same():
    text = 'stall_after = "2m"\n\n[[watch]]\npath = "données"\nlogs = ["x.jsonl"]\n'
    saved = config.load(str(write("b.toml", "\ufeff" + text.replace("\n", "\r\n"))))
    assert saved == config.load(str(write("a.toml", text))) and saved.watches[0].stall_after == 120


@pytest.fixture
def clock():
    return ShiftedClock()


@pytest.fixture
def scheduler(run, store, clock):
    """Its periodic scan is far off, so only an event or a rescan can find a file."""
    watch = Watch("run", str(run), stall_after=9999)
    with closing(SteppedScheduler(repository(store, clock).create(), watch)) as scheduler:
        scheduler.step()
        yield scheduler


def _finds(scheduler, store, path):
    write(path, scenes.npy([1]))
    wait_for(lambda: scheduler.step() and entries(store, scheduler.watch.ref(str(path))))


def _deafen(scheduler, monkeypatch):
    monkeypatch.setattr(scheduler._hints, "take", dict)


def test_events_find_files_in_new_and_moved_directories(scheduler, store, run):
    _finds(scheduler, store, run / "a/b/c/w.npy")
    write(run / "a/b/c/x.npy.tmp", scenes.npy([2])).rename(run / "a/b/c/x.npy")
    write("outside/deep/y.npy", scenes.npy([3]))
    os.rename("outside", run / "a/moved")
    wait_for(lambda: scheduler.step() and len(store.ls()) == 3)


def test_a_write_through_a_map_is_stored_once_it_is_closed(scheduler, store, run):
    mapped = np.lib.format.open_memmap(run / "m.npy", "w+", shape=(4,))
    _finds(scheduler, store, run / "w.npy")
    mapped[:] = 7
    del mapped
    wait_for(lambda: scheduler.step() and entries(store, "run/m.npy"))
    assert store.tensor("run/m.npy").tolist() == [7] * 4


@pytest.mark.parametrize(
    "event", [kinds.EventsLostEvent(""), None], ids=["overflow", "the handler raises"]
)
def test_lost_events_end_in_a_rescan(scheduler, store, run, monkeypatch, event):
    _deafen(scheduler, monkeypatch)
    write(run / "w.npy", scenes.npy([1]))
    scheduler._hints.dispatch(event)
    wait_for(lambda: scheduler.step() and store.ls())


def test_hints_are_bounded(scheduler, run):
    for number in range(events.MAX_HINTS + 5):
        scheduler._hints.dispatch(kinds.FileCreatedEvent(f"{run}/{number}/x"))
    assert scheduler._hints.lost and len(scheduler._hints.take()) <= events.MAX_HINTS + 1


@pytest.mark.parametrize(
    "replace", [Path.rmdir, lambda run: run.rename("old")], ids=["deleted", "renamed"]
)
def test_a_replaced_root_is_watched_again(scheduler, store, run, replace):
    replace(run)
    _finds(scheduler, store, run / "w.npy")
    _finds(scheduler, store, run / "later.npy")


@needs_root
def test_a_root_that_is_mounted_over_is_watched_again(scheduler, store, run):
    subprocess.run(["mount", "-t", "tmpfs", "none", run], check=True)
    try:
        _finds(scheduler, store, run / "w.npy")
    finally:
        subprocess.run(["umount", "-l", run], check=True)


def test_a_root_that_is_a_symlink_is_watched(run, store):
    os.symlink(run, "link")
    with agent("link"):
        write(run / "w.npy", scenes.npy([1]))
        wait_for(lambda: entries(store, "link/w.npy"), 30)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_tree_too_deep_for_watchdog_blinds_nothing_else(scheduler, store, run):
    subprocess.run(["mkdir", "-p", "deep/" + "d/" * 1100], check=True)
    os.rename("deep", run / "deep")
    try:
        _finds(scheduler, store, run / "a/w.npy")
    finally:
        subprocess.run(["rm", "-rf", run / "deep"], check=True)


def test_the_periodic_scan_finds_what_no_event_shows(scheduler, store, run, clock, monkeypatch):
    """As on a network filesystem, where another host's writes are never seen."""
    _deafen(scheduler, monkeypatch)
    write(run / "w.npy", scenes.npy([1]))
    scheduler.step()
    assert not store.ls()
    clock.steady += 9999
    scheduler.step()
    assert store.ls()


@pytest.mark.parametrize("limit", [1, 3], ids=["at the start", "later"])
def test_a_full_watch_table_leaves_the_scan(run, store, limit):
    if subprocess.run(["unshare", "-Ur", "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    (run / "a").mkdir()
    lower = f'echo {limit} > /proc/sys/user/max_inotify_watches && exec "$@"'
    command = [
        "unshare",
        "-Ur",
        "sh",
        "-c",
        lower,
        "-",
        *RUNSTOW,
        "agent",
        run,
        "--stall-after",
        "1s",
        "--min-free",
        "0",
    ]
    with open("agent.log", "w") as log, background(*command, stderr=log):
        wait_for(lambda: "watching" in Path("agent.log").read_text())
        write(run / "b/c/d/w.npy", scenes.npy([1]))
        wait_for(lambda: "only scanned" in Path("agent.log").read_text())
        write(run / "b/c/d/x.npy", scenes.npy([1]))
        wait_for(lambda: entries(store, "run/b/c/d/x.npy"))


def test_tensors_are_synced_as_they_are_renamed_into_place(scheduler, run, monkeypatch):
    synced = threading.Event()
    monkeypatch.setattr(
        disk,
        "sync",
        lambda fd: os.readlink(f"/proc/self/fd/{fd}").endswith("c.safetensors") and synced.set(),
    )
    write(run / "c.safetensors.tmp.1", scenes.weights(0)).rename(run / "c.safetensors")
    assert synced.wait(30)


def test_a_line_added_to_a_long_log_holds_back_no_checkpoint(run, store):
    write(run / "w.npy", scenes.npy(np.ones(1_100_000)))
    age(run)
    write(run / "train.log", b"a line\n" * 1_300_000)
    recover(run, unattended=True)
    assert entries(store, "run/w.npy")


def test_large_copies_wait_for_a_lull_but_not_for_ever(run, store, clock):
    def save_and_look(now, name):
        os.utime(write(run / name, scenes.npy(np.full(1_100_000, now))), (now - 1, now - 1))
        clock.wall = now - time.time()
        recover(run, clock=clock, unattended=True)
        return len(store.ls())

    store.init()
    start = time.time() - 9999
    assert [save_and_look(start + delay, f"{delay}.npy") for delay in (0, 2, 601, 603)] == [
        0,
        0,
        3,
        3,
    ]
    clock.wall = start + 606 - time.time()
    assert recover(run, clock=clock, unattended=True)[0].ref == "run/603.npy"

"""The agent's pushes and retention, as remotes go missing or change and clocks jump."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import scenes
from helpers import (
    ShiftedClock,
    agent,
    artifacts,
    cli,
    cli_json,
    entries,
    put,
    read,
    repository,
    rot,
    wait_for,
    write,
)
from mount_points import make_hub, mount, unmount

from runstow.store import Store, pushing
from runstow.store.remotes import choosing, connecting
from runstow.store.system import progress
from runstow.store.system.clock import SYSTEM_CLOCK
from runstow.watcher.agent import status
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.settings import Config, Watch

HOUR = 3600


@pytest.fixture
def hub(tmp_path):
    return make_hub(tmp_path)


def save(store, count=1, clock=SYSTEM_CLOCK):
    """Add entries to run/w, as the agent would."""
    for _ in range(count):
        node = store._find(put(store, os.urandom(8), "source")).node
        repository(store, clock).open().ref("run/w").move("agent", node, {"run": "run"})


def unexpired(store):
    return sum(not entry.expired for entry in repository(store).open().ref("run/w").moves())


@pytest.fixture
def new_maintenance(store, run):
    """Makes an agent's maintenance with `keep_last = 1`, and stops it after the test."""
    made = []

    def make(clock=SYSTEM_CLOCK, scrub_every=0, **settings):
        watch = Watch("run", str(run), keep_last=1)
        config = Config([watch], scrub_every=scrub_every, **settings)
        maintenance = Maintenance(repository(store, clock), config)
        made.append(maintenance)
        return maintenance

    yield make
    for maintenance in made:
        maintenance.stop()


def step_until(maintenance, condition):
    maintenance.note_stored({"run/w"})

    def step():
        maintenance.step()
        return condition()

    wait_for(step, 30)


def push_state(store, clock=SYSTEM_CLOCK):
    return status.status(repository(store, clock))["push"] or {}


@pytest.mark.parametrize("way", ["recorded", "environment", "agent key"])
@pytest.mark.parametrize("is_replaced", [False, True], ids=["missing", "another store"])
def test_retention_waits_for_the_store_that_was_there(
    store, hub, new_maintenance, monkeypatch, way, is_replaced
):
    save(store)
    settings = {"remote": hub} if way == "agent key" else {}
    if way == "recorded":
        pushing.choose(repository(store), hub)
    if way == "environment":
        monkeypatch.setenv("RUNSTOW_REMOTE", f"file://{hub}/")
    new_maintenance(**settings).wind_up()
    unmount()
    if is_replaced:
        Store(hub).init()
    shutil.rmtree(store.path / "cache")
    if way == "agent key":
        pushing.record_agent_key(repository(store), hub)  # as at each start
    save(store, 2)
    new_maintenance(**settings).wind_up()
    assert unexpired(store) == 3
    if is_replaced:
        assert Store(hub).ls() == []
    else:
        assert os.listdir("mnt") == []
    assert "runstow remote " in status.status(repository(store))["problems"][0]
    mount()
    new_maintenance(**settings).wind_up()
    assert unexpired(store) == 1 and not status.status(repository(store))["problems"]


def test_remote_accepts_a_new_store_and_it_gets_everything(store, hub, new_maintenance):
    save(store, 2)
    cli("remote", hub)
    cli("push")
    unmount()
    assert f"`runstow remote {hub}`" in cli("push", code=1).err
    assert "is missing" in cli("status", code=3).out
    assert "forgotten" in cli("remote", hub).err
    assert "up to date" not in cli("status").out
    new_maintenance().wind_up()
    assert unexpired(store) == 1 and read(Store(hub), "run/w@{1}")
    mount()
    assert "has the id" in cli("push", code=1).err


@pytest.mark.parametrize("was_pushed", [False, True])
def test_a_remote_of_the_first_version_is_not_made_anew(store, hub, new_maintenance, was_pushed):
    save(store, 2)
    store.push(hub)
    os.unlink(store.path / "remotes.json")
    write(store.path / "remote.json", json.dumps({"url": hub}))
    if was_pushed:
        repository(store).cache("push").write(
            {"url": hub, "pushed": time.time(), "behind_since": None}
        )
    unmount()
    for _ in range(2):
        pushing.record_agent_key(repository(store), hub)
        new_maintenance().wind_up()
        shutil.rmtree(store.path / "cache")
    assert os.listdir("mnt") == [] and unexpired(store) == 2
    if was_pushed:
        cli("push", code=1)
    else:
        assert "a new one is made" in cli("push").err


def test_only_a_person_makes_a_store_in_a_directory_that_is_not_there(store, hub, new_maintenance):
    save(store, 2)
    pushing.choose(repository(store), f"{hub}/deep/store")
    new_maintenance().wind_up()
    assert os.listdir("mnt") == [] and unexpired(store) == 2
    assert "runstow push" in push_state(store)["error"]
    assert store.push().objects


@pytest.mark.parametrize("name", ["remote.json", "remotes.json"])
def test_damaged_settings_keep_retention_waiting(store, hub, new_maintenance, name):
    save(store, 2)
    pushing.choose(repository(store), hub)
    write(store.path / name, "[")
    new_maintenance().wind_up()
    assert unexpired(store) == 2
    pushing.choose(repository(store), hub)
    new_maintenance().wind_up()
    assert unexpired(store) == 1


def test_a_ref_that_is_held_back_keeps_its_entries(store, hub, new_maintenance):
    save(store, 3)
    digest = store.hash("run/w@{1}")
    rot(store.path / "blobs" / digest[:2] / digest)
    pushing.choose(repository(store), hub)
    new_maintenance().wind_up()
    assert unexpired(store) == 3


def test_what_one_remote_has_does_not_count_for_the_next(store, hub, new_maintenance):
    save(store)
    pushing.choose(repository(store), hub)
    maintenance = new_maintenance()
    step_until(maintenance, lambda: push_state(store).get("pushed"))
    pushing.choose(repository(store), f"{hub}-2/store")
    save(store)
    step_until(maintenance, lambda: push_state(store).get("error"))
    assert unexpired(store) == 2 and len(Store(hub).log("run/w")) == 1
    pushing.choose(repository(store), None)  # in the middle of the backoff
    step_until(maintenance, lambda: unexpired(store) == 1)
    assert not push_state(store)


@pytest.mark.parametrize("is_last_turn", [False, True], ids=["agent", "end of run"])
def test_a_push_under_way_follows_a_new_remote(
    store, hub, new_maintenance, monkeypatch, is_last_turn
):
    save(store, 2)
    pushing.choose(repository(store), hub)
    real_open = connecting.open_target
    has_ended = threading.Event()

    def push_for_ever_to_the_old(root, url, **more):
        if url != hub:
            return real_open(root, url, **more)
        choosing.choose(root, f"{hub}-2")
        try:
            wait_for(progress.advance)
        finally:
            has_ended.set()

    monkeypatch.setattr(connecting, "open_target", push_for_ever_to_the_old)
    if is_last_turn:
        new_maintenance().wind_up()
    else:
        step_until(new_maintenance(), lambda: unexpired(store) == 1)
    assert has_ended.wait(10) and unexpired(store) == 1
    assert push_state(store)["url"] == f"{hub}-2" and read(Store(f"{hub}-2"), "run/w@{1}")


def test_the_agents_key_holds_until_the_command_changes_it_and_again_after_a_reload(store, run):
    def arrives(name, remote):
        write(run / name, scenes.npy([1]))
        # A new remote gets the earlier files too, and their logs arrive in any order.
        wait_for(lambda: all(entries(Store(remote), f"run/{each}") for each in os.listdir(run)))

    with agent(run, "--config", write("agent.toml", 'remote = "one"')) as process:
        arrives("a.npy", "one")
        assert "next start or reload" in cli("remote", "./two").err
        arrives("b.npy", "two")
        assert cli_json("status")[0]["push"]["url"].endswith("/two")
        cli("remote", "--unset")
        wait_for(lambda: "is unset" in Path("agent.log").read_text())
        assert cli_json("status")[0]["push"] is None
        write("agent.toml", 'remote = "three"')
        process.send_signal(signal.SIGHUP)
        arrives("c.npy", "three")
    assert [len(artifacts(Store(name))) for name in ("one", "two", "three")] == [1, 2, 3]


@pytest.mark.parametrize("seconds", [-HOUR, HOUR])
def test_an_entry_waits_for_its_push_and_no_longer_whatever_the_clock_does(
    store, hub, new_maintenance, seconds
):
    clock = ShiftedClock(wall=-2 * HOUR)
    save(store, clock=clock)
    pushing.choose(repository(store), hub)
    clock.wall = 0
    maintenance = new_maintenance(clock)
    step_until(maintenance, lambda: push_state(store).get("pushed"))
    unmount()
    clock.wall = seconds
    save(store, 2, clock)
    step_until(maintenance, lambda: push_state(store).get("error"))
    assert not store.log("run/w")[1].expired
    clock.wall = -3 * HOUR
    assert push_state(store, clock)["lag_seconds"] == 0
    mount()
    step_until(maintenance, lambda: unexpired(store) == 1)
    assert read(Store(hub), "run/w@{1}")


@pytest.mark.parametrize("seconds", [-HOUR, HOUR])
def test_the_scrub_keeps_its_pace_when_the_clock_is_set(store, new_maintenance, seconds):
    save(store)
    clock = ShiftedClock()
    maintenance = new_maintenance(clock, scrub_every=256 * 600)

    def next_folder_after(elapsed):
        clock.steady = elapsed
        maintenance.do_idle_work()
        return repository(store).cache("scrub").read()[0]

    assert next_folder_after(0) == 1
    clock.wall = seconds
    assert [next_folder_after(elapsed) for elapsed in (300, 700, 800, 1400)] == [1, 2, 2, 3]


@pytest.mark.parametrize("is_last_turn", [False, True], ids=["agent", "end of run"])
def test_retention_has_an_unchanged_ref_confirmed_before_it_expires_anything(
    store, hub, new_maintenance, is_last_turn
):
    save(store, 2)
    put(store, b"newest", "other")
    pushing.choose(repository(store), hub)
    pushing.backlog(repository(store), hub).push(pushing.Question())
    shutil.rmtree(f"{hub}/peers/run")
    if is_last_turn:
        new_maintenance().wind_up()
    else:
        step_until(new_maintenance(), lambda: unexpired(store) == 1)
    assert unexpired(store) == 1 and read(Store(hub), "run/w@{1}")

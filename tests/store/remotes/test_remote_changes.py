"""Remotes that go missing, are replaced or are changed, and clocks that jump."""

import json
import os
import shutil
import signal
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pytest
import scenes
from helpers import agent, cli, cli_json, entries, put, read, repository, rot, wait_for, write

from runstow.store import RemoteError, Store, pushing
from runstow.store.core.caches import Cache
from runstow.store.history import refs
from runstow.store.remotes import choosing, disks, transfer
from runstow.store.system import progress
from runstow.watcher.agent import status
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.settings import Config, Watch

HOUR = 3600


@pytest.fixture
def hub(tmp_path):
    """A remote's path, on a disk that is mounted at mnt/."""
    (tmp_path / "mnt").mkdir()
    return str(tmp_path / "mnt/hub")


def unmount():
    os.rename("mnt", "disk")
    os.mkdir("mnt")


def mount():
    shutil.rmtree("mnt")
    os.rename("disk", "mnt")


def save(store, count=1):
    """Add entries to run/w, as the agent would."""
    root = repository(store)
    for _ in range(count):
        node = store._find(put(store, os.urandom(8), "source")).node
        refs.Ref(root, "run/w").move("agent", node, {})


def unexpired(store):
    return sum(not entry.expired for entry in refs.Ref(repository(store), "run/w").moves())


@pytest.fixture
def chores_of(store, run):
    made = []

    def make(**settings):
        watch = Watch("run", str(run), keep_last=1)
        made.append(
            Maintenance(repository(store), Config([watch], **{"scrub_every": 0} | settings))
        )
        return made[-1]

    yield make
    for maintenance in made:
        maintenance.stop()


def step_until(maintenance, condition):
    maintenance.note_stored({"run/w"})

    def step():
        maintenance.step(is_idle=True)
        return condition()

    wait_for(step, 30)


def push_state(store):
    return status.status(repository(store))["push"] or {}


@pytest.mark.parametrize("way", ["recorded", "environment", "agent key"])
@pytest.mark.parametrize("is_replaced", [False, True], ids=["missing", "another store"])
def test_retention_waits_for_the_store_that_was_there(
    store, hub, chores_of, monkeypatch, way, is_replaced
):
    save(store)
    settings = {"remote": hub} if way == "agent key" else {}
    if way == "recorded":
        pushing.choose(repository(store), hub)
    if way == "environment":
        monkeypatch.setenv("RUNSTOW_REMOTE", f"file://{hub}/")
    chores_of(**settings).wind_up()
    unmount()
    if is_replaced:
        Store(hub).init()
    shutil.rmtree(store.path / "cache")
    if way == "agent key":
        pushing.record_agent_key(repository(store), hub)  # as at each start
    save(store, 2)
    chores_of(**settings).wind_up()
    assert unexpired(store) == 3
    assert Store(hub).ls() == [] if is_replaced else os.listdir("mnt") == []
    assert "runstow remote " in status.status(repository(store))["problems"][0]
    mount()
    chores_of(**settings).wind_up()
    assert unexpired(store) == 1 and not status.status(repository(store))["problems"]


@pytest.mark.parametrize("spelling", ["{}", "{}/", "file://{}", "./mnt/../mnt/hub", "./link/hub"])
def test_a_place_that_was_pushed_to_is_known_in_any_spelling(store, hub, spelling):
    put(store, b"x", "r")
    os.symlink("mnt", "link")
    store.push(hub)
    unmount()
    for transfer_with in (store.push, store.pull):
        with pytest.raises(RemoteError, match="mount its disk"):
            transfer_with(spelling.format(hub))
    assert os.listdir("mnt") == []


@pytest.mark.parametrize("deleted", ["out/exp", "out"])
def test_a_one_off_export_can_be_deleted_and_made_again(store, hub, deleted):
    put(store, b"x", "r")
    cli("remote", hub)
    cli("push", "./out/exp")
    shutil.rmtree(deleted)
    assert "a new one is made" in cli("push", "./out/exp").err
    assert read(Store("out/exp"), "r") == b"x" and pushing.configured(repository(store)) == hub


@pytest.mark.parametrize("command", ["push", "pull"])
def test_another_store_at_a_one_off_path_gives_one_warning(store, command):
    put(store, b"x", "r")
    cli("push", "./exp")
    shutil.rmtree("exp")
    put(Store("exp"), b"y", "other")
    assert "has the id" in cli(command, "./exp").err
    assert "has the id" not in cli(command, "./exp").err


def test_a_one_off_path_on_an_unmounted_disk_has_a_way_out(store, hub):
    put(store, b"x", "r")
    cli("push", hub)
    unmount()
    assert f"`runstow --store {hub} init`" in cli("push", hub, code=1).err
    cli("--store", hub, "init")
    cli("push", hub)
    assert pushing.configured(repository(store)) is None


def test_a_store_that_was_a_mount_point_is_not_made_again(store, monkeypatch):
    put(store, b"x", "r")
    monkeypatch.setattr(disks, "_mount_points", lambda: {os.path.realpath("mnt")})
    store.push("./mnt")
    unmount()
    assert "mount its disk" in cli("push", "./mnt", code=1).err


@pytest.mark.parametrize("way", ["recorded", "by a link", "environment", "agent key"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_the_configured_remote_is_no_one_off_when_typed(store, hub, monkeypatch, way, is_replaced):
    put(store, b"x", "r")
    os.symlink("mnt", "link")
    if way == "environment":
        monkeypatch.setenv("RUNSTOW_REMOTE", hub)
    elif way == "agent key":
        pushing.record_agent_key(repository(store), hub)
    else:
        pushing.choose(repository(store), "./link/hub" if way == "by a link" else hub)
    cli("push")
    shutil.rmtree(hub)
    if is_replaced:
        Store(hub).init()
    for command in ("push", "pull"):
        assert "runstow remote " in cli(command, hub, code=1).err


def test_a_push_by_hand_accepts_no_store_for_background_pushes(store, hub):
    put(store, b"x", "r")
    transfer.push(repository(store), hub, unattended=True)
    shutil.rmtree(hub)
    cli("push", hub)
    with pytest.raises(RemoteError, match="has the id"):
        transfer.push(repository(store), hub, unattended=True)


@pytest.mark.parametrize("is_same_disk", [False, True])
def test_a_remote_that_lost_its_header_gets_no_other_id(store, hub, is_same_disk):
    put(store, b"x", "r")
    cli("remote", hub)
    cli("push")
    header = Path(hub, "store.json")
    before = header.read_bytes()
    if not is_same_disk:
        unmount()
        Store(hub).init()
    header.unlink()
    assert "lost its store.json" in cli("push", code=0 if is_same_disk else 1).err
    if is_same_disk:
        assert header.read_bytes() == before
    else:
        assert not header.exists()


def test_remote_accepts_a_new_store_and_it_gets_everything(store, hub, chores_of):
    save(store, 2)
    cli("remote", hub)
    cli("push")
    unmount()
    assert f"`runstow remote {hub}`" in cli("push", code=1).err
    assert "is missing" in cli("status", code=3).out
    assert "forgotten" in cli("remote", hub).err
    assert "up to date" not in cli("status").out
    chores_of().wind_up()
    assert unexpired(store) == 1 and read(Store(hub), "run/w@{1}")
    mount()
    assert "has the id" in cli("push", code=1).err


@pytest.mark.parametrize("was_pushed", [False, True])
def test_a_remote_of_the_first_version_is_not_made_anew(store, hub, chores_of, was_pushed):
    save(store, 2)
    store.push(hub)
    os.unlink(store.path / "remotes.json")
    write(store.path / "remote.json", json.dumps({"url": hub}))
    if was_pushed:
        Cache[Any](repository(store), "push").write(
            {"url": hub, "pushed": time.time(), "behind_since": None}
        )
    unmount()
    for _ in range(2):
        pushing.record_agent_key(repository(store), hub)
        chores_of().wind_up()
        shutil.rmtree(store.path / "cache")
    assert os.listdir("mnt") == [] and unexpired(store) == 2
    if was_pushed:
        cli("push", code=1)
    else:
        assert "a new one is made" in cli("push").err


def test_a_remote_of_the_first_version_is_remembered_when_it_is_met(store, hub):
    put(store, b"x", "r")
    Store(hub).init()
    write(store.path / "remote.json", json.dumps({"url": hub}))
    assert store.push().objects == 1
    unmount()
    cli("push", code=1)


def test_only_a_person_makes_a_store_in_a_directory_that_is_not_there(store, hub, chores_of):
    save(store, 2)
    pushing.choose(repository(store), f"{hub}/deep/store")
    chores_of().wind_up()
    assert os.listdir("mnt") == [] and unexpired(store) == 2
    assert "runstow push" in push_state(store)["error"]
    assert store.push().objects


def test_a_disk_that_goes_in_the_middle_of_a_push_gets_no_store(store, hub):
    save(store)
    Store(hub).init()

    def unmount_once(_):
        if os.path.exists(store.path / "remotes.json") and not os.path.exists("disk"):
            unmount()

    with pytest.raises((LookupError, FileNotFoundError)), progress.listening(unmount_once):
        store.push(hub)
    assert os.listdir("mnt") == []


@pytest.mark.parametrize("name", ["remote.json", "remotes.json"])
def test_damaged_settings_keep_retention_waiting(store, hub, chores_of, name):
    save(store, 2)
    pushing.choose(repository(store), hub)
    write(store.path / name, "[")
    chores_of().wind_up()
    assert unexpired(store) == 2
    pushing.choose(repository(store), hub)
    chores_of().wind_up()
    assert unexpired(store) == 1


def test_a_ref_that_is_held_back_keeps_its_entries(store, hub, chores_of):
    save(store, 3)
    digest = store.hash("run/w@{1}")
    rot(store.path / "blobs" / digest[:2] / digest)
    pushing.choose(repository(store), hub)
    chores_of().wind_up()
    assert unexpired(store) == 3


def test_what_one_remote_has_does_not_count_for_the_next(store, hub, chores_of):
    save(store)
    pushing.choose(repository(store), hub)
    maintenance = chores_of()
    step_until(maintenance, lambda: push_state(store).get("pushed"))
    pushing.choose(repository(store), f"{hub}-2/store")
    save(store)
    step_until(maintenance, lambda: push_state(store).get("error"))
    assert unexpired(store) == 2 and len(Store(hub).log("run/w")) == 1
    pushing.choose(repository(store), None)  # in the middle of the backoff
    step_until(maintenance, lambda: unexpired(store) == 1)
    assert not push_state(store)


@pytest.mark.parametrize("is_last_turn", [False, True], ids=["agent", "end of run"])
def test_a_push_under_way_follows_a_new_remote(store, hub, chores_of, monkeypatch, is_last_turn):
    save(store, 2)
    pushing.choose(repository(store), hub)
    real_push, has_ended = transfer.push, threading.Event()

    def push_for_ever_to_the_old(root, url, **more):
        if url != hub:
            return real_push(root, url, **more)
        choosing.choose(root, f"{hub}-2")
        try:
            wait_for(progress.advance)
        finally:
            has_ended.set()

    monkeypatch.setattr(transfer, "push", push_for_ever_to_the_old)
    if is_last_turn:
        chores_of().wind_up()
    else:
        step_until(chores_of(), lambda: unexpired(store) == 1)
    assert has_ended.wait(10) and unexpired(store) == 1
    assert push_state(store)["url"] == f"{hub}-2" and read(Store(f"{hub}-2"), "run/w@{1}")


def test_the_agents_key_holds_until_the_command_changes_it_and_again_after_a_reload(store, run):
    def arrives(name, remote):
        write(run / name, scenes.npy([1]))
        wait_for(lambda: entries(Store(remote), f"run/{name}"))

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
    assert [len(Store(name).ls()) for name in ("one", "two", "three")] == [1, 2, 3]


def test_an_agent_without_the_key_takes_back_only_its_own_remote(store, hub):
    pushing.record_agent_key(repository(store), hub, "/etc/a.toml")
    pushing.record_agent_key(repository(store), None, "/etc/b.toml")
    assert pushing.configured(repository(store)) == hub
    pushing.record_agent_key(repository(store), None, "/etc/a.toml")
    assert pushing.configured(repository(store)) is None


@pytest.fixture
def set_clock(monkeypatch):
    real_time = time.time

    def shift(seconds):
        class Shifted(datetime):
            @classmethod
            def now(cls, tz=UTC):
                return datetime.now(tz) + timedelta(seconds=seconds)

        monkeypatch.setattr(time, "time", lambda: real_time() + seconds)
        monkeypatch.setattr(refs, "datetime", Shifted)

    return shift


@pytest.mark.parametrize("seconds", [-HOUR, HOUR])
def test_an_entry_waits_for_its_push_and_no_longer_whatever_the_clock_does(
    store, hub, chores_of, set_clock, seconds
):
    set_clock(-2 * HOUR)
    save(store)
    pushing.choose(repository(store), hub)
    set_clock(0)
    maintenance = chores_of()
    step_until(maintenance, lambda: push_state(store).get("pushed"))
    unmount()
    set_clock(seconds)
    save(store, 2)
    step_until(maintenance, lambda: push_state(store).get("error"))
    assert not store.log("run/w")[1].expired
    set_clock(-3 * HOUR)
    assert push_state(store)["lag_seconds"] == 0
    mount()
    step_until(maintenance, lambda: unexpired(store) == 1)
    assert read(Store(hub), "run/w@{1}")


@pytest.mark.parametrize("seconds", [-HOUR, HOUR])
def test_the_scrub_keeps_its_pace_when_the_clock_is_set(
    store, chores_of, set_clock, monkeypatch, seconds
):
    save(store)
    maintenance, start = chores_of(scrub_every=256 * 600), time.monotonic()

    def fan_after(elapsed):
        monkeypatch.setattr(time, "monotonic", lambda: start + elapsed)
        maintenance.step(is_idle=True)
        return Cache[Any](repository(store), "scrub").read()[0]

    assert fan_after(0) == 1
    set_clock(seconds)
    assert [fan_after(elapsed) for elapsed in (300, 700, 800, 1400)] == [1, 2, 2, 3]

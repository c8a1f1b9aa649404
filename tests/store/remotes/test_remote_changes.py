"""Remotes at a path that go missing, are replaced or are changed."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    cli,
    put,
    read,
    repository,
    write,
)
from mount_points import make_hub, unmount

from runstow.store import RemoteError, Store, pushing
from runstow.store.remotes import disks
from runstow.store.system import progress


@pytest.fixture
def hub(tmp_path):
    return make_hub(tmp_path)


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
    backlog = pushing.backlog(repository(store), hub)
    backlog.push(pushing.Question())
    shutil.rmtree(hub)
    cli("push", hub)
    with pytest.raises(RemoteError, match="has the id"):
        backlog.push(pushing.Question())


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


def test_a_remote_of_the_first_version_is_remembered_when_it_is_met(store, hub):
    put(store, b"x", "r")
    Store(hub).init()
    write(store.path / "remote.json", json.dumps({"url": hub}))
    assert store.push().objects == 1
    unmount()
    cli("push", code=1)


def test_a_disk_that_goes_in_the_middle_of_a_push_gets_no_store(store, hub):
    put(store, b"x", "r")
    Store(hub).init()

    def unmount_once(_):
        if os.path.exists(store.path / "remotes.json") and not os.path.exists("disk"):
            unmount()

    with pytest.raises((LookupError, FileNotFoundError)), progress.listening(unmount_once):
        store.push(hub)
    assert os.listdir("mnt") == []


def test_an_agent_without_the_key_takes_back_only_its_own_remote(store, hub):
    pushing.record_agent_key(repository(store), hub, "/etc/a.toml")
    pushing.record_agent_key(repository(store), None, "/etc/b.toml")
    assert pushing.configured(repository(store)) == hub
    pushing.record_agent_key(repository(store), None, "/etc/a.toml")
    assert pushing.configured(repository(store)) is None

"""`service install` as root: whom the agent runs as, and what that user must be able to reach."""

import os
import pwd
import re
import shlex
from pathlib import Path

import pytest
from helpers import cli, put, write

from runstow.store import Store
from runstow.store.repository import Repository
from runstow.watcher.agent import config, service, service_checks
from runstow.watcher.agent.service_checks import SetupError

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
ADA, BOB = "daemon", "nobody"


@pytest.fixture
def top(in_memory, monkeypatch):
    """A folder that everyone may enter, with root's empty `runs`."""
    in_memory.chmod(0o755)
    (in_memory / "runs").mkdir(0o755)
    monkeypatch.delenv("SUDO_USER", raising=False)
    monkeypatch.chdir(in_memory)
    return in_memory


def _folder(path, user, mode=0o700):
    Path(path).mkdir(parents=True, exist_ok=True)
    Path(path).chmod(mode)
    os.chown(path, pwd.getpwnam(user).pw_uid, -1)
    return Path(path).absolute()


def _install(*arguments, code=0):
    return cli("service", "install", "--root", "image", *arguments, code=code)


def _installed():
    return {path.stem: config.load(str(path)) for path in Path().glob("image/etc/runstow/*.toml")}


@pytest.mark.parametrize(
    ("folders", "sudo_user", "owner"),
    [
        ({"runs": ADA}, BOB, ADA),
        ({"runs/gpt": ADA, "runs/lost+found": "root", "runs/.Trash": BOB}, None, ADA),
        ({"runs/team/ada": ADA, "runs/empty": "root"}, BOB, ADA),
        ({"runs": BOB, "runs/gpt": ADA}, BOB, ADA),
        ({}, None, "root"),
    ],
)
def test_the_agent_runs_as_the_owner_of_the_runs(top, monkeypatch, folders, sudo_user, owner):
    for path, user in folders.items():
        _folder(path, user, 0o755)
    write(top / "runs/README", b"root's own")
    if sudo_user:
        monkeypatch.setenv("SUDO_USER", sudo_user)
    assert service_checks.owner_of_runs([str(top / "runs")]).name == owner


def test_an_empty_folder_is_for_whoever_ran_sudo_if_they_can_write_there(top, monkeypatch):
    monkeypatch.setenv("SUDO_USER", ADA)
    with pytest.raises(SetupError) as refusal:
        service_checks.owner_of_runs([str(top / "runs")])
    assert refusal.value.commands[0] == f"sudo chown {ADA}: {top}/runs"
    (top / "runs").chmod(0o1777)
    assert service_checks.owner_of_runs([str(top / "runs")]).name == ADA


def test_for_several_users_the_printed_commands_install_one_agent_each(top):
    folders = {ADA: _folder("runs/ada's", ADA), BOB: _folder("runs/bob", BOB)}
    commands = re.findall("`(.*?)`", _install("runs", code=1).err)
    assert not Path("image").exists()
    for command in commands:
        words = shlex.split(command)[3:]
        _install(*words, "--store", _folder(f"store of {words[1]}", words[1]))
    watched = {user: Path(loaded.watches[0].path) for user, loaded in _installed().items()}
    assert watched == folders


def test_runs_that_the_agent_cannot_repair_are_named(top):
    _folder("runs/ada", ADA)
    write(top / "runs/docker/ckpt.pt", b"")
    said = _install("runs", "--store", _folder("store", ADA))
    assert f"can't repair root's runs in {top}/runs/docker; for those, run `runstow" in said.err
    assert list(_installed()) == [ADA]


@pytest.mark.parametrize("user", [BOB, "root"])
def test_a_watch_that_the_user_cannot_read_is_refused(top, user):
    _folder("runs", ADA)
    said = _install("runs", "--run-as", user, code=1)
    assert f"--run-as {ADA} {top}/runs" in said.err and not Path("image").exists()


def test_roots_store_is_not_given_to_another_user(top, monkeypatch):
    _folder("runs", ADA)
    put(Store(top / "roots"), b"x")
    assert "can't write to the store" in _install("runs", "--store", "roots", code=1).err
    # This user's home is no place for the default store, so the error shows that it was meant.
    monkeypatch.setenv("RUNSTOW_STORE", str(top / "roots"))
    assert f"{pwd.getpwnam(ADA).pw_dir}/.local/share/runstow" in _install("runs", code=1).err
    monkeypatch.setenv("RUNSTOW_STORE", str(_folder("own", ADA) / "store"))
    _install("runs")
    assert _installed()[ADA].store == str(top / "own/store")


def test_a_program_that_the_user_cannot_run_is_refused(top, monkeypatch):
    program = write(_folder("private", "root") / "python", b"#!/bin/sh\n")
    program.chmod(0o755)
    monkeypatch.setattr("runstow.watcher.agent.accounts.PROGRAM", (str(program),))
    account = service_checks.account_named(ADA)
    with pytest.raises(SetupError, match="can't run runstow"):
        service_checks.require_program(account)
    program.parent.chmod(0o755)
    service_checks.require_program(account)


def test_uninstalling_keeps_the_store_and_the_unit_that_others_need(top):
    for user in (ADA, BOB):
        _install(_folder(f"runs/{user}", user), "--store", _folder(f"store-{user}", user))
        wants = _folder("image/etc/systemd/system/multi-user.target.wants", "root")
        (wants / f"runstow@{user}.service").symlink_to("../runstow@.service")
    credentials = write(top / f"image/etc/runstow/{ADA}.env", b"")
    uninstall = ("service", "uninstall", "--root", "image")
    assert f"--run-as {BOB}" in cli(*uninstall, code=1).err
    said = cli(*uninstall, "--run-as", ADA).out
    assert f"left the store {top}/store-{ADA}" in said and f"{ADA}.env" in said
    units = Path("image/etc/systemd/system")
    assert {path.name for path in units.rglob("*.service")} == {
        "runstow@.service",
        f"runstow@{BOB}.service",
    }
    assert f"systemctl stop runstow@{BOB}" in cli(*uninstall).out
    assert not list(units.rglob("*.service")) and not _installed()
    assert credentials.exists() and Path(f"store-{ADA}").exists()
    assert config.load(f"image/etc/runstow/{ADA}.toml.old").watches[0].name == ADA
    assert "no agent is installed" in cli(*uninstall, code=1).err


def test_status_without_a_store_names_the_agents(top):
    absent = Repository(str(top / "absent"))
    service.require_store_for_status(absent, "image")
    store = _folder("a store", ADA)
    _install(_folder("runs", ADA), "--store", store)
    with pytest.raises(SetupError) as refusal:
        service.require_store_for_status(absent, "image")
    assert refusal.value.commands == [f"sudo -u {ADA} runstow status --store '{store}'"]
    # An agent that has not started yet has no other store to point to.
    service.require_store_for_status(Repository(str(store)), "image")


def test_another_user_is_told_that_the_system_unit_needs_root(top):
    request = service.Request(is_system=True)
    os.seteuid(pwd.getpwnam(BOB).pw_uid)
    try:
        with pytest.raises(SetupError, match=r"only root can install .* sudo"):
            service.install(request, ["runs"], None, is_named=False)
        with pytest.raises(SetupError, match=r"only root can uninstall .* sudo"):
            service.uninstall(request)
    finally:
        os.seteuid(0)

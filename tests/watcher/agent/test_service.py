import re
import shlex
import shutil
import subprocess

import pytest
import yaml
from helpers import TESTS, cli, put, repository

from runstow.watcher.agent import config, metrics, status

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
SHIPPED = TESTS.parent / "systemd"


def test_a_user_unit_runs_the_installed_command(tmp_path, monkeypatch, store):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home := tmp_path / "100% $odd"))
    (odd := tmp_path / 'a "b"\n[x]').mkdir()
    (tmp_path / "second").mkdir()
    cli("service", "install", "--user", f"first={odd}")
    cli("service", "install", "--user", "second", f"first={odd}")
    loaded = config.load(str(home / "runstow/agent.toml"))
    assert [(watch.name, watch.path) for watch in loaded.watches] == [
        ("first", str(odd)),
        ("second", str(tmp_path / "second")),
    ]
    assert loaded.store == str(store.path)
    start = re.search("ExecStart=(.*)", (home / "systemd/user/runstow.service").read_text())[1]
    assert "100%% $$odd" in start
    assert b"runstow" in subprocess.check_output([*shlex.split(start)[:4], "--version"], env={})


def test_a_new_configuration_packs_and_an_existing_one_stays_as_it_is(tmp_path, run, store):
    path = tmp_path / "config/runstow/agent.toml"
    store.init()
    assert "0.1 can't open" in cli("service", "install", "--user", run).err
    assert config.load(str(path)).pack
    path.write_text("keep_last = 5\n")
    assert "0.1 can't open" not in cli("service", "install", "--user", run).err
    assert not config.load(str(path)).pack


def test_a_user_unit_is_uninstalled_without_losing_a_configuration(tmp_path, run, store):
    put(store, b"x", "kept")
    for _ in range(2):
        cli("service", "install", "--user", run)
        assert f"left the store {store.path}" in cli("service", "uninstall", "--user").out
    left = {path.name for path in (tmp_path / "config").rglob("*") if path.is_file()}
    assert left == {"agent.toml.old", "agent.toml.old2"} and store.log("kept")
    assert "not installed" in cli("service", "uninstall", "--user", code=1).err


@needs_systemd
def test_the_system_unit_is_valid_and_confined(tmp_path, run):
    cli("service", "install", run, "--system", "--run-as", "root", "--root", tmp_path)
    unit = shutil.copy(tmp_path / "etc/systemd/system/runstow@.service", "runstow@root.service")
    subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", f"./{unit}"], check=True)
    subprocess.run(
        ["systemd-analyze", "security", "--offline=true", "--threshold=30", f"./{unit}"], check=True
    )


def test_the_example_configuration_is_valid(tmp_path):
    text = re.sub(r"(?m)^# (\w+ = |\[\[)", r"\1", (SHIPPED / "agent.toml").read_text())
    (tmp_path / "all.toml").write_text(text)
    assert config.load(str(tmp_path / "all.toml")).watches[0].ignore


def test_the_alert_rules_name_real_metrics(store):
    put(store, b"x")
    repository(store).cache("push").write({"url": "s3://b"})
    text = metrics.render(status.status(repository(store))).decode()
    for rule in yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"][0]["rules"]:
        for name, label in re.findall(r"(runstow_\w+)(?:\{(.*?)\})?", rule["expr"]):
            assert f"\n{name}{{{label}" in text

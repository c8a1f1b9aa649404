"""`$HOME` and `~` in paths that no shell has read."""

import os

import pytest
from helpers import cli, put, read, write

from runstow.store import InputError, Store
from runstow.store.system import variables
from runstow.watcher.agent import config


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TEAM", "ml")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)
    return tmp_path / "home"


def load(text):
    return config.load(str(write("agent.toml", text)))


@pytest.mark.parametrize("spelling", ["$HOME", "${HOME}", "~"])
def test_in_the_configuration(home, spelling):
    loaded = load(
        f'store = "{spelling}/s"\nmetrics_file = "{spelling}/$TEAM.prom"\n'
        f'remote = "{spelling}/hub"\non_event = ["{spelling}/tell", "$1 $TEAM"]\n'
        f'[[watch]]\npath = "{spelling}/$TEAM"'
    )
    assert (loaded.store, loaded.remote) == (f"{home}/s", f"{home}/hub")
    assert loaded.metrics_file == f"{home}/ml.prom"
    assert loaded.on_event == (f"{home}/tell", "$1 $TEAM")
    assert [(watch.name, watch.path) for watch in loaded.watches] == [("ml", f"{home}/ml")]


def test_in_a_url(home):
    assert load('remote = "s3://bucket/$TEAM"').remote == "s3://bucket/ml"
    assert load('remote = "file://$HOME/hub"').remote == f"file://{home}/hub"


@pytest.mark.parametrize(
    "path", ["$UNSET/x", "$EMPTY/x", "${HOME:-a}/x", "$(pwd)/x", "~nobody-9/x"]
)
def test_what_has_no_value_is_refused(home, path):
    with pytest.raises(InputError, match=r"agent.toml: store: .*(has no value|no user's home)"):
        load(f'store = "{path}"')
    with pytest.raises(InputError, match="watch 1: path: "):
        load(f'[[watch]]\npath = "{path}"')
    with pytest.raises(InputError, match=r"has no value|no user's home"):
        Store(path)


def test_in_the_environment_and_in_remotes(home, monkeypatch):
    monkeypatch.setenv("RUNSTOW_STORE", "$HOME/s")
    put(Store(), b"x", "r")
    Store().push("$HOME/one")
    cli("remote", "$HOME/two")
    Store().push()
    monkeypatch.setenv("RUNSTOW_REMOTE", "${HOME}/three")
    Store().push()
    assert os.listdir() == ["home"]
    assert {read(Store(home / name), "r") for name in ("s", "one", "two", "three")} == {b"x"}


def test_a_store_under_such_a_name_stays_in_use(home, tmp_path):
    for name in ("$HOME", "$UNSET"):
        (tmp_path / name).mkdir()
    assert Store("$UNSET/s").path == tmp_path / "$UNSET/s"
    with pytest.warns(UserWarning, match="exists under that very name"):
        assert Store("$HOME/s").path == tmp_path / "$HOME/s"


def test_a_variable_that_holds_a_url_never_becomes_a_folder(store, monkeypatch):
    monkeypatch.setenv("BUCKET", "s3://bucket")
    assert variables.expand_remote("$BUCKET/runstow", "/etc") == "s3://bucket/runstow"
    store.put(b"x", "r")
    with pytest.raises(InputError, match="stands for a URL"):
        store.push("$BUCKET/runstow")

"""Layouts of other packages, each installed as a module and its dist-info on the path."""

import inspect
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import scenes
from helpers import artifacts, cli, contents, left, read, recover, repository, undo, write

from runstow.watcher.agent.status import status
from runstow.watcher.layouts import api, plugins

MANUAL = (Path(__file__).parents[3] / "docs/layouts.md").read_text()
HEAD = """
import json, os, sys
from runstow.watcher.layouts.api import *
def claim(d, free): return free & {"out"}
def look(d, names): return []
def repair(path, action): return [Unit(findings=[Finding(path, "fix it", [action])])]
def store(path, **more): return [Unit(artifacts=[Artifact(path, **more)])]
"""


def looking(expression):
    return f"{HEAD}def look(d, names): return {expression}"


class Site:
    """A folder of installed packages."""

    def __init__(self, path):
        self.path = path

    def install(self, name, source, target=None):
        info = self.path / f"{name}-1.0.dist-info"
        write(info / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        write(info / "entry_points.txt", f"[runstow.layouts]\n{name} = {target or name}\n")
        write(self.path / f"{target or name}.py", source)
        self.restart()

    def install_the_example(self):
        project = tomllib.loads(re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])["project"]
        [(name, target)] = project["entry-points"]["runstow.layouts"].items()
        self.install(name, re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], target)

    def restart(self):
        """Forget what a new process would not know."""
        plugins._load.cache_clear()
        sys.path_importer_cache.pop(str(self.path), None)
        for module in self.path.glob("*.py"):
            sys.modules.pop(module.stem, None)


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path / "site")
    site.path.mkdir()
    monkeypatch.syspath_prepend(site.path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    inherited = os.environ.get("PYTHONPATH", "")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site.path), inherited])))
    yield site
    site.restart()


def problems():
    return status(repository())["problems"]


def test_the_public_interface():
    def parameters(function):
        return " ".join(name for name in inspect.signature(function).parameters if name != "self")

    def shape(kind):
        if kind in (api.Directory, api.Layout):
            return [name for name in vars(kind) if not name.startswith("_")]
        return parameters(kind)

    assert {name: shape(getattr(api, name)) for name in api.__all__} == {
        "Artifact": "path name step meta",
        "Directory": ["path", "files", "folders", "at", "sub", "damage", "once"],
        "Finding": "path summary actions wait transient blocks_resume",
        "Layout": ["claim", "look"],
        "SetAside": "path",
        "Truncate": "path size_bytes",
        "Unit": "findings artifacts roots",
        "Write": "path data",
    }


def test_the_example_in_the_manual(site, run, store):
    site.install_the_example()
    write(run / "scores/round_1.bin", "a")
    temp = write(run / "scores/round_2.bin.part", "b")
    assert [(o.state, o.rule) for o in left(recover(run))] == [("waiting", "layout-scores")]
    assert not left(recover(run, writer_gone=True))
    assert not temp.exists()
    assert [(each.ref, each.meta) for each in artifacts(store)] == [("run/scores", {"step": 1})]
    assert read(store, "run/scores") == b"a"
    assert not problems()


def test_each_action_is_made_and_undone(site, run, store):
    look = """
def look(d, names):
    out = d.sub("out")
    actions = []
    if "bad" in out.folders:
        actions = [SetAside(out.at("bad")), Truncate(out.at("log"), 2), Write(d.at("tip"), b"good")]
    findings = [Finding(out.path, "roll back", actions)] if actions else []
    meta = {"damage": out.sub("good").damage("a.pt")}
    return [Unit(findings=findings, artifacts=[Artifact(out.at("good"), meta=meta)])]
"""
    site.install("rolling", HEAD + look)
    for name, text in {"good/a.pt": "", "bad/a.pt": "x", "log": "1\n2"}.items():
        write(run / "out" / name, text)
    before = contents(run)
    assert not left(recover(run, writer_gone=True))
    assert not (run / "out/bad").exists()
    assert ((run / "out/log").read_text(), (run / "tip").read_text()) == ("1\n", "good")
    assert [(e.ref, e.meta) for e in artifacts(store)] == [
        ("run/out/good", {"damage": "it is empty"})
    ]
    undo(run)
    assert contents(run) == before


BROKEN = {
    "import nowhere": "No module named 'nowhere'",
    "def claim(:": "SyntaxError",
    "raise SystemExit(4)": "SystemExit: 4",
    HEAD + "del look": "no function `look`",
    HEAD + "def claim(d, free): free.clear(); 1 / 0": "broken.py, line 8)",
    HEAD + "def claim(d, free): sys.exit()": "SystemExit",
    HEAD + "def claim(d, free): return 'out'": "must be a list or a set",
    HEAD + "def claim(d, free): return {'../other'}": "not among the free names",
    HEAD + "def claim(d, free): del d.files['a.npy']": "TypeError",
    HEAD + "def claim(d, free): d.sub('..')": "has no folder",
    looking("sys.exit(0)"): "SystemExit: 0",
    looking("open(d.at('never'))"): "FileNotFoundError",
    looking("None"): "must be a list or a set",
    looking("[1]"): "must be of type Unit",
    looking("d.once('x', 'a.npy', set)"): "not JSON serializable",
    looking("[Unit(roots=['/'])]"): "outside what it claimed",
    looking("[Unit(findings=[Finding(d.path, None)])]"): "must be of type str",
    looking("repair(d.path, 'rm')"): "not an action",
    looking("repair(d.path, SetAside(d.path))"): "outside what it claimed",
    looking("repair(d.path, SetAside(d.at('a.npy')))"): "outside what it claimed",
    looking("repair(d.path, SetAside(d.at('../other')))"): "outside what it claimed",
    looking("repair(d.path, SetAside(d.at('out/..')))"): "outside what it claimed",
    looking("repair(d.path, Write(d.at('out/link/kept'), b''))"): "outside what it claimed",
    looking("repair(d.path, Write(d.at('out/link'), b''))"): "not in the listing",
    looking("repair(d.path, Truncate(d.at('out/own.dat'), 99))"): "can't be cut",
    looking("store(d.at('out/never'))"): "not in the listing",
    looking("store(d.at('out'), name='../other')"): "not a name",
    looking("store(d.at('out'), step='1')"): "not a whole number",
    looking("store(d.at('out'), meta={'a': d})"): "not JSON serializable",
    looking("store(d.at('out')) * 2"): "each needs a step",
}


@pytest.mark.parametrize("source", BROKEN, ids=lambda source: source.splitlines()[-1])
def test_a_broken_layout_disables_only_itself(site, run, store, caplog, tmp_path, source):
    site.install("broken", source)
    site.install_the_example()
    kept = write(tmp_path / "other/kept", "kept")
    write(run / "a.npy", scenes.npy([1]))
    write(run / "scores/round_1.bin", "a")
    write(run / "out/own.dat", "own")
    log = write(run / "out/metrics.jsonl", '{"a": 1}\n{"a"')
    (run / "out/link").symlink_to(kept.parent)

    assert not left(recover(run, writer_gone=True))
    assert log.read_text() == '{"a": 1}\n'
    assert {"run/a.npy", "run/scores"} <= {entry.ref for entry in artifacts(store)}
    assert read(store, "run/out//own.dat") == b"own"
    assert kept.read_text() == "kept"
    recover(run)
    [said] = caplog.messages
    assert said.startswith("the layout broken of broken 1.0 is disabled") and BROKEN[source] in said
    assert problems() == [said]


@pytest.mark.parametrize("broken", ["import nowhere", looking("1 / 0")], ids=["import", "look"])
@pytest.mark.parametrize("cure", ["mend", "uninstall"])
def test_status_forgets_a_layout_that_is_mended_or_gone(site, run, broken, cure):
    site.install("broken", broken)
    write(run / "out/a.npy", scenes.npy([1]))
    recover(run)
    assert problems()
    if cure == "mend":
        site.install("broken", HEAD)
    else:
        shutil.rmtree(site.path / "broken-1.0.dist-info")
        site.restart()
    recover(run)
    assert not problems()


def test_a_file_that_the_job_deletes_during_a_look_is_not_held_against_it(site, run, store):
    look = """
def look(d, names):
    out = d.sub("out")
    if "old" in out.files:
        os.remove(out.at("old"))
        open(out.at("old"))
    return store(out.at("new"))
"""
    site.install("racing", HEAD + look)
    write(run / "out/old", "1")
    write(run / "out/new", "2")
    assert not left(recover(run))
    assert read(store, "run/out/new") == b"2"
    assert not problems()


def test_work_is_done_once_for_each_version_of_a_file(site, run):
    work = "lambda: calls.append(open(d.at('out')).read())"
    site.install("counting", looking(f"d.once('text', 'out', {work}) or []") + "\ncalls = []")
    write(run / "a.npy", scenes.npy([1]))
    for text in ("1", "22"):
        write(run / "out", text)
        recover(run)
        recover(run)
    assert sys.modules["counting"].calls == ["1", "22"]


def test_run_starts_its_job_beside_a_broken_layout(site, run, store):
    site.install("broken", looking("sys.exit(9)"))
    write(run / "out/own.dat", "own")
    result = cli("run", run, "--", "touch", run / "started")
    assert result.err.count("is disabled") == 1
    assert (run / "started").exists()
    assert read(store, "run//out/own.dat") == b"own"


def test_commands_that_only_read_the_store_load_no_layout(site, store):
    site.install("nosy", "open('loaded', 'w')")
    store.put(write("a", "a"), "a")
    for arguments in (["ls"], ["resolve", "a"]):
        command = [sys.executable, "-X", "importtime", "-m", "runstow.cli", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert "runstow.store" in imports and "runstow.watcher.layouts" not in imports
    assert not os.path.exists("loaded")


def test_malformed_metadata_disables_only_its_own_package(site, caplog):
    site.install("sound", HEAD)
    write(site.path / "bad-1.0.dist-info/METADATA", "Name: bad\nVersion: 1.0\n")
    write(site.path / "bad-1.0.dist-info/entry_points.txt", "[runstow.layouts]\nbroken line\n")
    assert [plugin.name for plugin in plugins.installed()] == ["sound"]
    assert "the layouts of bad can't be listed" in caplog.text

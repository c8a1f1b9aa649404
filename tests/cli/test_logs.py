"""What the agent writes to stderr, when that is the journal and when it is not."""

import os
import subprocess
import sys
from pathlib import Path

import scenes
from helpers import RUNSTOW, agent, write

_NOISE = """
import logging, threading, warnings, numpy
from runstow.cli import logs
from runstow.store import Store

logs.send_to_stderr("")
logs.take_over_warnings()
warnings.simplefilter("always")
logging.getLogger("watchdog.observers").warning("inotify queue overflow")
numpy.float32(1e30).astype("f2")
numpy.loadtxt([])
open("file", "w").close()
for note in "abb":
    Store().put("file", ref="r", message=note)
threading.Thread(target=lambda: 1 / 0).start()
"""


def _name_as_journal(monkeypatch, path):
    status = os.stat(write(Path(path), b""))
    monkeypatch.setenv("JOURNAL_STREAM", f"{status.st_dev}:{status.st_ino}")


def test_each_line_in_the_journal_has_a_priority(run, monkeypatch):
    _name_as_journal(monkeypatch, "agent.log")
    write(run / "line\n<0>break.npy", scenes.npy(range(99))[:-9])
    with agent(run, "--stall-after", "0s", "--abandon-after", "0s"):
        pass
    with open("agent.log", "ab") as log:
        assert subprocess.run([*RUNSTOW, "agent"], stderr=log).returncode == 1
    starts = [line.split()[0] for line in Path("agent.log").read_text().splitlines()]
    assert starts[:2] == ["<6>watching", "<4>attention:"] and starts[-1] == "<3>nothing"
    assert all(start[:3] in ("<3>", "<4>", "<6>") for start in starts)


def test_an_inherited_variable_does_not_make_a_file_the_journal(run, monkeypatch):
    _name_as_journal(monkeypatch, "other.log")
    with agent(run):
        assert Path("agent.log").read_text()[:4].isdigit()


def test_only_runstows_own_warnings_are_logged_and_once():
    said = subprocess.run([sys.executable, "-c", _NOISE], capture_output=True, text=True)
    warning, error = said.stderr.splitlines()
    assert warning.startswith("r already holds these bytes")
    assert error == "a background thread has failed: ZeroDivisionError: division by zero"

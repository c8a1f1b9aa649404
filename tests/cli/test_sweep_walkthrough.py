"""The blocks of docs/sweep.md, in order, with the real Trainer."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import TESTS, put_on_path

from runstow.store import Store

_PAGE = (TESTS.parent / "docs/sweep.md").read_text()

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["transformers", "accelerate"])),
    reason="needs transformers and accelerate",
)


@pytest.fixture(autouse=True)
def _folder(monkeypatch):
    put_on_path(monkeypatch)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copy(TESTS.parent / "examples/finetune.py", ".")


def _blocks(language):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", _PAGE, re.DOTALL | re.MULTILINE)
    return [text for tag, text in blocks if tag == language]


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def _files(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def _steps_and_refs(table):
    rows = [line.split() for line in table.splitlines()[1:4]]
    return [(row[1], row[-1]) for row in rows]


def _stored_bytes():
    return sum(len(data) for data, _ in _files("store/blobs").values())


def test_the_walkthrough_does_what_it_says():
    run, find, restore, free = _blocks("sh")
    [table] = _blocks("")
    [load] = _blocks("python")

    # Without -e, since the third job is meant to fail.
    assert re.search(r"sweep/c: died .* step 20 is stored", _output("bash", "-c", run))
    best = _files("sweep/b/checkpoint-30")
    killed = _files("sweep/c")

    found = _output("bash", "-ec", find)
    assert _steps_and_refs(found) == _steps_and_refs(table)
    assert "learning_rate  (0.001 -> 0.01)" in found

    assert _output("python", "-c", load) == "7\n"

    _output("bash", "-ec", restore)
    assert killed and _files("sweep") == killed

    before = _stored_bytes()
    _output("bash", "-ec", free)
    assert _stored_bytes() < before / 4
    assert [entry.ref for entry in Store().ls()] == ["prod"]
    kept = Store().resolve("prod", verify=True)
    assert all((kept / file.name).read_bytes() == data for file, (data, _) in best.items())

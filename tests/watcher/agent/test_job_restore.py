"""`run --restore`, as a job moves between nodes."""

import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import faults
import pytest
import scenes
from helpers import (
    DAY,
    RUNSTOW,
    ShiftedClock,
    cli,
    contents,
    recover,
    repository,
    undo,
    write,
)
from stored_runs import artifact

from runstow.store import ConflictError, Store
from runstow.store.repairs.file_states import RESTORE_BEGUN, RESTORE_TEMP
from runstow.store.system import holds
from runstow.watcher import watches
from runstow.watcher.agent.job_restore import restore_for_job
from runstow.watcher.recovery.snapshots import restores


class Node:
    """A machine with its own store and its own copy of the run `gpt`."""

    def __init__(self, home, clock_offset=0):
        self.run = Path(home).absolute() / "gpt"
        self.store = Store(self.run.parent / "store")
        self.clock = ShiftedClock(wall=clock_offset)

    def restore(self):
        self.run.mkdir(parents=True, exist_ok=True)
        root = repository(self.store, self.clock)
        with holds.gate(str(self.run)):
            restore_for_job(root, watches.around(root, str(self.run)), str(self.run))

    def save(self, step):
        """One more checkpoint, of which the job keeps only the last."""
        for old in self.run.glob("step_*"):
            shutil.rmtree(old)
        for name in ("weights", "optimizer"):
            write(self.run / f"step_{step}" / name, f"{name} of {step} on {self.run}")
        write(self.run / "latest", f"step_{step}")
        self.log(f"saved {step}")

    def log(self, line):
        with open(self.run / "train.log", "a") as file:
            print(line, file=file)

    def snapshot(self, push=True):
        recover(self.run, self.store, clock=self.clock, writer_gone=True, job_folder=str(self.run))
        if push:
            assert not self.store.push().problems

    def train(self, step, push=True):
        self.restore()
        self.save(step)
        self.snapshot(push)

    def type(self, command):
        """Run a command line that runstow has printed."""
        line = command.replace("runstow ", " ".join(RUNSTOW) + " ")
        environment = os.environ | {"RUNSTOW_STORE": str(self.store.path)}
        subprocess.run(line, shell=True, env=environment, check=True, timeout=120)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, _own_environment):
    Store("hub").init()
    monkeypatch.setenv("RUNSTOW_REMOTE", str(tmp_path / "hub"))


@pytest.fixture
def a():
    return Node("a")


@pytest.fixture
def b():
    return Node("b")


@pytest.mark.parametrize("clock_offset", [0, DAY, -DAY])
@pytest.mark.parametrize("has_last_snapshot", [False, True])
def test_there_and_back_again(b, clock_offset, has_last_snapshot):
    a = Node("a", clock_offset)
    a.train(1)
    # What a kill leaves is no reason to stay behind.
    a.log("step 2 is about to be saved")
    write(a.run / "step_2/weights", "weights of 2, and no optimizer")
    write(a.run / "samples.tmp", "half")
    write(a.run / ".env", "hidden")
    if has_last_snapshot:
        a.snapshot(push=False)
    as_killed = contents(a.run)
    b.train(5)

    a.restore()
    assert contents(a.run) == contents(b.run) | {".env": b"hidden"}
    undo(a.run, a.store)
    assert contents(a.run) == as_killed
    shutil.rmtree(a.run)

    a.train(6)
    b.restore()
    assert contents(b.run) == contents(a.run)
    for node in (a, b, Node("c")):
        assert not node.store.pull(refs_only=True).problems
        assert node.store.hash("gpt//latest") == a.store.hash("gpt//latest")


def test_a_fork_in_logs_that_is_pushed_late_stops_no_third_node(a, b):
    a.train(1)
    a.log("a line that B never saw " * 100)
    a.snapshot(push=False)
    b.train(2)
    a.log("and one more")
    a.snapshot()
    (c := Node("c")).restore()
    assert contents(c.run) == contents(b.run)
    assert not c.store.push().problems and not a.store.pull().problems
    assert a.store.verify().is_sound and c.store.verify().is_sound


def test_a_job_whose_only_state_is_a_log(a, b):
    for number, node in enumerate([a, b, a, b]):
        node.restore()
        node.log(number)
        node.snapshot()
    assert (b.run / "train.log").read_text() == "0\n1\n2\n3\n"


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_a_directory_that_is_ahead_stays(a, b, has_snapshot):
    a.train(1)
    a.save(2)
    if has_snapshot:
        a.snapshot(push=False)
    ahead = contents(a.run)
    a.restore()
    assert contents(a.run) == ahead

    b.restore()
    b.log("started, and was killed before its first save")
    b.snapshot()
    a.restore()
    assert contents(a.run) == ahead
    a.snapshot()
    b.restore()
    assert contents(b.run) == ahead


@pytest.mark.parametrize("has_snapshot", [False, True])
@pytest.mark.parametrize("way_out", ["theirs", "mine"])
def test_when_both_have_moved_on_each_way_out_works(a, b, caplog, has_snapshot, way_out):
    a.train(1)
    a.save(2)
    if has_snapshot:
        a.snapshot(push=False)
    b.train(3)
    mine, theirs = contents(a.run), contents(b.run)
    for _ in range(2):
        caplog.clear()
        with pytest.raises(ConflictError, match="not started"):
            a.restore()
    assert contents(a.run) == mine and "step_2/optimizer" in caplog.text

    commands = dict(zip(["theirs", "mine"], re.findall("`(.*)`", caplog.text), strict=True))
    a.type(commands[way_out])
    a.restore()
    assert contents(a.run) == (mine if way_out == "mine" else theirs)
    a.train(4)
    b.restore()
    assert contents(b.run) == contents(a.run)
    assert not b.store.pull().problems


def test_a_third_node_is_asked_to_choose_between_two_pushed_sides(a, b, caplog):
    a.train(1)
    a.train(2, push=False)
    b.train(3)
    a.store.push()
    with pytest.raises(ConflictError):
        (c := Node("c")).restore()
    c.type(re.search("step 2.: `(.*)`", caplog.text)[1])
    c.restore()
    assert contents(c.run) == contents(a.run)


def test_a_directory_that_no_store_knows(a, b):
    a.train(1)
    shutil.copytree(a.run, b.run)
    a.train(2)
    b.restore()
    assert contents(b.run) == contents(a.run)

    write((c := Node("c")).run / "step_9/weights", "another experiment's")
    with pytest.raises(ConflictError):
        c.restore()


def test_on_the_same_node_torn_checkpoints_are_made_whole_and_edits_stay(a):
    a.restore()
    write(a.run / "ckpt.safetensors", whole := scenes.weights(1, 1000))
    write(a.run / "config.yaml", "steps: 1000")
    a.save(1)
    a.snapshot()
    a.log("more")
    write(a.run / "config.yaml", "steps: 9")
    wanted = contents(a.run)
    write(a.run / "ckpt.safetensors", whole[:500])
    write(a.run / "step_2/weights", "and no optimizer")
    a.restore()
    assert contents(a.run) == wanted

    shutil.rmtree(a.run / "step_1")
    (a.run / "ckpt.safetensors").unlink()
    a.restore()
    assert contents(a.run) == wanted


@pytest.mark.parametrize("lost", [["optimizer"], ["optimizer", "weights"]])
def test_on_the_same_node_only_the_newest_checkpoint_gets_lost_files_back(a, lost):
    a.restore()
    a.save(2)
    shutil.copytree(a.run / "step_2", a.run / "step_1")
    a.snapshot()
    (a.run / "step_1/optimizer").unlink()
    wanted = contents(a.run)
    for name in lost:
        (a.run / "step_2" / name).unlink()
    a.restore()
    assert contents(a.run) == wanted


def test_on_the_same_node_a_step_folder_that_is_still_empty_is_set_aside(a):
    a.train(10)
    before = contents(a.run)
    (a.run / "step_20").mkdir()
    a.restore()
    assert contents(a.run) == before


def test_a_run_that_has_only_the_first_releases_refs(a, b, caplog):
    caplog.set_level(logging.INFO)
    write(a.run / "checkpoint-5/weights", "five")
    artifact(a.run / "checkpoint-5", "gpt/checkpoints", a.store, step=5)
    a.store.push()
    b.restore()
    assert contents(b.run) == contents(a.run) and "had no snapshot" in caplog.text


def test_a_killed_one_is_finished_by_the_next(in_memory, tmp_path):
    a, b = Node(in_memory / "a"), Node("b")
    a.train(1)
    a.log("never pushed")
    a.snapshot(push=False)
    b.train(2)
    shutil.copytree(in_memory / "a", tmp_path / "saved", symlinks=True)

    def check(_returned):
        Node(in_memory / "a").restore()
        assert contents(a.run) == contents(b.run)
        assert not Store(a.store.path).pull(refs_only=True).problems

    def prepare():
        shutil.copytree(tmp_path / "saved", in_memory / "a", symlinks=True)

    faults.sweep(in_memory, prepare, lambda: Node(in_memory / "a").restore(), check, True)


def test_the_command_resumes_and_spares_the_file_that_takes_its_output(a, b):
    count = "n=$(cat gpt/count || echo 0); echo $((n + 1)) > gpt/count; echo started"
    for number, node in enumerate([a, b, a]):
        command = [*RUNSTOW, "--store", node.store.path, "run", "--restore", "gpt", "--"]
        node.run.mkdir(parents=True, exist_ok=True)
        with open(node.run / f"slurm-{number}.out", "w") as output:
            subprocess.run(
                [*command, "sh", "-c", count],
                cwd=node.run.parent,
                stdout=output,
                stderr=output,
                check=True,
                timeout=120,
            )
    assert (a.run / "count").read_text() == "3\n"
    said = (a.run / "slurm-2.out").read_text()
    assert "restored gpt as of" in said and "started" in said


def test_a_remote_that_cant_be_read_starts_nothing(a):
    job = ["--", sys.executable, "-c", "open('started', 'w')"]
    a.train(1)
    os.rename("hub", "unmounted")
    for store in (a.store.path, "new"):
        done = cli("--store", store, "run", "--restore", a.run, *job, code=125)
        assert "mount its disk" in done.err
    assert not os.path.exists("started") and not os.path.exists("hub")


@pytest.mark.xdist_group("s3")
def test_through_a_bucket(a, b, bucket, monkeypatch):
    monkeypatch.setenv("RUNSTOW_REMOTE", bucket)
    a.train(1)
    a.log("never pushed")
    a.snapshot(push=False)
    b.train(2)
    a.train(3)
    b.restore()
    assert contents(b.run) == contents(a.run)
    assert not b.store.push().problems and not b.store.pull().problems
    assert Store("new").restore("gpt/step_3", "part").files == 2


def test_a_restored_run_gets_no_new_entries(a):
    a.restore()
    for step in (5, 10):
        write(a.run / f"checkpoints/step_{step}.safetensors", scenes.weights(step, 100))
        a.save(step)
        a.snapshot()
    logs = {head.ref: a.store.log(head.ref) for head in a.store.ls()}
    shutil.rmtree(a.run)
    for node in (a, Node("b")):
        node.restore()
        node.snapshot()
        assert {head.ref: node.store.log(head.ref) for head in node.store.ls()} == logs


@pytest.mark.parametrize("folder", ["..", ".", "step_1"])
def test_half_of_a_restore_gets_no_snapshot(a, folder):
    a.train(1)
    mark = write(a.run / folder / RESTORE_TEMP / RESTORE_BEGUN, "")
    write(a.run / "latest", "half")
    assert any("has not finished" in outcome.text for outcome in recover(a.run, a.store))
    assert not restores.is_under_way(str(a.run))
    with holds.gate(str(a.run)):
        assert restores.is_under_way(str(a.run))
    assert len(a.store.log("gpt")) == 1
    if folder == ".":
        assert "add --restore" in cli("run", a.run, "--", "true", code=125).err
    shutil.rmtree(mark.parent)
    a.snapshot()
    assert len(a.store.log("gpt")) == 2

"""When the agent takes a snapshot."""

import shutil

import pytest
import scenes
from helpers import ShiftedClock, agent, entries, left, repository, wait_for, write
from snapshotting import files_in, snapshots_of

from runstow.store.system import holds
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.recovery.snapshots import taking, timer
from runstow.watcher.recovery.snapshots.timer import SnapshotTimer
from runstow.watcher.settings import Mode, Watch


class Looker:
    """Looks at every directory, as an agent does that has had an event in each."""

    def __init__(self, run):
        self.clock = ShiftedClock()
        self._watch = Watch("run", str(run))
        self.restart()

    def restart(self):
        self._timer = SnapshotTimer(self.clock, self._watch)

    def look(self, after=0):
        """Returns how many snapshots there are. `after` seconds pass on the monotonic clock."""
        self.clock.steady += after
        mode = Mode(unattended=True, min_free=0)
        opened = repository(clock=self.clock).create()
        recovery = Pass(opened, self._watch, mode, snapshot_timer=self._timer)
        self.outcomes = []
        for directory in recovery.directories(self._watch.path):
            self.outcomes += recovery.tend(directory)
        return len(snapshots_of("run"))


@pytest.fixture
def looker(run):
    """A run that has had its first snapshot a minute ago."""
    write(run / "ckpt_step_1.bin", "1")
    write(run / "data/0.bin", "0")
    looker = Looker(run)
    assert looker.look() == 1
    assert looker.look(after=60) == 1
    return looker


def test_a_checkpoint_has_one_at_once_with_the_logs_of_then(run, store, looker):
    write(run / "logs/train.log", "step 2")
    assert looker.look() == 1
    write(run / "ckpt_step_2.bin", "2")
    assert looker.look(after=1) == 2
    assert files_in(store, "run")["logs/train.log"] == b"step 2"


def test_a_checkpoints_own_ref_waits_while_its_snapshot_does(run, store, looker, monkeypatch):
    monkeypatch.setattr(timer, "_FRUITLESS_SHARE", 1e-9)  # as for a run that is slow to walk
    with open(run / "step_2.safetensors", "wb") as file:
        assert looker.look() == 1
        file.write(scenes.weights(2))
    assert looker.look(after=1) == 1
    assert not entries(store, "run/step_2.safetensors")
    assert looker.look(after=10) == 2
    assert entries(store, "run/step_2.safetensors")


@pytest.mark.parametrize("name", ["train.log", "data/1.bin", "new/folder/x"])
def test_anything_else_waits_for_snapshot_every(run, looker, name):
    write(run / name, "x")
    assert looker.look() == 1
    assert 530 < max(outcome.look_again_in or 0 for outcome in looker.outcomes) <= 540
    assert looker.look(after=500) == 1
    assert looker.look(after=41) == 2
    assert looker.look(after=9999) == 2


def test_what_closely_follows_a_checkpoint_does_not_wait(run, looker):
    write(run / "ckpt_step_2.bin", "2")
    assert looker.look() == 2
    write(run / "scores.parquet", "x")
    assert looker.look() == 2
    assert looker.look(after=3) == 3


def test_a_pointer_or_a_link_that_moves_has_one(run, looker):
    write(run / "latest", "1")
    assert looker.look() == 2
    (run / "last").symlink_to("ckpt_step_1.bin")
    assert looker.look(after=60) == 3


def test_a_checkpoint_is_awaited_while_it_is_open(run, looker):
    with open(run / "ckpt_step_2.bin", "wb", 0) as file:
        file.write(b"2")
        write(run / "train.log", "saving")
        assert looker.look() == 1
    assert looker.look(after=11) == 2


def test_a_folder_of_no_known_kind_must_settle(run, store, looker):
    write(run / "step_2/weights", "2")
    assert looker.look() == 1
    write(run / "step_2/moments", "2")
    looker.clock.pass_time(11)
    assert looker.look() == 2
    assert {"step_2/weights", "step_2/moments"} <= files_in(store, "run").keys()


def test_deletions_alone_have_none(run, looker):
    shutil.rmtree(run / "data")
    (run / "ckpt_step_1.bin").unlink()
    assert looker.look(after=9999) == 1
    assert looker.look(after=9999) == 1


def test_an_rm_that_is_under_way_does_not_get_into_one_that_is_due(run, store, looker):
    write(run / "train.log", "the end")
    looker.look()
    (run / "data/0.bin").unlink()
    (run / "ckpt_step_1.bin").unlink()
    assert looker.look(after=541) == 1


def test_a_run_of_many_folders_is_walked_once_after_a_restart(run, looker, monkeypatch):
    for number in range(20):
        write(run / f"step_{number}/weights", "x")
    looker.clock.pass_time(9999)
    assert looker.look() == 2
    walks = []
    monkeypatch.setattr(taking, "Walk", lambda *a, real=taking.Walk: walks.append(a) or real(*a))
    looker.restart()
    assert looker.look() == 2 and len(walks) == 1


def test_a_real_agent_follows_a_job(run, store):
    with agent(run):
        for step in (1, 2):
            write(run / "loss.csv", "row\n" * step)
            write(run / f"ckpt_step_{step}.bin", str(step))
            wait_for(lambda step=step: len(snapshots_of("run")) == step)
    assert files_in(store, "run")["loss.csv"] == b"row\nrow\n"


def test_a_restore_that_has_died_needs_attention_and_a_live_one_does_not(run, looker):
    (run / ".runstow-tmp-restore").mkdir()
    write(run / "ckpt_step_2.bin", "2")
    with holds.gate(str(run)):
        assert looker.look() == 1 and not left(looker.outcomes)
    assert looker.look(after=60) == 1
    assert "restore" in left(looker.outcomes)[0].text

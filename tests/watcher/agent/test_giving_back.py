"""A real disk that is too small for all that `keep_last` would keep."""

import logging
import os
import shutil

import pytest
import scenes
from helpers import agent, cli, entries, left, recover, repository, wait_for, write

from runstow.store import Store
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.recovery import margin
from runstow.watcher.settings import Config, Watch

SAVE_BYTES = 4_000_000
MARGIN_BYTES = 2 * SAVE_BYTES
pytestmark = pytest.mark.parametrize("image", ["ext4"], indirect=True)


def _save(run, step):
    """As a job that keeps one checkpoint. A full disk raises."""
    write(run / "saving.tmp", scenes.weights(step, SAVE_BYTES // 4))
    (run / "saving.tmp").rename(run / f"epoch_{step}.safetensors")
    (run / f"epoch_{step - 1}.safetensors").unlink(missing_ok=True)


def _leave_free(image, size_bytes):
    with open(image.path / "filler", "ab") as file:
        more_bytes = shutil.disk_usage(image.path).free - size_bytes
        os.posix_fallocate(file.fileno(), file.tell(), more_bytes)


def _stored_steps():
    return sorted(int(entry.name[6:-12]) for entry in Store().ls("run/epoch_"))


@pytest.fixture
def run(image):
    """A run whose five checkpoints are all in the store."""
    for step in range(1, 6):
        _save(image.path / "run", step)
        recover(image.path / "run")
    return image.path / "run"


def _wind_up(run):
    config = Config([Watch("run", str(run), keep_last=99)], min_free=MARGIN_BYTES)
    Maintenance(repository(), config).wind_up()


def test_the_oldest_go_until_the_margin_is_free(image, run, caplog):
    caplog.set_level(logging.INFO)
    _leave_free(image, MARGIN_BYTES - SAVE_BYTES // 2)
    _wind_up(run)
    assert shutil.disk_usage(image.path).free >= MARGIN_BYTES
    assert _stored_steps() in ([2, 3, 4, 5], [3, 4, 5])
    assert "gave back" in caplog.text and "run/epoch_1.safetensors" in caplog.text


def test_it_gives_back_on_a_disk_that_is_quite_full(image, run):
    image.fill()
    _wind_up(run)
    assert shutil.disk_usage(image.path).free >= MARGIN_BYTES and Store().verify().is_sound


def test_room_is_made_for_a_refused_save_but_not_for_one_that_can_never_fit(image, run):
    _leave_free(image, MARGIN_BYTES + SAVE_BYTES // 2)
    margin.note_shortage(repository(), 10**12)
    _wind_up(run)
    assert _stored_steps() == [1, 2, 3, 4, 5]
    _save(run, 6)
    assert left(recover(run, min_free=MARGIN_BYTES))
    margin.note_shortage(repository(), 10**12)
    _wind_up(run)
    assert not left(recover(run, min_free=MARGIN_BYTES))
    assert _stored_steps()[-3:] == [4, 5, 6]


def test_run_makes_room_for_the_jobs_last_save(image, run):
    _save(run, 6)
    _leave_free(image, MARGIN_BYTES + SAVE_BYTES // 2)
    cli("run", run, "--min-free", str(MARGIN_BYTES), "--keep-last", "99", "--", "true")
    assert Store().hash("run//epoch_6.safetensors") and _stored_steps()[-1] == 6


def test_a_job_that_runs_well_alone_does_so_beside_the_agent(image, run):
    _leave_free(image, MARGIN_BYTES + SAVE_BYTES // 2)
    with agent(run, "--min-free", str(MARGIN_BYTES), "--keep-last", "99"):
        for step in range(6, 9):
            _save(run, step)
            wait_for(lambda step=step: entries(Store(), f"run/epoch_{step}.safetensors"))
    assert _stored_steps()[-2:] == [7, 8] and 1 not in _stored_steps()

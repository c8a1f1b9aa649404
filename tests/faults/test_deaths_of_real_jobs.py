"""Real frameworks with no wrapper, beside an agent on its defaults.

$RUNSTOW_DEEPSPEED may name a folder that has DeepSpeed, for that one job. The long tests start an
agent each, unless $RUNSTOW_WATCHED and $RUNSTOW_AGENT_LOG name a running one's folder and log.
"""

import importlib.util
import os
import time
from pathlib import Path

import faults
import preloading
import pytest
from dying_jobs import ENVIRONMENT, DyingJob
from helpers import IS_LONG, SUPPORT, agent, entries, wait_for

_JOBS_AND_IMPORTS = {
    "trainer": ["torch", "transformers", "accelerate"],
    "lightning": ["torch", "lightning"],
    "accelerate": ["torch", "accelerate"],
    "deepspeed": ["torch", "deepspeed"],
    "two_ranks": ["torch"],
    "one_file": ["torch"],
}
_SAVING_IN_PLACE = ("with_lightning", "with_one_file")
_DEEPSPEED = os.environ.get("RUNSTOW_DEEPSPEED")
_DOWN_SECONDS = 10
_STEP_SECONDS = 2.5
only_long = pytest.mark.skipif(not IS_LONG, reason="takes minutes; `make test-long` runs it")


@pytest.fixture(params=_JOBS_AND_IMPORTS)
def script(request, monkeypatch, in_memory):
    """A training script whose framework is installed."""
    if request.param == "deepspeed" and _DEEPSPEED:
        monkeypatch.syspath_prepend(_DEEPSPEED)
        monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        monkeypatch.setenv("PYTHONPATH", _DEEPSPEED, prepend=os.pathsep)
    for module in _JOBS_AND_IMPORTS[request.param]:
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    # Lightning moves each save from there, which tears only across filesystems.
    monkeypatch.setenv("TMPDIR", str(in_memory))
    return SUPPORT / f"training/with_{request.param}.py"


@pytest.fixture(scope="module")
def shared_preloader(tmp_path_factory):
    with preloading.serving(
        tmp_path_factory.mktemp("preloader") / "socket", ENVIRONMENT
    ) as address:
        yield address


@pytest.fixture
def preloader(script, shared_preloader, in_memory):
    """DeepSpeed has its own, because the Trainer and accelerate import it wherever they can."""
    if script.stem == "with_deepspeed":
        with preloading.serving(in_memory / "socket", ENVIRONMENT) as address:
            yield address
    else:
        yield shared_preloader


@pytest.fixture
def new_job(script, preloader):
    """Makes jobs of the script, each with a run of its own that an agent watches."""
    watched = os.environ.get("RUNSTOW_WATCHED")
    log = os.environ["RUNSTOW_AGENT_LOG"] if watched else "agent.log"

    def make(name, steps, unbroken=None):
        def command_for(folder):
            return preloading.command(preloader, script, folder, steps)

        run = Path(watched or "runs", f"{script.stem}-{name}")
        return DyingJob(command_for, run, log, _STEP_SECONDS, unbroken)

    if watched:
        yield make
    else:
        os.mkdir("runs")
        with agent("runs"):
            yield make


def _check_lost_saves(script, job):
    """A job that started from scratch each time would end with the right weights too."""
    # On a busy machine, a save in place may be overwritten before the agent has copied it.
    most = job.counts["kills"] // 5 if script.stem in _SAVING_IN_PLACE else 0
    assert job.counts["finished saves lost"] <= most


# One worker takes them all, so that they share the preloader.
@pytest.mark.xdist_group("dying")
def test_a_job_killed_in_a_save_ends_as_an_unbroken_one(script, preloader, store):
    def await_copy():
        if script.stem in _SAVING_IN_PLACE:
            wait_for(lambda: entries(store, "runs/gpt"))

    os.mkdir("runs")
    with agent("runs"):
        job = DyingJob(
            lambda folder: preloading.command(preloader, script, folder, 8),
            "runs/gpt",
            "agent.log",
        )

        job.kill_once_seen(before_save=await_copy)
        wait_for(lambda: job.said("died") and job.said("repaired"))
        job.finish()

    assert job.counts == {"kills": 1, "kills inside a save": 1, "finished saves lost": 0}


@only_long
def test_a_job_killed_in_many_saves_ends_as_an_unbroken_one(script, new_job):
    job = new_job("killed", steps=60)

    job.die_often(kills=20, down_seconds=_DOWN_SECONDS)

    faults.tally(script.stem, job.summary())
    assert job.counts["failed starts"] == 0
    _check_lost_saves(script, job)


@only_long
def test_the_agent_harms_no_job_that_is_healthy_paused_or_restarted_at_once(script, new_job):
    healthy = new_job("healthy", steps=34)
    healthy.finish()
    paused = new_job("paused", steps=34, unbroken=healthy.unbroken)
    paused.pause_often(pauses=5, while_paused=lambda: time.sleep(_DOWN_SECONDS))
    restarted = new_job("restarted", steps=34, unbroken=healthy.unbroken)
    restarted.restart_at_once(kills=5)

    faults.tally(script.stem, [job.summary() for job in (healthy, paused, restarted)])
    for job in healthy, paused:
        assert job.said("died") + job.said("repaired") + job.said("attention") == []
    _check_lost_saves(script, restarted)

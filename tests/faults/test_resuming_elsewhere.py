"""Real frameworks under `run --restore`, on nodes that are wiped after each kill."""

import importlib.util
import sys

import faults
import preloading
import pytest
from helpers import IS_LONG, SUPPORT
from moving_jobs import Kill, MovingJob, random_kills

_JOBS_AND_IMPORTS = {
    "trainer": ["torch", "transformers", "accelerate"],
    "lightning": ["torch", "lightning"],
    "accelerate": ["torch", "accelerate"],
    "orbax": ["jax", "orbax"],
    "checkpointer": ["torch"],
    "one_file": ["torch"],
}


@pytest.fixture(params=_JOBS_AND_IMPORTS)
def script(request, monkeypatch):
    """A training script whose framework is installed, with an empty bucket as the remote."""
    for module in _JOBS_AND_IMPORTS[request.param]:
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    monkeypatch.setenv("RUNSTOW_REMOTE", request.getfixturevalue("bucket"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return SUPPORT / f"training/with_{request.param}.py"


@pytest.fixture(scope="module")
def preloader(tmp_path_factory):
    address = tmp_path_factory.mktemp("preloader") / "socket"
    with preloading.serving(address, {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}):
        yield address


# One worker takes them all, so that torch is imported once.
@pytest.mark.xdist_group("preloaded")
def test_a_job_that_loses_its_node_ends_as_an_unbroken_one(script, preloader):
    job = MovingJob(lambda folder: preloading.command(preloader, script, folder, 10))

    job.start_and_kill(Kill(5, awaits_push=True))
    job.start_and_kill(Kill(8, is_in_save=True, share=0.5, spares_run=True, awaits_push=True))
    job.finish()

    assert job.counts["resumes from a new checkpoint"] == 2


@pytest.mark.skipif(not IS_LONG, reason="takes minutes for each job; `make test-long` runs it")
def test_a_job_that_loses_many_nodes_ends_as_an_unbroken_one(script):
    steps = 240
    job = MovingJob(lambda folder: [sys.executable, script, folder, str(steps)], step_seconds=0.4)

    for kill in random_kills(script.stem, steps, with_run=20, of_the_job_alone=6):
        job.start_and_kill(kill)
    job.finish()

    faults.tally(script.stem, dict(job.counts))
    # A job that started from scratch each time would end with the right weights too.
    assert job.counts["resumes"] >= 22
    assert job.counts["resumes from a new checkpoint"] >= 16
    assert job.counts["kills inside a save"]

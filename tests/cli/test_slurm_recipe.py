"""The batch script in docs/fleet.md, with stand-ins for Slurm's commands."""

import os
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import TESTS, background, put_on_path, read, wait_for, write

from runstow.store import Store

_COMMANDS = {
    "srun": 'echo $$ > step.pid; exec "$@"',
    "scancel": 'kill -s "${1#--signal=}" "$(cat step.pid)"',
    # It keeps what the remote has at the moment of the request.
    "scontrol": 'runstow --store remote cat gpt//ckpt.bin > "$1-$2"',
}
# It counts its starts in its checkpoint, saves on SIGTERM, and exits 7 in its third start.
_JOB = """
import pathlib, signal, sys
checkpoint = pathlib.Path(sys.argv[2], "ckpt.bin")
starts = int(checkpoint.read_text()) + 1 if checkpoint.exists() else 1
if starts == 3:
    sys.exit(7)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path(f"started-{starts}").touch()
signal.sigtimedwait([signal.SIGTERM], 60)
checkpoint.write_text(str(starts))
"""


@pytest.fixture(autouse=True)
def _cluster(monkeypatch):
    put_on_path(monkeypatch, **_COMMANDS)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    write("train.py", _JOB)
    Store("remote").init()


@contextmanager
def _batch_script_on(node):
    page = (TESTS.parent / "docs/fleet.md").read_text()
    script = re.search(r"## Slurm.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    script = script.replace("/local/$USER", os.path.abspath(node))
    script = script.replace("s3://bucket/runstow", os.path.abspath("remote"))
    with background("bash", write("job.sh", script)) as shell:
        yield shell


def test_a_job_moves_from_one_node_to_another_and_back():
    with _batch_script_on("a") as shell:  # until the time limit
        wait_for(Path("started-1").exists)
        shell.send_signal(signal.SIGUSR1)
        shell.wait(60)
    assert Path("requeue-42").read_text() == "1"
    os.unlink("requeue-42")

    with _batch_script_on("b") as shell:  # until it is pre-empted, which Slurm requeues itself
        wait_for(Path("started-2").exists)
        shell.terminate()
        os.kill(int(Path("step.pid").read_text()), signal.SIGTERM)
        shell.wait(60)
    assert read(Store("remote"), "gpt//ckpt.bin") == b"2"

    with _batch_script_on("a") as shell:
        assert shell.wait(60) == 7
    assert not os.path.exists("requeue-42")

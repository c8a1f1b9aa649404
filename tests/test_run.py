import os
import signal
import subprocess
import sys

import pytest
import scenes
from helpers import RUNSTOW, background, cli, cli_json, entries, left, recover, wait_for, write
from scenes import WRECKS

from runstow.store import locks


def test_it_recovers_before_and_after_and_passes_the_status(run, store):
    WRECKS["half_trainer_checkpoint"](run)
    job = f"ls {run}; cat; printf '{{}}\\n{{\"to' > {run}/metrics.jsonl; exit 7"
    assert cli("run", run, "--", "sh", "-c", job, input=b"in\n", code=7).out == "checkpoint-5\nin\n"
    assert (run / "metrics.jsonl").read_text() == "{}\n" and store.log("run/checkpoints")


def test_its_own_failures_are_told_from_the_jobs(run):
    cli("run", run, "--", "sh", "-c", "kill -9 $$", code=-signal.SIGKILL)
    cli("run", run, "--", "no-such-program", code=127)
    cli("run", run, code=125)
    cli("run", write("file", ""), "--", "true", code=125)


def test_an_unsafe_resume_point_starts_no_job(run):
    write(run / "manifest.jsonl", "{}\nnonsense\n{}\n")
    assert "--force" in cli("run", run, "--", "touch", "started", code=125).err
    assert not os.path.exists("started")
    cli("run", run, "--force", "--", "touch", "started")
    assert os.path.exists("started")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_it_stores_beside_the_job_and_forwards_signals(run, store, number):
    job = f"import signal, sys; signal.signal({number.value}, lambda *_: sys.exit(42));"
    job += "print(flush=True); signal.pause()"
    command = [*RUNSTOW, "run", run, "--min-free", "0", "--", sys.executable, "-c", job]
    with background(*command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        write(run / "w.npy", scenes.npy([1]))
        wait_for(lambda: entries(store, "run/w.npy"))
        process.send_signal(number)
        assert process.wait(30) == 42


def test_the_hold_lasts_as_long_as_the_job(run):
    with background(
        *RUNSTOW,
        "run",
        run,
        "--",
        "sh",
        "-c",
        "echo; cat",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        process.kill()
        process.wait()
        WRECKS["glued_tail"](run)
        assert left(recover(run, writer_gone=True))[0].state == "running"
        process.stdin.close()
        wait_for(lambda: not locks.is_held(str(run)))


def test_of_eight_ranks_one_recovers_and_all_see_it_done(run):
    WRECKS["half_trainer_checkpoint"](run)
    ranks = [
        subprocess.Popen([*RUNSTOW, "run", run, "--", "test", "!", "-e", run / "checkpoint-10"])
        for _ in range(8)
    ]
    assert [rank.wait() for rank in ranks] == [0] * 8
    assert len(cli_json("repairs")) == len(cli_json("log", "run/checkpoints")) == 1

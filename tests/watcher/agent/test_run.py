import os
import shutil
import signal
import subprocess
import sys

import pytest
import scenes
from helpers import RUNSTOW, background, cli, cli_json, entries, left, recover, wait_for, write
from scenes import WRECKS

from runstow.store.system import holds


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
        wait_for(lambda: not holds.is_held(str(run)))


def test_of_eight_ranks_one_recovers_and_all_see_it_done(run):
    WRECKS["half_trainer_checkpoint"](run)
    ranks = [
        subprocess.Popen([*RUNSTOW, "run", run, "--", "test", "!", "-e", run / "checkpoint-10"])
        for _ in range(8)
    ]
    assert [rank.wait() for rank in ranks] == [0] * 8
    assert len(cli_json("repairs")) == len(cli_json("log", "run/checkpoints")) == 1


def test_its_retention_is_for_its_own_directory(run, store, tmp_path):
    for folder in (run, tmp_path / "other"):
        for step in range(1, 6):
            scenes.trainer_checkpoint(folder, step)
            recover(folder)
            shutil.rmtree(folder / f"checkpoint-{step - 1}", ignore_errors=True)
    cli("run", run, "--keep-last", "2", "--", "true")
    assert [
        sum(not e.expired for e in store.log(f"{n}/checkpoints")) for n in ("run", "other")
    ] == [2, 5]


def test_entries_expire_only_after_they_are_pushed(run, store, tmp_path):
    for step in range(1, 6):
        scenes.trainer_checkpoint(run, step)
        recover(run)
        shutil.rmtree(run / f"checkpoint-{step - 1}", ignore_errors=True)
    cli("remote", write(tmp_path / "volume", "not mounted") / "store")
    assert "runstow push" in cli("run", run, "--", "true").err
    assert not any(entry.expired for entry in store.log("run/checkpoints"))
    os.unlink("volume")
    os.mkdir("volume")
    cli("run", run, "--", "true")
    assert store.log("run/checkpoints")[-1].expired and store.resolve("run/checkpoints@{step=1}")
    assert "up to date" in cli("status").out


def test_a_run_within_a_run_recovers_but_an_orphans_directory_is_refused(run):
    WRECKS["glued_tail"](run / "a")
    hold = holds.hold(str(run / "a"))
    assert "holds" in cli("run", run / "a", "--", "true", code=125).err
    os.close(hold)
    assert (
        cli(
            "run",
            run,
            "--force",
            "--",
            "sh",
            "-c",
            'printf \'{"b\' >> run/a/metrics.jsonl; "$@"',
            "-",
            *RUNSTOW,
            "run",
            run / "a",
            "--",
            "tail",
            "-1",
            "run/a/metrics.jsonl",
        ).out
        == '{"a":2}\n'
    )


def test_its_own_log_pipeline_is_no_live_job_but_a_job_in_that_log_is(run):
    WRECKS["half_trainer_checkpoint"](run)
    with open(run / "train.log", "a") as log, background("cat", stdin=subprocess.PIPE, stdout=log):
        log.close()
        subprocess.run(
            [
                "sh",
                "-c",
                'exec "$@" >> run/train.log',
                "-",
                *RUNSTOW,
                "recover",
                run,
                "--writer-gone",
            ]
        )
        assert (run / "checkpoint-10").exists()
    subprocess.run(
        [
            "sh",
            "-c",
            '"$@" 2>&1 | cat | tee run/train.log',
            "-",
            *RUNSTOW,
            "run",
            run,
            "--",
            "touch",
            "started",
        ]
    )
    assert os.path.exists("started")

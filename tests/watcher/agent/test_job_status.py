"""What `status` says of each run's job."""

import os
import shlex
import subprocess

import scenes
from helpers import age, background, recover, repository, wait_for, write
from job_records import record

from runstow.store.system import holds
from runstow.watcher.agent.status import status


def only_run():
    [run] = status(repository())["runs"]
    return run


def test_a_death_has_its_step_and_the_repairs_since_and_needs_no_attention(run):
    scenes.trainer_checkpoint(run, 5)
    write(run / "events.jsonl", '{"a": 1}\n{"a')
    recover(run, writer_gone=True)
    assert (only_run()["job"], only_run()["job_details"]) == (None, None)

    write(run / "metrics.jsonl", '{"step": 1}\n{"st')
    record(run, "died")
    recover(run, writer_gone=True)
    found = only_run()
    details = found["job_details"]
    assert (found["job"], found["state"], found["repairs"]) == ("died", "ok", 2)
    assert (details["command"], details["step"]) == ("python train.py", 5)
    assert details["why"] == "killed by SIGKILL"
    assert [repair["path"] for repair in details["repairs"]] == [str(run / "metrics.jsonl")]
    assert status(repository())["needs_attention"] == 0


def test_a_finished_job_and_one_whose_end_nobody_saw(run):
    scenes.trainer_checkpoint(run, 5)
    recover(run)
    record(run, "ended")
    assert only_run()["job"] is None
    record(run, "finished")
    assert only_run()["job"] == "finished"


def test_a_job_that_died_before_its_first_checkpoint_is_listed(run):
    record(run, "died")
    found = only_run()
    assert (found["name"], found["job"], found["stored"]) == ("run", "died", False)
    assert found["job_details"]["step"] is None


def test_a_program_that_finished_makes_no_run_of_a_folder(run):
    record(run, "finished")
    assert status(repository())["runs"] == []


def test_a_file_open_for_writing_shows_a_job_that_has_no_record(run):
    scenes.trainer_checkpoint(run, 5)
    age(run)
    recover(run)
    record(run, "died")
    with open(run / ".train.py.swp", "w") as swap, background("sleep", "600", stdout=swap):
        assert only_run()["job"] == "died"

    command = ["sh", "-c", "exec 3>>logs/train.log; read line"]
    (run / "logs").mkdir()
    with background(*command, cwd=run, stdin=subprocess.PIPE) as job:
        wait_for((run / "logs/train.log").exists)
        found = only_run()
        assert (found["job"], found["job_details"]["pid"]) == ("running", job.pid)
        assert found["job_details"]["command"] == shlex.join(command)
        job.stdin.close()
    assert only_run()["job"] == "died"


def test_so_does_a_hold(run):
    scenes.trainer_checkpoint(run, 5)
    recover(run)
    fd = holds.hold(str(run))
    assert only_run()["job"] == "running"
    os.close(fd)
    assert only_run()["job"] is None

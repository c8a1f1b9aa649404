"""Real processes die beside an agent's loop, on the default waits."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import job_records
import pytest
import scenes
from helpers import agent, cli, contents, left, recover, repository, wait_for, write
from scenes import WRECKS
from snapshotting import files_in, snapshots_of

from runstow.store.system import exits, processes, progress
from runstow.watcher.agent.loop import WatchLoop
from runstow.watcher.agent.selector import Selector
from runstow.watcher.recovery import jobs
from runstow.watcher.recovery.jobs import JobRecords
from runstow.watcher.settings import Config, Mode, Watch

# It appends to a file, says so, and exits with the status that it then reads.
WRITER = """
import sys
with open(sys.argv[1], "ab", 0) as file:
    file.write(sys.argv[2].encode())
    print(flush=True)
    sys.exit(int(input()))
"""


@contextmanager
def watching(run):
    """The agent's loop, on a thread."""
    must_stop = threading.Event()
    selector = Selector()
    config = Config([Watch("run", str(run))], scrub_every=0, min_free=0)
    loop = WatchLoop(repository().create(), config, Mode(unattended=True, min_free=0), selector)

    def stop_if_asked(_):
        if must_stop.is_set():
            raise progress.Stopped

    def serve():
        with closing(loop), suppress(progress.Stopped), progress.listening(stop_if_asked):
            loop.run()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        wait_for(loop.last_scan)
        yield
    finally:
        must_stop.set()
        selector.wake()
        thread.join()
        selector.close()


@pytest.fixture
def start():
    """Starts a command in a session of its own, as a job is."""

    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.communicate()

    with ExitStack() as stack:

        def start(*command, start_new_session=True):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(command, start_new_session=start_new_session, **pipes)
            stack.callback(end, process)
            process.stdout.readline()
            return process

        yield start


def writer(path, text="x"):
    return [sys.executable, "-c", WRITER, str(path), text]


def job_of(run):
    return JobRecords(repository()).summary_of(str(run))


def wait_for_state(run, state):
    return wait_for(lambda: (job := job_of(run)) and job.state == state and job)


def exit_with(process, status):
    process.stdin.write(b"%d\n" % status)
    process.stdin.flush()


@pytest.fixture
def half(run):
    """A Trainer's folder that is half written. Clearing it waits for six hours."""
    scenes.trainer_checkpoint(run, 5)
    return scenes.trainer_checkpoint(run, 10, whole=False)


def is_waiting(run):
    return {outcome.state for outcome in left(recover(run, ingest=False))} == {"waiting"}


@pytest.mark.parametrize("is_reaped", [False, True])
def test_a_kill_is_noticed_and_repaired(run, half, start, is_reaped):
    with watching(run):
        job = start(*writer(half / "optimizer.pt"))
        assert wait_for_state(run, "running").pid == job.pid
        job.kill()
        if is_reaped:
            job.wait()
        wait_for(lambda: not half.exists())
    assert job_of(run).state == "died" and "optimizer.pt" in job_of(run).command


def test_a_failing_status_is_a_death(run, half, start):
    with watching(run):
        job = start(*writer(run / "train.log"))
        wait_for_state(run, "running")
        exit_with(job, 3)
        assert wait_for_state(run, "died").why == "exit status 3"
        wait_for(lambda: not half.exists())


def test_a_write_to_an_old_file_shows_its_writer(run, start):
    write(run / "ckpt.bin", "old")
    with watching(run):
        time.sleep(1)  # The survey that follows the first scan is over.
        start(*writer(run / "ckpt.bin"))
        wait_for(lambda: job_of(run), 20)


def test_a_clean_exit_is_no_death_but_has_a_snapshot(run, store, half, start):
    with watching(run):
        wait_for(lambda: snapshots_of("run"))
        job = start(*writer(run / "train.log", "done"))
        wait_for_state(run, "running")
        exit_with(job, 0)
        wait_for_state(run, "finished")
        wait_for(lambda: files_in(store, "run").get("train.log") == b"done")
    assert is_waiting(run)


@pytest.mark.parametrize(("name", "has_died"), [("train.log", False), ("optimizer.pt", True)])
def test_without_an_exit_status_only_a_torn_file_tells(
    run, half, start, monkeypatch, name, has_died
):
    monkeypatch.setattr(exits, "status_of", lambda *_: None)
    with watching(run):
        job = start(*writer(half / name, "PK\3\4 torn" if has_died else "step 10"))
        wait_for_state(run, "running")
        job.kill()
        if has_died:
            assert wait_for_state(run, "died").why == "it left optimizer.pt torn"
            wait_for(lambda: not half.exists())
        else:
            wait_for(lambda: job_of(run).state is None)
            time.sleep(1.5)
            assert is_waiting(run)


def test_a_writer_that_was_never_seen_is_waited_for(run, half, start):
    job = start(*writer(half / "optimizer.pt"))
    job.kill()
    job.wait()
    with watching(run):
        time.sleep(1.5)
    assert job_of(run) is None and is_waiting(run)


@pytest.mark.parametrize("has_own_group", [True, False])
def test_a_job_lives_as_long_as_its_script(run, half, start, has_own_group):
    with watching(run):
        command = ["sh", "-c", '"$@"; echo; read line; exit 1', "sh", *writer(run / "train.log")]
        script = start(*command, start_new_session=has_own_group)
        os.kill(wait_for_state(run, "running").pid, signal.SIGKILL)
        script.stdout.readline()
        time.sleep(1.5)
        [outcome] = left(recover(run, watch={"stall_after": 0, "abandon_after": 0}))
        assert outcome.state == "waiting" and "has written there" in outcome.text
        exit_with(script, 0)
        wait_for(lambda: not half.exists())


def test_what_a_restarted_job_has_written_is_not_the_dead_ones(run, half, start):
    with watching(run):
        job = start(*writer(run / "train.log"))
        wait_for_state(run, "running")
        job.kill()
        wait_for_state(run, "died")
    time.sleep(0.02)
    write(half / "scheduler.pt", "by a job that is too quick to be seen")
    time.sleep(1)
    assert is_waiting(run)


def test_one_layers_death_leaves_the_others_alone(run, start):
    scratches = [scenes.layer(run, name=f"l{number}_census_raw.tmp") for number in (0, 1)]
    with watching(run):
        extractors = [start(*writer(each / "_metadata.jsonl", "")) for each in scratches]
        write(run / "run.log", "started")
        wait_for(lambda: len(JobRecords(repository()).of_unit([str(run)], [str(run)])) == 2)
        extractors[1].send_signal(signal.SIGSTOP)
        extractors[0].kill()
        wait_for(lambda: not scratches[0].exists())
    assert (run / "l0_census_raw.npz").exists() and scratches[1].exists()
    assert job_of(run).state == "running"


def test_a_job_is_followed_across_a_restart_of_the_agent(run, half, start):
    with agent(run):
        job = start(*writer(run / "train.log"))
        wait_for_state(run, "running")
    (run / "train.log").unlink()
    with agent(run):
        job.kill()
        wait_for(lambda: not half.exists())


def test_a_job_that_died_while_no_agent_ran_is_known_by_its_torn_file(run, half, start):
    with watching(run):
        job = start(*writer(half / "optimizer.pt", "PK\3\4 torn"))
        wait_for_state(run, "running")
    job.kill()
    job.wait()
    with watching(run):
        wait_for(lambda: not half.exists())


def test_after_a_restart_of_the_machine_every_repair_is_due(run, half, start, monkeypatch):
    with watching(run):
        start(*writer(write(run / "train.log", "").with_name("gpu.log")))
        wait_for_state(run, "running")
    (run / "gpu.log").unlink()
    monkeypatch.setattr(processes, "boot_id", lambda: "another")
    assert job_of(run).why == jobs.RESTARTED
    recover(run, unattended=True, booted_at=time.time() - 60)
    assert half.exists()
    recover(run, unattended=True, booted_at=time.time() + 1)
    assert not half.exists()


@pytest.mark.parametrize("name", WRECKS)
def test_a_death_allows_all_that_writer_gone_does(run, tmp_path, name):
    WRECKS[name](run)
    twin = shutil.copytree(run, tmp_path / "twin", symlinks=True)
    job = jobs.new_job("train", 2, time.time() - 9)
    job |= {"is_supervised": True, "state": "died", "ended": time.time()}
    JobRecords(repository()).write(str(run), "run", job)
    recover(twin, writer_gone=True)
    wait_for(lambda: time.time() > job["ended"] + 1)
    recover(run, unattended=True)
    assert contents(run).keys() == contents(twin).keys()
    assert "waiting" not in [outcome.state for outcome in recover(run, unattended=True)]


@pytest.mark.parametrize(
    ("script", "state", "why"),
    [("true", "finished", ""), ("exit 3", "died", "exit status 3")],
)
def test_run_records_its_job(run, script, state, why):
    cli("run", run, "--", "sh", "-c", script, code=3 if why else 0)
    job = job_of(run)
    assert (job.state, job.why) == (state, why) and job.command.startswith("sh -c")


def test_a_job_that_is_killed_with_its_run_has_died(run, start):
    process = start(sys.executable, "-m", "runstow.cli", "run", run, "--", *writer(run / "log"))
    wait_for_state(run, "running")
    os.killpg(process.pid, signal.SIGKILL)
    assert "runstow run" in wait_for_state(run, "died").why


def test_a_death_and_its_repair_are_told(run, half, start):
    events = write("events", "")
    with agent(run, "--config", write("agent.toml", 'on_event = ["sh", "-c", "cat >> events"]')):
        job = start(*writer(run / "train.log"))
        wait_for_state(run, "running")
        job.kill()
        wait_for(lambda: events.read_text().count("\n") == 2)
    told = {event["event"]: event for event in map(json.loads, events.read_text().splitlines())}
    assert told.keys() == {"died", "repaired"} and told["died"]["why"] == "killed by SIGKILL"


@pytest.mark.parametrize("name", [".tmpAb3xYz", "tokenizer.json"])
def test_a_job_that_was_seen_only_with_a_small_part_of_its_save_is_no_bystander(
    run, half, start, name
):
    job_records.record(run, "finished")
    with watching(run):
        job = start(*writer(half / name))
        wait_for_state(run, "running")
        job.kill()
        wait_for(lambda: not half.exists())


def test_a_killed_editor_is_no_death(run, half, start, caplog):
    with watching(run):
        editor = start(*writer(run / "notes.txt"))
        wait_for_state(run, "running")
        editor.kill()
        wait_for(lambda: job_of(run) is None)
        time.sleep(1.5)
    assert is_waiting(run) and "died" not in caplog.text


def test_each_trainer_of_a_sweep_has_its_own_end(run, start):
    trials = [run / name for name in "abc"]
    for trial in trials:
        scenes.trainer_checkpoint(trial, 5)
    script = 'for each in a b c; do "$@" "$0/$each/metrics.jsonl" ""; done'
    with watching(run):
        sweep = start("sh", "-c", script, str(run), sys.executable, "-c", WRITER)
        for trial, status in zip(trials, (0, 3, 0), strict=True):
            assert str(trial) in wait_for_state(trial, "running").command
            exit_with(sweep, status)
        assert wait_for_state(trials[1], "died").why == "exit status 3"
        wait_for_state(trials[2], "finished")
    assert job_of(trials[0]).state == "finished"


def test_a_process_that_went_on_to_another_run_has_not_died_in_the_first(run, start):
    script = """
import sys
for path in sys.argv[1:]:
    with open(path, "ab", 0) as file:
        print(flush=True)
        input()
"""
    first, second = (scenes.trainer_checkpoint(run / name, 5).parent for name in "ab")
    with watching(run):
        job = start(sys.executable, "-c", script, first / "metrics.jsonl", second / "out.bin")
        wait_for_state(first, "running")
        time.sleep(1.1)
        exit_with(job, 0)
        wait_for_state(second, "running")
        job.kill()
        wait_for_state(second, "died")
    assert job_of(first).state is None


def test_a_death_counts_for_the_run_that_its_log_turned_out_to_be_in(run, start, caplog):
    logs = write(run / "gpt/lightning_logs/version_0/hparams.yaml", "lr: 1").parent
    with watching(run):
        job = start(*writer(logs / "metrics.csv"))
        wait_for_state(logs, "running")
        write(run / "gpt/checkpoints/last.ckpt", scenes.torch_bytes({"epoch": 1}))
        job.kill()
        wait_for_state(run / "gpt", "died")
    assert job_of(logs) is None and caplog.text.count("died: ") == 1

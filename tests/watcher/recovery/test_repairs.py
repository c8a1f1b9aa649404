"""What holds for every repair: the waits, the journal, dry runs and undo."""

import os
import subprocess
import sys

import pytest
import scenes
from helpers import (
    RUNSTOW,
    age,
    background,
    cli,
    cli_json,
    contents,
    left,
    needs_root,
    recover,
    undo,
    versions,
    write,
)
from scenes import NPZ, WRECKS

from runstow.store import ConflictError
from runstow.store.system import holds, mounts, progress

each_wreck = pytest.mark.parametrize("build", WRECKS.values(), ids=WRECKS)


def _repaired(outcomes):
    return [outcome.rule for outcome in outcomes if outcome.state == "repaired"]


def _details(run):
    return {
        path: (s.st_mode, s.st_mtime_ns)
        for path in run.rglob("*")
        if (s := path.lstat()) and path.is_file() and not path.is_symlink()
    }


@each_wreck
def test_a_dry_run_says_what_a_real_one_does(run, store, build):
    build(run)
    before = versions(run)
    planned = [o.rule for o in recover(run, writer_gone=True, dry_run=True) if o.state == "planned"]
    assert versions(run) == before and not store.path.exists()
    assert planned == _repaired(recover(run, writer_gone=True)) != []
    assert not _repaired(recover(run, writer_gone=True))


@each_wreck
def test_undo_brings_everything_back_and_it_stays(run, store, build):
    build(run)
    before, details = contents(run), _details(run)
    recover(run, writer_gone=True)
    repaired = contents(run)
    store.gc(grace=0)
    undo(run)
    after = contents(run)
    if NPZ in repaired:
        assert after.pop(NPZ) == repaired[NPZ]
        gone = before.keys() - after.keys()
        assert gone and all(
            name.endswith(("_chunk000000.npy", "_chunk000001.npy", NPZ)) for name in gone
        )
        assert after.items() <= before.items()
    else:
        assert (after, _details(run)) == (before, details)
    undone = versions(run)
    assert left(recover(run, writer_gone=True)) and versions(run) == undone
    if NPZ not in repaired:
        recover(run, writer_gone=True, retry=True)
        assert contents(run) == repaired


@each_wreck
def test_nothing_is_repaired_in_a_held_directory(run, build):
    build(run)
    before = versions(run)
    hold = holds.hold(str(run.parent))
    assert {outcome.state for outcome in left(recover(run, writer_gone=True))} == {"running"}
    os.close(hold)
    assert versions(run) == before


def test_each_step_has_its_wait(run):
    WRECKS["torn_tails"](run)
    assert "--writer-gone" in cli("recover", run, code=3).out
    assert not _repaired(recover(run))
    age(run, 301)
    assert _repaired(recover(run)) == ["log-tail"] * 2
    age(run, 6 * 3600 + 1)
    assert _repaired(recover(run)) == ["twin"]


def test_a_training_runs_log_shows_it_alive(run):
    WRECKS["half_trainer_checkpoint"](run)
    with open(write(run / "logs/deep/train.log", ""), "a") as log:
        assert left(recover(run, writer_gone=True))[0].state == "running"
    with open(log.name, "a") as log:
        subprocess.run([*RUNSTOW, "recover", run, "--writer-gone"], stdout=log, check=True)
    assert not (run / "checkpoint-10").exists()


def test_a_pid_shows_life_only_if_it_is_older_than_its_file(run):
    no_waits = {"stall_after": 0, "abandon_after": 0}
    scenes.shard_rows(run)
    with background(sys.executable, "-c", "input()", stdin=subprocess.PIPE) as writer:
        reused = write(run / f"cases/.a.safetensors.tmp.{writer.pid}", "x")
        age(reused, 3600)
        own = write(run / f"cases/.b.safetensors.tmp.{writer.pid}", "x")
        recover(run, watch=no_waits)
        assert own.exists() and not reused.exists()
        writer.kill()
        os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WNOWAIT)  # now a zombie
        recover(run, watch=no_waits)
        assert not own.exists()


@pytest.mark.parametrize(
    ("pid", "writer_gone"), [(1, False), (os.getpid(), True)], ids=["1", "own"]
)
def test_a_pid_is_only_a_guess(run, pid, writer_gone):
    scenes.shard_rows(run)
    temp = write(run / f"cases/.a.safetensors.tmp.{pid}", "x")
    recover(run, watch={"abandon_after": 0}, writer_gone=writer_gone)
    assert not temp.exists()


def test_on_a_network_filesystem_only_a_new_npz_is_published(run, monkeypatch):
    monkeypatch.setattr(mounts, "mount_of", lambda _: mounts.Mount("nfs4", frozenset()))
    scenes.layer(run / "a")
    WRECKS["glued_tail"](run / "b")
    age(run)
    assert _repaired(outcomes := recover(run)) == ["census-publish"]
    assert all("network" in outcome.text for outcome in left(outcomes))
    assert _repaired(recover(run, writer_gone=True)) == ["census-clear", "log-tail"]


def test_a_writer_that_wakes_during_a_repair_keeps_its_files(run):
    journal = scenes.layer(run) / "_metadata.jsonl"
    age(run)
    before = contents(run)
    with progress.listening(lambda size: size > 0 and journal.touch()):
        assert not _repaired(recover(run))
    assert contents(run) == before


def test_undo_refuses_changed_files_and_takes_single_repairs(run):
    WRECKS["glued_tail"](run / "a")
    WRECKS["glued_lines"](run / "b")
    before = contents(run / "b")
    cli("recover", run, "--writer-gone")
    write(run / "a/metrics.jsonl", "{}\n")
    repaired = contents(run)
    with pytest.raises(ConflictError, match="changed"):
        undo(run)
    assert contents(run) == repaired
    cli("undo", run, "--id", cli_json("repairs", run / "b")[0]["id"][:6])
    assert contents(run / "b") == before
    assert [repair["state"] for repair in cli_json("repairs")] == ["undone", "done"]
    write(run / "b/events.jsonl", "{}{}\n")
    assert _repaired(recover(run, writer_gone=True)) == ["log-lines"]


def test_an_npz_whose_chunks_remain_is_undone_too(run):
    scenes.layer(run)
    age(run, 600)
    before = contents(run)
    recover(run)
    undo(run)
    assert contents(run) == before


def test_setting_aside_works_across_filesystems_and_spares_hard_links(run, store, in_memory):
    for folder in (in_memory / "run", run):
        WRECKS["half_trainer_checkpoint"](folder)
        os.link(folder / "checkpoint-10/config.json", other := folder.parent / "other")
        before, mode = contents(folder), other.stat().st_mode
        recover(folder, writer_gone=True)
        assert other.stat().st_mode == mode
        undo(folder)
        assert contents(folder) == before


@needs_root
def test_root_writes_as_the_runs_owner(run):
    for path in scenes.layer(run).iterdir():
        os.chown(path, 1234, 4321)
        path.chmod(0o640)
    recover(run, writer_gone=True)
    status = (run / NPZ).stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 4321, 0o640)


def test_recoveries_at_once_repair_once(run):
    for number in range(6):
        scenes.layer(run, name=f"l{number}_census_raw.tmp")
    processes = [subprocess.Popen([*RUNSTOW, "recover", run, "--writer-gone"]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert len(cli_json("repairs")) == 12 and len(cli_json("ls", "run/")) == 6

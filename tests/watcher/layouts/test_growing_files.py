"""The agent's looks at a large log or dataset that grows: what they cost, and what they see."""

import json
import os
import time

import pytest
import scenes
from helpers import ShiftedClock, age, bytes_read, entries, left, read, recover, repository, write
from scenes import SHARD, lines, shard_rows

from runstow.watcher.layouts import folders, log_marks, predictor_live
from runstow.watcher.recovery import jobs
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.recovery.snapshots.timer import SnapshotTimer
from runstow.watcher.settings import Mode, Watch

LINE = json.dumps({"step": 1, "note": "x" * 200}).encode() + b"\n"
LINES = 10_000
BAD_LINE = b"#" * (len(LINE) - 1) + b"\n"
STALL_AFTER = 300


class Agent:
    """Looks at a run when it is told to, and may let time pass first."""

    def __init__(self, run):
        self.clock = ShiftedClock(wall=5)
        self._watch = Watch("run", str(run), stall_after=STALL_AFTER, snapshot_every=600)
        self._timer = SnapshotTimer(self.clock, self._watch)

    def look(self, after=0, booted_at=0):
        self.clock.pass_time(after)
        mode = Mode(unattended=True, min_free=0, booted_at=booted_at)
        opened = repository(clock=self.clock).create()
        recovery = Pass(opened, self._watch, mode, snapshot_timer=self._timer)
        directories = recovery.directories(self._watch.path)
        return [outcome for directory in directories for outcome in recovery.tend(directory)]


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def overwrite(path, line_number, data):
    with open(path, "r+b") as file:
        file.seek((line_number - 1) * len(LINE))
        file.write(data)


def texts(outcomes):
    return [outcome.text for outcome in left(outcomes)]


def next_look_in(outcomes):
    return min(outcome.look_again_in for outcome in outcomes if outcome.state == "deferred")


@pytest.fixture
def log(run):
    path = write(run / "metrics.jsonl", LINE * LINES)
    age(run)
    return path


@pytest.fixture
def agent(run, log):
    agent = Agent(run)
    agent.look()
    return agent


@pytest.mark.parametrize("piece", [LINE, LINE[:100], BAD_LINE], ids=["line", "part", "bad"])
def test_a_look_at_a_log_reads_what_was_appended(log, agent, piece):
    for _ in range(3):
        append(log, piece)
        before = bytes_read()
        agent.look(after=1)
        assert bytes_read() - before < log.stat().st_size / 10


def test_faults_keep_their_line_numbers_from_look_to_look(log, agent):
    append(log, BAD_LINE)
    agent.look()
    append(log, LINE + BAD_LINE)
    first, second = texts(agent.look())
    assert f"line {LINES + 1} is damaged" in first and f"line {LINES + 3} is damaged" in second


def test_a_log_is_judged_anew_when_the_rules_change(log, agent, monkeypatch):
    monkeypatch.setattr(log_marks, "RULES_VERSION", 99)
    before = bytes_read()
    agent.look()
    assert bytes_read() - before >= log.stat().st_size


def _truncate(log):
    os.truncate(log, len(LINE))
    append(log, BAD_LINE)


def _replace(log):
    write(log.parent.parent / "new", LINE + BAD_LINE + LINE * LINES).replace(log)


def _rewrite_to_the_same_size(log):
    overwrite(log, 2, BAD_LINE)


def _start_over_and_outgrow(log):
    log.write_bytes(LINE + BAD_LINE + LINE.replace(b"1", b"2") * LINES)


@pytest.mark.parametrize(
    "change", [_truncate, _replace, _rewrite_to_the_same_size, _start_over_and_outgrow]
)
def test_a_change_that_is_no_append_shows_at_once(log, agent, change):
    append(log, LINE)
    agent.look()
    change(log)
    (text,) = texts(agent.look())
    assert text.startswith("line 2 is damaged")


def test_a_rewrite_that_passes_for_an_append_is_found_before_the_log_is_stored(store, log, agent):
    agent.look(after=1000)
    append(log, LINE)
    agent.look()
    stored = store.hash("run/metrics.jsonl")
    overwrite(log, 2, BAD_LINE)
    append(log, LINE)
    outcomes = agent.look(after=1)
    assert not left(outcomes) and store.hash("run/metrics.jsonl") == stored
    assert next_look_in(outcomes) < STALL_AFTER
    (text,) = texts(agent.look(after=STALL_AFTER))
    assert text.startswith("line 2 is damaged")


def test_such_a_rewrite_is_found_before_a_repair(run, log, agent):
    overwrite(log, 2, BAD_LINE)
    append(log, LINE + LINE[:9])
    before = log.read_bytes()
    (text,) = texts(recover(run, unattended=True, writer_gone=True, clock=agent.clock))
    assert text.startswith("line 2 is damaged") and log.read_bytes() == before


def test_such_a_rewrite_is_found_when_a_person_asks(run, log, agent):
    overwrite(log, 2, BAD_LINE)
    append(log, LINE)
    agent.look()
    (text,) = texts(recover(run, clock=agent.clock))
    assert text.startswith("line 2 is damaged")


def test_a_grown_log_is_mended_and_stored_once_it_is_quiet(store, log, agent):
    append(log, LINE)
    agent.look()
    append(log, LINE + LINE[:9])
    agent.look()
    agent.look(after=2 * STALL_AFTER)
    assert log.read_bytes() == read(store, "run/metrics.jsonl") == LINE * (LINES + 2)


def test_a_committed_csv_is_hashed_again_only_when_that_is_due(run, monkeypatch):
    monkeypatch.setattr(log_marks, "ALWAYS_VERIFIED_BYTES", 0)
    scenes.checkpoint(run, 100_000)
    table = run / "metrics.csv"
    agent = Agent(run)
    agent.look()
    overwrite(table, 1, b"STEP")
    append(table, b"100000\r\n")
    before = bytes_read()
    assert not left(agent.look(after=1))
    assert bytes_read() - before < table.stat().st_size / 2
    (text,) = texts(agent.look(after=STALL_AFTER))
    assert "no longer starts with what it had" in text


@pytest.fixture
def rows(run, monkeypatch):
    monkeypatch.setattr(predictor_live, "MANY_FILES", 5)
    return shard_rows(run)


@pytest.fixture
def listed(monkeypatch):
    """The names of the folders that were listed."""
    names = set()
    list_folder = folders.Folder.__init__

    def note_and_list(self, path, *more):
        names.add(os.path.basename(path))
        list_folder(self, path, *more)

    monkeypatch.setattr(folders.Folder, "__init__", note_and_list)
    return names


@pytest.fixture
def live(run, rows):
    """An agent that has stored a dataset, which has since gained a row over an empty file."""
    agent = Agent(run)
    agent.look()
    name = "steps/case_000000/chunk_09.safetensors"
    write(run / name, b"")
    append(run / SHARD, lines([rows[0] | {"chunk_id": 9, "step_tensor_file": name}]))
    return agent


def rules(outcomes):
    return [outcome.rule for outcome in outcomes if outcome.is_left or outcome.state == "repaired"]


def test_a_live_dataset_is_not_listed_until_it_is_quiet(live, listed):
    outcomes = live.look(after=1)
    assert listed == {"run", "manifests"} and not left(outcomes)
    assert rules(live.look(after=next_look_in(outcomes))) == ["dataset-rows"]


def test_a_dataset_that_never_rests_is_still_checked_and_stored(run, store, live):
    write(run / "steps/case_000000/chunk_09.safetensors", scenes.weights(9))
    for _ in range(7):
        live.clock.pass_time(100)
        now = live.clock.now()
        os.utime(run / SHARD, (now, now))
        live.look()
    assert [entry.meta["rows"] for entry in entries(store, "run")] == [4, 3]


def test_a_symlink_in_a_live_dataset_is_not_taken_for_a_new_checkpoint(run, rows, listed):
    (run / "latest").symlink_to("cases")
    time.sleep(0.02)  # The kernel's times are this coarse.
    append(run / SHARD, lines([rows[0] | {"chunk_id": 8}]))
    agent = Agent(run)
    agent.look()
    listed.clear()
    append(run / SHARD, lines([rows[0] | {"chunk_id": 9}]))
    agent.look(after=20)
    assert listed == {"run", "manifests"}


def test_a_row_that_is_ended_during_the_look_is_not_stored_in_part(run, store, rows):
    whole = (run / SHARD).read_bytes()
    line = lines([rows[0] | {"chunk_id": 9}])
    append(run / SHARD, line[:9])
    recovery = Pass(repository().create(), Watch("run", str(run)), Mode(min_free=0))
    (directory,) = recovery.directories(str(run))
    append(run / SHARD, line[9:])
    recovery.tend(directory)
    assert read(store, f"run//{SHARD}") == whole


def test_a_torn_shard_ends_the_postponing(run, live):
    append(run / SHARD, b'{"case_id"')
    assert rules(live.look()) == ["log-tail", "dataset-rows"]


def test_a_death_ends_it(run, live):
    live.look()
    job = jobs.new_job("python produce.py", pid=2**22, started=time.time())
    job.update(paths=[str(run / SHARD)], state="died", ended=time.time() + 1, why="killed")
    jobs.JobRecords(repository()).write(str(run), "run", job)
    assert [outcome.rule for outcome in live.look() if outcome.state == "repaired"] == [
        "dataset-rows"
    ]


def test_a_restart_of_the_machine_ends_it(live):
    live.look()
    assert rules(live.look(after=10, booted_at=live.clock.now() + 5)) == ["dataset-rows"]


def test_a_report_stands_while_the_dataset_grows(run, rows):
    (run / rows[0]["step_tensor_file"]).unlink()
    agent = Agent(run)
    agent.look()
    append(run / SHARD, lines([rows[1] | {"chunk_id": 9}]))
    assert rules(agent.look()) == ["dataset-missing"]


def test_a_file_that_was_sound_is_checked_again_only_when_it_changes(run, live, monkeypatch):
    live.look()
    checked = []
    monkeypatch.setattr("runstow.store.tensors.formats.detect.damage", checked.append)
    (run / "cases/case_000000.safetensors").touch()
    recover(run, ingest=False)
    assert sorted(map(os.path.basename, checked)) == [
        "case_000000.safetensors",
        "chunk_09.safetensors",
    ]

"""The metrics of jobs, of waiting runs, of repairs and of the agent's idle work."""

import shutil
import time
from pathlib import Path

import scenes
from helpers import DAY, ShiftedClock, cli, object_path, put, recover, repository, rot, undo
from prometheus_client.parser import text_string_to_metric_families

from runstow.store.upkeep import Upkeep
from runstow.watcher.agent import metrics
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.agent.status import status
from runstow.watcher.settings import Config


def _value(name, state=None):
    return _value_in(metrics.render(status(repository())).decode(), name, state)


def _value_in(text, name, state=None):
    families = text_string_to_metric_families(text)
    samples = [sample for family in families for sample in family.samples]
    (value,) = [s.value for s in samples if (s.name, s.labels.get("state")) == (name, state)]
    return value


def test_a_death_counts_until_the_job_has_run_again(run):
    before = time.time()
    cli("run", run, "--", "sh", "-c", f"echo {{}} > {run}/metrics.jsonl; exit 7", code=7)
    assert _value("runstow_jobs", "died") == 1
    assert before <= _value("runstow_last_death_timestamp_seconds") <= time.time()
    cli("run", run, "--", "true")
    assert (_value("runstow_jobs", "died"), _value("runstow_jobs", "finished")) == (0, 1)
    assert _value("runstow_last_death_timestamp_seconds") == 0


def test_a_run_whose_repair_waits_is_counted(run, store):
    repository(store).create()
    scenes.WRECKS["torn_tails"](run)
    recover(run)
    assert _value("runstow_runs", "waiting") == 1


def test_the_number_of_repairs_never_falls(run, store):
    scenes.WRECKS["torn_tails"](run)
    made = sum(outcome.state == "repaired" for outcome in recover(run, writer_gone=True))
    assert undo(run)
    assert _value("runstow_repairs_total") == made > 0
    recover(run, writer_gone=True, retry=True)
    shutil.rmtree(run)
    Upkeep(repository(store, ShiftedClock(wall=99 * DAY)).open()).collect()
    shutil.rmtree(store.path / "cache")
    assert _value("runstow_repairs_total") == 2 * made
    for journal in store.path.glob("repairs/*"):
        journal.write_bytes(b"")
    assert _value("runstow_repairs_total") == 2 * made


def _written_around_idle_work(name, monkeypatch, **settings):
    """A metric's value in the agent's file before and after a scrub or pack."""
    # A task rests in proportion to the CPU time that it took.
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)
    maintenance = Maintenance(repository().open(), Config(metrics_file="m.prom", **settings))
    maintenance.step()
    before = _value_in(Path("m.prom").read_text(), name)
    maintenance.do_idle_work()
    maintenance.step()
    return before, _value_in(Path("m.prom").read_text(), name)


def test_damage_that_a_scrub_finds_is_written_at_the_next_step(store, monkeypatch):
    rotten = put(store, b"rotten", "old")
    rot(object_path(store, rotten))
    repository(store).cache("scrub").write([int(rotten[:2], 16), 0])
    assert _written_around_idle_work("runstow_attention_findings", monkeypatch) == (0, 1)


def test_what_a_pack_saves_is_written_at_the_next_step(store, monkeypatch):
    put(store, bytes(200_000), "zeros")
    put(store, b"head", "zeros")
    before, after = _written_around_idle_work("runstow_saved_bytes", monkeypatch, pack=True)
    assert after - before > 150_000

"""The metrics of jobs, of waiting runs and of repairs."""

import shutil
import time

import scenes
from helpers import DAY, ShiftedClock, cli, recover, repository, undo
from prometheus_client.parser import text_string_to_metric_families

from runstow.store.upkeep import Upkeep
from runstow.watcher.agent import metrics
from runstow.watcher.agent.status import status


def _value(name, state=None):
    families = text_string_to_metric_families(metrics.render(status(repository())).decode())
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

"""Which of a run's jobs tells how it went."""

import pytest
from helpers import repository

from runstow.watcher.recovery import jobs
from runstow.watcher.recovery.jobs import JobRecords

# Each job's state, start, end and file; the run's newest mtime; and the run's state.
CASES = {
    "a restart finishes": ([("died", 1, 9, "a.pt"), ("finished", 20, 30, "b.pt")], 30, "finished"),
    "a restart dies": ([("finished", 1, 9, "a.pt"), ("died", 10, 11, "a.pt")], 11, "died"),
    "one rank dies": ([("died", 1, 9, "0.pt"), ("finished", 1, 10, "1.pt")], 9, "died"),
    "a helper fails early": ([("died", 2, 3, "a.pt"), ("finished", 1, 90, "b.pt")], 90, "finished"),
    "an uploader lingers": ([("died", 1, 9, "a.pt"), ("finished", 2, 30, "up.log")], 30, "died"),
    "an editor crashes": ([("finished", 1, 9, "a.pt"), ("died", 20, 30, "a.md")], 9, "finished"),
    "only `run` has the status": ([("died", 1, 9, "a.pt"), ("ended", 1, 20, "a.pt")], 9, "died"),
    "a restart has no status": ([("died", 1, 9, "a.pt"), ("ended", 20, 30, "a.pt")], 30, None),
    "an unseen job has written since": ([("died", 1, 9, "a.pt")], 50, None),
}


@pytest.mark.parametrize(("ended_jobs", "written", "wanted"), CASES.values(), ids=CASES)
def test_the_state_of_a_run(run, ended_jobs, written, wanted):
    records = JobRecords(repository())
    for state, started, ended, name in ended_jobs:
        job = jobs.new_job("command", 2, started)
        job |= {"state": state, "ended": ended, "paths": [f"{run}/{name}"]}
        records.write(str(run), "run", job)
    summary = records.summary_of(str(run), written)
    assert (summary and summary.state) == wanted

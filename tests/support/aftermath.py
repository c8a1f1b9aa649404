"""Recovering a run whose job is known to be gone."""

import time

from helpers import left, recover, repository, versions

from runstow.watcher.recovery import jobs


def recover_dead(run):
    """One pass, which need not wait to see whether the writer still lives."""
    return recover(run, writer_gone=True)


def recover_unchanged(run):
    """What a pass leaves to the user, given that it must change nothing in `run`."""
    before = versions(run)
    outcomes = left(recover_dead(run))
    assert versions(run) == before
    return outcomes


def record_death(run, path, started=None, seconds_later=0):
    """Record, as an agent would, that the job of `run` has just been killed as it wrote `path`."""
    job = jobs.new_job("train", 2, started or time.time() - 60)
    job |= {"state": "died", "ended": time.time() + seconds_later, "paths": [str(path)]}
    jobs.JobRecords(repository()).write(str(run), run.name, job)

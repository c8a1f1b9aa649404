"""Recovering a run whose job is known to be gone."""

from helpers import left, recover, versions


def recover_dead(run):
    """One pass, which need not wait to see whether the writer still lives."""
    return recover(run, writer_gone=True)


def recover_unchanged(run):
    """What a pass leaves to the user, given that it must change nothing in `run`."""
    before = versions(run)
    outcomes = left(recover_dead(run))
    assert versions(run) == before
    return outcomes

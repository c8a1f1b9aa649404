"""When a busy directory is looked at again."""

import pytest

from runstow.watcher.agent.directory_state import DirectoryState
from runstow.watcher.recovery.outcomes import Outcome


def test_the_pause_follows_what_looking_and_storing_have_cost():
    state = DirectoryState("/run", is_hinted=True)
    state.pause_after_look(listing_seconds=0.5, look_seconds=0.5, now=1000)
    assert state.next_listing == pytest.approx(1050)
    state.lengthen_pause(0.2)
    assert state.next_listing == pytest.approx(1060)


def test_checking_and_copying_a_large_checkpoint_does_not_put_off_the_next():
    state = DirectoryState("/run", is_hinted=True)
    state.pause_after_look(listing_seconds=0.001, look_seconds=30, now=1000)
    state.lengthen_pause(60)
    assert state.next_listing < 1001


def test_around_a_checkpoint_the_pauses_count_the_listing_alone():
    state = DirectoryState("/run", is_hinted=True)
    pauses = []
    for look in range(4):
        state.pause_after_look(listing_seconds=0.2, look_seconds=0.2, now=0)
        if look == 0:
            state.note_checkpoint()
        state.lengthen_pause(1)
        pauses.append(state.next_listing)
    assert pauses == pytest.approx([10, 10, 10, 70])


def test_the_snapshot_after_a_jobs_end_waits_only_for_the_short_pause():
    state = DirectoryState("/run", not_before=2000)
    state.note_job_end()
    assert state.next_listing == 0
    state.note_repair([Outcome.deferred("/run", 2)], now=1000)
    state.pause_after_look(listing_seconds=0.2, look_seconds=1, now=1000)
    assert state.next_listing == pytest.approx(1010)


def test_the_pause_puts_off_a_retry_but_no_repair():
    state = DirectoryState("/run")
    state.note_repair([Outcome.deferred("/run", 1)], now=1000)
    state.pause_after_look(listing_seconds=1, look_seconds=1, now=1000)
    assert state.next_listing == pytest.approx(1100)

    waiting = Outcome("waiting", "/run/log", "will cut", look_again_in=10).until_quiet(0, 290, 300)
    state.note_repair([waiting], now=1000)
    assert state.next_listing == 1010
    state.put_off(1011)  # A copy was under way, so a look at once would be in vain too.
    assert state.next_listing == pytest.approx(1100)

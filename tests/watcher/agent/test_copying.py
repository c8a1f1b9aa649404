"""Which visits are stored beside a long copy, and which wait for its end."""

import math
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from helpers import ShiftedClock, wait_for

from runstow.watcher.agent.copying import MAX_WAITING, CopyQueue
from runstow.watcher.recovery.passes import Unstored, Visit

GB = 10**9


class _Queue(CopyQueue):
    """It stands in for the pass too, and only notes what it was asked to store."""

    def __init__(self):
        self.clock = ShiftedClock()
        self.stored = []
        self._long_copy_may_end = threading.Event()
        super().__init__(self.clock, on_ready=lambda: None, on_copied=lambda refs: None)

    def add(self, path, size_bytes, run_path=None):
        view = SimpleNamespace(folders=[SimpleNamespace(path=path)])
        visit = Visit(SimpleNamespace(path=path, view=view))
        return self.offer(self, visit, Unstored(run_path or path, size_bytes))

    def store(self, visit):
        self.stored.append(visit.directory.path)
        if visit.directory.path == "/long":
            self._long_copy_may_end.wait()

    def report(self, visit):
        pass

    @contextmanager
    def long_copy(self, size_bytes):
        self.add("/long", size_bytes)
        copier = threading.Thread(target=self.copy_next)
        copier.start()
        try:
            wait_for(lambda: self.stored.pop() if self.stored else None)
            yield
        finally:
            self._long_copy_may_end.set()
            copier.join()

    def copy_all_due(self):
        self.clock.pass_time(1)
        while self.due() <= self.clock.monotonic():
            self.copy_next()


@pytest.fixture
def queue():
    return _Queue()


def test_with_no_copy_under_way_they_go_in_order(queue):
    for path, size_bytes in {"/a": 9 * GB, "/b": 1, "/c": GB}.items():
        queue.add(path, size_bytes)
    queue.copy_all_due()
    assert queue.stored == ["/a", "/b", "/c"]


def test_beside_a_long_copy_the_small_ones_go_smallest_first(queue):
    with queue.long_copy(20 * GB):
        for path, size_bytes in {"/a": 6 * GB, "/b": 5 * GB, "/c": 1}.items():
            queue.add(path, size_bytes)
        queue.copy_all_due()
        assert queue.stored == ["/c", "/b"] and queue.due() == math.inf
    queue.copy_all_due()
    assert queue.stored[2:] == ["/a"]


def test_a_large_checkpoint_goes_beside_a_long_copy_of_small_files(queue):
    with queue.long_copy(10**6):
        queue.add("/checkpoint", 20 * GB)
        queue.copy_all_due()
        assert queue.stored == ["/checkpoint"]


def test_small_visits_that_keep_coming_do_not_pass_a_large_one_for_ever(queue):
    with ExitStack() as stack:
        with queue.reserving({"/large"}):
            queue.add("/large", 20 * GB)
            stack.enter_context(queue.long_copy(1))
        queue.add("/later", 1)
        queue.copy_all_due()
    assert queue.stored == ["/large", "/later"]


def test_a_directory_of_the_same_run_waits(queue):
    with queue.long_copy(20 * GB):
        queue.add("/long/logs", 1, run_path="/long")
        assert queue.due() == math.inf


def test_a_directory_that_keeps_changing_does_not_start_its_wait_again(queue):
    with queue.long_copy(20 * GB):
        started = queue.clock.monotonic()
        queue.add("/busy", 1)
        due = queue.due()
        queue.clock.pass_time(0.5)
        queue.add("/busy", 2)
        assert queue.due() == due >= started + 1


def test_a_queue_full_of_large_visits_still_takes_small_ones(queue):
    assert all(queue.add(f"/large/{number}", 9 * GB) for number in range(MAX_WAITING))
    assert not queue.add("/large/more", 9 * GB)
    assert all(queue.add(f"/small/{number}", 1) for number in range(MAX_WAITING))
    assert not queue.add("/small/more", 1) and queue.room() == 0

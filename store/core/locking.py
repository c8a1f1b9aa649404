"""The store's locks, and above all the one between writers and gc."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from runstow.store.core.root import Root
from runstow.store.system import locks

# They are made with the store, because gc needs them on a full disk.
MADE_AT_CREATION = ("probe", "turnstile", "sweep", "gc")

_known_to_exclude: "weakref.WeakSet[Root]" = weakref.WeakSet()


class _ThreadState(threading.local):
    """The stores whose sweep lock this thread holds."""

    def __init__(self) -> None:
        self.holds_sweep_lock: list[Root] = []


_thread = _ThreadState()


def lock(root: Root, name: str, *, shared: bool = False, wait: float | None = None) -> ExitStack:
    """Take the lock `name` now, waiting `wait` seconds at most. Leaving the result frees it."""
    root.make_dirs(root.at("locks"))
    if root not in _known_to_exclude:
        with _lock_file(root, "probe", shared=True, wait=None):
            locks.require_exclusion(os.open(root.at("locks/probe"), os.O_RDWR), root.path)
        _known_to_exclude.add(root)
    stack = ExitStack()
    stack.enter_context(_lock_file(root, name, shared=shared, wait=wait))
    return stack


def _lock_file(
    root: Root, name: str, *, shared: bool, wait: float | None
) -> AbstractContextManager[int]:
    what = f"the store at {root.path}"
    return locks.lock_file(root.at(f"locks/{name}"), root.log_mode, what, shared=shared, wait=wait)


@contextmanager
def keeping(root: Root) -> Iterator[None]:
    """While this is held, no object is deleted."""
    if root in _thread.holds_sweep_lock:
        yield
        return
    # flock lets shared holders starve an exclusive one, so all pass a turnstile first.
    with lock(root, "turnstile", shared=True):
        held = lock(root, "sweep", shared=True)
    with held, _holding_sweep_lock(root):
        yield


@contextmanager
def sweeping(root: Root) -> Iterator[None]:
    """The right to delete objects. Gives up if a stopped writer is in the way."""
    with lock(root, "turnstile", wait=60), lock(root, "sweep", wait=30), _holding_sweep_lock(root):
        yield


@contextmanager
def _holding_sweep_lock(root: Root) -> Iterator[None]:
    holds = _thread.holds_sweep_lock
    holds.append(root)
    try:
        yield
    finally:
        holds.remove(root)

"""Fail or kill a process at its n-th change to the filesystem, for every n."""

import errno
import itertools
import os
import random
import threading
import traceback
import warnings

import pytest
from helpers import IS_LONG

from runstow.store import RunstowError
from runstow.store.system import disk

_CHANGES = """pwrite fsync rename link symlink unlink mkdir rmdir ftruncate truncate utime
    chmod fchmod chown posix_fallocate"""
_ERRORS = ["ENOSPC", "EIO"]
_KILLED, _UNREACHED, _CRASHED = range(70, 73)


def _arm(point, fault, state, patch=setattr):
    counter, lock = itertools.count(), threading.Lock()

    def wrap(module, name, is_change=lambda *_: True):
        real = getattr(module, name)

        def call(*arguments, **more):
            with lock:
                is_hit = is_change(*arguments) and next(counter) == point
            if is_hit:
                state["hit"] = True
                if name == "pwrite":  # a torn write
                    real(
                        arguments[0],
                        memoryview(arguments[1])[: len(arguments[1]) // 2],
                        arguments[2],
                    )
                if fault == "kill":
                    os._exit(_KILLED)
                raise OSError(code := getattr(errno, fault), os.strerror(code))
            return real(*arguments, **more)

        patch(module, name, call)

    for name in _CHANGES.split():
        wrap(os, name)
    wrap(os, "open", lambda _, flags, *__: flags & os.O_CREAT)
    wrap(disk, "_call")
    return counter


def attempt(work, point, fault):
    """Run `work` with a fault. None if it never reached `point`; else whether it returned."""
    if fault == "kill":
        return _attempt_in_a_child(work, point)
    # An error needs no fork, which would cost more in page faults than most work does in all.
    state = {}
    with pytest.MonkeyPatch.context() as patches, warnings.catch_warnings(action="ignore"):
        _arm(point, fault, state, patches.setattr)
        try:
            work()
        except BaseException as error:
            if state and isinstance(error, OSError | RunstowError):
                return False
            error.add_note(f"{fault} at step {point} gave an unclear error")
            raise
    return True if state else None


def _attempt_in_a_child(work, point):
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if pid == 0:
        try:
            _arm(point, "kill", {})
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(_CRASHED)
        os._exit(_UNREACHED)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (_KILLED, _UNREACHED), f"the work failed before its kill at step {point}"
    return None if code == _UNREACHED else False


def sweep(folder, prepare, work, check, kills_only=False):
    """`check(returned)` follows each fault.

    The long form tries every fault at every step. The short form draws one for each step, and half
    of them are kills.
    """
    chance = random.Random(os.environ["PYTEST_CURRENT_TEST"])
    tried = 0
    for point in itertools.count():
        due = ["kill", *_ERRORS] if IS_LONG else [chance.choice(["kill", "kill", *_ERRORS])]
        for fault in due:
            if kills_only and fault != "kill":
                continue
            for path in folder.iterdir():
                disk.remove(str(path))
            prepare()
            returned = attempt(work, point, fault)
            try:
                check(returned is not False)
            except BaseException as error:
                error.add_note(f"after {fault} at step {point}")
                raise
            if returned is None:
                assert point > 2, "the work changed nothing"
                tally("fault points", tried)
                return
            tried += 1


def tally(what, number):
    """The long form's counts, for docs/reliability.md."""
    if path := os.environ.get("RUNSTOW_TALLY"):
        with open(path, "a") as file:
            file.write(f"{what}\t{number}\t{os.environ['PYTEST_CURRENT_TEST']}\n")


def power_cuts(image, prepare, work, check, count=3):
    """Stop `work` at steps spread over it, and after its end, and cut the power each time."""
    image.format()
    prepare()
    with warnings.catch_warnings(action="ignore"):
        last = _steps_of(work)
    count *= 4 if IS_LONG else 1
    for point in [*random.Random(0).sample(range(last), min(last, count - 1)), last + 999]:
        image.format()
        prepare()
        image.settle()
        returned = attempt(work, point, "kill")
        image.cut_power()
        try:
            check(returned is None)
        except BaseException as error:
            error.add_note(f"after a power cut at step {point}")
            raise
    tally("power cuts", min(last + 1, count))


def _steps_of(work):
    ours, theirs = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            counter = _arm(-1, "kill", {})
            work()
            os.write(theirs, b"%d" % next(counter))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    os.close(theirs)
    with open(ours) as pipe:
        return int(pipe.read())

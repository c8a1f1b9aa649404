"""Fail or kill a process at its n-th change to the filesystem, for every n."""

import errno
import itertools
import os
import random
import threading
import traceback
import warnings

from helpers import IS_LONG

from runstow.store import RunstowError
from runstow.store.system import disk

_CHANGES = """pwrite fsync rename link symlink unlink mkdir rmdir ftruncate truncate utime
    chmod fchmod chown posix_fallocate"""
_KILLED, _UNREACHED, _CRASHED, _RAISED, _SURVIVED = range(70, 75)


def _arm(point, fault, state):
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

        setattr(module, name, call)

    for name in _CHANGES.split():
        wrap(os, name)
    wrap(os, "open", lambda _, flags, *__: flags & os.O_CREAT)
    wrap(disk, "_call")
    return counter


def attempt(work, point, fault):
    """Run `work` in a child. None if it never reached `point`; else whether it returned."""
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if pid == 0:
        state, code = {}, _SURVIVED
        try:
            _arm(point, fault, state)
            work()
        except (OSError, RunstowError):
            code = _RAISED if state else _CRASHED
            if not state:
                traceback.print_exc()
        except BaseException:
            traceback.print_exc()
            code = _CRASHED
        os._exit(code if state or code == _CRASHED else _UNREACHED)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (_KILLED, _UNREACHED, _RAISED, _SURVIVED), (
        f"{fault} at step {point} gave an unclear error"
    )
    return None if code == _UNREACHED else code == _SURVIVED


def sweep(folder, prepare, work, check, kills_only=False):
    """`check(returned)` follows each fault. The short form alternates the two errors."""
    tried = 0
    for point in itertools.count():
        errors = ["ENOSPC", "EIO"] if IS_LONG else [("ENOSPC", "EIO")[point % 2]]
        for fault in ["kill", *([] if kills_only else errors)]:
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

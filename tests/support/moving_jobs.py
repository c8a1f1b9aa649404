"""A job that is killed again and again, and each time starts over on a node that has nothing."""

import os
import pickletools
import random
import re
import signal
import statistics
import subprocess
import time
import warnings
import zipfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from helpers import RUNSTOW, wait_for
from training.reporting import SAVE_EVERY

from runstow.store import Store
from runstow.store.system import disk

_RUN = "node/gpt"
_STORE = "node/store"
_LEAST_WEIGHTS_BYTES = 100_000
_STEP_IN_PATH = re.compile(r"(?:checkpoint-|step=|_step_|/gpt/)([0-9]+)\b")
_SAVE_IN_PATH = re.compile(r"/checkpoint_([0-9]+)\b")


class Kill(NamedTuple):
    """One death of the job: in `step`, or in the save that follows that step."""

    step: int
    is_in_save: bool = False
    share: float = 0.0  # how far into the step or the save, from 0 to 1
    spares_run: bool = False  # only the job dies, as when it runs out of memory
    awaits_push: bool = False  # the job stands still until its last save is on the remote


def random_kills(seed, steps, *, with_run, of_the_job_alone):
    """Half of them aim at a save. None is in the last save."""
    chance = random.Random(seed)
    saves = chance.sample(range(SAVE_EVERY, steps, SAVE_EVERY), with_run + of_the_job_alone)
    kills = []
    for number, save in enumerate(saves):
        is_in_save = number % 2 == 0
        step = save if is_in_save else save - chance.randrange(SAVE_EVERY)
        kills.append(Kill(step, is_in_save, chance.random(), spares_run=number >= with_run))
    return sorted(kills)


class Attempt:
    """One start of a job, and what the job has said so far."""

    def __init__(self, process, step_seconds):
        self._process = process
        self._step_seconds = step_seconds
        self._job_pid = None
        self._save_began_at = None
        self.steps = []
        self.saved = []
        self.save_seconds = []
        self.weights = []

    @property
    def is_saving(self):
        return self._save_began_at is not None

    def _lines(self):
        for line in self._process.stdout:
            match line.decode().split():
                case ["job", pid, word, value]:
                    self._job_pid = int(pid)
                    self._note(word, value)
                    yield word, value

    def _note(self, word, value):
        if word == "step":
            self.steps.append(int(value))
        elif word == "saving":
            self._save_began_at = time.monotonic()
        elif word == "saved":
            self.saved.append(int(value))
            self.save_seconds.append(time.monotonic() - self._save_began_at)
            self._save_began_at = None
        elif word == "weights":
            self.weights.append(value)

    def let_go_on(self):
        self._process.stdin.write(b"\n")

    def do_step(self):
        time.sleep(self._step_seconds)
        self.let_go_on()

    def follow(self, until=None):
        """Let the job work until it waits at that word and step, or has ended. Returns which."""
        for word, value in self._lines():
            if until and (word, value) == (until[0], str(until[1])):
                return True
            if word == "step":
                self.do_step()
            elif word == "saving":
                self.let_go_on()
        return False

    def await_save(self):
        """For a job that saves in the background, while it waits to do a step."""
        while self.is_saving:
            next(self._lines())

    def kill(self, *, spares_run):
        if not spares_run:
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(ProcessLookupError):  # Unless it is preloaded, it was in that group.
            os.kill(self._job_pid, signal.SIGKILL)
        for _ in self._lines():
            pass

    def wait(self):
        return self._process.wait(120)


@contextmanager
def _started(command, step_seconds=0.0):
    with (
        open("jobs.log", "ab") as log,
        subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | {"RUNSTOW_STORE": os.path.abspath(_STORE)},
            start_new_session=True,
        ) as process,
    ):
        log.write(b"--- a new start\n")
        log.flush()
        try:
            yield Attempt(process, step_seconds)
        except BaseException as error:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            error.add_note(Path("jobs.log").read_text()[-4000:])
            raise


class Observer:
    """Finds the checkpoints in all of a remote's refs, by their paths and bytes alone."""

    def __init__(self, url):
        self._url = url
        self._store = Store("observer")
        self._store.init()
        self._seen = set()

    def newly_pushed_steps(self):
        with warnings.catch_warnings(action="ignore"):  # of a remote that is still empty
            self._store.pull(self._url, refs_only=True)
        steps = set()
        for head in self._store.ls():
            for entry in set(self._store.log(head.ref)) - self._seen:
                self._seen.add(entry)
                if entry.hash:
                    steps |= self._steps_in(entry)
        return steps

    def _steps_in(self, entry):
        source = entry.to_json().get("source") or f"/{entry.ref}"
        content = self._store.resolve(entry.hash)
        files = [content]
        if entry.kind == "tree":
            files = [path for path in content.rglob("*") if path.is_file()]
        weights = [file for file in files if file.stat().st_size >= _LEAST_WEIGHTS_BYTES]
        return {_step_of(source + str(file).removeprefix(str(content)), file) for file in weights}


def _step_of(path, file):
    """The step of the checkpoint that `file` is or is part of, or 0. The job wrote it at `path`."""
    path = path[path.rindex("/gpt/") :] if "/gpt/" in path else ""
    if path.endswith("/model.safetensors"):  # It has a ref of its own, but lacks the optimizer.
        return 0
    if match := _STEP_IN_PATH.search(path):
        return int(match[1])
    if match := _SAVE_IN_PATH.search(path):
        return (int(match[1]) + 1) * SAVE_EVERY
    if path.endswith(("/ckpt.pt", "/last.ckpt")):
        return _global_step_in(file)
    return 0


def _global_step_in(file):
    with zipfile.ZipFile(file) as archive:
        pickle = archive.read(next(name for name in archive.namelist() if name.endswith(".pkl")))
    values = [value for op, value, _ in pickletools.genops(pickle) if "PUT" not in op.name]
    return values[values.index("global_step") + 1]


class MovingJob:
    """`command_for(folder)` is the job's command. Its remote is $RUNSTOW_REMOTE."""

    def __init__(self, command_for, step_seconds=0.0):
        with _started(command_for("unbroken")) as unbroken:
            unbroken.follow()
            assert unbroken.wait() == 0
        self._weights = unbroken.weights
        self._save_seconds = statistics.median(unbroken.save_seconds)
        self._step_seconds = step_seconds
        self._line = [*RUNSTOW, "run", "--restore", _RUN, "--", *command_for(_RUN)]
        self._observer = Observer(os.environ["RUNSTOW_REMOTE"])
        self._last_pushed = 0
        self._last_done = 0
        self._last_start = 1
        self.counts = Counter()

    def start_and_kill(self, kill):
        with _started(self._line, self._step_seconds) as attempt:
            assert attempt.follow(until=("step", kill.step)), f"the job ended before {kill}"
            self._check_resume(attempt)
            if kill.awaits_push:
                attempt.await_save()
                wait_for(lambda: self._has_pushed_last_save(attempt))
            if kill.is_in_save:
                attempt.do_step()
                assert attempt.follow(until=("saving", kill.step))
                attempt.let_go_on()
            time.sleep(kill.share * (self._save_seconds if kill.is_in_save else self._step_seconds))
            attempt.kill(spares_run=kill.spares_run)
            assert attempt.wait() == -signal.SIGKILL
            has_lost_nothing = self._has_pushed_last_save(attempt)
            # A save in place may destroy the one before it sooner than that can be copied.
            is_overwriting = attempt.is_saving and os.path.exists(f"{_RUN}/ckpt.pt")
            if kill.spares_run and not is_overwriting:
                assert has_lost_nothing, f"a save was not pushed after {kill}"
        disk.remove(os.path.abspath("node"))
        self._last_done = kill.step if kill.is_in_save else kill.step - 1
        self.counts["kills of the job alone" if kill.spares_run else "kills with run"] += 1
        self.counts["kills inside a save"] += attempt.is_saving

    def finish(self):
        with _started(self._line) as attempt:
            attempt.follow()
            assert attempt.wait() == 0
            self._check_resume(attempt)
            assert self._weights and attempt.weights == self._weights

    def _has_pushed_last_save(self, attempt):
        # A whole file of a save that the job did not finish may have a ref, but is no checkpoint.
        pushed = self._observer.newly_pushed_steps() & set(attempt.saved)
        self._last_pushed = max([self._last_pushed, *pushed])
        return self._last_pushed >= max(attempt.saved, default=0)

    def _check_resume(self, attempt):
        first = attempt.steps[0]
        assert first > self._last_pushed, f"redid step {first}, with {self._last_pushed} pushed"
        self.counts["resumes"] += first > 1
        self.counts["resumes from a new checkpoint"] += first > self._last_start
        self.counts["steps redone"] += max(0, self._last_done - first + 1)
        self._last_start = first

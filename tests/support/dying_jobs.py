"""A job with no wrapper, which is killed or paused inside its saves, beside an agent."""

import os
import random
import signal
import statistics
import subprocess
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from helpers import repository, versions, wait_for
from moving_jobs import Attempt
from training.reporting import SAVE_EVERY

from runstow.store.system.open_files import is_being_written
from runstow.watcher.recovery.jobs import JobRecords

# Saves of 15 to 40 MB. Ranks talk on loopback.
ENVIRONMENT = {
    "TRAINING_WIDTH": "1280",
    "OMP_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
}
_LATEST_SHARE = 0.9
_SHARE_IN_LAST_LARGE_FILE = 0.55
_POLL_SECONDS = 0.0005


class AimedAttempt(Attempt):
    """A start of a job in a session of its own, which can be signalled at any part of a save."""

    def __init__(self, process, step_seconds, run):
        super().__init__(process, step_seconds)
        self.save_bytes = []
        self._run = run
        self._before_save = None

    def _files(self):
        """The path, mtime and size of each file in the run."""
        files = set()
        for folder, _, names in os.walk(self._run):
            for name in names:
                with suppress(FileNotFoundError):
                    status = os.stat(path := f"{folder}/{name}")
                    files.add((path, status.st_mtime_ns, status.st_size))
        return files

    def bytes_saved(self):
        """In the run alone: a kill while Lightning writes to $TMPDIR would tear nothing."""
        return sum(size for _, _, size in self._files() - self._before_save)

    def saved_paths(self):
        return [path for path, _, _ in self._files() - self._before_save]

    def _note(self, word, value):
        # The job stands still after "saving" and after "step".
        if word == "saving":
            self._before_save = self._files()
        elif word == "step" and self._before_save is not None:
            self.save_bytes.append(self.bytes_saved())
            self._before_save = None
        super()._note(word, value)

    def begin(self):
        """Wait until the job has resumed. False if it has failed instead."""
        return any(word == "step" for word, _ in self._lines())

    def go_to_save(self, skipped):
        """From the start of a step, go on until the job is about to save. It finishes `skipped`."""
        next_save = self.steps[-1] + -self.steps[-1] % SAVE_EVERY
        self.do_step()
        assert self.follow(until=("saving", next_save + skipped * SAVE_EVERY)), "the job has ended"

    def save_until(self, size_bytes):
        """Let the job save, and return as soon as it has written so much. It is not slowed."""
        self.let_go_on()
        deadline = time.monotonic() + 60
        while self.bytes_saved() <= size_bytes:
            assert time.monotonic() < deadline, "the save is smaller than in the unbroken run"
            time.sleep(_POLL_SECONDS)

    def signal(self, number):
        os.killpg(os.getpgid(self._job_pid), number)

    def stop(self):
        self.signal(signal.SIGSTOP)
        wait_for(self._is_stopped)

    def _is_stopped(self):
        return Path(f"/proc/{self._job_pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"

    def kill_all(self):
        """Returns the monotonic time of the kill."""
        self.signal(signal.SIGKILL)
        killed_at = time.monotonic()
        for _ in self._lines():
            pass
        assert self.wait() == -signal.SIGKILL
        return killed_at

    def abandon(self):
        if self._job_pid and self._process.poll() is None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
        self._process.kill()


class DyingJob:
    """`command_for(folder)` is the job's command. An agent watches `run`, and logs to a file."""

    def __init__(self, command_for, run, agent_log, step_seconds=0.0, unbroken=None):
        """`unbroken` is that of another job with the same command, to save making it again."""
        self.counts = Counter()
        self.seconds_to_died = []
        self.seconds_to_repair = []
        self._command_for = command_for
        self._run = Path(run).absolute()
        self._agent_log = Path(agent_log)
        self._step_seconds = step_seconds
        self._chance = random.Random(self._run.name)
        self._last_saved = 0
        self.unbroken = unbroken or self._run_to_the_end(f"unbroken-{self._run.name}")

    def said(self, word):
        """The agent's lines about this run that have the word, such as "died" or "repaired"."""
        starts = (f"{word}: {self._run}:", f"{word}: {self._run}/")
        lines = self._agent_log.read_text().splitlines()
        return [line for line in lines if any(start in line for start in starts)]

    def kill_in_save(self, skipped):
        """Start the job, let it finish `skipped` saves, and kill it in the next.

        Returns the time of the kill. One that came just after the save is counted apart.
        """
        with self._resumed() as attempt:
            attempt.go_to_save(skipped)
            attempt.save_until(self._bytes_into_save())
            return self._kill(attempt)

    def kill_once_seen(self, before_save):
        """Stop the job with a file half-written, and kill it when the agent has seen it there.

        So no load on the machine makes the agent miss the save, or the kill come after it.
        """
        size_bytes = min(self.unbroken.save_bytes)
        with self._resumed() as attempt:
            attempt.go_to_save(skipped=1)
            while True:
                before_save()
                attempt.save_until(_SHARE_IN_LAST_LARGE_FILE * size_bytes)
                attempt.stop()
                is_torn = attempt.bytes_saved() < _LATEST_SHARE * size_bytes
                if is_torn and any(map(is_being_written, attempt.saved_paths())):
                    break
                attempt.signal(signal.SIGCONT)
                assert attempt.begin(), "each save was over before the job could be stopped"
                attempt.go_to_save(skipped=0)
            wait_for(
                lambda: self._seen_paths() & set(filter(is_being_written, attempt.saved_paths()))
            )
            self._kill(attempt)

    def _seen_paths(self):
        records = JobRecords(repository()).all()
        return {path for record in records for job in record["jobs"] for path in job["paths"]}

    def _kill(self, attempt):
        killed_at = attempt.kill_all()
        self._last_saved = max([self._last_saved, *attempt.saved])
        self.counts["kills"] += 1
        self.counts["kills inside a save"] += attempt.is_saving
        return killed_at

    def kill_and_stay_down(self, skipped, down_seconds):
        """As `kill_in_save`, and then note when the agent speaks, until a restart is due."""
        heard = {word: len(self.said(word)) for word in ("died", "repaired")}
        killed_at = self.kill_in_save(skipped)
        delays = {}
        while time.monotonic() < killed_at + down_seconds:
            for word, count in heard.items():
                heard[word] = len(self.said(word))
                if heard[word] > count:
                    delays[word] = time.monotonic() - killed_at
            time.sleep(0.05)
        if "died" in delays:
            self.seconds_to_died.append(delays["died"])
        if "repaired" in delays:
            self.seconds_to_repair.append(delays["repaired"])

    def die_often(self, kills, down_seconds):
        """The first kill is in the job's very first save."""
        skipped = 0
        while self.counts["kills inside a save"] < kills:
            self.kill_and_stay_down(skipped, down_seconds)
            skipped = self._chance.choice([0, 1, 1])
        self._step_seconds = 0
        self.finish()

    def restart_at_once(self, kills):
        """A start that meets the wreck before the agent has may fail, and is then made again."""
        while self.counts["kills inside a save"] < kills:
            self.kill_in_save(skipped=1)
        self.finish()

    def pause_often(self, pauses, while_paused):
        """Stop the job inside its saves, and then let it end. Its files must stay as they are."""
        with self._resumed() as attempt:
            for _ in range(pauses):
                attempt.go_to_save(skipped=1)
                attempt.save_until(self._bytes_into_save())
                attempt.stop()
                names = set(versions(self._run))
                while_paused()
                assert names <= set(versions(self._run))
                attempt.signal(signal.SIGCONT)
                assert attempt.begin()
                self.counts["pauses"] += 1
            self._end(attempt)

    def finish(self):
        with self._resumed() as attempt:
            self._end(attempt)

    def summary(self):
        summary = dict(self.counts)
        for word, delays in ("died", self.seconds_to_died), ("repaired", self.seconds_to_repair):
            summary[word] = len(self.said(word))
            if delays:
                summary[f"{word} in time"] = len(delays)
                summary[f"median seconds to {word}"] = round(statistics.median(delays), 2)
                summary[f"most seconds to {word}"] = round(max(delays), 2)
        return summary

    def _bytes_into_save(self):
        return self._chance.uniform(0, _LATEST_SHARE) * min(self.unbroken.save_bytes)

    def _end(self, attempt):
        attempt.do_step()
        attempt.follow()
        assert attempt.wait() == 0
        assert attempt.weights and attempt.weights == self.unbroken.weights

    def _run_to_the_end(self, folder):
        with self._started(folder, step_seconds=0) as attempt:
            attempt.follow()
            assert attempt.wait() == 0
        return attempt

    @contextmanager
    def _resumed(self):
        """The job, about to do its first step. Like a scheduler, this retries a failed start."""
        deadline = time.monotonic() + 120
        while True:
            with self._started(self._run, self._step_seconds) as attempt:
                if attempt.begin():
                    lost_steps = self._last_saved + 1 - attempt.steps[0]
                    self.counts["finished saves lost"] += max(0, lost_steps // SAVE_EVERY)
                    self._last_saved = attempt.steps[0] - 1
                    yield attempt
                    return
                attempt.wait()
                self.counts["failed starts"] += 1
                assert time.monotonic() < deadline, "the job can't start again"

    @contextmanager
    def _started(self, folder, step_seconds):
        job_log = Path(f"{self._run.name}.log")
        with (
            job_log.open("ab") as log,
            subprocess.Popen(
                self._command_for(folder),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | ENVIRONMENT,
                start_new_session=True,
            ) as process,
        ):
            attempt = AimedAttempt(process, step_seconds, folder)
            try:
                yield attempt
            except BaseException as error:
                attempt.abandon()
                error.add_note(job_log.read_text()[-2000:] + self._agent_log.read_text()[-2000:])
                raise

"""Running the product, and looking at what it leaves."""

import dataclasses
import io
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from runstow.store import Store
from runstow.store.repository import Repository
from runstow.store.system.clock import SYSTEM_CLOCK, Clock
from runstow.watcher import watches
from runstow.watcher.agent.reports import AgentReports
from runstow.watcher.recovery.outcomes import SNAPSHOT
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.recovery.undo import undo as _undo
from runstow.watcher.settings import Mode

RUNSTOW = [sys.executable, "-m", "runstow.cli"]
SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
IS_LONG = bool(os.environ.get("RUNSTOW_LONG"))
DAY = 86_400
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def cli(*arguments, code=0, **more):
    """Run the command. Whatever happens, there is no traceback, and a failure is one line."""
    done = subprocess.run(
        [*RUNSTOW, *map(os.fspath, arguments)], capture_output=True, timeout=120, **more
    )
    done.out, done.err = os.fsdecode(done.stdout), os.fsdecode(done.stderr)
    assert "Traceback" not in done.err, done.err
    assert done.returncode == code, done.out + done.err
    if code in (1, 2):
        assert done.err.count("\n") == 1, done.err
    return done


def cli_json(*arguments, code=0):
    return [json.loads(line) for line in cli(*arguments, "--json", code=code).out.splitlines()]


def write(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def put(store, data, ref=None, **more):
    return store.put(io.BytesIO(data), ref, **more)


def read(store, spec):
    store.cat(spec, out := io.BytesIO())
    return out.getvalue()


def contents(folder):
    """Each path below `folder`, with its bytes, its link's target, or None for a directory."""
    return {
        str(path.relative_to(folder)): (
            os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
        )
        for path in Path(folder).rglob("*")
    }


def versions(folder):
    statuses = {str(path): path.lstat() for path in [Path(folder), *Path(folder).rglob("*")]}
    return {
        path: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses.items()
    }


def age(path, seconds=DAY):
    moment = time.time() - seconds
    for member in [Path(path), *Path(path).rglob("*")]:
        os.utime(member, (moment, moment), follow_symlinks=False)


def rot(path, offset=None):
    """Flip a bit as a disk would: size and mtime stay."""
    status = os.stat(path)
    offset = status.st_size // 2 if offset is None else offset
    os.chmod(path, 0o600)
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
    os.chmod(path, status.st_mode)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def object_path(store, digest, area="blobs"):
    return store.path / area / digest[:2] / digest


def recover(folder, store=None, watch=None, clock=SYSTEM_CLOCK, **mode):
    """One pass. `watch` has settings of the watch, and the rest are the pass's."""
    root = repository(store, clock)
    mode = Mode(**{"min_free": 0} | mode)
    around = dataclasses.replace(watches.around(root, str(folder)), **(watch or {}))
    outcomes = Pass(root, around, mode).run(os.path.realpath(folder))
    return list(outcomes)


def left(outcomes):
    return [outcome for outcome in outcomes if outcome.is_left]


def without_snapshots(outcomes):
    return [outcome for outcome in outcomes if outcome.rule != SNAPSHOT]


def artifacts(store):
    """The heads that are not snapshots."""
    return [entry for entry in store.ls() if "snapshot" not in entry.to_json()]


def undo(folder, store=None, repair_id=None):
    return list(_undo(repository(store), str(folder), repair_id))


def put_on_path(monkeypatch, **more):
    """Give shell scripts `runstow`, `python`, and further commands of one line each."""
    commands = {
        "runstow": f'exec {" ".join(RUNSTOW)} "$@"',
        "python": f'exec {sys.executable} "$@"',
    }
    for name, line in (commands | more).items():
        write(f"bin/{name}", f"#!/bin/sh\n{line}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.path.abspath('bin')}:{os.environ['PATH']}")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if result := condition():
            return result
        time.sleep(0.02)
    raise AssertionError(f"still not true after {seconds} s")


def entries(store, ref):
    try:
        return store.log(ref)
    except LookupError:
        return []


@contextmanager
def background(*command, **more):
    process = subprocess.Popen(list(map(os.fspath, command)), **more)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def agent(*arguments, log="agent.log", **more):
    """An agent that has finished its first scan."""
    with (
        open(log, "ab") as file,
        background(
            *RUNSTOW, "agent", "--min-free", "0", *arguments, stderr=file, **more
        ) as process,
    ):

        def has_scanned():
            assert process.poll() is None, Path(log).read_text()
            reports = [report for _, report in AgentReports(repository()).items()]
            return any(report["pid"] == process.pid and report["last_scan"] for report in reports)

        wait_for(has_scanned)
        yield process
    assert "Traceback" not in Path(log).read_text()


def bytes_read():
    """By this process, from files or anything else."""
    return int(Path("/proc/self/io").read_text().split()[1])


def peak_bytes(*arguments):
    """The command's peak memory. A child's counts from its parent's, so a small one is between."""
    between = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True);"
    between += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    said = subprocess.check_output([sys.executable, "-c", between, *RUNSTOW, *arguments], text=True)
    return 1024 * int(said.split()[-1])


class ShiftedClock(Clock):
    """The system's clocks, moved by as many seconds as a test says."""

    def __init__(self, wall=0.0, steady=0.0):
        self.wall, self.steady = wall, steady

    def now(self):
        return time.time() + self.wall

    def monotonic(self):
        return time.monotonic() + self.steady

    def pass_time(self, seconds):
        self.wall += seconds
        self.steady += seconds


def repository(store=None, clock=SYSTEM_CLOCK):
    return Repository(str((store or Store()).path), clock)

"""Running the command of `on_event` once: without a shell, and for a limited time."""

import json
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from runstow.store.errors import RunstowError
from runstow.store.system import progress

_POLL_SECONDS = 0.05
_READ_BYTES = 1 << 16
_KEPT_OUTPUT_BYTES = 300
# These are for systemd's talk with the agent alone.
_OWN_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM")


class HookError(RunstowError):
    """The command could not be started, failed, or took too long."""


def run(
    command: tuple[str, ...],
    event: Mapping[str, object],
    timeout_seconds: float,
    must_stop: threading.Event,
) -> None:
    """Give `command` the event as a line of JSON. Raises progress.Stopped if it was cut short."""
    process = _start(command, json.dumps(event).encode() + b"\n")
    assert process.stdout
    deadline = time.monotonic() + timeout_seconds
    output = b""
    with process.stdout as pipe:
        # Its exit counts, not the end of its output: a mailer may leave a child that delivers.
        while process.poll() is None:
            if must_stop.is_set():
                _kill_group(process)
                raise progress.Stopped
            if time.monotonic() >= deadline:
                _kill_group(process)
                raise HookError(f"{command[0]} was killed after {timeout_seconds:g}s")
            chunk = _read(pipe, _POLL_SECONDS)
            output = (output + chunk)[-_KEPT_OUTPUT_BYTES:]
            if not chunk:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
        output = (output + _read(pipe, 0))[-_KEPT_OUTPUT_BYTES:]
    if process.returncode:
        raise HookError(_failure(command[0], process.returncode, output))


def _start(command: tuple[str, ...], data: bytes) -> subprocess.Popen[bytes]:
    environment = {key: value for key, value in os.environ.items() if key not in _OWN_VARIABLES}
    try:
        # A file in memory: a pipe would block if the command reads nothing, and disks fill up.
        with open(os.memfd_create("event"), "w+b") as stdin:
            stdin.write(data)
            stdin.seek(0)
            return subprocess.Popen(
                command,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
    except OSError as error:
        raise HookError(f"{command[0]} can't be started: {error.strerror}") from None


def _read(pipe: IO[bytes], wait_seconds: float) -> bytes:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    if not poller.poll(wait_seconds * 1000):
        return b""
    return os.read(pipe.fileno(), _READ_BYTES)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """The process is not yet reaped, so its id can't have passed to another group."""
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


def _failure(program: str, status: int, output: bytes) -> str:
    text = f"{program} exited with {status}"
    if status < 0:
        text = f"{program} was ended by signal {-status}"
    lines = output.decode(errors="replace").strip().splitlines()
    return f"{text}: {lines[-1]}" if lines else text

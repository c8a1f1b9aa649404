"""The signals of `runstow run`: which go on to the job, and which ask `run` itself to end."""

import os
import signal
import subprocess
from contextlib import suppress
from types import FrameType

from runstow.store.system import progress
from runstow.store.system.clock import Clock

_FORWARDED = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_ENDING = (signal.SIGTERM, signal.SIGINT)
# One request to end often arrives twice: a scheduler signals each process, and so does a wrapper.
_SAME_REQUEST_SECONDS = 0.5


class JobSignals:
    """Forwards signals to the job, and remembers the requests to end."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._child: subprocess.Popen[bytes] | None = None
        self._first_request_at = 0.0
        self.ended_by: int | None = None  # the signal of the latest request to end
        self.is_repeated = False  # a second request has come, which means "now"

    def install(self) -> None:
        """Handle the signals from now on. One that is ignored, as under nohup, stays ignored."""
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def forward_to(self, child: subprocess.Popen[bytes]) -> None:
        """Send signals on to the job, beginning with a request that came while it was started."""
        self._child = child
        if self.ended_by:
            child.send_signal(self.ended_by)

    def stop_if_asked(self, _size_bytes: int) -> None:
        """A progress listener that ends the work after a request to end."""
        if self.ended_by:
            raise progress.Stopped

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        child = self._child
        if number in _ENDING or (child is None and number == signal.SIGHUP):
            self._note_request_to_end(number)
        if child is None or child.returncode is not None:
            return
        # A terminal sends Ctrl-C to the job as well, and a second one would abort its clean-up.
        if number == signal.SIGINT and _is_in_foreground():
            return
        with suppress(ProcessLookupError):
            os.kill(child.pid, number)

    def _note_request_to_end(self, number: int) -> None:
        now = self._clock.monotonic()
        if not self.ended_by:
            self._first_request_at = now
        elif now - self._first_request_at >= _SAME_REQUEST_SECONDS:
            self.is_repeated = True
        self.ended_by = number


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False

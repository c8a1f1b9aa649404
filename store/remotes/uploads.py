"""Waiting for an upload, whose progress obstore doesn't report.

A slow link and a hung server look alike from outside a request. So the request is given a long
time on a thread of its own, and the caller asks the server meanwhile whether it still answers.
"""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from runstow.store.system import progress
from runstow.store.system.clock import Clock

_TICK_SECONDS = 0.1


class _AbandonedError(Exception):
    """Ends an upload that nobody waits for, before it could be taken for complete."""


class Upload:
    """One object on its way: `send` runs on a thread, and takes the blocks that `run` reads.

    After each `quiet_seconds` without progress, `probe` is called, and raises to give up.
    """

    def __init__(
        self,
        send: Callable[[Iterator[bytes]], object],
        probe: Callable[[], None],
        quiet_seconds: float,
        clock: Clock,
    ) -> None:
        self._send = send
        self._probe = probe
        self._quiet_seconds = quiet_seconds
        self._clock = clock
        # None follows the last block.
        self._blocks: queue.Queue[bytes | None] = queue.Queue(2)
        self._has_ended = threading.Event()
        self._is_abandoned = False
        self._error: BaseException | None = None
        self._probe_at = 0.0

    def run(self, blocks: Iterable[bytes]) -> None:
        """Send these blocks, and wait until the server has taken them all."""
        thread = threading.Thread(target=self._send_on_thread, daemon=True)
        thread.start()
        try:
            for block in blocks:
                self._hand_over(block)
                if self._has_ended.is_set():
                    break
                progress.advance(len(block))
            self._hand_over(None)
            while not self._has_ended.wait(_TICK_SECONDS):
                self._probe_if_due()
        except BaseException:
            # A request can't be cancelled, but no further one begins.
            self._is_abandoned = True
            self._has_ended.wait(2 * _TICK_SECONDS)
            raise
        thread.join()
        if self._error:
            raise self._error

    def _hand_over(self, block: bytes | None) -> None:
        """Queue a block for the sending thread, unless that has ended."""
        self._probe_at = self._clock.monotonic() + self._quiet_seconds
        while not self._has_ended.is_set():
            try:
                self._blocks.put(block, timeout=_TICK_SECONDS)
                return
            except queue.Full:
                self._probe_if_due()

    def _probe_if_due(self) -> None:
        """Report that the wait goes on, and after a long silence, ask the server."""
        progress.advance()
        if self._clock.monotonic() >= self._probe_at:
            self._probe()
            self._probe_at = self._clock.monotonic() + self._quiet_seconds

    def _send_on_thread(self) -> None:
        try:
            self._send(self._received())
        except BaseException as error:
            self._error = error
        finally:
            self._has_ended.set()

    def _received(self) -> Iterator[bytes]:
        """The queued blocks, for the sending thread."""
        while not self._is_abandoned:
            with suppress(queue.Empty):
                block = self._blocks.get(timeout=_TICK_SECONDS)
                if block is None:
                    return
                yield block
        raise _AbandonedError

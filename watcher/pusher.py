"""Pushing in the background, on a thread of its own: an outage must not hold up repairs."""

import threading
import time
from contextlib import suppress

from runstow.store import disk, pulse, refs
from runstow.store.errors import describe
from runstow.store.remotes import ends, origin, progress, transfer
from runstow.store.root import Root
from runstow.store.text import count, show_size
from runstow.watcher.patrol import log

_LOOK_EVERY_SECONDS = 5
_LONGEST_BACKOFF_SECONDS = 60


def _logs_version(root: Root) -> int:
    statuses = (disk.lstat(ref.path) for ref in refs.each(root, pins=True))
    return hash(tuple((status.st_ino, status.st_size) for status in statuses if status))


class Pusher:
    def __init__(self, root: Root, url: str) -> None:
        self._root, self._url = root, url
        self._wakeup, self._must_stop = threading.Event(), False
        origin.require_no_secret(url)
        threading.Thread(target=self._serve, daemon=True).start()

    def nudge(self) -> None:
        self._wakeup.set()

    def stop(self) -> None:
        self._must_stop = True
        self._wakeup.set()

    def _stop_if_asked(self, _: int) -> None:
        if self._must_stop:
            raise pulse.Stopped

    def _serve(self) -> None:
        pushed, failures = None, 0
        with suppress(pulse.Stopped), pulse.listening(self._stop_if_asked):
            while not self._must_stop:
                self._wakeup.clear()
                started, version = time.thread_time(), None
                with suppress(OSError):
                    version = _logs_version(self._root)
                pause = max(_LOOK_EVERY_SECONDS, 400 * (time.thread_time() - started))
                if version is None or version != pushed:
                    is_done = self.push_now(self._root, self._url)
                    pushed, failures = (version, 0) if is_done else (None, failures + 1)
                if failures:
                    time.sleep(min(2 ** min(failures - 1, 8), _LONGEST_BACKOFF_SECONDS))
                else:
                    self._wakeup.wait(pause)

    @staticmethod
    def push_now(root: Root, url: str) -> bool:
        """One push, whose state `status` reads. A lasting failure is logged once."""
        has_failed, started = bool(progress.read(root).get("error")), progress.begin(root, url)
        try:
            sent = transfer.push(root, ends.open_end(url, create=True, local=root), thorough=False)
            problem = next(iter(sent.problems), None)
            if sent.objects:
                log.info("pushed %s, %s", count(sent.objects, "object"), show_size(sent.bytes))
        except Exception as error:
            problem = describe(error)
        if bool(problem) != has_failed:
            log.warning(
                "pushing %s", f"fails, and will be retried: {problem}" if problem else "works again"
            )
        progress.end(root, started, problem)
        return not problem

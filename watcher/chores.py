"""What an agent does besides patrolling: retention, scrubbing, packing, pushing and metrics."""

import functools
import math
import time
from collections.abc import Callable
from contextlib import suppress

from runstow.store import collect, expiry, names, objects, refs, usage, verify
from runstow.store.errors import DamageError, describe
from runstow.store.refs import Ref
from runstow.store.remotes import origin, progress
from runstow.store.root import GRACE_SECONDS, Root
from runstow.store.text import count, show_size
from runstow.watcher import storing
from runstow.watcher.patrol import Patrol, log
from runstow.watcher.pusher import Pusher
from runstow.watcher.settings import Config

# Work whose cost grows with the store may take this share of the time.
_SHARE = 0.02
_FANS = 256


class Chores:
    def __init__(self, root: Root, config: Config) -> None:
        self._root, self._config = root, config
        self._unretained: set[str] | None = None  # None: every ref of its watches, as after a start
        self._unpushed: set[str] = set()
        self._pushed: float | None = None
        self._due = dict.fromkeys(["retention", "scrub", "pack", "metrics", "push"], 0.0)
        self._not_before = dict(self._due)
        self._failures: dict[str, str] = {}
        self._too_large = ""
        self._pusher: Pusher | None = None
        self.has_news = False

    def problems(self) -> list[str]:
        return [
            *filter(None, [self._too_large]),
            *(f"{k} fails: {why}" for k, why in self._failures.items()),
        ]

    def stop(self) -> None:
        if self._pusher:
            self._pusher.stop()

    def step(self, patrols: list[Patrol], is_idle: bool) -> None:
        config, before = self._config, self.problems()
        if not self._pusher and (url := self._remote()):
            self._if_due("push", 60, functools.partial(self._start_pushing, url))
        if self._unpushed and progress.read(self._root).get("pushed") != self._pushed:
            self._due["retention"] = 0
        for patrol in patrols:
            if patrol.stored:
                self._unretained = (
                    None if self._unretained is None else self._unretained | patrol.stored
                )
                patrol.stored.clear()
                self._due |= {"retention": 0, "pack": 0, "metrics": 0}
                if self._pusher:
                    self._pusher.nudge()
        self._if_due("retention", 3600, self._retain)
        if is_idle and config.scrub_every:
            self._if_due("scrub", min(60, config.scrub_every / _FANS), self._scrub)
        if is_idle and config.pack:
            self._if_due("pack", 3600, self._pack)
        if config.metrics_file:
            self._if_due("metrics", min(15, config.scan_every), self._write_metrics)
        self.has_news = self.problems() != before

    def _remote(self) -> str | None:
        with suppress(DamageError):
            return self._config.remote or origin.configured(self._root)
        return None

    def _start_pushing(self, url: str) -> None:
        self._pusher = Pusher(self._root, url)

    def wind_up(self) -> None:
        """For `run`, which has no later turn."""
        if (url := self._remote()) and not Pusher.push_now(self._root, url):
            log.warning("not all is pushed; run `runstow push`")
        self._if_due("retention", 0, self._retain)

    def _if_due(self, chore: str, every_seconds: float, work: Callable[[], None]) -> None:
        if time.time() < max(self._due[chore], self._not_before[chore]):
            return
        started = time.thread_time()
        try:
            work()
            if self._failures.pop(chore, None):
                log.info("%s works again", chore)
        except Exception as error:
            if self._failures.get(chore) != describe(error):
                log.warning("%s fails: %s", chore, describe(error))
            self._failures[chore], every_seconds = describe(error), 60
        pause = (time.thread_time() - started) / _SHARE
        self._due[chore] = time.time() + max(every_seconds, pause * 10)
        self._not_before[chore] = time.time() + min(600, pause)

    def _retain(self) -> None:
        """With a remote, an entry waits for its push: it may be the only copy."""
        root, expired = self._root, 0
        self._pushed = progress.read(root).get("pushed")
        sent_until = self._pushed or 0 if self._remote() else math.inf
        wanted = None if self._unretained is None else self._unretained | self._unpushed
        self._unpushed = set()
        for watch in self._config.watches:
            for ref in (
                refs.each(root, watch.name) if wanted is None else (Ref(root, n) for n in wanted)
            ):
                if names.is_within(ref.name, watch.name):
                    with suppress(DamageError):  # gc, below, says which log it is
                        old = list(expiry.by_agent(watch.keep_last)(ref))
                        sent = [move for move in old if move.time.timestamp() < sent_until]
                        expired += expiry.expire(ref, sent)
                        self._unpushed |= {ref.name} if sent != old else set()
        # With nothing new, this is the hourly turn, which takes what has left its grace period.
        if expired or wanted == set():
            self._collect(expired)
        self._unretained = set()
        self._keep_within_size()

    def _collect(self, expired: int) -> None:
        removed = expiry.by_hand(None, None, GRACE_SECONDS)
        freed = collect.collect(self._root, removed, "", GRACE_SECONDS).bytes_freed
        if freed >= 1 << 20:
            log.info("expired %s, and freed %s", count(expired, "entry"), show_size(freed))

    def _keep_within_size(self) -> None:
        root, limit = self._root, self._config.max_store_size
        if limit is not None and usage.stored_bytes(root) > limit:
            self._collect(0)  # garbage goes before any entry does
        while limit is not None and (excess := usage.stored_bytes(root) - limit) > 0:
            moves = [(move, ref) for ref in refs.each(root) for move in expiry.by_agent(1)(ref)]
            if not moves:
                break
            expired = 0
            for move, ref in sorted(moves, key=lambda pair: pair[0].time):
                if excess > 0:
                    expired += expiry.expire(ref, [move])
                    excess -= move.size or 0
            self._collect(expired)
        else:
            self._too_large = ""
            return
        if not self._too_large:
            self._too_large = (
                f"the store is over max_store_size ({show_size(limit)}), and the rest are heads,"
                " named entries or repairs; remove some with `runstow rm`"
            )
            log.warning("%s", self._too_large)

    def _scrub(self) -> None:
        """Re-hash a 256th of the store, so that all of it has its turn within `scrub_every`."""
        root = self._root
        fan, last = root.read_cache("scrub") or (0, 0)
        if 0 <= time.time() - last < self._config.scrub_every / _FANS:
            return
        damaged = {
            digest
            for digest in root.read_cache("damaged") or ()
            if not digest.startswith(f"{fan:02x}")
        }
        for area in objects.AREAS:
            for digest in objects.each(root, area, f"{fan:02x}"):
                if why := verify.check_object(root, area, digest):
                    damaged.add(digest)
                    log.error("%s is damaged: %s; run `runstow verify --repair`", digest[:12], why)
        verify.note_damage(root, damaged)
        root.write_cache("scrub", [(fan + 1) % _FANS, time.time()])

    def _pack(self) -> None:
        from runstow.store.packs.packer import Packer

        margin = storing.margin_bytes(self._root, self._config.min_free)
        packed = Packer(self._root, False, margin, wait=0).run()
        if packed.files:
            sizes = map(show_size, (packed.bytes_before, packed.bytes_after))
            log.info("packed %s from %s to %s", count(packed.files, "file"), *sizes)
        for problem in packed.problems[:1]:
            raise DamageError(problem)

    def _write_metrics(self) -> None:
        from runstow.watcher import metrics

        metrics.write(self._root, self._config.metrics_file or "")

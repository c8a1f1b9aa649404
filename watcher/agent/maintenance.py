"""What an agent does besides patrolling: retention, scrubbing, packing, pushing and metrics."""

import time
from collections.abc import Callable
from contextlib import suppress

from runstow.store.core import objects
from runstow.store.core.root import GRACE_SECONDS
from runstow.store.errors import DamageError, RunstowError, describe
from runstow.store.history import refs
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.maintenance import gc, retention, usage, verify
from runstow.store.pushing import Pushed
from runstow.store.repository import Repository
from runstow.store.system.paths import is_within
from runstow.store.system.text import count, show_size
from runstow.watcher.agent.pusher import Pusher, Remote, RemoteChoice, push_once
from runstow.watcher.agent.scheduler import Scheduler, log
from runstow.watcher.recovery import margin
from runstow.watcher.settings import Config

# Work whose cost grows with the store may take this share of the time.
_SHARE = 0.02
_FANS = 256


class Maintenance:
    """The maintenance of one agent or `run`. It is timed by the monotonic clock."""

    def __init__(self, root: Repository, config: Config) -> None:
        self._root, self._config = root, config
        self._unretained: set[str] | None = None  # None: every ref of its watches, as after a start
        self._unpushed: set[str] = set()
        self._choice = RemoteChoice(root, config.remote)
        self._remote: Remote | None = None
        self._remote_problem = ""
        # A push that has just ended. It serves one turn of retention, since a remote can be lost.
        self._pushed: Pushed | None = None
        self._due = dict.fromkeys(["retention", "scrub", "pack", "metrics"], 0.0)
        self._not_before = dict(self._due)
        self._failures: dict[str, str] = {}
        self._too_large = ""
        self._scrubbed_at: float | None = None  # by the wall clock, as the cache has it
        self._scrub_due = 0.0
        self._pusher: Pusher | None = None
        self.has_news = False

    def problems(self) -> list[str]:
        return [
            *filter(None, [self._too_large, self._remote_problem]),
            *(f"{k} fails: {why}" for k, why in self._failures.items()),
        ]

    def stop(self) -> None:
        if self._pusher:
            self._pusher.stop()
            self._pusher = None

    def step(self, schedulers: list[Scheduler], is_idle: bool) -> None:
        config, before = self._config, self.problems()
        self._follow_remote()
        if self._remote and not (self._pusher and self._pusher.is_alive()):
            self._pusher = Pusher(self._root, self._remote, self._choice)
        pushed = self._pusher.take_result() if self._pusher else None
        if pushed and self._unpushed:
            self._pushed = pushed
            self._due["retention"] = 0
        for scheduler in schedulers:
            if scheduler.stored:
                self._unretained = (
                    None if self._unretained is None else self._unretained | scheduler.stored
                )
                scheduler.stored.clear()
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

    def _follow_remote(self) -> None:
        """Notice that the remote was set, changed or unset, and forget all about the old one."""
        problem = ""
        try:
            remote = self._choice.current()
        except (OSError, RunstowError) as error:
            remote = None
            problem = f"pushing fails: {describe(error)}"
        if (remote, problem) == (self._remote, self._remote_problem):
            return
        if problem:
            log.warning("%s", problem)
        elif self._remote and not remote:
            log.info("the remote is unset, so nothing is pushed")
        elif self._remote and remote and remote.url != self._remote.url:
            log.info("the remote is now %s", remote.url)
        self.stop()
        self._remote = remote
        self._remote_problem = problem
        self._pushed = None
        self._due["retention"] = 0

    def wind_up(self) -> None:
        """Push, then apply retention: for `run`, which has no later turn."""
        if not self._root.exists():
            return
        self._root.open()
        self._follow_remote()
        self.stop()
        while self._remote:
            remote = self._remote
            self._pushed = push_once(self._root, remote, self._choice)
            self._follow_remote()
            if self._remote == remote:
                break
        has_failed = self._remote and (self._pushed is None or self._pushed.sent.problems)
        if has_failed or self._remote_problem:
            log.warning("not all is pushed; run `runstow push`")
        self._due["retention"] = self._not_before["retention"] = 0
        self._if_due("retention", 0, self._retain)

    def _if_due(self, chore: str, every_seconds: float, work: Callable[[], None]) -> None:
        if time.monotonic() < max(self._due[chore], self._not_before[chore]):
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
        self._due[chore] = time.monotonic() + max(every_seconds, pause * 10)
        self._not_before[chore] = time.monotonic() + min(600, pause)

    def _retain(self) -> None:
        wanted = None if self._unretained is None else self._unretained | self._unpushed
        try:
            expired = self._expire(wanted)
        finally:
            self._pushed = None
        if self._unpushed and self._pusher:
            self._pusher.ask_for_result()
        # With nothing new, this is the hourly turn, which takes what has left its grace period.
        if expired or wanted == set():
            self._collect(expired)
        self._unretained = set()
        self._keep_within_size()

    def _expire(self, wanted: set[str] | None) -> int:
        """Apply `keep_last` to these refs, or to all. Returns how many entries have expired."""
        root, expired = self._root, 0
        unpushed = set()
        for watch in self._config.watches:
            for ref in (
                refs.each(root, watch.name) if wanted is None else (Ref(root, n) for n in wanted)
            ):
                if is_within(ref.name, watch.name):
                    with suppress(DamageError):  # gc, below, says which log it is
                        old = list(retention.by_agent(watch.keep_last)(ref))
                        sent = self._without_unpushed(old)
                        expired += retention.expire(ref, sent)
                        if sent != old:
                            unpushed.add(ref.name)
        self._unpushed = unpushed
        return expired

    def _without_unpushed(self, moves: list[Move]) -> list[Move]:
        """With a remote, an entry waits for its push: it may be the only copy."""
        if moves:
            self._follow_remote()
        if not (self._remote or self._remote_problem):
            return moves
        return [move for move in moves if self._pushed and self._pushed.covers(move)]

    def _collect(self, expired: int) -> None:
        removed = retention.by_hand(None, None, GRACE_SECONDS)
        freed = gc.collect(self._root, removed, "", GRACE_SECONDS).bytes_freed
        if freed >= 1 << 20:
            log.info("expired %s, and freed %s", count(expired, "entry"), show_size(freed))

    def _keep_within_size(self) -> None:
        root, limit = self._root, self._config.max_store_size
        if limit is not None and usage.stored_bytes(root) > limit:
            self._collect(0)  # garbage goes before any entry does
        while limit is not None and (excess := usage.stored_bytes(root) - limit) > 0:
            moves = [(move, ref) for ref in refs.each(root) for move in retention.by_agent(1)(ref)]
            if not moves:
                break
            expired = 0
            for move, ref in sorted(moves, key=lambda pair: pair[0].time):
                if excess > 0:
                    expired += retention.expire(ref, [move])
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
        pause = self._config.scrub_every / _FANS
        fan, last = root.cache("scrub").read() or (0, 0)
        if last != self._scrubbed_at:
            # Another process took the last turn, and only the wall clock can say when.
            age = time.time() - last
            self._scrubbed_at = last
            self._scrub_due = time.monotonic() + pause - age if 0 <= age < pause else 0
        if time.monotonic() < self._scrub_due:
            return
        damaged = {
            digest
            for digest in root.cache("damaged").read() or ()
            if not digest.startswith(f"{fan:02x}")
        }
        for area in objects.AREAS:
            for digest in objects.each(root, area, f"{fan:02x}"):
                if why := verify.check_object(root, area, digest):
                    damaged.add(digest)
                    log.error("%s is damaged: %s; run `runstow verify --repair`", digest[:12], why)
        verify.note_damage(root, damaged)
        self._scrubbed_at = time.time()
        self._scrub_due = time.monotonic() + pause
        root.cache("scrub").write([(fan + 1) % _FANS, self._scrubbed_at])

    def _pack(self) -> None:
        from runstow.store.packs.packer import Packer

        margin_bytes = margin.margin_bytes(self._root, self._config.min_free)
        packed = Packer(self._root, False, margin_bytes, wait=0).run()
        if packed.files:
            sizes = map(show_size, (packed.bytes_before, packed.bytes_after))
            log.info("packed %s from %s to %s", count(packed.files, "file"), *sizes)
        for problem in packed.problems[:1]:
            raise DamageError(problem)

    def _write_metrics(self) -> None:
        from runstow.watcher.agent import metrics

        metrics.write(self._root, self._config.metrics_file or "")

"""What every writer has: a hold on its directory, and perhaps a ref to publish to."""

import os
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from runstow.store import api
from runstow.store.api import PathLike, Spec, Store
from runstow.store.errors import InputError
from runstow.store.repository import Member, Move, NewEntry, Plan, Repository, entry_fields, names
from runstow.store.system import disk, holds
from runstow.store.system.paths import path_key

_sessions: "weakref.WeakSet[WriterSession]" = weakref.WeakSet()


def _release_in_child() -> None:
    """Drop the holds after a fork: a data loader's workers must not keep a dead job's alive."""
    for session in list(_sessions):
        session.release()


os.register_at_fork(after_in_child=_release_in_child)


class WriterSession:
    """One writer's use of a directory, from its opening until `release()`.

    No other session there may have the same `claim`. While it lasts, the agent knows that the job
    lives. `release.alive` says whether it still does.
    """

    def __init__(
        self,
        folder: PathLike,
        claim: str,
        ref: str | None,
        store: Store | None,
        made_from: Spec | Iterable[Spec],
    ) -> None:
        self.folder = os.path.realpath(folder)
        self.store = store or Store()
        self._claim = claim
        self._ref = ref
        if ref is not None:
            names.escape(ref)  # It raises for a bad name now, and not after the job's work.
        self._lineage = api.lineage(self.store, made_from)
        self._repository = Repository.of(self.store)
        self.clock = self._repository.clock
        disk.make_dirs(self.folder)
        with holds.gate(self.folder):  # A repair that has begun ends first.
            hold_fd = holds.hold(self.folder, claim)
            self.release = weakref.finalize(self, os.close, hold_fd)
        _sessions.add(self)

    def require_open(self) -> None:
        if not self.release.alive:
            raise InputError(
                "this writer is closed, or belongs to the process that forked this one"
            )

    def temp(self, path: str) -> str:
        """A free path at which to write `path` first.

        It is the same after a crash, so that doing the step again leaves nothing behind.
        """
        folder, name = os.path.split(path)
        temp = f"{folder}/{disk.TEMP_PREFIX}{path_key(self._claim + name)}"
        disk.remove(temp)
        return temp

    def replacing(self, path: str) -> AbstractContextManager[disk.Sink]:
        """Write a file that takes the place of `path`, whole and durable, when the block ends."""
        disk.make_dirs(os.path.dirname(path))
        return disk.replacing(path, temp=self.temp(path))

    def last_published(self, folder: str) -> Move | None:
        """The ref's head, if it was read from `folder`."""
        if self._ref is None or not self._repository.exists():
            return None
        ref = self._repository.open().ref(self._ref)
        head = next(ref.moves(), None)
        if head is None:
            return None
        source_folder = os.path.dirname(head.record.get("source", ""))
        return head if source_folder == folder else None

    def publish(
        self, path: str, meta: dict[str, Any], plan: Member | Plan | None = None, below: str = ""
    ) -> str | None:
        """Store `path` under the ref, or under REF/`below`, and return its hash.

        In a session without a ref it does nothing.
        """
        if self._ref is None:
            return None
        path = os.path.realpath(path)
        ref_name = f"{self._ref}/{below}".rstrip("/")
        ref = self._repository.create().ref(ref_name)
        fields = entry_fields("", meta) | self._lineage | {"source": path}
        published = self._repository.publish(path, NewEntry(ref, fields), plan)
        return published.node.hash

"""What every writer has: a hold on its directory, and perhaps a ref to publish to."""

import os
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from runstow.store import api
from runstow.store.api import PathLike, Store
from runstow.store.core import names
from runstow.store.core.ingest import Member, Plan
from runstow.store.errors import InputError
from runstow.store.history import refs
from runstow.store.history.entry import Entry
from runstow.store.producers import holds
from runstow.store.repository import NewEntry, Repository
from runstow.store.system import disk
from runstow.store.system.paths import path_key

_open: "weakref.WeakSet[WriterSession]" = weakref.WeakSet()


def _release_in_child() -> None:
    """A data loader's workers must not keep a dead job's directory held."""
    for session in list(_open):
        session.release()


os.register_at_fork(after_in_child=_release_in_child)


class WriterSession:
    def __init__(
        self,
        folder: PathLike,
        claim: str,
        ref: str | None,
        store: Store | None,
        made_from: Iterable[str],
    ) -> None:
        self.folder, self._claim = os.path.realpath(folder), claim
        self._ref, self.store = ref, store or Store()
        if ref is not None:
            names.escape(ref)
        self._lineage = api.lineage(self.store, made_from)
        self._repository = Repository.of(self.store)
        disk.make_dirs(self.folder)
        with holds.gate(self.folder):  # a repair that has begun ends first
            self.release = weakref.finalize(self, os.close, holds.hold(self.folder, claim))
        _open.add(self)

    def require_open(self) -> None:
        if not self.release.alive:
            raise InputError(
                "this writer is closed, or belongs to the process that forked this one"
            )

    def temp(self, path: str) -> str:
        """The same name after a crash, so that doing the step again leaves nothing behind."""
        folder, name = os.path.split(path)
        temp = f"{folder}/{disk.TEMP_PREFIX}{path_key(self._claim + name)}"
        disk.remove(temp)
        return temp

    def replacing(self, path: str) -> AbstractContextManager[disk.Sink]:
        disk.make_dirs(os.path.dirname(path))
        return disk.replacing(path, temp=self.temp(path))

    def last_published(self, folder: str) -> Entry | None:
        """The ref's head, if it was read from `folder`."""
        if self._ref is None or not self._repository.exists():
            return None
        head = next(refs.Ref(self._repository.open(), self._ref).moves(), None)
        return head if head and os.path.dirname(head.record.get("source", "")) == folder else None

    def publish(
        self, path: str, meta: dict[str, Any], plan: Member | Plan | None = None, below: str = ""
    ) -> str | None:
        if self._ref is None:
            return None
        path = os.path.realpath(path)
        ref = refs.Ref(self._repository.create(), f"{self._ref}/{below}".rstrip("/"))
        fields = refs.note("", meta) | self._lineage | {"source": path}
        return self._repository.publish(path, NewEntry(ref, fields), plan).node.hash

"""Unattended pushes, which cost what has changed since the last one.

This module owns the cache `pushed`, from which the next agent or `run` goes on. What it remembers
only spares comparisons: a push confirms no ref that it has not just looked up at the remote.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple, TypedDict

from runstow.store.core import opening
from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.history import listing, recent, refs
from runstow.store.history.refs import Ref
from runstow.store.remotes.endpoint import Endpoint
from runstow.store.remotes.keys import Versions, key_of
from runstow.store.remotes.results import Pushed
from runstow.store.remotes.store_endpoint import StoreEndpoint

# A remote may lose any log, which only a comparison of all refs is sure to find.
_COMPARE_ALL_AFTER_SECONDS = 3600


class Question(NamedTuple):
    """The refs that a push is to confirm at the remote, even if they have not changed."""

    names: Collection[str] = ()
    is_about_all: bool = False


class _Newest(TypedDict):
    """The newest record that has arrived. A remote that was emptied or set back lacks it."""

    escaped: str
    store_id: str
    time: str


class _Sent(TypedDict):
    """What one remote is known to have."""

    remote: str
    compared_all_at: float
    newest: _Newest | None
    # By escaped name, the version of each ref's logs before they were pushed.
    versions: dict[str, int]


class Backlog:
    """The refs whose logs have changed since they were pushed to `url`. One thread uses it."""

    def __init__(self, root: Root, url: str) -> None:
        self._root = root
        self._url = url
        self._cache: Cache[_Sent] = Cache(root, "pushed")
        self._recent = recent.Reader(root)
        self._sent = self._cache.read() or _nothing_sent()
        # By escaped name, the version of each ref that is to be pushed.
        self._changed: dict[str, int] = {}
        self._is_scan_due = True
        self._is_saving_due = False

    def scan(self) -> None:
        """Look at every log's size and times, which finds all changes, whoever made them."""
        self._is_scan_due = True
        self._recent.take()
        found = listing.versions(opening.open_store(self._root))
        sent = self._sent["versions"]
        self._changed = {name: found[name] for name in found if found[name] != sent.get(name)}
        for name in sent.keys() - found.keys():
            del sent[name]
        self._is_scan_due = False
        self._is_saving_due = True

    def has_changes(self) -> bool:
        """Whether there is anything to push, as far as the last scan and the writers say."""
        names = self._recent.take()
        if names is None or self._is_scan_due:
            self.scan()
            return bool(self._changed)
        self._is_scan_due = True  # If this fails, the names are gone.
        for name in names:
            version = listing.version_of(self._root, name)
            if version != self._sent["versions"].get(name, listing.NO_LOGS):
                self._changed[name] = version
        self._is_scan_due = False
        return bool(self._changed)

    def push(self, question: Question) -> Pushed:
        """Send what has changed. The result covers those refs, and the ones in `question`."""
        from runstow.store.remotes import connecting
        from runstow.store.remotes.log_copier import Content, LogCopier, id_of

        local = StoreEndpoint(opening.open_store(self._root))
        remote = connecting.open_target(self._root, self._url, unattended=True)
        self.has_changes()
        both_sides = None
        if not question.is_about_all and self._may_compare_some(id_of(remote)):
            both_sides = self._list_some(local, remote, question.names)
        compares_all = both_sides is None
        if both_sides is None:
            # Until this push has ended, nothing is known of the remote.
            self._changed = self._sent["versions"] | self._changed
            self._sent = _nothing_sent()
            with suppress(OSError):
                self._cache.remove()
            both_sides = local.versions(""), remote.versions("")
        ours, theirs = both_sides
        copier = LogCopier(
            local, source=local, target=remote, prefix="", content=Content.OF_NEW_ENTRIES
        )
        sent = copier.run(ours, theirs)
        arrived = {key: times for key, times in ours.items() if key not in copier.held_back}
        self._note_arrived(local, arrived, held_back=copier.held_back)
        if compares_all:
            self._sent["remote"] = id_of(remote)
            self._sent["compared_all_at"] = self._root.clock.now()
        if compares_all or self._is_saving_due:
            self._cache.write(self._sent)
            self._is_saving_due = False
        return Pushed(sent, arrived)

    def _may_compare_some(self, remote_id: str) -> bool:
        age_seconds = self._root.clock.now() - self._sent["compared_all_at"]
        is_fresh = 0 <= age_seconds < _COMPARE_ALL_AFTER_SECONDS
        # A bucket lists a thousand logs in one request, or one that is asked for by name.
        are_few = len(self._changed) <= len(self._sent["versions"])
        return remote_id == self._sent["remote"] and is_fresh and are_few

    def _list_some(
        self, local: StoreEndpoint, remote: Endpoint, names: Collection[str]
    ) -> tuple[Versions, Versions] | None:
        """How far the changed and the named refs go on each side. None if the remote lost some."""
        newest = self._sent["newest"]
        if newest is None:
            return None
        escaped_names = {newest["escaped"], *self._changed}
        escaped_names.update(Ref.recorded(self._root, name).escaped for name in names)
        some = {escaped: refs.at(self._root, escaped) for escaped in escaped_names}
        ours = local.versions_of(list(some.values()))
        theirs = remote.versions_of(list(some.values()))
        times = theirs.get(key_of(some[newest["escaped"]].name), {})
        if times.get(newest["store_id"], "") < newest["time"]:
            return None
        return ours, theirs

    def _note_arrived(self, local: StoreEndpoint, arrived: Versions, held_back: set[str]) -> None:
        """Clear the backlog, but for the refs with the keys `held_back`."""
        versions = self._sent["versions"]
        versions |= self._changed
        self._changed = {}
        for key in held_back & local.refs.keys():
            escaped = local.refs[key].escaped
            self._changed[escaped] = versions.pop(escaped, listing.NO_LOGS)
        for key, times in arrived.items():
            for store_id, time in times.items():
                newest = self._sent["newest"]
                if newest is None or time > newest["time"]:
                    escaped = local.refs[key].escaped
                    self._sent["newest"] = _Newest(escaped=escaped, store_id=store_id, time=time)


def _nothing_sent() -> _Sent:
    return _Sent(remote="", compared_all_at=0, newest=None, versions={})

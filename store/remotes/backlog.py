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
    """This store's last record to arrive. A remote that was emptied or set back lacks it.

    A peer's record would not do, since the peer sends it again.
    """

    escaped: str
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
        self._recent = recent.Reader(root)
        self._sent = _cache(root).read() or _nothing_sent()
        # By escaped name, the version of each ref that is to be pushed.
        self._changed: dict[str, int] = {}
        self._is_scan_due = True
        self._is_saving_due = False
        self._has_compared_only_some = False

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

    def is_comparison_due(self) -> bool:
        """Whether the last push took other refs on trust, and it is time to compare them all."""
        return self._has_compared_only_some and self._is_outdated()

    def push(self, question: Question) -> Pushed:
        """Send what has changed. The result covers those refs, and the ones in `question`."""
        from runstow.store.remotes import connecting
        from runstow.store.remotes.log_copier import Content, LogCopier, id_of

        local = StoreEndpoint(opening.open_store(self._root))
        remote = connecting.open_target(self._root, self._url, unattended=True)
        self.has_changes()
        if not self._is_as_it_was_left(remote):
            self._changed = self._sent["versions"] | self._changed
            self._sent = _nothing_sent()
            forget(self._root)
        # A bucket lists a thousand logs in one request, or one that is asked for by name.
        are_many = len(self._changed) > len(self._sent["versions"])
        compares_all = question.is_about_all or are_many or self._is_outdated()
        if compares_all:
            ours, theirs = local.versions(""), remote.versions("")
        else:
            some = self._changed_refs_and(question.names)
            ours, theirs = local.versions_of(some), remote.versions_of(some)
        copier = LogCopier(
            local, source=local, target=remote, prefix="", content=Content.OF_NEW_ENTRIES
        )
        sent = copier.run(ours, theirs)
        arrived = {key: times for key, times in ours.items() if key not in copier.held_back}
        self._clear(local, held_back=copier.held_back)
        self._note_newest(local, arrived, theirs)
        self._has_compared_only_some = not compares_all
        if compares_all:
            self._sent["remote"] = id_of(remote)
            self._sent["compared_all_at"] = self._root.clock.now()
        if compares_all or copier.held_back or self._is_saving_due:
            _cache(self._root).write(self._sent)
            self._is_saving_due = False
        return Pushed(sent, arrived)

    def _is_outdated(self) -> bool:
        age_seconds = self._root.clock.now() - self._sent["compared_all_at"]
        return not 0 <= age_seconds < _COMPARE_ALL_AFTER_SECONDS

    def _is_as_it_was_left(self, remote: Endpoint) -> bool:
        """Whether it is the same remote, has the newest record, and nobody called `forget`."""
        from runstow.store.remotes.log_copier import id_of

        newest = self._sent["newest"]
        if newest is None or id_of(remote) != self._sent["remote"]:
            return False
        ref = refs.at(self._root, newest["escaped"])
        times = remote.versions_of([ref]).get(key_of(ref.name), {})
        has_newest = times.get(self._root.id, "") >= newest["time"]
        # In this order, since a push that sends that record again calls `forget` before it does.
        return has_newest and _cache(self._root).has()

    def _changed_refs_and(self, names: Collection[str]) -> list[Ref]:
        escaped_names = {Ref.recorded(self._root, name).escaped for name in names}
        escaped_names.update(self._changed)
        return [refs.at(self._root, escaped) for escaped in escaped_names]

    def _clear(self, local: StoreEndpoint, held_back: set[str]) -> None:
        """Clear the backlog, but for the refs with the keys `held_back`."""
        versions = self._sent["versions"]
        versions |= self._changed
        self._changed = {}
        for key in held_back & local.refs.keys():
            escaped = local.refs[key].escaped
            self._changed[escaped] = versions.pop(escaped, listing.NO_LOGS)

    def _note_newest(self, local: StoreEndpoint, arrived: Versions, before: Versions) -> None:
        """`before` is what the remote had when this push began."""
        own_id = self._root.id
        times = {key: arrived[key][own_id] for key in arrived if own_id in arrived[key]}
        just_sent = [key for key in times if before.get(key, {}).get(own_id) != times[key]]
        key = max(just_sent or times, key=times.__getitem__, default=None)
        if key is None:
            return
        newest = self._sent["newest"]
        # What was just sent is the newest, even if the clock has been set back.
        if just_sent or newest is None or times[key] > newest["time"]:
            self._sent["newest"] = _Newest(escaped=local.refs[key].escaped, time=times[key])


def forget(root: Root) -> None:
    """Have the next unattended push of every process compare all refs."""
    with suppress(OSError):
        _cache(root).remove()


def _cache(root: Root) -> Cache[_Sent]:
    return Cache(root, "pushed")


def _nothing_sent() -> _Sent:
    return _Sent(remote="", compared_all_at=0, newest=None, versions={})

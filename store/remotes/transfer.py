"""push and pull: content first, then the records that name it."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from runstow.store.core import checksums, file_names, opening
from runstow.store.core.batch import Batch
from runstow.store.core.root import Root
from runstow.store.errors import ConflictError, DamageError, InputError, RunstowError, describe
from runstow.store.history import refs
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref, Spans
from runstow.store.remotes import endpoints, places, push_state
from runstow.store.remotes.content import WORKERS, Copier
from runstow.store.remotes.endpoints import Endpoint, StoreEndpoint
from runstow.store.remotes.keys import Versions, key_of
from runstow.store.remotes.results import Pushed, Transferred
from runstow.store.system import disk, threads

_REFS_AT_ONCE = 256
_WAY_OUT = "where it was made, heal that entry or expire it with `runstow gc --keep-last`"


class _News(NamedTuple):
    """What one store's log of one ref has at the source, and not yet at the target."""

    name: str
    store: str
    old: str | None
    lines: list[bytes]
    moves: list[Move]
    expiries: list[checksums.Record]


def push(root: Root, url: str, prefix: str = "", unattended: bool = False) -> Pushed:
    """If `unattended`, the content of entries that the remote already lists is not checked."""
    local = StoreEndpoint(opening.open_store(root))
    remote = endpoints.open_target(root, url, unattended)
    ours = local.versions(prefix)
    if prefix and not ours:
        warnings.warn(
            f"no ref starts with {prefix!r}, so nothing was pushed; `runstow ls` lists the refs",
            stacklevel=3,
        )
    transfer = _Transfer(local, local, remote, prefix, thorough=not unattended)
    sent = transfer.run(ours, remote.versions(prefix))
    return Pushed(sent, {key: ours[key] for key in ours.keys() - transfer.held_back})


def push_and_report(root: Root, url: str, unattended: bool = False) -> Pushed:
    """Push all refs to the configured remote, and leave the outcome for `status`."""
    with suppress(OSError, RunstowError):  # a store that can't be written can still be pushed
        places.carry_over(root)
    started = push_state.begin(root, url)
    try:
        pushed = push(root, url, unattended=unattended)
    except Exception as error:
        push_state.end(root, url, started, describe(error))
        raise
    push_state.end(root, url, started, next(iter(pushed.sent.problems), None))
    return pushed


def pull(
    root: Root, remote: Endpoint, prefix: str = "", refs_only: bool = False, exact: bool = False
) -> Transferred:
    local, theirs = StoreEndpoint(root), remote.versions(prefix)
    if exact:
        theirs = {key: stores for key, stores in theirs.items() if key == key_of(prefix)}
    if refs_only and theirs:
        with disk.replacing(root.at("partial"), root.log_mode):
            pass
    transfer = _Transfer(local, remote, local, prefix, thorough=not refs_only, refs_only=refs_only)
    result = transfer.run(theirs, local.versions(prefix))
    if not theirs and not exact:
        warnings.warn(f"{remote.name} has no ref that starts with {prefix!r}", stacklevel=3)
    known = (ref.name for key, ref in local.refs.items() if key in theirs)
    for ref in (Ref.recorded(root, name) for name in sorted({*transfer.moved, *known})):
        try:
            ref.head()
        except (ConflictError, DamageError) as error:
            result.problems.append(str(error))
    return result


class _Transfer:
    def __init__(
        self,
        local: StoreEndpoint,
        source: Endpoint,
        target: Endpoint,
        prefix: str,
        thorough: bool,
        refs_only: bool = False,
    ) -> None:
        if source.name == target.name or _id_of(source) == _id_of(target):
            raise InputError(f"{source.name} and {target.name} are one store, or copies of one")
        self._local, self._source, self._target, self._prefix = local, source, target, prefix
        self._thorough, self._refs_only = thorough, refs_only
        self._result = Transferred()
        self.moved: set[str] = set()
        self.held_back: set[str] = set()  # the keys of refs that had a problem

    def run(self, at_source: Versions, at_target: Versions) -> Transferred:
        def changed(key: str) -> list[str]:
            return [
                s for s, time in at_source[key].items() if time != at_target.get(key, {}).get(s)
            ]

        keys = (key for key in sorted(at_source) if self._thorough or changed(key))
        for group in iter(lambda: list(itertools.islice(keys, _REFS_AT_ONCE)), []):
            with Batch(self._local.root) as batch:
                logs = [(key, store) for key in group for store in changed(key)]

                def read(log: tuple[str, str], batch: Batch = batch) -> _News | None:
                    key, store = log
                    is_ahead = at_source[key][store] > at_target.get(key, {}).get(store, "")
                    return self._news(key, store, is_ahead, batch)

                found = threads.in_parallel(read, logs, min(WORKERS, len(logs)))
                self._deliver(group, [news for news in found if news])
        return self._result

    def _news(self, key: str, store: str, is_ahead: bool, batch: Batch) -> _News | None:
        if not is_ahead and store != self._local.root.id:
            return None
        try:
            path, old = (end.log_file(key, store, batch) for end in (self._source, self._target))
            ours, theirs = endpoints.last_record(path), endpoints.last_record(old)
            if old and ours and theirs and ours["time"] <= theirs["time"]:
                endpoints.lines_after(old, ours)  # only to see that it is one history
                return None
            new = endpoints.lines_after(path, theirs) if path else []
            if not new or not new[0]["ref"].startswith(self._prefix):
                return None
            name = Ref.recorded(self._local.root, new[0]["ref"]).name
            if key_of(name) != key or any((r["ref"], r.get("store")) != (name, store) for r in new):
                raise DamageError("its records are of another ref or store")
        except (ConflictError, DamageError, InputError) as error:
            self._result.problems.append(f"{key.rpartition('/')[0]}: {describe(error)}")
            self.held_back.add(key)
            return None
        lines = [
            checksums.encode({k: v for k, v in record.items() if k != "sum"}) for record in new
        ]
        moves = [Move(record) for record in new if record["op"] in refs.MOVES and record["hash"]]
        return _News(name, store, old, lines, moves, [r for r in new if r["op"] == "expire"])

    def _deliver(self, keys: list[str], all_news: list[_News]) -> None:
        by_name: dict[str, list[_News]] = {}
        for key in keys:
            if (ref := self._local.refs.get(key)) and self._thorough:
                by_name[ref.name] = []
        for news in all_news:
            by_name.setdefault(news.name, []).append(news)
        wanted = {name: list(self._wanted(name, news)) for name, news in by_name.items()}
        copier = Copier(self._source, self._target, self._result, self._thorough)
        copier.copy(node for moves in wanted.values() for move in moves if (node := move.node))
        ready = []
        for name, moves in wanted.items():
            failed = [
                m
                for m in moves
                if m.hash in copier.failed and not self._is_excused(m, by_name[name])
            ]
            if failed:
                why = copier.failed[failed[0].hash or ""]
                self._result.problems.append(f"{name} is held back: {why}; {_WAY_OUT}")
                self.held_back.add(key_of(name))
            for news in by_name[name]:
                if not set(failed) & set(news.moves):
                    arrived = {
                        m.hash for m in moves if m.hash and m.store == news.store
                    } - copier.failed.keys()
                    ready.append((news, arrived))
        list(threads.in_parallel(self._append, ready, min(WORKERS, len(ready))))
        self._result.records += sum(len(news.lines) for news, _ in ready)

    def _wanted(self, name: str, all_news: list[_News]) -> Iterator[Move]:
        """The entries whose content should be at the target. What expired here is not."""
        if self._refs_only:
            return
        new = {move for news in all_news for move in news.moves}
        for move in Ref.recorded(self._local.root, name).moves():
            if move.hash and not move.expired and (self._thorough or move in new):
                yield move
        yield from new if self._target is self._local else ()

    def _is_excused(self, move: Move, all_news: list[_News]) -> bool:
        """Whether some store has expired it, so that its content may never have been sent."""
        spans = _spans(record for news in all_news for record in news.expiries)
        if move.released_by_peer or move in spans:
            return True
        now = Ref.recorded(self._local.root, move.ref).moves()
        return any(other == move and other.expired for other in now)

    def _append(self, ready: tuple[_News, set[str]]) -> None:
        news, arrived = ready
        self._target.extend_log(news.name, news.store, news.old, news.lines, arrived)
        self.moved.add(news.name)
        if isinstance(self._target, StoreEndpoint):
            for node in filter(None, (move.node for move in news.moves)):
                file_names.note_name(self._target.root, node)


def _id_of(end: Endpoint) -> str:
    return end.root.id if isinstance(end, StoreEndpoint) else end.name


def _spans(expiries: Iterable[checksums.Record]) -> Spans:
    spans = Spans()
    for record in expiries:
        for store, ranges in record["of"].items():
            for low, high in ranges:
                spans.add(store, low, high)
    return spans

"""`Store`: what programs call. Heavy modules are imported by the methods that need them."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from runstow.store import entries, naming, specs
from runstow.store.core import locking, names, objects, opening, views
from runstow.store.core.checksums import Record
from runstow.store.core.root import GRACE_SECONDS, Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.history import refs
from runstow.store.history.entry import Entry, Move
from runstow.store.history.refs import Ref
from runstow.store.remotes import setting

if TYPE_CHECKING:
    from runstow.store.browsing import Browser
    from runstow.store.history.search import Holder
    from runstow.store.maintenance.gc import Collected
    from runstow.store.maintenance.run_usage import Usage
    from runstow.store.maintenance.verify import Verified
    from runstow.store.packs.packer import Packed
    from runstow.store.remotes.fetching import Fetcher
    from runstow.store.remotes.results import Transferred
    from runstow.store.restoring.results import Restored

PathLike = str | os.PathLike[str]
Spec = str | Entry
_T = TypeVar("_T")


class DamageWarning(UserWarning):
    """A listing goes on past a damaged line of a log."""


class Store:
    """The store at `path`, else at $RUNSTOW_STORE, else at $XDG_DATA_HOME/runstow.

    The first write creates it. One object may be used from many threads and forked processes.
    What it lacks is fetched from `remote`, else $RUNSTOW_REMOTE, else the one that it records.
    In place of a spec, an `Entry` means that very entry; in place of a ref's name, its ref.
    """

    def __init__(self, path: PathLike | None = None, *, remote: PathLike | None = None) -> None:
        if path == "":
            raise InputError("a store's path can't be empty")
        self._root = Root(None if path is None else os.fspath(path))
        self._remote = None if remote is None else os.fspath(remote)

    def __repr__(self) -> str:
        return f"Store({self._root.path!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Store, remote=self._remote), (self._root.path,)

    @property
    def path(self) -> Path:
        return Path(self._root.path)

    def init(self, *, shared: bool = False) -> None:
        """Create the store now: private, or with `shared`, open to the directory's group."""
        opening.create(self._root, shared=shared)
        if shared and not self._root.shared:
            raise InputError(f"the store at {self.path} exists and is private; name a new one")

    def put(
        self,
        source: PathLike | BinaryIO | bytes | bytearray | memoryview,
        ref: str | Entry | None = None,
        *,
        message: str = "",
        meta: Mapping[str, Any] | None = None,
        name: str | None = None,
        made_from: Spec | Iterable[Spec] = (),
        follow_links: bool = False,
    ) -> str:
        """Store a file, a directory, bytes or a binary stream, durably. Returns its hash.

        `name` replaces the file name that `resolve` gives it. `made_from` are specs of its inputs.
        A stream that is empty, or not at its start, gives a warning. With `follow_links`, the
        symlinks in a directory are stored as what they lead to.
        """
        from runstow.store.history import putting

        fields = refs.note(message, meta) | lineage(self, made_from)
        target = None if ref is None else _ref_to_change(self._root, ref)
        if name is not None:
            putting.check_name(name)
        if not isinstance(source, str | os.PathLike):
            return putting.put_data(self._root, source, target, fields, name).hash
        path = os.fspath(source)
        node = putting.put_path(self._root, path, target, fields, name, follow_links=follow_links)
        return node.hash

    def _origin(self) -> "Fetcher | None":
        """The remote that has what this store lacks, if there is one."""
        url = self._remote or setting.configured(self._root)
        if not url:
            return None
        from runstow.store.remotes.fetching import Fetcher

        return Fetcher(opening.create(self._root), url)

    def _find(self, spec: Spec) -> specs.Found:
        elsewhere = self._origin()
        root = opening.open_store(self._root)
        if isinstance(spec, Entry):
            return entries.find(root, spec, elsewhere)
        return specs.find(root, spec, elsewhere)

    def _fetching(self, work: Callable[[], _T], *nodes: Node) -> _T:
        """Run `work`; if it finds content missing, fetch that from the remote and run it again."""
        try:
            return work()
        except NotFoundError:
            elsewhere = self._origin()
            if not elsewhere:
                raise
        for node in nodes:
            elsewhere.fetch(node.hash, members=True)
        return work()

    def hash(self, spec: Spec) -> str:
        """The full hash that `spec` means now."""
        return self._find(spec).node.hash

    def resolve(self, spec: Spec, *, verify: bool = False) -> Path:
        """A read-only path, safe from gc for 24 hours. With `verify`, every byte is hashed."""
        node = self._find(spec).node
        return Path(self._fetching(lambda: views.view(self._root, node, verify=verify), node))

    def _file(self, spec: Spec) -> Node:
        """The file that `spec` means, fetched if it is not here."""
        node = self._find(spec).node
        if node.type == "tree":
            text = entries.as_spec(spec)
            raise InputError(f"{text} is a directory; name a file in it as SPEC//path, or use get")
        self._require_whole(node)
        return node

    def _require_whole(self, node: Node) -> None:
        self._fetching(lambda: objects.require_whole(self._root, node), node)

    def cat(self, spec: Spec, out: BinaryIO) -> None:
        """Write a file's bytes to `out`. If they are damaged, it raises before the last MiB."""
        for block in objects.read_blob(self._root, self._file(spec).hash):
            out.write(block)

    def open(self, spec: Spec, *, verify: bool = True) -> BinaryIO:
        """A file's bytes as a seekable, read-only binary file. gc and pack don't disturb it.

        It is hashed first. Without `verify`, it is checked only as `tensor` checks it.
        """
        from runstow.store.core import reading

        return reading.open_file(self._root, self._file(spec).hash, verify=verify)

    def get(self, spec: Spec, destination: PathLike, *, overwrite: bool = False) -> Path:
        """Make a verified, writable copy. Returns where it is."""
        from runstow.store.core.export import export

        node = self._find(spec).node
        target = os.fspath(destination)
        copy = functools.partial(export, self._root, node, target, overwrite=overwrite)
        return Path(self._fetching(copy, node))

    def restore(
        self,
        name: str | Entry,
        destination: PathLike | None = None,
        *,
        at: str | datetime | None = None,
        force: bool = False,
    ) -> "Restored":
        """Bring back all at or below `name`, by default to where it was, verified and durable.

        `at` is a time, such as "3h ago". Only with `force` is a file that differs replaced, as a
        repair that `runstow undo` takes back. An entry that is no snapshot comes back alone.
        """
        from runstow.store.history.snapshots import Snapshot
        from runstow.store.restoring import restorer

        target = None if destination is None else os.fspath(destination)
        when = at.isoformat(timespec="microseconds") if isinstance(at, datetime) else at
        if isinstance(name, Entry):
            if at is not None:
                raise InputError("give an entry or `at`, not both")
            move = entries.as_move(name)
            snapshot = Snapshot.of(move)
            root = opening.open_store(self._root)
            if not snapshot or not entries.is_in_history(root, name):
                return restorer.restore_entry(root, self._origin(), move, target, force=force)
            name = f"ref:{snapshot.run}"
            when = snapshot.time
        return restorer.restore(self._root, self._origin(), name, target, when, force=force)

    def show(self, spec: Spec, *, check: bool = False) -> dict[str, Any]:
        """What `show --json` prints. Only with `check` is more than the headers read."""
        from runstow.store.tensors import show

        found = self._find(spec)
        return self._fetching(lambda: show.show(self._root, found, check=check), found.node)

    def diff(self, old: Spec, new: Spec, *, paths_only: bool = False) -> list[dict[str, Any]]:
        """What `diff --json` prints. Equal content gives an empty list."""
        from runstow.store.tensors.diff import Differ

        one = self._find(old).node
        other = self._find(new).node
        differ = Differ(self._root, fetch=self._require_whole, paths_only=paths_only)
        return self._fetching(lambda: differ.diff(one, other), one, other)

    def tensor(
        self,
        spec: Spec,
        name: str | None = None,
        *,
        rows: slice | range | None = None,
        framework: str = "numpy",
    ) -> Any:
        """One tensor, or some of its rows, for "numpy" or "torch". `show` lists the names.

        For numpy, bfloat16 and the 8-bit floats are widened to float32, and complex32 to complex64.
        """
        from runstow.store.tensors import values

        with objects.open_blob(self._root, self._file(spec).hash) as source:
            tensor = values.choose(source, entries.as_spec(spec), name)
            return values.load(source, tensor, rows, framework)

    def ls(
        self,
        prefix: str = "",
        *,
        unnamed: bool = False,
        sort: str | None = None,
        reverse: bool = False,
        best: bool = False,
    ) -> list[Entry]:
        """The head of each ref whose name starts with `prefix`; for a fork, each of its tips.

        A `prefix` that starts no name is read as a glob. A head that has expired is left out. With
        `unnamed`, it also lists what was put without a ref, whose `ref` is "/" and its hash.
        `sort` is a key of meta: the lowest number is first, or with `reverse`, the highest. With
        `best`, each ref is listed by its entry that sorts first, which may have expired.
        """
        from runstow.store.history import heads

        if best and sort is None:
            raise InputError("best needs a key to sort by")
        root = opening.open_store(self._root)
        prefix = naming.to_prefix(root, prefix).removeprefix("ref:")
        leaf = naming.leaf_before_slash(root, prefix)
        found: list[Entry] = []
        unread: Iterable[Ref]
        if leaf or best:
            unread = leaf or heads.matching(root, prefix, pins=unnamed)
        else:
            found, unread = heads.listed(root, prefix, pins=unnamed)
        for ref in unread:
            try:
                found += heads.entries_of(ref, sort if best else None, highest=reverse)
            except DamageError as error:
                warnings.warn(str(error), DamageWarning, stacklevel=2)
        # A run and its series have the same best entry.
        return heads.in_order(list(dict.fromkeys(found)), sort, reverse=reverse)

    def log(self, name: str | Entry, limit: int | None = None) -> list[Entry]:
        """A ref's entries, newest first. A damaged line gives a warning."""
        return list(itertools.islice(history(self, name), limit))

    def _ref(self, name: str | Entry) -> Ref:
        """A ref that must exist. Its logs are fetched if they are not here."""
        elsewhere = self._origin()
        fetch = elsewhere.fetch_ref if elsewhere else None
        root = opening.open_store(self._root)
        if isinstance(name, Entry):
            ref = Ref.recorded(root, name.ref)
        else:
            ref = naming.ref_to_read(root, name, fetch)
        if elsewhere and not ref.exists():
            elsewhere.fetch_ref(ref.name)
        if not ref.exists():
            raise specs.no_such_ref(ref.name)
        return ref

    def tag(
        self,
        name: str | Entry,
        spec: Spec,
        *,
        expect: str | Entry | None = None,
        message: str = "",
        meta: Mapping[str, Any] | None = None,
    ) -> str:
        """Move the ref `name` to `spec`, whose meta it inherits. Returns the hash.

        With `expect`, only if the ref holds that hash now; "" expects no such ref.
        """
        ref = _ref_to_change(opening.open_store(self._root), name)
        fields = refs.note(message, meta)
        if isinstance(expect, Entry):
            expect = expect.hash or ""
        elif expect:
            expect = specs.parse_hash(expect)
        node, entry = self._find(spec)
        if entry:
            fields["meta"] = entry.record["meta"] | fields["meta"]
            for inherited in ("from", "snapshot"):
                fields[inherited] = entry.record.get(inherited)
            if fields["snapshot"]:
                fields["source"] = entry.record.get("source")
        fields = {key: value for key, value in fields.items() if value}
        self._require_whole(node)
        with locking.keeping(self._root):
            # It is checked again, because gc may have run before the lock was taken.
            objects.require_whole(self._root, node)
            objects.sync_names(self._root, node)
            ref.move("tag", node, fields, expect, differs_in=fields)
        return node.hash

    def rm(self, name: str | Entry, *, recursive: bool = False) -> None:
        """Retire a ref, or let go of a hash that was put without one. `gc` frees the space.

        With `recursive`, it retires every ref at or below `name`. An entry must be the head.
        """
        from runstow.store.history import removing

        root = opening.open_store(self._root)
        if isinstance(name, Entry):
            name = entries.name_to_remove(root, name)
        if recursive:
            removing.remove_all(root, naming.require_named(naming.to_remove(root, name)))
        else:
            removing.remove(specs.find_removable(root, name))

    def du(self, prefix: str = "") -> list["Usage"]:
        """The space that each run at or below `prefix` takes, largest first."""
        from runstow.store.maintenance import run_usage

        root = opening.open_store(self._root)
        return run_usage.by_run(root, naming.to_read(root, prefix))

    def which(self, spec_or_path: PathLike | Entry) -> list["Holder"]:
        """The entries that hold these bytes, or held them, also inside trees."""
        from runstow.store.history import search

        root = opening.open_store(self._root)
        digest = self._hash_to_look_for(spec_or_path)
        return list(search.holders_of(root, digest))

    def _hash_to_look_for(self, spec_or_path: PathLike | Entry) -> str:
        from runstow.store.history import search

        if isinstance(spec_or_path, Entry):
            return entries.hash_of(spec_or_path)
        text = os.fspath(spec_or_path)
        looks_like_path = not isinstance(spec_or_path, str) or text.startswith(("/", "./"))
        if looks_like_path or os.path.exists(text):
            return search.identify(self._root, os.path.realpath(text)).hash
        return self._hash_even_if_gone(text)

    def _hash_even_if_gone(self, spec: str) -> str:
        if names.is_hash(spec):
            return spec
        try:
            return self.hash(spec)
        except specs.KnownExpiredError as error:
            return error.hash

    def verify(self, *, repair: bool = False) -> "Verified":
        """Hash all that is stored. With `repair`, quarantine damage and heal what can be."""
        from runstow.store.maintenance import heal, verify

        root = opening.open_store(self._root)
        if repair:
            from runstow.store.packs.encoding import rebuild_piece

            return heal.repair(root, self._origin(), rebuild_piece)
        result, _marks = verify.verify(root)
        return result

    def gc(
        self,
        prefix: str = "",
        *,
        keep_last: int | None = None,
        keep_within: float | None = None,
        grace: float = GRACE_SECONDS,
        dry_run: bool = False,
    ) -> "Collected":
        """Expire old entries at or below `prefix`, and free space. Times are seconds."""
        from runstow.store.maintenance import gc, retention

        if keep_last is not None and keep_last < 1:
            raise InputError(f"keep_last must be 1 or more, but it is {keep_last}")
        if grace < 0 or (keep_within is not None and keep_within < 0):
            raise InputError("grace and keep_within are times, and may not be negative")
        rule = retention.by_hand(keep_last, keep_within, grace)
        root = opening.open_store(self._root)
        prefix = naming.to_remove(root, prefix)
        return gc.collect(root, rule, prefix.removeprefix("ref:"), grace, dry_run=dry_run)

    def pack(self, prefix: str = "", *, everything: bool = False) -> "Packed":
        """Shrink stored files. Heads and recently resolved ones stay plain, unless `everything`."""
        from runstow.store.packs.packer import Packer

        root = opening.open_store(self._root)
        return Packer(root, everything=everything).run(naming.to_read(root, prefix))

    def push(self, url: str | None = None, prefix: str = "") -> "Transferred":
        """Send what the remote lacks of the refs whose names start with `prefix`."""
        from runstow.store.remotes import transfer

        root = opening.open_store(self._root)
        url = self._url(url)
        prefix = naming.to_prefix(root, prefix)
        if transfer.is_reported(root, url, prefix):
            return transfer.push_and_report(root, url).sent
        return transfer.push(root, url, prefix).sent

    def pull(
        self, url: str | None = None, prefix: str = "", *, refs_only: bool = False
    ) -> "Transferred":
        """Fetch what this store lacks. With `refs_only`, content comes when it is asked for."""
        from runstow.store.remotes import transfer

        prefix = naming.to_pull(self._root, prefix)
        return transfer.pull(self._root, self._url(url), prefix, refs_only=refs_only)

    def _url(self, url: str | None) -> str:
        found = url or self._remote or setting.configured(self._root)
        if found:
            return os.fspath(found)
        raise InputError("no remote: give its URL, or record one with `runstow remote URL`")


def _ref_to_change(root: Root, name: str | Entry) -> Ref:
    return naming.ref_to_change(root, entries.as_name(root, name))


def root_of(store: Store) -> Root:
    """A store's root, for `repository`, through which the rest of runstow uses a `Store`."""
    return store._root


def browser_of(store: Store) -> "Browser":
    """A store's paths, for `filesystem`."""
    from runstow.store.browsing import Browser

    return Browser(store._root, store._origin)


def id_of(store: Store) -> str:
    """The id that an open store writes into its own entries."""
    return store._root.id


def lineage(store: Store, made_from: Spec | Iterable[Spec]) -> Record:
    """The field of an entry that says what it was made from."""
    inputs = [made_from] if isinstance(made_from, str | Entry) else list(made_from)
    if not inputs:
        return {}
    return {"from": [{"spec": entries.as_spec(spec), "hash": store.hash(spec)} for spec in inputs]}


def history(store: Store, name: str | Entry) -> Iterator[Move]:
    """Like `Store.log`, but one entry at a time, and with all that each records."""
    for item in store._ref(name).standing():
        if isinstance(item, Move):
            yield item
        else:
            warnings.warn(f"{item}; run `runstow verify`", DamageWarning, stacklevel=3)

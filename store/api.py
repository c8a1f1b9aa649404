"""`Store`: what programs call. Heavy modules are imported by the methods that need them."""

import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from runstow.store import disk, names, objects, refs, specs, views
from runstow.store.entry import Entry, Move
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.records import Record
from runstow.store.refs import Ref
from runstow.store.root import Root
from runstow.store.trees import Node

if TYPE_CHECKING:
    from runstow.store.search import Holder

PathLike = str | os.PathLike[str]


class Store:
    """The store at `path`, else at $RUNSTOW_STORE, else at $XDG_DATA_HOME/runstow.

    The first write creates it. One object may be used from many threads and forked processes.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self._root = Root(None if path is None else os.fspath(path))

    def __repr__(self) -> str:
        return f"Store({self._root.path!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._root.path,)

    @property
    def path(self) -> Path:
        return Path(self._root.path)

    def init(self, *, shared: bool = False) -> None:
        """Create the store now: private, or with `shared`, open to the directory's group."""
        if self._root.create(shared).shared != shared and shared:
            raise InputError(f"the store at {self.path} exists and is private; name a new one")

    def put(
        self,
        source: PathLike | BinaryIO,
        ref: str | None = None,
        *,
        message: str = "",
        meta: Mapping[str, Any] | None = None,
        name: str | None = None,
        made_from: Iterable[str] = (),
    ) -> str:
        """Store a file, a directory or a binary stream, durably. Returns its hash.

        `name` replaces the file name that `resolve` gives it. `made_from` are specs of its inputs.
        """
        from runstow.store import intake
        from runstow.store.batch import Batch

        root, fields = self._root, refs.note(message, meta)
        target = None if ref is None else Ref(root, ref)
        if name is not None and (problem := names.part_problem(name)):
            raise InputError(f"{name!r} is no file name: {problem}")
        if inputs := [made_from] if isinstance(made_from, str) else list(made_from):
            fields["from"] = [{"spec": spec, "hash": self.hash(spec)} for spec in inputs]

        def record(node: Node) -> str:
            named = node._replace(name=name or node.name)
            if not (target or Ref.pin(root, node.hash)).move("put", named, fields):
                _warn_if_note_is_lost(target, fields)
            return node.hash

        if not isinstance(source, str | os.PathLike):
            with Batch(root.create()) as batch:
                node = batch.add_stream(iter(lambda: source.read(disk.BLOCK_BYTES), b""))
                with batch.committed():
                    return record(node._replace(name=os.path.basename(ref or "")))
        os.stat(source)  # a typo must not create a store
        fields["source"] = path = os.path.realpath(source)
        if path == root.path or (names.is_within(path, root.path) and not self._is_view(path)):
            raise InputError(f"{os.fspath(source)} is inside the store")
        name = name or os.path.basename(os.path.abspath(source))
        return intake.take(root.create(), path, record)

    def _is_view(self, path: str) -> bool:
        return names.is_within(os.path.dirname(path), self._root.at("views"))

    def _find(self, spec: str, content: bool = True) -> specs.Found:
        return specs.find(self._root.open(), spec)

    def hash(self, spec: str) -> str:
        """The full hash that `spec` means now."""
        return self._find(spec, content=False).node.hash

    def resolve(self, spec: str, *, verify: bool = False) -> Path:
        """A read-only path, safe from gc for 24 hours. With `verify`, every byte is hashed."""
        return Path(views.view(self._root, self._find(spec).node, verify))

    def cat(self, spec: str, out: BinaryIO) -> None:
        """Write a file's bytes to `out`. If they are damaged, it raises before the last MiB."""
        node = self._find(spec).node
        if node.type == "tree":
            raise InputError(f"{spec} is a directory; name a file in it as SPEC//path, or use get")
        for block in objects.read_blob(self._root, node.hash):
            out.write(block)

    def get(self, spec: str, destination: PathLike, *, overwrite: bool = False) -> Path:
        """Make a verified, writable copy. Returns where it is."""
        from runstow.store.export import export

        return Path(export(self._root, self._find(spec).node, os.fspath(destination), overwrite))

    def ls(self, prefix: str = "") -> list[Entry]:
        """The head of each ref whose name starts with `prefix`; for a fork, each of its tips."""
        heads: list[Entry] = []
        for ref in refs.each(self._root.open(), prefix):
            try:
                heads += {tip.hash: tip for tip in ref.tips() if tip.hash}.values()
            except DamageError as error:
                warnings.warn(str(error), DamageWarning, stacklevel=2)
        return sorted(heads, key=lambda entry: entry.ref)

    def log(self, name: str, limit: int | None = None) -> list[Entry]:
        """A ref's entries, newest first. A damaged line gives a warning."""
        return list(itertools.islice(self._history(name), limit))

    def _history(self, name: str) -> Iterator[Move]:
        for item in self._ref(name).history():
            if isinstance(item, Move):
                yield item
            else:
                warnings.warn(f"{item}; run `runstow verify`", DamageWarning, stacklevel=3)

    def _ref(self, name: str) -> Ref:
        ref = Ref(self._root.open(), name.removeprefix("ref:"))
        if not ref.exists():
            raise NotFoundError(f"no ref {ref.name!r}; `runstow ls` lists the refs")
        return ref

    def tag(
        self,
        name: str,
        spec: str,
        *,
        expect: str | None = None,
        message: str = "",
        meta: Mapping[str, Any] | None = None,
    ) -> str:
        """Move the ref `name` to `spec`, whose meta it inherits. Returns the hash.

        With `expect`, only if the ref holds that hash now; "" expects no such ref.
        """
        ref, fields = Ref(self._root.open(), name), refs.note(message, meta)
        if expect:
            expect = expect.removeprefix("blake3:").lower()
            if not re.fullmatch("[0-9a-f]{8,64}", expect):
                raise InputError(f"{expect!r} is no hash: it takes 8 to 64 hex digits")
        node, entry = self._find(spec)
        if entry:
            fields["meta"] = entry.record["meta"] | fields["meta"]
            fields |= {"from": entry.record["from"]} if "from" in entry.record else {}
        with self._root.keeping():
            objects.require_whole(self._root, node)
            objects.sync_names(self._root, node)
            ref.move("tag", node, {key: value for key, value in fields.items() if value}, expect)
        return node.hash

    def rm(self, name: str) -> None:
        """Retire a ref, or let go of a hash that was put without one. `gc` frees the space."""
        ref = self._removable(name)
        with self._root.keeping():
            self._root.even_if_full(lambda: ref.move("rm", None, {}))

    def _removable(self, name: str) -> Ref:
        root, prefix = self._root.open(), name.removeprefix("blake3:").lower()
        choices = [] if name.startswith("blake3:") else [Ref(root, name.removeprefix("ref:"))]
        if is_hash := re.fullmatch("[0-9a-f]{8,64}", prefix):
            choices += refs.pins(root, prefix)
        live = [ref for ref in choices if (top := next(ref.history(), None)) and _is_live(ref, top)]
        if len(live) > 1:
            raise InputError(f"{name} is ambiguous: write ref:NAME, or blake3: and more digits")
        if live:
            return live[0]
        if is_hash and objects.with_prefix(root, prefix):
            raise NotFoundError(f"{name} is not kept by a put without a ref; see `runstow which`")
        raise NotFoundError(f"no ref {name!r}; `runstow ls` lists the refs")

    def which(self, spec_or_path: PathLike) -> list["Holder"]:
        """The entries that hold these bytes, or held them, also inside trees."""
        from runstow.store import search

        root, text = self._root.open(), os.fspath(spec_or_path)
        if not os.path.exists(text) and isinstance(spec_or_path, str):
            digest = text if names.is_hash(text) else self.hash(text)
        else:
            digest = search.identify(root, os.path.realpath(text)).hash
        return list(search.holders(root, digest))


class DamageWarning(UserWarning):
    """A listing goes on past a damaged line of a log."""


def _is_live(ref: Ref, newest: object) -> bool:
    return not isinstance(newest, Move) or any(tip.hash for tip in ref.tips())


def _warn_if_note_is_lost(ref: Ref | None, fields: Record) -> None:
    head = next(ref.moves(), None) if ref else None
    notes = [key for key in ("message", "meta", "from") if fields.get(key)]
    if head and any(fields[key] != head.record.get(key) for key in notes):
        warnings.warn(
            f"{head.ref} already holds these bytes, so no entry was added;"
            " `runstow tag` records a new message or meta",
            stacklevel=2,
        )

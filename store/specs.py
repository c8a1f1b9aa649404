"""Specs: the ways to name content, and finding what one means.

A spec is a hash, a ref, or a ref with a selector; after any of them may come `//` and a path.
A name that is no ref stands for a path in the snapshot of the run around it.
"""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from runstow.store.core import file_names, objects
from runstow.store.core.names import is_hash
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import ExpiredError, InputError, NotFoundError, RunstowError
from runstow.store.history import refs
from runstow.store.history.elsewhere import Elsewhere
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.system.paths import is_within
from runstow.store.system.text import count, shell_word

MAX_SPEC_CHARS = 8192
_MAX_SYMLINKS = 40
_HASH_PREFIX = re.compile("[0-9a-fA-F]{8,64}")
# A selector that ends the spec, or that the path follows.
_SELECTOR = re.compile(r"@\{(?P<text>(?:(?!@\{).)*?)\}(?=//|\Z)", re.DOTALL)


class Found(NamedTuple):
    """What a spec means, and the entry that it named, if it named a whole one."""

    node: Node
    entry: Move | None = None


class KnownExpiredError(ExpiredError):
    """An expired entry whose hash is known, so that `which` can still look for it."""

    def __init__(self, message: str, digest: str = "") -> None:
        super().__init__(message)
        self.hash = digest


# A ref that a spec could name, and the text of its selector if it has one.
_Reading = tuple[Ref, str | None]


def split(spec: str) -> tuple[str, list[str]]:
    """The spec before `//`, and the path after it. A selector's value may hold `//` too."""
    if len(spec) > MAX_SPEC_CHARS:
        raise InputError(f"a spec is over the limit of {MAX_SPEC_CHARS:,} characters")
    base, _, inner = spec.partition("//")
    selector = _SELECTOR.search(spec)
    if selector and selector.start() < len(base) and "=" in selector["text"]:
        base = spec[: selector.end()]
        inner = spec[selector.end() :]
    path = _parts_of(inner)
    if ".." in path:
        raise InputError(f"{spec!r} climbs out of its tree with '..'")
    return base, path


def _parts_of(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def parse_hash(text: str) -> str:
    """The digits of a hash or of its start, which may be written after `blake3:`."""
    digits = text.removeprefix("blake3:")
    if not _HASH_PREFIX.fullmatch(digits):
        raise InputError(f"{text!r} is not a hash; give 8 to 64 hex digits")
    return digits.lower()


def no_such_ref(name: str, hint: str = "") -> NotFoundError:
    return NotFoundError(f"no ref {name!r}{hint}; `runstow ls` lists the refs")


def find(root: Root, spec: str, elsewhere: Elsewhere | None = None) -> Found:
    """What `spec` means now. Only what is needed to tell is fetched from `elsewhere`."""
    base, path = split(os.fspath(spec))
    try:
        found = _find_base(root, base, elsewhere)
    except ExpiredError:
        raise
    except (InputError, NotFoundError):
        respelled = _with_name_of_path(root, base)
        if respelled == base:
            raise
        found = _find_base(root, respelled, elsewhere)
    if not path:
        return found
    return Found(_descend(root, found.node, path, base, elsewhere))


def _with_name_of_path(root: Root, base: str) -> str:
    """A spec without a path, in which `./runs/a`, `runs/a/` or a path has become a ref's name."""
    from runstow.store import naming

    if naming.is_ref(root, base):
        return base
    selector = _SELECTOR.search(base)
    typed = base[: selector.start()] if selector else base
    name = naming.require_named(naming.to_read(root, typed))
    if name == typed:
        return base
    return "ref:" + name.removeprefix("ref:") + base.removeprefix(typed)


def _find_base(root: Root, base: str, elsewhere: Elsewhere | None) -> Found:
    """What a spec without a path means. One with two meanings is refused."""
    if base.startswith("blake3:"):
        return _find_hash(root, parse_hash(base), elsewhere)
    must_be_ref = base.startswith("ref:")
    name = base.removeprefix("ref:")
    may_be_hash = not must_be_ref and _HASH_PREFIX.fullmatch(name)
    readings = list(_readings(root, name))
    present = _existing(readings)
    if not present and may_be_hash:
        return _find_hash(root, name.lower(), elsewhere)
    if not present and elsewhere:
        for ref, _ in readings:
            elsewhere.fetch_ref(ref.name)
        present = _existing(readings)
    if not present:
        ref, selector = readings[-1]
        found = _find_in_run(ref, selector, elsewhere)
        if found is None:
            raise no_such_ref(ref.name, _hint_for_missing(ref, name))
        return found
    if may_be_hash and objects.with_prefix(root, name.lower()):
        raise InputError(f"{name} is ambiguous: write ref:{name} or blake3:{name}")
    if len(present) > 1 and not must_be_ref:
        other, _ = present[-1]
        raise InputError(
            f"{name!r} is ambiguous: it is a ref, and an entry of {other.name!r};"
            " write ref: before it to mean the ref, or give the entry's hash"
        )
    ref, selector = present[0]
    entry = _entry_of(ref, selector, elsewhere)
    if selector is None and _may_be_outdated(entry):
        with suppress(NotFoundError):
            found = _find_in_newer_snapshot(root, entry, elsewhere)
            if found:
                return found
    if selector is None:
        _warn_if_outgrown(root, entry)
    _warn_if_incomplete(entry, "")
    return _content_of(root, entry, base, elsewhere)


def _find_in_run(ref: Ref, selector: str | None, elsewhere: Elsewhere | None) -> Found | None:
    """What a name that is no ref means. None if no snapshot is around it."""
    from runstow.store.history import runs

    root = ref.root
    around = runs.newest_around(root, ref.name)
    if around is None and elsewhere:
        for other, _ in runs.refs_around(root, ref.name):
            elsewhere.fetch_ref(other.name)
        around = runs.newest_around(root, ref.name)
    if around is None:
        return None
    newest, path = around
    entry = _entry_of(Ref(root, newest.move.ref), selector, elsewhere)
    return _find_in_snapshot(root, entry, path, elsewhere, selector)


def _find_in_snapshot(
    root: Root, entry: Move, path: str, elsewhere: Elsewhere | None, selector: str | None = None
) -> Found:
    spec = entry.ref if selector is None else f"{entry.ref}@{{{selector}}}"
    whole = _content_of(root, entry, spec, elsewhere)
    found = whole
    if path:
        label = f"the snapshot {spec}"
        found = Found(_descend(root, whole.node, _parts_of(path), label, elsewhere))
    _warn_if_incomplete(entry, path)
    return found


def _may_be_outdated(head: Move) -> bool:
    """Whether the agent has stopped moving this ref, though its path may live on in a run."""
    if head.op != "agent" or head.kept:
        return False
    return head.expired or "snapshot" in head.record or "deleted" in head.record


def _find_in_newer_snapshot(root: Root, head: Move, elsewhere: Elsewhere | None) -> Found | None:
    from runstow.store.history import runs

    around = runs.newest_around(root, head.ref)
    if around is None:
        return None
    snapshot, path = around
    # A deleted file gets its entry late, when its path may have been used again already.
    is_older = snapshot.time <= head.record["time"] and "deleted" not in head.record
    if not path or is_older:
        return None
    return _find_in_snapshot(root, snapshot.move, path, elsewhere)


def _warn_if_outgrown(root: Root, head: Move) -> None:
    """The agent stops moving a log's own ref at a limit of size, and snapshots go on."""
    node = head.node
    if head.op != "agent" or node is None or node.kind != "file":
        return
    from runstow.store.history import checkpoint_names, runs

    if not checkpoint_names.is_setting_or_log(node.name):
        return
    with suppress(RunstowError):
        around = runs.newest_around(root, head.ref)
        if around is None or around[0].time <= head.record["time"]:
            return
        snapshot, path = around
        if _descend(root, snapshot.node, _parts_of(path), head.ref, None).size > node.size:
            spec = shell_word(f"{snapshot.move.ref}//{path}")
            warnings.warn(f"a newer snapshot has more of {head.ref}, as {spec}", stacklevel=2)


def _warn_if_incomplete(entry: Move, path: str) -> None:
    """Warn of the subfolders of `path` that a snapshot leaves to snapshots of their own."""
    if "snapshot" not in entry.record:
        return
    from runstow.store.history.snapshots import Snapshot

    snapshot = Snapshot.of(entry)
    apart = [folder for folder in snapshot.apart if is_within(folder, path)] if snapshot else []
    if snapshot and apart:
        name = shell_word(f"{snapshot.run}/{path}".removesuffix("/"))
        warnings.warn(
            f"{name} comes without {count(len(apart), 'folder')}, such as {apart[0]!r}, stored as"
            f" runs of their own; `runstow restore {name} DEST` gives all",
            stacklevel=2,
        )


def _readings(root: Root, text: str) -> Iterator[_Reading]:
    """The refs that `text` could name: as a whole, and then with a selector."""
    name, opener, rest = text.rpartition("@{")
    has_selector = opener and rest.endswith("}")
    try:
        yield Ref(root, text), None
    except InputError:
        if not has_selector:
            raise
    if has_selector:
        yield Ref(root, name), rest.removesuffix("}")


def _existing(readings: list[_Reading]) -> list[_Reading]:
    return [(ref, selector) for ref, selector in readings if ref.exists()]


def _hint_for_missing(ref: Ref, typed: str) -> str:
    """A remark on what the user may have meant, or ""."""
    folder = os.path.dirname(ref.name)
    while folder:
        head = next(Ref(ref.root, folder).moves(), None)
        if head and head.hash and "snapshot" not in head.record:
            return f" (inside a directory, write {folder}/{typed.removeprefix(folder)})"
        folder = os.path.dirname(folder)
    if re.fullmatch("[0-9a-f]{4,7}", typed):
        return " (a hash needs 8 digits or more)"
    return ""


def _entry_of(ref: Ref, selector: str | None, elsewhere: Elsewhere | None) -> Move:
    if selector is not None:
        from runstow.store.history import selectors

        return selectors.select(ref, selector, elsewhere)
    head = ref.head()
    if head is None:
        raise NotFoundError(f"no ref {ref.name!r}")
    return head


def _content_of(root: Root, entry: Move, spec: str, elsewhere: Elsewhere | None) -> Found:
    """An entry's content. Refuses an `rm`, and an expired entry unless `elsewhere` still has it."""
    node = entry.node
    if node is None:
        name = spec.removeprefix("ref:")
        before = shell_word(f"{entry.ref}@{{1}}")
        raise NotFoundError(f"{name} was removed; until gc frees it, the last content is {before}")
    if entry.expired and not (elsewhere and elsewhere.hashes(node.hash)):
        message = f"{spec} has expired"
        if objects.kind_of(root, node.hash):
            message += f"; its content is still here as {node.hash[:12]}"
        raise KnownExpiredError(message, node.hash)
    return Found(node, entry)


def _find_hash(root: Root, prefix: str, elsewhere: Elsewhere | None) -> Found:
    matches = {prefix} if is_hash(prefix) else objects.with_prefix(root, prefix)
    if not matches and elsewhere:
        matches = elsewhere.hashes(prefix)
    if len(matches) > 1:
        starts = sorted(match[: len(prefix) + 4] for match in matches)
        choices = ", ".join(starts[:4])
        raise InputError(f"{prefix} is ambiguous: it starts {choices}; give more digits")
    if matches:
        (digest,) = matches
        node = objects.node_of(root, digest)
        if node is None and elsewhere and elsewhere.hashes(digest):
            elsewhere.fetch(digest, members=False)
            node = objects.node_of(root, digest)
        if node:
            return Found(node._replace(name=_name_of(root, digest)))
    raise _why_absent(root, prefix)


def _why_absent(root: Root, prefix: str) -> NotFoundError:
    """The error for a hash that has no content: it has expired, is lost, or was never known."""
    entries = [move for move in _all_moves(root) if move.hash and move.hash.startswith(prefix)]
    if not entries:
        return NotFoundError(f"no content has the hash {prefix}")
    if all(move.expired for move in entries):
        return KnownExpiredError(f"{prefix[:12]} has expired", entries[0].hash or "")
    return objects.missing(prefix)


def _all_moves(root: Root) -> Iterator[Move]:
    for ref in refs.each(root, pins=True):
        yield from ref.moves()


def _name_of(root: Root, digest: str) -> str:
    """The file name for a hash. If their cache was deleted, it is first rebuilt from the logs."""
    name = file_names.name_of(root, digest)
    if name or file_names.is_complete(root):
        return name
    if os.access(root.path, os.W_OK):
        for move in _all_moves(root):
            node = move.node
            if node:
                file_names.note_name(root, node)
        file_names.mark_complete(root)
    return file_names.name_of(root, digest)


def _descend(
    root: Root, top: Node, path: list[str], base: str, elsewhere: Elsewhere | None
) -> Node:
    """Follow `path`, and symlinks as long as they stay inside the tree."""
    whole_path = "/".join(path)
    leads_out = f"{whole_path!r} is a symlink that leads out of {base}"
    trail = [top]
    remaining = list(reversed(path))
    symlinks = 0
    while remaining:
        part = remaining.pop()
        folder = trail[-1]
        if folder.type != "tree":
            raise InputError(f"{folder.name or base} is a file: nothing is inside it")
        if part == "..":
            trail.pop()
            if not trail:
                raise InputError(leads_out)
            continue
        child = _child_of(root, folder, part, elsewhere)
        if child is None:
            raise NotFoundError(f"{base} has no {whole_path!r}")
        if child.type != "link":
            trail.append(child)
            continue
        symlinks += 1
        if child.target.startswith("/") or symlinks > _MAX_SYMLINKS:
            raise InputError(leads_out)
        remaining += reversed(_parts_of(child.target))
    return trail[-1]


def _child_of(root: Root, folder: Node, name: str, elsewhere: Elsewhere | None) -> Node | None:
    if elsewhere:
        elsewhere.fetch(folder.hash, members=False)
    return next((node for node in objects.read_tree(root, folder.hash) if node.name == name), None)


def find_removable(root: Root, name: str) -> Ref:
    """What `rm NAME` means: a ref, or the pin of a hash that was put without one."""
    from runstow.store import naming
    from runstow.store.history.removing import may_hold_content

    prefix = os.fspath(name).removeprefix("blake3:").lower()
    name = naming.require_named(naming.to_remove(root, name))
    may_be_hash = _HASH_PREFIX.fullmatch(prefix)
    candidates = []
    if not name.startswith("blake3:"):
        candidates.append(Ref.typed(root, name))
    if may_be_hash:
        candidates += refs.pins(root, prefix)
    removable = [ref for ref in candidates if may_hold_content(ref)]
    if len(removable) > 1:
        raise InputError(f"{name} is ambiguous: write ref:NAME, or blake3: and more digits")
    if removable:
        return removable[0]
    if may_be_hash and objects.with_prefix(root, prefix):
        raise NotFoundError(f"{name} is not kept by a put without a ref; see `runstow which`")
    raise no_such_ref(name)

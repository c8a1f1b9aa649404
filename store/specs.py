"""Specs: the ways to name content, and finding what one means."""

import os
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Protocol

from runstow.store.core import file_names, objects
from runstow.store.core.names import is_hash
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import ExpiredError, InputError, NotFoundError
from runstow.store.history import meta, refs
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.history.refs import Ref
from runstow.store.system.text import CalendarError, parse_duration, shell_word

MAX_SPEC_CHARS = 8192
_PREFIX = re.compile("[0-9a-fA-F]{8,64}")
_SELECTOR = re.compile(r"@\{((?:(?!@\{).)*?)\}(?=//|\Z)", re.DOTALL)


class Found(NamedTuple):
    node: Node
    entry: Move | None = None


class KnownExpiredError(ExpiredError):
    def __init__(self, message: str, digest: str = "") -> None:
        super().__init__(message)
        self.hash = digest


class Elsewhere(Protocol):
    """A place to ask for what this store lacks."""

    def hashes(self, prefix: str) -> set[str]: ...

    def fetch_ref(self, name: str) -> None: ...

    def fetch(self, digest: str, members: bool) -> None: ...

    def fetch_plain(self, digest: str) -> None: ...


def split(spec: str) -> tuple[str, list[str]]:
    """The spec before `//`, and the path after it. A selector's value may hold `//` too."""
    if len(spec) > MAX_SPEC_CHARS:
        raise InputError(f"a spec is over the limit of {MAX_SPEC_CHARS:,} characters")
    base, _, inner = spec.partition("//")
    if (match := _SELECTOR.search(spec)) and match.start() < len(base) and "=" in match[1]:
        base, inner = spec[: match.end()], spec[match.end() :]
    path = [part for part in inner.split("/") if part not in ("", ".")]
    if ".." in path:
        raise InputError(f"{spec!r} climbs out of its tree with '..'")
    return base, path


def find(root: Root, spec: str, elsewhere: Elsewhere | None = None) -> Found:
    base, path = split(spec)
    found = _find_base(root, base, elsewhere)
    return Found(_descend(root, found.node, path, base, elsewhere)) if path else found


def _readings(root: Root, base: str) -> Iterator[tuple[Ref, str | None]]:
    """The refs that `base` could name: whole, or with a selector."""
    name, at, selector = base.rpartition("@{")
    has_selector = at and selector.endswith("}")
    try:
        yield Ref(root, base), None
    except InputError:
        if not has_selector:
            raise
    if has_selector:
        yield Ref(root, name), selector[:-1]


def _find_base(root: Root, base: str, elsewhere: Elsewhere | None) -> Found:
    if base.startswith("blake3:"):
        if not _PREFIX.fullmatch(prefix := base.removeprefix("blake3:")):
            raise InputError(f"{base!r} is no hash: it takes 8 to 64 hex digits")
        return _find_hash(root, prefix.lower(), elsewhere)
    is_forced, name = base.startswith("ref:"), base.removeprefix("ref:")
    readings = list(_readings(root, name))
    may_be_hash = not is_forced and _PREFIX.fullmatch(name)
    present = [reading for reading in readings if reading[0].exists()]
    if may_be_hash and not present:
        return _find_hash(root, name.lower(), elsewhere)
    if not present and elsewhere:
        for ref, _ in readings:
            elsewhere.fetch_ref(ref.name)
        present = [reading for reading in readings if reading[0].exists()]
    if not present:
        short = " (a hash needs 8 digits or more)" if re.fullmatch("[0-9a-f]{4,7}", name) else ""
        parts = readings[-1][0].name.split("/")
        for top in filter(
            lambda t: Ref(root, t).exists(), ("/".join(parts[:n]) for n in range(1, len(parts)))
        ):
            short = f" (inside a directory, write {top}/{name[len(top) :]})"
        raise NotFoundError(f"no ref {readings[-1][0].name!r}{short}; `runstow ls` lists the refs")
    if may_be_hash and objects.with_prefix(root, name.lower()):
        raise InputError(f"{name} is ambiguous: write ref:{name} or blake3:{name}")
    if len(present) > 1 and not is_forced:
        raise InputError(
            f"{name!r} is ambiguous: it is a ref, and an entry of {present[1][0].name!r};"
            " put ref: before the one, or give the other's hash"
        )
    entry = _select(*present[0])
    if (node := entry.node) is None:
        before = shell_word(f"{entry.ref}@{{1}}")
        raise NotFoundError(f"{name} was removed; until gc frees it, the last content is {before}")
    if entry.expired:
        _refuse_expired(root, base, node, elsewhere)
    return Found(node, entry)


def _refuse_expired(root: Root, spec: str, node: Node, elsewhere: Elsewhere | None) -> None:
    if not (elsewhere and elsewhere.hashes(node.hash)):
        still = f"; its content is still here as {node.hash[:12]}"
        raise KnownExpiredError(
            f"{spec} has expired{still if objects.kind_of(root, node.hash) else ''}", node.hash
        )


def _find_hash(root: Root, prefix: str, elsewhere: Elsewhere | None) -> Found:
    matches = {prefix} if is_hash(prefix) else objects.with_prefix(root, prefix)
    if not matches and elsewhere:
        matches = elsewhere.hashes(prefix)
    if len(matches) > 1:
        choices = ", ".join(sorted(match[: len(prefix) + 4] for match in matches)[:4])
        raise InputError(f"{prefix} is ambiguous: it starts {choices}; give more digits")
    for digest in matches:
        node = objects.node_of(root, digest)
        if node is None and elsewhere and elsewhere.hashes(digest):
            elsewhere.fetch(digest, members=False)
            node = objects.node_of(root, digest)
        if node:
            return Found(node._replace(name=_name_of(root, digest)))
    moves = (move for ref in refs.each(root, pins=True) for move in ref.moves())
    naming = [move for move in moves if move.hash and move.hash.startswith(prefix)]
    if naming and all(move.expired for move in naming):
        raise KnownExpiredError(f"{prefix[:12]} has expired", naming[0].hash or "")
    if naming:
        raise objects.missing(prefix)
    raise NotFoundError(f"no content has the hash {prefix}")


def _name_of(root: Root, digest: str) -> str:
    name = file_names.name_of(root, digest)
    if not name and not file_names.is_complete(root):
        if os.access(root.path, os.W_OK):
            for ref in refs.each(root, pins=True):
                for node in filter(None, (move.node for move in ref.moves())):
                    file_names.note_name(root, node)
            file_names.mark_complete(root)
        name = file_names.name_of(root, digest)
    return name


def _select(ref: Ref, selector: str | None) -> Move:
    if selector == "0":
        ref.tips()  # a lost head must not make the entry before it count as the newest
    if selector is None:
        if head := ref.head():
            return head
        raise NotFoundError(f"no ref {ref.name!r}")
    is_wanted = parse_selector(selector)
    for index, item in enumerate(ref.standing()):
        if isinstance(item, BadLine):
            raise ref.damage(item)
        if is_wanted(index, item):
            return item
    raise NotFoundError(
        f"{ref.name} has no entry @{{{selector}}}; see `runstow log {shell_word(ref.name)}`"
    )


def parse_selector(selector: str) -> Callable[[int, Move], bool]:
    if re.fullmatch("[0-9]{1,18}", selector):
        return lambda index, _: index == int(selector)
    if "=" in selector:
        key, _, text = selector.partition("=")
        values = (meta.parse_value(text), text)
        return lambda _, move: (
            key in move.record["meta"]
            and any(_equal(move.record["meta"][key], value) for value in values)
        )
    try:
        if selector.endswith("ago"):
            seconds = parse_duration(selector.removesuffix("ago").strip())
            moment = datetime.now(UTC) - timedelta(seconds=seconds)
        else:
            moment = datetime.fromisoformat(selector)
            if re.search(r"\d:\d\d:\d\d(?![.,\d])", selector):  # all of the second that log shows
                moment += timedelta(microseconds=999_999)
        limit = refs.stamp(moment)
    except CalendarError:
        raise
    except (ValueError, OverflowError, OSError):
        raise InputError(
            f"@{{{selector}}} is no selector: write it like @{{2}}, @{{step=1200}}, @{{3h ago}}"
            " or @{2026-01-05 14:00}"
        ) from None
    return lambda _, move: bool(move.record["time"] <= limit)


def _equal(one: object, other: object) -> bool:
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _descend(
    root: Root, node: Node, path: list[str], base: str, elsewhere: Elsewhere | None
) -> Node:
    """Follow `path`, and symlinks as long as they stay inside the tree."""
    trail, todo, links = [node], path[::-1], 0
    while todo:
        part, folder = todo.pop(), trail[-1]
        if folder.type != "tree":
            raise InputError(f"{folder.name or base} is a file: nothing is inside it")
        if part == "..":
            trail.pop()
        else:
            if elsewhere:
                elsewhere.fetch(folder.hash, members=False)
            child = next((n for n in objects.read_tree(root, folder.hash) if n.name == part), None)
            if child is None:
                raise NotFoundError(f"{base} has no {'/'.join(path)!r}")
            if child.type != "link":
                trail.append(child)
                continue
            links += 1
            todo += [p for p in reversed(child.target.split("/")) if p not in ("", ".")]
            trail = [] if child.target.startswith("/") or links > 40 else trail
        if not trail:
            raise InputError(f"{'/'.join(path)!r} is a symlink that leads out of {base}")
    return trail[-1]

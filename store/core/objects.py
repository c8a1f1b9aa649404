"""Finding and reading blobs and trees, checked against their hashes."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

from blake3 import blake3

from runstow.store.core import trees
from runstow.store.core.caches import Cache
from runstow.store.core.names import is_hash
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import (
    DamageError,
    FormatError,
    InputError,
    NotFoundError,
    ObjectDamageError,
)
from runstow.store.system import disk, progress
from runstow.store.system.source import FileSource, Source, digest_of, hash_file, read_small

AREAS = {"blobs": "file", "trees": "tree", "packs": "file"}
_BILLION = 10**9


def area_of(kind: str) -> str:
    return "trees" if kind == "tree" else "blobs"


def seal(file: int | str, size: int) -> None:
    """Date a file so that any later write or cut shows in one stat."""
    stamp = (int(time.time()) - 1) * _BILLION + (size + 123_456_789) % _BILLION
    os.utime(file, ns=(stamp, stamp))


def is_sealed(status: os.stat_result) -> bool:
    return status.st_mtime_ns % _BILLION == (status.st_size + 123_456_789) % _BILLION


def damaged(root: Root, digest: str, why: str = "its bytes have another hash") -> DamageError:
    """Break the object's seal, so that `resolve` refuses it and the next `put` replaces it."""
    for area in AREAS:
        try:
            os.utime(root.object_path(area, digest))
        except PermissionError:  # another user's
            Cache[Any](root, f"suspects/{digest}").write(True)
        except OSError:
            continue
    return ObjectDamageError.of(digest, why)


def is_suspect(root: Root, digest: str) -> bool:
    """Whether damage was seen that could not be marked on the file. Then no seal counts."""
    return root.shared and os.path.exists(root.at(f"cache/suspects/{digest}"))


def missing(digest: str) -> NotFoundError:
    return NotFoundError(f"{digest[:12]} is not in the store; `runstow verify` says what is lost")


def kind_of(root: Root, digest: str) -> str | None:
    for area, kind in AREAS.items():
        if root.has(area, digest):
            return kind
    return None


def with_prefix(root: Root, prefix: str) -> set[str]:
    names = (name for area in AREAS for name in disk.list_names(root.at(f"{area}/{prefix[:2]}")))
    return {name for name in names if name.startswith(prefix) and is_hash(name)}


def each(root: Root, area: str, only_fan: str = "") -> Iterator[str]:
    for fan in [only_fan] if only_fan else sorted(disk.list_names(root.at(area))):
        progress.advance()
        if len(fan) == 2:
            names = sorted(disk.list_names(root.at(f"{area}/{fan}")))
            yield from (name for name in names if is_hash(name) and name.startswith(fan))


def fingerprint(root: Root, digest: str) -> int | None:
    """A number that changes whenever a blob's files are touched; None if it is not there."""
    if status := disk.lstat(root.object_path("blobs", digest)):
        return int.from_bytes(os.urandom(4)) if is_suspect(root, digest) else status.st_ctime_ns
    if not (status := disk.lstat(root.object_path("packs", digest))):
        return None
    named = pieces.with_bases(root, recipes.pieces_of(root, digest, lenient=True), lenient=True)
    statuses = [status, *(disk.lstat(root.object_path("pieces", piece)) for piece in named)]
    return sum(status.st_ctime_ns for status in statuses if status)


def open_blob(root: Root, digest: str) -> closing[Source]:
    """For reads that can't check the whole hash. A blob with a broken seal is hashed first."""
    source = _open(root, digest)
    try:
        if isinstance(source, FileSource) and (
            not is_sealed(source.status) or is_suspect(root, digest)
        ):
            check_blob(root, digest)
    except BaseException:
        source.close()
        raise
    return closing(source)


def _open(root: Root, digest: str) -> Source:
    try:
        return FileSource(root.object_path("blobs", digest))
    except FileNotFoundError:
        return _open_pack(root, digest)


def _open_pack(root: Root, digest: str) -> Source:
    from runstow.store.core.packed.reader import PackedSource

    try:
        return PackedSource(root, recipes.read(root, digest))
    except FileNotFoundError:
        raise missing(digest) from None


def check_pack(root: Root, digest: str) -> None:
    """Read the packed form back, whether or not the plain one is there too."""
    _check(root, digest, _open_pack(root, digest))


def _check(root: Root, digest: str, source: Source) -> None:
    with closing(source):
        try:
            if digest_of(source) != digest:
                raise damaged(root, digest)
        except FormatError as error:
            raise damaged(root, digest, str(error)) from None


def read_blob(root: Root, digest: str) -> Iterator[bytes]:
    """A blob's bytes. The last block is held back until the hash is known to be right."""
    with closing(_open(root, digest)) as source:
        try:
            yield from hashing(source, digest, lambda _: damaged(root, digest))
        except FormatError as error:
            raise damaged(root, digest, str(error)) from None


def hashing(source: Source, digest: str, error: Callable[[str], Exception]) -> Iterator[bytes]:
    hasher, held = blake3(), b""
    for block in source.blocks():
        hasher.update(block)
        if held:
            yield held
        held = block
    if hasher.hexdigest() != digest:
        raise error(digest)
    yield held


def check_blob(root: Root, digest: str) -> None:
    """Hash a blob, and seal it again if it is right."""
    path = root.object_path("blobs", digest)
    before = disk.lstat(path)
    _check(root, digest, _open(root, digest))
    if before and not is_sealed(before):
        with suppress(OSError):  # another user's, or a read-only store: it is hashed each time
            os.chmod(path, root.object_mode)
            seal(path, before.st_size)


def is_intact(root: Root, kind: str, digest: str) -> bool:
    try:
        if kind == "tree":
            _read_listing(root, digest)
        else:
            check_blob(root, digest)
    except (DamageError, NotFoundError, InputError, OSError):
        return False
    return True


def is_copy(path: str, node: Node, thorough: bool) -> bool:
    """Whether the file at `path`, which runstow made and sealed, still is `node`."""
    status = disk.lstat(path)
    if not status or not is_sealed(status) or status.st_size != node.size:
        return False
    return not thorough or hash_file(path) == node.hash


def _read_listing(root: Root, digest: str) -> bytes:
    try:
        listing = read_small(root.object_path("trees", digest), trees.MAX_LISTING_BYTES)
    except FileNotFoundError:
        raise missing(digest) from None
    if trees.digest_of(listing) != digest:
        raise damaged(root, digest)
    return listing


def read_tree(root: Root, digest: str) -> list[Node]:
    listing = _read_listing(root, digest)
    try:
        return trees.decode(listing)
    except DamageError as error:
        raise damaged(root, digest, str(error)) from None


def node_of(root: Root, digest: str) -> Node | None:
    """What the store holds under a hash, without a name."""
    if status := disk.lstat(root.object_path("blobs", digest)):
        return Node("", "file", digest, status.st_size)
    if (kind := kind_of(root, digest)) == "file":
        with closing(_open(root, digest)) as source:
            return Node("", "file", digest, source.size)
    if kind == "tree":
        return Node("", "tree", digest, sum(node.size for node in read_tree(root, digest)))
    return None


def walk(root: Root, digest: str) -> Iterator[tuple[str, Node]]:
    """Everything in a tree with its relative path, each folder before its contents."""
    stack, total = [("", digest)], 0
    while stack:
        prefix, folder = stack.pop()
        nodes = read_tree(root, folder)
        total += len(nodes)
        if total > trees.MAX_ENTRIES or prefix.count("/") > trees.MAX_DEPTH:
            raise InputError(f"tree {digest[:12]} is past the limits of size or depth")
        progress.advance()
        for node in nodes:
            yield prefix + node.name, node
        stack += [(f"{prefix}{n.name}/", n.hash) for n in reversed(nodes) if n.type == "tree"]


def require_whole(root: Root, node: Node) -> None:
    """Make sure that all of `node` is present, and looks untouched."""
    members = (member for _, member in walk(root, node.hash)) if node.type == "tree" else [node]
    for member in members:
        if member.kind == "file":
            with open_blob(root, member.hash) as source:
                if not isinstance(source, FileSource):
                    recipes.require_pieces(root, member.hash)


def sync_names(root: Root, node: Node) -> None:
    """Before naming what no log names yet: its writer may have died before syncing its folders."""
    members = [node, *(m for _, m in walk(root, node.hash))] if node.type == "tree" else [node]
    fans = {f"{area}/{m.hash[:2]}" for m in members if m.hash for area in AREAS}
    for folder in filter(os.path.isdir, map(root.at, [*sorted(fans), *AREAS])):
        disk.sync_path(folder)

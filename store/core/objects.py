"""Finding and reading blobs and trees, checked against their hashes.

The packed form is imported where it is met, so that `resolve` starts without it.
"""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress

from blake3 import blake3

from runstow.store.core import trees
from runstow.store.core.caches import Cache
from runstow.store.core.names import is_hash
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

# The folders that hold objects, and the kind of content in each.
AREAS = {"blobs": "file", "trees": "tree", "packs": "file"}
_SECOND_NS = 10**9
_SEAL_OFFSET_NS = 123_456_789


def area_of(kind: str) -> str:
    """The folder that holds content of this kind in its plain form."""
    return "trees" if kind == "tree" else "blobs"


def seal(file: int | str, size: int) -> None:
    """Give a file an mtime that encodes its size, so that a later write or cut shows in a stat."""
    # The kernel dates any later write, so the seal must lie in the past of the system's own clock.
    last_second_ns = (int(time.time()) - 1) * _SECOND_NS
    mtime_ns = last_second_ns + (size + _SEAL_OFFSET_NS) % _SECOND_NS
    os.utime(file, ns=(mtime_ns, mtime_ns))


def is_sealed(status: os.stat_result) -> bool:
    return status.st_mtime_ns % _SECOND_NS == (status.st_size + _SEAL_OFFSET_NS) % _SECOND_NS


def damaged(root: Root, digest: str, why: str = "its bytes have another hash") -> DamageError:
    """Break the object's seal, so that `resolve` refuses it and the next `put` replaces it.

    Returns the error for the caller to raise.
    """
    for area in AREAS:
        try:
            os.utime(root.object_path(area, digest))
        except PermissionError:  # The file is another user's.
            _suspects(root).write(True, digest)
        except OSError:
            continue
    return ObjectDamageError.of(digest, why)


def _suspects(root: Root) -> Cache[bool]:
    """The cache of hashes whose damage was seen by someone who could not break their seal."""
    return Cache(root, "suspects")


def is_suspect(root: Root, digest: str) -> bool:
    """Whether damage was seen that could not be marked on the file. Then no seal counts."""
    return root.shared and _suspects(root).has(digest)


def clear_suspects(root: Root, still_damaged: Collection[str]) -> None:
    """After everything has been hashed, trust the seals of the intact objects again."""
    suspects = _suspects(root)
    for digest in suspects.list_keys():
        if digest not in still_damaged:
            suspects.remove(digest)


def missing(digest: str) -> NotFoundError:
    """The error for content that should be in the store and is not."""
    return NotFoundError(f"{digest[:12]} is not in the store; `runstow verify` says what is lost")


def kind_of(root: Root, digest: str) -> str | None:
    """Either "file" or "tree", or None if the store lacks it."""
    for area, kind in AREAS.items():
        if root.has(area, digest):
            return kind
    return None


def with_prefix(root: Root, prefix: str) -> set[str]:
    """The stored hashes that start with `prefix`, which has at least two digits."""
    found: set[str] = set()
    for area in AREAS:
        names = disk.list_names(root.at(f"{area}/{prefix[:2]}"))
        found.update(name for name in names if name.startswith(prefix) and is_hash(name))
    return found


def each(root: Root, area: str, prefix: str = "") -> Iterator[str]:
    """The hashes in an area, in order. `prefix`, of two digits, picks one of its subfolders."""
    subfolders = [prefix] if prefix else sorted(disk.list_names(root.at(area)))
    for subfolder in subfolders:
        progress.advance()
        if len(subfolder) == 2:
            names = sorted(disk.list_names(root.at(f"{area}/{subfolder}")))
            yield from (name for name in names if is_hash(name) and name.startswith(subfolder))


def fingerprint(root: Root, digest: str) -> int | None:
    """A number that changes whenever a blob's files are touched; None if it is not there."""
    plain = disk.lstat(root.object_path("blobs", digest))
    if plain is None:
        return _fingerprint_of_pack(root, digest)
    if is_suspect(root, digest):
        return int.from_bytes(os.urandom(4))  # It matches no earlier one, so the blob is hashed.
    return plain.st_ctime_ns


def _fingerprint_of_pack(root: Root, digest: str) -> int | None:
    from runstow.store.core.packed import pieces, recipes

    recipe = disk.lstat(root.object_path("packs", digest))
    if recipe is None:
        return None
    total = recipe.st_ctime_ns
    named = pieces.with_bases(root, recipes.pieces_of(root, digest, lenient=True), lenient=True)
    for piece in named:
        status = disk.lstat(root.object_path("pieces", piece))
        if status:
            total += status.st_ctime_ns
    return total


def open_blob(root: Root, digest: str) -> closing[Source]:
    """Open a blob for reads that can't check the whole hash. An unsealed one is hashed first."""
    source = _open(root, digest)
    try:
        if isinstance(source, FileSource):
            is_trusted = is_sealed(source.status) and not is_suspect(root, digest)
            if not is_trusted:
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
    from runstow.store.core.packed import recipes
    from runstow.store.core.packed.reader import PackedSource

    try:
        return PackedSource(root, recipes.read(root, digest))
    except FileNotFoundError:
        raise missing(digest) from None


def open_pack(root: Root, digest: str) -> closing[Source]:
    """Open the packed form, whether or not the plain one is there too. No hash is checked."""
    return closing(_open_pack(root, digest))


def check_pack(root: Root, digest: str) -> None:
    """Read the packed form back, whether or not the plain one is there too."""
    _check(root, digest, _open_pack(root, digest))


def _check(root: Root, digest: str, source: Source) -> None:
    """Hash `source` and close it. Raises DamageError unless it has the hash `digest`."""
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
    """The blocks of `source`. If their hash is wrong, `error(digest)` comes instead of the last."""
    hasher = blake3()
    held_back = b""
    for block in source.blocks():
        hasher.update(block)
        if held_back:
            yield held_back
        held_back = block
    if hasher.hexdigest() != digest:
        raise error(digest)
    yield held_back


def check_blob(root: Root, digest: str) -> None:
    """Hash a blob, and seal it again if it is right."""
    path = root.object_path("blobs", digest)
    before = disk.lstat(path)
    _check(root, digest, _open(root, digest))
    if before and not is_sealed(before):
        # Another user's blob, or one in a read-only store, stays unsealed and is hashed each time.
        with suppress(OSError):
            os.chmod(path, root.object_mode)
            seal(path, before.st_size)


def is_intact(root: Root, kind: str, digest: str) -> bool:
    """Whether a blob, or a tree's own listing, is here and has the right hash."""
    try:
        if kind == "tree":
            read_listing(root, digest)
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


def read_listing(root: Root, digest: str) -> bytes:
    """A tree's bytes, checked against its hash."""
    try:
        listing = read_small(root.object_path("trees", digest), trees.MAX_LISTING_BYTES)
    except FileNotFoundError:
        raise missing(digest) from None
    if trees.digest_of(listing) != digest:
        raise damaged(root, digest)
    return listing


def read_tree(root: Root, digest: str) -> list[Node]:
    """The nodes directly inside a tree."""
    listing = read_listing(root, digest)
    try:
        return trees.decode(listing)
    except DamageError as error:
        raise damaged(root, digest, str(error)) from None


def node_of(root: Root, digest: str) -> Node | None:
    """What the store holds under a hash, without a name."""
    plain = disk.lstat(root.object_path("blobs", digest))
    if plain:
        return Node("", "file", digest, plain.st_size)
    kind = kind_of(root, digest)
    if kind == "file":
        with closing(_open(root, digest)) as source:
            return Node("", "file", digest, source.size)
    if kind == "tree":
        return Node("", "tree", digest, sum(node.size for node in read_tree(root, digest)))
    return None


def walk(root: Root, digest: str) -> Iterator[tuple[str, Node]]:
    """Everything in a tree with its relative path, each folder before its contents."""
    stack = [("", digest)]
    total = 0
    while stack:
        prefix, folder = stack.pop()
        nodes = read_tree(root, folder)
        total += len(nodes)
        if total > trees.MAX_ENTRIES or prefix.count("/") > trees.MAX_DEPTH:
            raise InputError(f"tree {digest[:12]} is past the limits of size or depth")
        progress.advance()
        for node in nodes:
            yield prefix + node.name, node
        for node in reversed(nodes):
            if node.type == "tree":
                stack.append((f"{prefix}{node.name}/", node.hash))


def with_members(root: Root, node: Node) -> list[tuple[str, Node]]:
    """`node` itself under the path "", and then, if it is a tree, all that `walk` gives."""
    found = [("", node)]
    if node.type == "tree":
        found += walk(root, node.hash)
    return found


def require_whole(root: Root, node: Node) -> None:
    """Make sure that all of `node` is present, and looks untouched."""
    members: Iterable[Node] = [node]
    if node.type == "tree":
        members = (member for _, member in walk(root, node.hash))
    for member in members:
        if member.kind == "file":
            with open_blob(root, member.hash) as source:
                if not isinstance(source, FileSource):
                    from runstow.store.core.packed import recipes

                    recipes.require_pieces(root, member.hash)


def sync_names(root: Root, node: Node) -> None:
    """Sync the folders that hold `node` and its members, before a log first names it.

    Its writer may have died between renaming the objects and syncing their folders.
    """
    prefixes = {member.hash[:2] for _, member in with_members(root, node) if member.hash}
    subfolders = sorted(f"{area}/{prefix}" for area in AREAS for prefix in prefixes)
    for relative in [*subfolders, *AREAS]:
        folder = root.at(relative)
        if os.path.isdir(folder):
            disk.sync_path(folder)

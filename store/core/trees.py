"""Trees: a folder's canonical listing, and the nodes in it."""

import json
import os
import re
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii as _quoted
from typing import NamedTuple

from blake3 import blake3

from runstow.store.core.names import is_hash, part_problem
from runstow.store.errors import DamageError, InputError

MAX_DEPTH = 200
MAX_ENTRIES = 10_000_000
MAX_LISTING_BYTES = 256 << 20
_HEADER = b'{"tree":1}\n'
_SUBTREE = rb',"type":"tree","hash":"([0-9a-f]{64})"'


class Node(NamedTuple):
    """A file, an executable file, a symlink or a tree, under a name."""

    name: str
    type: str  # "file", "exec", "link" or "tree"
    hash: str = ""
    size: int = 0
    target: str = ""  # only for a symlink, which has no hash and no size

    @property
    def kind(self) -> str:
        """The type, without regard to the executable bit."""
        return "file" if self.type == "exec" else self.type


def check_depth(path: str, depth: int) -> None:
    """Refuse a folder that would lie too deep in a tree."""
    if depth > MAX_DEPTH:
        raise InputError(f"{path[:200]} is nested past the limit of {MAX_DEPTH} levels")


def digest_of(listing: bytes) -> str:
    """A tree's hash. It is keyed, so that no file can have the hash of a tree."""
    return blake3(listing, derive_key_context="runstow tree 1").hexdigest()


def _line(node: Node) -> str:
    start = f'{{"name":{_quoted(node.name)},"type":"{node.type}"'
    if node.type == "link":
        return f'{start},"target":{_quoted(node.target)}}}\n'
    return f'{start},"hash":"{node.hash}","size":{node.size}}}\n'


def encode(nodes: Iterable[Node]) -> bytes:
    """The listing: a header, and a line of JSON for each node, in the byte order of the names."""
    ordered = sorted(nodes, key=lambda node: node.name.encode(errors="surrogateescape"))
    listing = _HEADER + "".join(map(_line, ordered)).encode()
    if len(listing) > MAX_LISTING_BYTES:
        raise InputError(f"a folder's listing is over the limit of {MAX_LISTING_BYTES >> 20} MiB")
    return listing


def decode(listing: bytes) -> list[Node]:
    """Parse a listing that may come from anywhere: no name in the result can leave its folder."""
    try:
        _header, *rows = json.loads(b"[" + listing.rstrip(b"\n").replace(b"\n", b",") + b"]")
        nodes = [Node(**row) for row in rows]
        is_canonical = all(map(_is_valid, nodes)) and encode(nodes) == listing
    except (ValueError, TypeError, RecursionError):
        is_canonical = False
    if not is_canonical or _repeats_a_name(nodes):
        raise DamageError("it is not a canonical listing of version 1")
    return nodes


def subtrees_in(listing: bytes) -> list[str]:
    """The hashes of the trees directly in a listing, which is neither parsed nor checked."""
    return [digest.decode() for digest in re.findall(_SUBTREE, listing)]


def _repeats_a_name(nodes: list[Node]) -> bool:
    return len({os.fsencode(node.name) for node in nodes}) < len(nodes)


def _is_valid(node: Node) -> bool:
    if not isinstance(node.name, str) or part_problem(node.name):
        return False
    if node.type == "link":
        if not isinstance(node.target, str) or not node.target:
            return False
        return b"\0" not in os.fsencode(node.target)
    has_size = type(node.size) is int and node.size >= 0
    return node.type in ("file", "exec", "tree") and is_hash(node.hash) and has_size

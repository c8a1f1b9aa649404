"""Digests of the objects in a torch file. Objects that hold different data never share one.

Each value becomes a token: a short scalar is its own text, and anything else is "#" and a hash.
A container's hash covers its kind and the tokens of its parts.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from blake3 import blake3

from runstow.store.system import progress
from runstow.store.tensors.formats import torchpickle, torchzip
from runstow.store.tensors.formats.pickles import CONTAINERS, PERSISTENT, Call, Mapping, Name
from runstow.store.tensors.formats.torchzip import TorchFile

_MAX_DEPTH = 10_000
_LONG_CHARS = 64
_TOKENS_PER_PROGRESS = 1 << 16
_HASH_PREFIX = b"#"
_SETS = ("builtins.set", "builtins.frozenset", "__builtin__.set", "__builtin__.frozenset")
_NO_MORE = object()


class _Unordered(NamedTuple):
    """Parts whose order means nothing: a set's members, or a dict's keys and values in turn."""

    parts: list[Any]
    group_size: int  # The parts are sorted in groups of this many.


class _Frame(NamedTuple):
    """An object whose parts are being digested."""

    item: Any
    parts: Iterator[Any]
    text: bytearray  # Its kind, and then its parts' tokens if their order matters.
    unsorted: list[bytes] | None  # Its parts' tokens, if it is an _Unordered.


class Digester:
    """Digests each object of one file once, however often the pickle refers to it.

    A listed tensor counts by its name, since its values are compared apart. Any other storage
    counts by its bytes if `reads_storages`, and else only by its length and CRC.
    """

    def __init__(self, file: TorchFile, *, reads_storages: bool) -> None:
        self.is_complete = True  # It turns false when something is met that no digest covers.
        self._file = file
        self._reads_storages = reads_storages
        self._tokens: dict[int, bytes] = {}
        self._kept_alive: list[Any] = []  # This keeps the ids in `_tokens` from being used again.
        self._cycle_numbers: dict[int, int] = {}
        self._storages: dict[str, str] = {}

    def hexdigest(self, value: Any) -> str:
        """The digest of a value in the file's pickle, and of all that it holds."""
        # The stack is explicit, because a pickle may nest deeper than Python can recurse.
        frames = [self._open((value,))]
        open_ids: set[int] = set()
        while True:
            part = next(frames[-1].parts, _NO_MORE)
            if part is _NO_MORE:
                frame = frames.pop()
                open_ids.discard(id(frame.item))
                token = self._close(frame)
                if not frames:
                    return token.removeprefix(_HASH_PREFIX).hex()
            elif id(part) in self._tokens:
                token = self._tokens[id(part)]
            elif not isinstance(part, CONTAINERS):
                token = self._scalar_token(part)
            elif id(part) in open_ids:
                number = self._cycle_numbers.setdefault(id(part), len(self._cycle_numbers))
                token = b"cycle %d," % number
            elif len(frames) > _MAX_DEPTH:
                self.is_complete = False
                token = b"too deep,"
            else:
                open_ids.add(id(part))
                frames.append(self._open(part))
                continue
            parent = frames[-1]
            if parent.unsorted is None:
                parent.text.extend(token)
            else:
                parent.unsorted.append(token)

    def _scalar_token(self, value: Any) -> bytes:
        kind = b"name " if isinstance(value, Name) else b""
        if not isinstance(value, str | bytes) or len(value) <= _LONG_CHARS:
            text = kind + ascii(value).encode()
            if len(text) <= _LONG_CHARS:
                return text + b","
            hasher = blake3(text)
        elif isinstance(value, str):
            hasher = blake3(kind + b"text ")
            hasher.update(value.encode(errors="surrogatepass"))
        else:
            hasher = blake3(b"bytes ")
            hasher.update(value)
        return self._remember(value, hasher.digest())

    def _remember(self, item: Any, digest: bytes) -> bytes:
        """Make the token for a digest, and keep it for the next time that `item` is met."""
        token = _HASH_PREFIX + digest
        self._tokens[id(item)] = token
        self._kept_alive.append(item)
        if len(self._tokens) % _TOKENS_PER_PROGRESS == 0:
            progress.advance()
        return token

    def _open(self, item: Any) -> _Frame:
        """Begin to digest a container."""
        if isinstance(item, _Unordered):
            return _Frame(item, iter(item.parts), bytearray(b"unordered,"), unsorted=[])
        kind, parts = self._kind_and_parts(item)
        return _Frame(item, iter(parts), bytearray(f"{kind},".encode()), unsorted=None)

    def _close(self, frame: _Frame) -> bytes:
        """The token of a container whose parts have all been digested."""
        hasher = blake3(frame.text)
        if frame.unsorted:
            size = frame.item.group_size
            starts = range(0, len(frame.unsorted), size)
            groups = [b"".join(frame.unsorted[start : start + size]) for start in starts]
            hasher.update(b"".join(sorted(groups)))
        if id(frame.item) in self._cycle_numbers:
            hasher.update(b"start of cycle %d," % self._cycle_numbers[id(frame.item)])
        return self._remember(frame.item, hasher.digest())

    def _kind_and_parts(self, item: Any) -> tuple[str, Iterable[Any]]:
        if id(item) in self._file.names:
            # These are a listed tensor's arguments. Where its values lie does not matter.
            name = self._file.names[id(item)]
            return "tensor", (name, *item[torchpickle.LOCATION_ARGUMENTS :])
        if isinstance(item, list | tuple):
            return type(item).__name__, item
        if isinstance(item, dict):
            return "dict", _dict_parts(item)
        if item.name == PERSISTENT:
            return "storage", self._storage_parts(item)
        return "call", _call_parts(item)

    def _storage_parts(self, call: Call) -> tuple[Any, ...]:
        storage = torchpickle.storage_of(call.args)
        if storage is None:
            # The persistent id refers to something that only the file's writer knows.
            self.is_complete = False
            return call.args
        member = torchzip.storage_member(self._file.folder, storage)
        if member not in self._storages:
            self._storages[member] = self._describe_member(member)
        return storage.dtype, storage.elements, self._file.is_big_endian, self._storages[member]

    def _describe_member(self, member: str) -> str:
        """A text that stands for a storage's bytes."""
        if not self._reads_storages:
            info = self._file.archive.members[member]
            return f"{info.file_size} {info.CRC}"
        hasher = blake3()
        for block in self._file.archive.open(member).blocks():
            hasher.update(block)
        return hasher.hexdigest()


def _dict_parts(item: dict[Any, Any]) -> tuple[Any, ...]:
    """What a dict's digest covers. The order of its items counts only in an OrderedDict."""
    keys_and_values: list[Any] = []
    for pair in item.items():
        keys_and_values += pair
    if not isinstance(item, Mapping):
        return (_Unordered(keys_and_values, group_size=2),)
    if item.name == "collections.OrderedDict":
        return item.name, item.args, item.state, keys_and_values
    return item.name, item.args, item.state, _Unordered(keys_and_values, group_size=2)


def _call_parts(call: Call) -> tuple[Any, ...]:
    """What an object's digest covers. The order of a set's members does not count."""
    args = call.args
    state = call.state
    items = call.items
    if call.name in _SETS:
        if len(args) == 1 and isinstance(args[0], list):
            args = (_Unordered(args[0], group_size=1),)
        if isinstance(items, list):
            items = _Unordered(items, group_size=1)
    elif isinstance(items, dict):
        # This is a subclass of dict, to which the order of the items may matter.
        items = ("dict", *items.items())
    if call.name.startswith("torch.distributed.") and isinstance(state, dict):
        # A DTensor's spec caches its hash, which differs from one process to the next.
        state = {key: part for key, part in state.items() if key != "_hash"}
    return call.name, args, state, items

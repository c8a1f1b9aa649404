"""Digests of the objects in a torch file. Objects that hold different data never share one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from blake3 import blake3

from runstow.store.system import progress
from runstow.store.tensors.formats import torchzip
from runstow.store.tensors.formats.pickles import Call, Mapping, Name
from runstow.store.tensors.formats.torchzip import TorchFile

_MAX_DEPTH = 10_000
_LONG_CHARS = 64
_SETS = ("builtins.set", "builtins.frozenset", "__builtin__.set", "__builtin__.frozenset")
_NO_MORE = object()


class _Frame(NamedTuple):
    """An object whose parts are being digested."""

    item: Any
    parts: Iterator[Any]
    text: bytearray
    group_size: int  # if their order means nothing, the parts are sorted in groups of this many
    unsorted: list[bytes]


class _Unordered(NamedTuple):
    """A set's members, or a dict's keys and values in turn."""

    parts: list[Any]
    group_size: int


class Digester:
    """Digests each object of one file once, however often the pickle refers to it.

    A listed tensor counts by its name, since its values are compared apart. Any other storage
    counts by its bytes if `reads_storages`, and else only by its length and CRC.
    """

    def __init__(self, file: TorchFile, *, reads_storages: bool) -> None:
        self.is_complete = True  # until something is met that a digest can't cover
        self._file = file
        self._reads_storages = reads_storages
        self._tokens: dict[int, bytes] = {}
        self._kept_alive: list[Any] = []  # so that no id in `_tokens` is used again
        self._cycle_numbers: dict[int, int] = {}
        self._storages: dict[str, str] = {}

    def hexdigest(self, top: Any) -> str:
        frames = [self._open((top,))]
        open_ids: set[int] = set()
        while True:
            part = next(frames[-1].parts, _NO_MORE)
            if part is _NO_MORE:
                frame = frames.pop()
                open_ids.discard(id(frame.item))
                token = self._close(frame)
                if not frames:
                    return token[1:].hex()
            elif id(part) in self._tokens:
                token = self._tokens[id(part)]
            elif not isinstance(part, Call | dict | list | tuple):
                token = self._scalar(part)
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
            if frames[-1].group_size:
                frames[-1].unsorted.append(token)
            else:
                frames[-1].text.extend(token)

    def _scalar(self, value: Any) -> bytes:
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
        token = b"#" + digest
        self._tokens[id(item)] = token
        self._kept_alive.append(item)
        if not len(self._tokens) & 0xFFFF:
            progress.advance()
        return token

    def _open(self, item: Any) -> _Frame:
        if isinstance(item, _Unordered):
            return _Frame(item, iter(item.parts), bytearray(b"unordered,"), item.group_size, [])
        kind, parts = self._parts(item)
        return _Frame(item, iter(parts), bytearray(f"{kind},".encode()), 0, [])

    def _close(self, frame: _Frame) -> bytes:
        hasher = blake3(frame.text)
        if frame.unsorted:
            starts = range(0, len(frame.unsorted), frame.group_size)
            groups = (b"".join(frame.unsorted[at : at + frame.group_size]) for at in starts)
            hasher.update(b"".join(sorted(groups)))
        if id(frame.item) in self._cycle_numbers:
            hasher.update(b"start of cycle %d," % self._cycle_numbers[id(frame.item)])
        return self._remember(frame.item, hasher.digest())

    def _parts(self, item: Any) -> tuple[str, Any]:
        if id(item) in self._file.names:
            # The first four arguments say only where the values lie.
            return "tensor", (self._file.names[id(item)], *item[4:])
        if isinstance(item, list | tuple):
            return type(item).__name__, item
        if isinstance(item, dict):
            return "dict", _dict_parts(item)
        if item.name == "persistent":
            return "storage", self._storage_parts(item)
        return "call", _call_parts(item)

    def _storage_parts(self, call: Call) -> tuple[Any, ...]:
        storage = torchzip.storage_of(call.args)
        if storage is None:  # it refers to something that only the writer knows
            self.is_complete = False
            return call.args
        dtype, key, elements = storage
        member = f"{self._file.folder}data/{key}"
        if member not in self._storages:
            self._storages[member] = self._describe_member(member)
        return dtype, elements, self._file.is_big_endian, self._storages[member]

    def _describe_member(self, member: str) -> str:
        if not self._reads_storages:
            info = self._file.archive.members[member]
            return f"{info.file_size} {info.CRC}"
        hasher = blake3()
        for block in self._file.archive.open(member).blocks():
            hasher.update(block)
        return hasher.hexdigest()


def _dict_parts(item: dict[Any, Any]) -> tuple[Any, ...]:
    keys_and_values = [part for pair in item.items() for part in pair]
    if not isinstance(item, Mapping):
        return (_Unordered(keys_and_values, group_size=2),)
    if item.name == "collections.OrderedDict":
        return item.name, item.args, item.state, keys_and_values
    return item.name, item.args, item.state, _Unordered(keys_and_values, group_size=2)


def _call_parts(call: Call) -> tuple[Any, ...]:
    args, state, items = call.args, call.state, call.items
    if call.name in _SETS:
        if len(args) == 1 and isinstance(args[0], list):
            args = (_Unordered(args[0], group_size=1),)
        if isinstance(items, list):
            items = _Unordered(items, group_size=1)
    elif isinstance(items, dict):  # a subclass of dict, to which their order may matter
        items = ("dict", *items.items())
    if call.name.startswith("torch.distributed.") and isinstance(state, dict):
        # A DTensor's spec caches its hash, which differs from one process to the next.
        state = {key: part for key, part in state.items() if key != "_hash"}
    return call.name, args, state, items

"""Reading a pickle as data. Nothing is imported or called: such opcodes make inert records.

This is a small interpreter of its own, because even with `find_class` stubbed out, the standard
unpickler allocates whatever a length or a memo index claims, and hashes tuples of any depth.
"""

import struct
from typing import Any, NamedTuple

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system import progress

MAX_BYTES = 256 << 20
MAX_OBJECTS = 4_000_000

_NUMBERS = {b"J": "<i", b"K": "<B", b"M": "<H", b"G": ">d"}
_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False}
_EMPTY = {b"]": list, b"}": dict, b")": tuple}
_TEXT = {b"X": 4, b"\x8c": 1, b"\x8d": 8, b"U": 1, b"T": 4}
_BINARY = {b"B": 4, b"C": 1, b"\x8e": 8}
_LONG = {b"\x8a": 1, b"\x8b": 4}
_PUT, _GET = {b"q": 1, b"r": 4}, {b"h": 1, b"j": 4}
_TUPLES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")


class Name(str):
    """A class or function that the pickle names, as `module.name`."""


class Call:
    """An object that the pickle would build. A persistent id is a call of `persistent`."""

    __slots__ = ("args", "items", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self.name = name
        self.args = args
        self.state: Any = None
        self.items: Any = None


class Mapping(dict[Any, Any]):
    """An OrderedDict, defaultdict or Counter, with what it has beside its items."""

    __slots__ = ("args", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self.name = name
        self.args = args
        self.state: Any = None


class Pickle(NamedTuple):
    value: Any
    persistent_ids: list[Any]
    is_exact: bool  # whether `value` keeps all that the pickle says


def parse(data: bytes) -> Pickle:
    machine = _Machine(data)
    try:
        value = machine.run()
        return Pickle(value, machine.persistent, machine.is_exact)
    except (FormatError, UnsupportedError):
        raise
    except (IndexError, KeyError, TypeError, ValueError, AttributeError, struct.error):
        raise FormatError(f"its pickle is malformed at byte {machine.at:,}") from None


class _Machine:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0
        self.persistent: list[Any] = []
        self.is_exact = True
        self._copied_items = 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def _take(self, length: int) -> bytes:
        if self.at + length > len(self.data):
            raise FormatError("its pickle is cut short")
        self.at += length
        return self.data[self.at - length : self.at]

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> str:
        return self._take(self.data.index(b"\n", self.at) + 1 - self.at)[:-1].decode()

    def _pop(self, number: int | None = None) -> list[Any]:
        start = self._marks.pop() if number is None else len(self._stack) - number
        if start < 0:
            raise IndexError
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def run(self) -> Any:
        for step in range(MAX_OBJECTS):
            op = self._take(1)
            if op == b".":
                if len(self._stack) > 1 or self.at < len(self.data):
                    self.is_exact = False
                return self._stack.pop()
            if not self._push_value(op) and not self._build(op):
                if self.data[0] != 0x80 or op in b"\x82\x83\x84\x97\x98IL":
                    raise UnsupportedError(f"its pickle has the opcode {op!r}, which is not read")
                raise ValueError
            if not step & 0xFFFF:
                progress.advance()
        raise UnsupportedError(f"its pickle is over the limit of {MAX_OBJECTS:,} opcodes")

    def _push_value(self, op: bytes) -> bool:
        push = self._stack.append
        if op in _PUT:
            self._memo[self._number(_PUT[op])] = self._stack[-1]
        elif op in _NUMBERS:
            push(struct.unpack(_NUMBERS[op], self._take(struct.calcsize(_NUMBERS[op])))[0])
        elif op in _GET:
            push(self._memo[self._number(_GET[op])])
        elif op in _TEXT:
            push(self._text(self._take(self._number(_TEXT[op]))))
        elif op in _BINARY:
            push(self._take(self._number(_BINARY[op])))
        elif op in _LONG:
            digits = self._take(self._number(_LONG[op]))
            if len(digits) <= 1024:
                push(int.from_bytes(digits, "little", signed=True))
            else:
                push(Call("builtins.int", (digits,)))
        elif op in _CONSTANTS:
            push(_CONSTANTS[op])
        elif op in _EMPTY:
            push(_EMPTY[op]())
        elif op == b"\x8f":
            push(Call("builtins.set", ()))
        elif op == b"\x96":
            push(Call("builtins.bytearray", (self._take(self._number(8)),)))
        elif op == b"\x94":
            self._memo[len(self._memo)] = self._stack[-1]
        elif op in b"\x80\x95":  # the protocol's number; a frame's length
            self._take(1 if op == b"\x80" else 8)
        else:
            return False
        return True

    def _text(self, data: bytes) -> str:
        try:
            return data.decode(errors="surrogatepass")
        except UnicodeDecodeError:  # a string of Python 2's
            self.is_exact = False
            return data.decode(errors="backslashreplace")

    def _build(self, op: bytes) -> bool:
        stack = self._stack
        if op == b"(":
            self._marks.append(len(stack))
        elif op in _TUPLES or op == b"t":
            stack.append(tuple(self._pop(_TUPLES.get(op))))
        elif op == b"\x91":
            stack.append(Call("builtins.frozenset", (self._pop(),)))
        elif op in b"ae\x90":
            items = self._pop(1 if op == b"a" else None)
            _container(stack[-1], list).extend(items)
        elif op in b"su":
            items = self._pop(2 if op == b"s" else None)
            self._set_items(_container(stack[-1], dict), items[::2], items[1::2])
        elif op == b"c":
            stack.append(Name(f"{self._line()}.{self._line()}"))
        elif op == b"\x93":
            module, name = self._pop(2)
            if max(len(module), len(name)) > 200:
                self.is_exact = False
            stack.append(Name(module[:200] + "." + name[:200]))
        elif op in b"R\x81":
            stack.append(self._call(*self._pop(2)))
        elif op == b"\x92":
            callee, args, keywords = self._pop(3)
            stack.append(self._call(callee, (args, keywords)))
        elif op == b"b":
            state = stack.pop()
            if isinstance(stack[-1], Call | Mapping) and stack[-1].state is None:
                stack[-1].state = state
            else:
                self.is_exact = False
        elif op == b"Q":
            identity = stack.pop()
            self.persistent.append(identity)
            stack.append(Call("persistent", _as_arguments(identity)))
        elif op in b"01":
            dropped = self._pop(1 if op == b"0" else None)
            if any(isinstance(item, Call) for item in dropped):  # it was made for its effect
                self.is_exact = False
        else:
            return False
        return True

    def _call(self, callee: Any, args: Any) -> Call | Mapping:
        if not isinstance(callee, Name):
            return Call("?", (callee, args))
        if callee not in _MAPPINGS:
            return Call(callee, _as_arguments(args))
        match args:
            case (dict() as items,):  # how a Counter is pickled
                self._copied_items += len(items)
                if self._copied_items > MAX_OBJECTS:
                    raise UnsupportedError("its pickle repeats its objects past the limit")
                mapping = Mapping(callee, ())
                mapping.update(items)
                return mapping
            case (list(),):  # an OrderedDict of Python 2's, made from a list of pairs
                return Call(callee, args)
        return Mapping(callee, _as_arguments(args))

    def _set_items(self, target: Any, keys: list[Any], values: list[Any]) -> None:
        expected = len(target) + len(keys)
        target.update(zip(map(_key, keys), values, strict=True))
        if len(target) != expected:  # a key came twice
            self.is_exact = False


def _as_arguments(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _container(target: Any, kind: type) -> Any:
    if isinstance(target, Call):
        target.items = kind() if target.items is None else target.items
        return target.items
    return target


def _key(key: Any) -> Any:
    """Hashing a nested tuple takes unbounded time and stack, so such a key is wrapped."""
    if isinstance(key, tuple):
        is_flat = len(key) <= 16 and all(isinstance(part, str | int) for part in key)
        return key if is_flat else Call("builtins.tuple", key)
    return key

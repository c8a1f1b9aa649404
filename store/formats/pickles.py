"""Reading a pickle as data. Nothing is imported or called: such opcodes make inert records.

This is a small interpreter of its own, because even with `find_class` stubbed out, the standard
unpickler allocates whatever a length or a memo index claims, and hashes tuples of any depth.
"""

import struct
from typing import Any

from runstow.store import pulse
from runstow.store.errors import FormatError, UnsupportedError

MAX_BYTES = 256 << 20
MAX_OBJECTS = 4_000_000

_NUMBERS = {b"J": "<i", b"K": "<B", b"M": "<H", b"G": ">d"}
_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False}
_EMPTY = {b"]": list, b"}": dict, b")": tuple, b"\x8f": list}
_TEXT = {b"X": 4, b"\x8c": 1, b"\x8d": 8, b"U": 1, b"T": 4}
_BINARY = {b"B": 4, b"C": 1, b"\x8e": 8, b"\x96": 8}
_LONG = {b"\x8a": 1, b"\x8b": 4}
_PUT, _GET = {b"q": 1, b"r": 4}, {b"h": 1, b"j": 4}
_TUPLES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")


class Name(str):
    """A class or function that the pickle names, as `module.name`."""


class Call:
    """An object that the pickle would build. A persistent id is a call of `persistent`."""

    __slots__ = ("args", "items", "name", "state")

    def __init__(self, name: object, args: object) -> None:
        self.name = name if isinstance(name, Name) else "?"
        self.args = args if isinstance(args, tuple) else ()
        self.state: Any = None
        self.items: Any = None


def parse(data: bytes) -> tuple[Any, list[Any]]:
    """The pickle's value, and each persistent id in it."""
    machine = _Machine(data)
    try:
        return machine.run(), machine.persistent
    except (FormatError, UnsupportedError):
        raise
    except (IndexError, KeyError, TypeError, ValueError, AttributeError, struct.error):
        raise FormatError(f"its pickle is malformed at byte {machine.at:,}") from None


class _Machine:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0
        self.persistent: list[Any] = []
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
                return self._stack.pop()
            if not self._push_value(op) and not self._build(op):
                if self.data[0] != 0x80 or op in b"\x82\x83\x84\x97\x98IL":
                    raise UnsupportedError(f"its pickle has the opcode {op!r}, which is not read")
                raise ValueError
            if not step & 0xFFFF:
                pulse.beat()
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
            push(self._take(self._number(_TEXT[op])).decode(errors="replace"))
        elif op in _BINARY:
            push(self._take(self._number(_BINARY[op])))
        elif op in _LONG:
            digits = self._take(self._number(_LONG[op]))
            is_sane = len(digits) <= 1024
            push(int.from_bytes(digits, "little", signed=True) if is_sane else Call(None, None))
        elif op in _CONSTANTS:
            push(_CONSTANTS[op])
        elif op in _EMPTY:
            push(_EMPTY[op]())
        elif op == b"\x94":
            self._memo[len(self._memo)] = self._stack[-1]
        elif op in b"\x80\x95":  # the protocol's number; a frame's length
            self._take(1 if op == b"\x80" else 8)
        else:
            return False
        return True

    def _build(self, op: bytes) -> bool:
        stack = self._stack
        if op == b"(":
            self._marks.append(len(stack))
        elif op in _TUPLES or op in b"t\x91":
            stack.append(tuple(self._pop(_TUPLES.get(op))))
        elif op in b"ae\x90":
            items = self._pop(1 if op == b"a" else None)
            _container(stack[-1], list).extend(items)
        elif op in b"su":
            items = self._pop(2 if op == b"s" else None)
            keys = (_key(key) for key in items[::2])
            _container(stack[-1], dict).update(zip(keys, items[1::2], strict=True))
        elif op == b"c":
            stack.append(Name(f"{self._line()}.{self._line()}"))
        elif op == b"\x93":
            module, name = self._pop(2)
            stack.append(Name(module[:200] + "." + name[:200]))
        elif op in b"R\x81\x92":
            name, args = self._pop(3 if op == b"\x92" else 2)[:2]
            stack.append({} if isinstance(name, Name) and name in _MAPPINGS else Call(name, args))
        elif op == b"b":
            state = stack.pop()
            if isinstance(stack[-1], Call):
                stack[-1].state = state
        elif op == b"Q":
            self.persistent.append(stack[-1])
            stack.append(Call(Name("persistent"), stack.pop()))
        elif op in b"01":
            self._pop(1 if op == b"0" else None)
        else:
            return False
        return True


def _container(target: Any, kind: type) -> Any:
    if isinstance(target, Call):
        target.items = kind() if target.items is None else target.items
        return target.items
    return target


def _key(key: Any) -> Any:
    """Hashing a nested tuple takes unbounded time and stack, so such a key is replaced."""
    if isinstance(key, tuple):
        is_flat = len(key) <= 16 and all(isinstance(part, str | int) for part in key)
        return key if is_flat else Call(None, None)
    return key

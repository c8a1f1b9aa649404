"""Reading a pickle as data. Nothing is imported or called: such opcodes make inert records.

This is a small interpreter of its own, because even with `find_class` stubbed out, the standard
unpickler allocates whatever a length or a memo index claims, and hashes tuples of any depth.
The standard module serves only for the names of the opcodes, which `pickletools` documents.
"""

import pickle
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system import progress
from runstow.store.system.source import Source

MAX_BYTES = 256 << 20
MAX_OBJECTS = 4_000_000
PERSISTENT = "persistent"

_MAX_INTEGER_BYTES = 1024
_MAX_NAME_CHARS = 200
_MAX_KEY_PARTS = 16
_OPCODES_PER_PROGRESS = 1 << 16
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
# These are valid in a binary pickle, so meeting one is no sign of damage.
_UNREAD_OPCODES = (
    pickle.EXT1,
    pickle.EXT2,
    pickle.EXT4,
    pickle.NEXT_BUFFER,
    pickle.READONLY_BUFFER,
    pickle.INT,
    pickle.LONG,
)

_Handlers = dict[bytes, Callable[[], object]]


class Name(str):
    """A class or function that the pickle names, as `module.name`."""


class Call:
    """An object that the pickle would build. A persistent id is a call of PERSISTENT.

    `state` is what its `__setstate__` would get. `items` is a list of what would be appended to
    it, or a dict of what would be set in it.
    """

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


# The types of the parsed values that can hold other values.
CONTAINERS = (Call, dict, list, tuple)


class Pickle(NamedTuple):
    """A parsed pickle."""

    value: Any
    persistent_ids: list[Any]
    is_exact: bool  # Whether `value` keeps all that the pickle says.


def read(source: Source, start: int, end: int) -> Pickle:
    """Interpret the pickle that lies between two offsets."""
    if end - start > MAX_BYTES:
        raise UnsupportedError(f"its pickle is over the limit of {MAX_BYTES >> 20} MiB")
    return parse(source.read(start, end - start))


def parse(data: bytes) -> Pickle:
    """Interpret a pickle of protocol 2 or later."""
    interpreter = _Interpreter(data)
    try:
        value = interpreter.run()
    except (FormatError, UnsupportedError):
        raise
    except (IndexError, KeyError, TypeError, ValueError, AttributeError, struct.error):
        raise FormatError(f"its pickle is malformed at byte {interpreter.position:,}") from None
    return Pickle(value, interpreter.persistent_ids, interpreter.is_exact)


class _Interpreter:
    """Pickle's stack machine. A malformed pickle makes it raise one of the built-in errors."""

    def __init__(self, data: bytes) -> None:
        self.position = 0
        self.persistent_ids: list[Any] = []
        self.is_exact = True
        self._data = data
        self._copied_items = 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self) -> Any:
        """Execute the opcodes up to STOP, and return the pickled value."""
        handlers = self._value_handlers() | self._container_handlers() | self._other_handlers()
        for step in range(MAX_OBJECTS):
            opcode = self._take(1)
            handler = handlers.get(opcode)
            if handler is not None:
                handler()
            elif opcode == pickle.STOP:
                if len(self._stack) > 1 or self.position < len(self._data):
                    self.is_exact = False
                return self._stack.pop()
            elif opcode in _UNREAD_OPCODES or not self._data.startswith(pickle.PROTO):
                raise UnsupportedError(f"its pickle has the opcode {opcode!r}, which is not read")
            else:
                raise ValueError("there is no such opcode")
            if step % _OPCODES_PER_PROGRESS == 0:
                progress.advance()
        raise UnsupportedError(f"its pickle is over the limit of {MAX_OBJECTS:,} opcodes")

    def _value_handlers(self) -> _Handlers:
        """The opcodes that push a scalar. A number is the width of the length that follows."""
        push = self._stack.append
        return {
            pickle.NONE: lambda: push(None),
            pickle.NEWTRUE: lambda: push(True),
            pickle.NEWFALSE: lambda: push(False),
            pickle.BININT: partial(self._push_number, struct.Struct("<i")),
            pickle.BININT1: partial(self._push_number, struct.Struct("<B")),
            pickle.BININT2: partial(self._push_number, struct.Struct("<H")),
            pickle.BINFLOAT: partial(self._push_number, struct.Struct(">d")),
            pickle.LONG1: partial(self._push_long, 1),
            pickle.LONG4: partial(self._push_long, 4),
            pickle.SHORT_BINUNICODE: partial(self._push_text, 1),
            pickle.BINUNICODE: partial(self._push_text, 4),
            pickle.BINUNICODE8: partial(self._push_text, 8),
            pickle.SHORT_BINSTRING: partial(self._push_text, 1),
            pickle.BINSTRING: partial(self._push_text, 4),
            pickle.SHORT_BINBYTES: partial(self._push_bytes, 1),
            pickle.BINBYTES: partial(self._push_bytes, 4),
            pickle.BINBYTES8: partial(self._push_bytes, 8),
            pickle.BYTEARRAY8: partial(self._push_bytearray, 8),
        }

    def _container_handlers(self) -> _Handlers:
        """The opcodes that make or fill a container, from the top of the stack."""
        push = self._stack.append
        return {
            pickle.EMPTY_TUPLE: lambda: push(()),
            pickle.TUPLE1: lambda: push(tuple(self._pop(1))),
            pickle.TUPLE2: lambda: push(tuple(self._pop(2))),
            pickle.TUPLE3: lambda: push(tuple(self._pop(3))),
            pickle.TUPLE: lambda: push(tuple(self._pop_to_mark())),
            pickle.EMPTY_LIST: lambda: push([]),
            pickle.APPEND: lambda: self._append_items(self._pop(1)),
            pickle.APPENDS: lambda: self._append_items(self._pop_to_mark()),
            pickle.EMPTY_DICT: lambda: push({}),
            pickle.SETITEM: lambda: self._set_items(self._pop(2)),
            pickle.SETITEMS: lambda: self._set_items(self._pop_to_mark()),
            pickle.EMPTY_SET: lambda: push(Call("builtins.set", ())),
            pickle.ADDITEMS: lambda: self._append_items(self._pop_to_mark()),
            pickle.FROZENSET: lambda: push(Call("builtins.frozenset", (self._pop_to_mark(),))),
        }

    def _other_handlers(self) -> _Handlers:
        """The opcodes for objects, the memo, the stack itself and framing."""
        return {
            pickle.GLOBAL: self._push_name_from_lines,
            pickle.STACK_GLOBAL: self._push_name_from_stack,
            pickle.REDUCE: self._push_call,
            pickle.NEWOBJ: self._push_call,
            pickle.NEWOBJ_EX: self._push_call_with_keywords,
            pickle.BUILD: self._set_state,
            pickle.BINPERSID: self._push_persistent_id,
            pickle.BINPUT: partial(self._store_in_memo, 1),
            pickle.LONG_BINPUT: partial(self._store_in_memo, 4),
            pickle.MEMOIZE: self._append_to_memo,
            pickle.BINGET: partial(self._push_from_memo, 1),
            pickle.LONG_BINGET: partial(self._push_from_memo, 4),
            pickle.MARK: lambda: self._marks.append(len(self._stack)),
            pickle.POP: lambda: self._discard(self._pop(1)),
            pickle.POP_MARK: lambda: self._discard(self._pop_to_mark()),
            # Neither the protocol's number nor a frame's length is needed.
            pickle.PROTO: partial(self._take, 1),
            pickle.FRAME: partial(self._take, 8),
        }

    def _take(self, length: int) -> bytes:
        """Consume the next `length` bytes of the pickle."""
        start = self.position
        end = start + length
        if end > len(self._data):
            raise FormatError("its pickle is cut short")
        self.position = end
        return self._data[start:end]

    def _take_unsigned(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _take_line(self) -> str:
        end = self._data.index(b"\n", self.position) + 1
        return self._take(end - self.position).removesuffix(b"\n").decode()

    def _pop(self, count: int) -> list[Any]:
        """Remove the top `count` values from the stack, and return them oldest first."""
        if count > len(self._stack):
            raise IndexError("the stack is too short")
        items = self._stack[-count:]
        del self._stack[-count:]
        return items

    def _pop_to_mark(self) -> list[Any]:
        """Remove the values above the latest mark, and return them oldest first."""
        start = self._marks.pop()
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _discard(self, items: list[Any]) -> None:
        # A call whose result is dropped was made for its effect, which `value` does not show.
        if any(isinstance(item, Call) for item in items):
            self.is_exact = False

    def _store_in_memo(self, width: int) -> None:
        self._memo[self._take_unsigned(width)] = self._stack[-1]

    def _append_to_memo(self) -> None:
        self._memo[len(self._memo)] = self._stack[-1]

    def _push_from_memo(self, width: int) -> None:
        self._stack.append(self._memo[self._take_unsigned(width)])

    def _push_number(self, layout: struct.Struct) -> None:
        (number,) = layout.unpack(self._take(layout.size))
        self._stack.append(number)

    def _push_long(self, width: int) -> None:
        digits = self._take(self._take_unsigned(width))
        if len(digits) <= _MAX_INTEGER_BYTES:
            self._stack.append(int.from_bytes(digits, "little", signed=True))
        else:
            self._stack.append(Call("builtins.int", (digits,)))

    def _push_text(self, width: int) -> None:
        data = self._take(self._take_unsigned(width))
        try:
            text = data.decode(errors="surrogatepass")
        except UnicodeDecodeError:  # A string of Python 2's may hold any bytes.
            self.is_exact = False
            text = data.decode(errors="backslashreplace")
        self._stack.append(text)

    def _push_bytes(self, width: int) -> None:
        self._stack.append(self._take(self._take_unsigned(width)))

    def _push_bytearray(self, width: int) -> None:
        data = self._take(self._take_unsigned(width))
        self._stack.append(Call("builtins.bytearray", (data,)))

    def _append_items(self, items: list[Any]) -> None:
        _items_of(self._stack[-1], list).extend(items)

    def _set_items(self, keys_and_values: list[Any]) -> None:
        target = _items_of(self._stack[-1], dict)
        keys = keys_and_values[::2]
        values = keys_and_values[1::2]
        expected_length = len(target) + len(keys)
        target.update(zip(map(_safe_key, keys), values, strict=True))
        # If a key came twice, its first value is lost.
        if len(target) != expected_length:
            self.is_exact = False

    def _push_name_from_lines(self) -> None:
        module = self._take_line()
        name = self._take_line()
        self._stack.append(Name(f"{module}.{name}"))

    def _push_name_from_stack(self) -> None:
        module, name = self._pop(2)
        if max(len(module), len(name)) > _MAX_NAME_CHARS:
            self.is_exact = False
        self._stack.append(Name(module[:_MAX_NAME_CHARS] + "." + name[:_MAX_NAME_CHARS]))

    def _push_call(self) -> None:
        callee, args = self._pop(2)
        self._stack.append(self._record_call(callee, args))

    def _push_call_with_keywords(self) -> None:
        callee, args, keywords = self._pop(3)
        self._stack.append(self._record_call(callee, (args, keywords)))

    def _push_persistent_id(self) -> None:
        identity = self._stack.pop()
        self.persistent_ids.append(identity)
        self._stack.append(Call(PERSISTENT, _as_arguments(identity)))

    def _set_state(self) -> None:
        state = self._stack.pop()
        target = self._stack[-1]
        if isinstance(target, Call | Mapping) and target.state is None:
            target.state = state
        else:
            self.is_exact = False

    def _record_call(self, callee: Any, args: Any) -> Call | Mapping:
        """The inert record that stands for the result of `callee(*args)`."""
        if not isinstance(callee, Name):
            return Call("?", (callee, args))
        if callee not in _MAPPINGS:
            return Call(callee, _as_arguments(args))
        match args:
            case (dict() as items,):  # A Counter is pickled like this.
                self._copied_items += len(items)
                if self._copied_items > MAX_OBJECTS:
                    raise UnsupportedError("its pickle repeats its objects past the limit")
                mapping = Mapping(callee, ())
                mapping.update(items)
                return mapping
            case (list(),):  # Python 2 makes an OrderedDict from a list of pairs.
                return Call(callee, args)
        return Mapping(callee, _as_arguments(args))


def _as_arguments(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _items_of(target: Any, kind: type) -> Any:
    """The list or dict that takes the items which the pickle adds to `target`."""
    if not isinstance(target, Call):
        return target
    if target.items is None:
        target.items = kind()
    return target.items


def _safe_key(key: Any) -> Any:
    """A dict key that is cheap to hash.

    Hashing a nested tuple takes unbounded time and stack, so such a key is wrapped in a Call.
    """
    if not isinstance(key, tuple):
        return key
    if len(key) <= _MAX_KEY_PARTS and all(isinstance(part, str | int) for part in key):
        return key
    return Call("builtins.tuple", key)

"""Finding where a pickle ends, in constant memory, by stepping over its opcodes.

`pickletools.genops` does the same, but reads each argument whole, and an array is one argument.
"""

import pickle
import pickletools

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system import progress
from runstow.store.system.source import Source

MAX_OPCODES = 4_000_000

_WINDOW_BYTES = 64 << 10
_LONGEST_HEAD_BYTES = 64  # More than an opcode, its length and the name below take.
# joblib writes each array's raw bytes between two opcodes, after an object of this class.
_JOBLIB_ARRAY = b"NumpyArrayWrapper"
# By opcode: the size of its argument, or one of pickletools' negative codes for a varying size.
_ARGUMENT_BYTES = {ord(op.code): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_WITH_TWO_LINES = pickle.GLOBAL + pickle.INST
_STOP = ord(pickle.STOP)


def check(source: Source) -> None:
    """Raise unless the file is one whole pickle, or several that were dumped one after another."""
    walker = Walker(source)
    protocol = source.read(0, min(2, source.size))
    try:
        end = walker.end_of(0)
        while end < source.size:
            if not protocol.startswith(source.read(end, min(2, source.size - end))):
                break
            end = walker.end_of(end)
    except UnsupportedError:
        if source.read(source.size - 1, 1) != pickle.STOP:
            raise _cut_short() from None
        raise
    if end < source.size:
        raise UnsupportedError("it has other data after its pickle")


class Walker:
    """Steps through the pickles of one file, for at most MAX_OPCODES in all."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._opcodes_left = MAX_OPCODES
        self._window = b""
        self._window_offset = 0

    def end_of(self, offset: int) -> int:
        """The offset just past the pickle that begins at `offset`."""
        while self._opcodes_left:
            self._opcodes_left -= 1
            index = self._index_of(offset)
            opcode = self._window[index]
            if opcode == _STOP:
                return offset + 1
            size = _ARGUMENT_BYTES.get(opcode)
            if size is None:
                raise FormatError(f"its pickle is malformed at byte {offset:,}")
            offset += 1
            if size >= 0:
                offset += size
            elif size == pickletools.UP_TO_NEWLINE:
                offset = self._after_line(offset)
                if opcode in _WITH_TWO_LINES:
                    self._refuse_joblib(offset)
                    offset = self._after_line(offset)
            else:
                width = _LENGTH_BYTES[size]
                length = int.from_bytes(self._window[index + 1 : index + 1 + width], "little")
                if length == len(_JOBLIB_ARRAY):
                    self._refuse_joblib(offset + width)
                offset += width + length
        raise UnsupportedError(f"its pickle is over the limit of {MAX_OPCODES:,} opcodes")

    def _index_of(self, offset: int) -> int:
        """Where a byte of the file is in the window, which is moved forward if need be."""
        index = offset - self._window_offset
        if index + _LONGEST_HEAD_BYTES <= len(self._window):
            return index
        if offset >= self._source.size:
            raise _cut_short()
        progress.advance()
        self._window = self._source.read(offset, min(_WINDOW_BYTES, self._source.size - offset))
        self._window_offset = offset
        return 0

    def _after_line(self, offset: int) -> int:
        while True:
            index = self._index_of(offset)
            newline = self._window.find(b"\n", index)
            if newline >= 0:
                return self._window_offset + newline + 1
            offset = self._window_offset + len(self._window)

    def _refuse_joblib(self, name_offset: int) -> None:
        index = self._index_of(name_offset)
        if self._window.startswith(_JOBLIB_ARRAY, index):
            raise UnsupportedError("it is a pickle of joblib's, with arrays between its opcodes")


def _cut_short() -> FormatError:
    return FormatError("its pickle is cut short")

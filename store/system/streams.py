"""Reading a binary stream that a program has handed over, whatever kind of object it is."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from runstow.store.errors import InputError
from runstow.store.system import disk, progress

_POLL_MILLISECONDS = 200
_RETRY_SECONDS = 0.01


def position(stream: BinaryIO) -> int:
    """How many bytes of a seekable stream lie behind it; 0 for any other stream."""
    with suppress(AttributeError, OSError):
        if stream.seekable():
            return stream.tell()
    return 0


def blocks(stream: BinaryIO) -> Iterator[bytes]:
    """A stream's bytes up to its end. One that doesn't block is waited for."""
    while True:
        try:
            block: bytes | str | None = stream.read(disk.BLOCK_BYTES)
        except BlockingIOError:
            block = None
        if block is None:
            _wait_for_data(stream)
        elif isinstance(block, str):
            raise InputError("put takes a binary stream, and this one yields text")
        elif len(block):
            yield block
        else:
            return


def _wait_for_data(stream: BinaryIO) -> None:
    import select

    progress.advance()
    poller = select.poll()
    try:
        poller.register(stream.fileno(), select.POLLIN)
    except (AttributeError, OSError):  # It has no descriptor to wait on.
        time.sleep(_RETRY_SECONDS)
    else:
        poller.poll(_POLL_MILLISECONDS)

"""Stored content as a Python file object, for libraries that read one.

It has no descriptor and no name, so that no library can read past its checks.
"""

import errno
import functools
import io
import operator
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from runstow.store.core import objects, scratch
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, FormatError, NotFoundError
from runstow.store.system import locks
from runstow.store.system.source import FileSource, Source, digest_of

_BUFFER_BYTES = 64 << 10
_CHECKS_REMEMBERED = 4096


class StoredFile(io.BufferedReader):
    """An open file of the store. Its `size` is the attribute that fsspec looks for."""

    def __init__(self, raw: "_RawFile") -> None:
        super().__init__(raw, _BUFFER_BYTES)
        self.size = raw.size


def open_file(root: Root, digest: str, *, verify: bool) -> StoredFile:
    """Open a file that is in the store. With `verify`, it is hashed first."""
    with ExitStack() as stack:
        # A blob lives as long as its descriptor, but pieces are opened only as they are read.
        source = stack.enter_context(objects.open_blob(root, digest))
        if not isinstance(source, FileSource):
            with suppress(OSError, locks.UnsafeError):  # The store is read-only, or full.
                stack.enter_context(scratch.holding(root, digest))
        # Packed content too: torch.load hides an error in a read behind one of its own.
        if verify:
            _check_once(root, digest, source)
        return StoredFile(_RawFile(root, digest, source, stack.pop_all()))


@functools.lru_cache(_CHECKS_REMEMBERED)
def _passed_checks(store_path: str, digest: str) -> set[int | None]:
    """The fingerprints with which this process has hashed a file. Parquet readers open it often."""
    return set()


def _check_once(root: Root, digest: str, source: Source) -> None:
    passed = _passed_checks(root.path, digest)
    fingerprint = objects.fingerprint(root, digest)
    if fingerprint not in passed:
        _check(root, digest, source)
        passed.add(fingerprint)


def _check(root: Root, digest: str, source: Source) -> None:
    """Hash the very file that is open, whatever has its name by now."""
    try:
        is_right = digest_of(source) == digest
    except FormatError:
        is_right = False
    if not is_right:
        raise objects.damaged(root, digest)


class _RawFile(io.RawIOBase):
    """A position in a `Source`. Closing it closes `resources`."""

    mode = "rb"

    def __init__(self, root: Root, digest: str, source: Source, resources: ExitStack) -> None:
        self._root = root
        self._digest = digest
        self._source = source
        self._resources = resources
        self._position = 0
        self._trusted_mtime_ns = source.status.st_mtime_ns if isinstance(source, FileSource) else 0
        self.size = source.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._require_open()
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        position = operator.index(offset) + origins.get(whence, 0)
        if whence not in origins or position < 0:
            # zipfile tries such a seek in a short file, and expects what a real file raises.
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        done = 0
        for block in self._next_blocks(len(target)):
            target[done : done + len(block)] = block
            done += len(block)
        return done

    def readall(self) -> bytes:
        rest = io.BytesIO()  # Joining the blocks would take twice the memory.
        rest.writelines(self._next_blocks(self.size))
        return rest.getvalue()

    def close(self) -> None:
        super().close()
        self._resources.close()

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")

    def _next_blocks(self, most_bytes: int) -> Iterator[bytes]:
        """The bytes from the position on, which moves only once all of them have proved sound."""
        self._require_open()
        length = min(most_bytes, self.size - self._position)
        if length <= 0:
            return
        with self._naming_the_cause():
            yield from self._source.blocks(self._position, length)
        self._require_unchanged()
        self._position += length

    @contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            raise objects.damaged(self._root, self._digest, str(error)) from None
        except DamageError:
            if objects.kind_of(self._root, self._digest):
                raise
            raise NotFoundError(f"{self._digest[:12]} was freed by gc while it was open") from None

    def _require_unchanged(self) -> None:
        """Hash a blob again if its mtime has moved, as when root writes to a hard link of it."""
        if isinstance(self._source, FileSource):
            mtime_ns = os.fstat(self._source.fd).st_mtime_ns
            if mtime_ns != self._trusted_mtime_ns:
                _check(self._root, self._digest, self._source)
                self._trusted_mtime_ns = mtime_ns

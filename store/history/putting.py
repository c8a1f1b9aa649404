"""A user's `put` of a path, a stream or bytes: what it refuses, and what it warns of."""

import functools
import io
import os
import stat
import warnings
from collections.abc import Callable
from typing import BinaryIO

from runstow.store.core import following, ingest, names
from runstow.store.core.batch import Batch
from runstow.store.core.checksums import Record
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import InputError
from runstow.store.history import publishing
from runstow.store.history.publishing import NewEntry, Published
from runstow.store.history.refs import Ref
from runstow.store.system import disk, streams


def check_name(name: str) -> None:
    """Refuse a name that `resolve` could not give to a file."""
    problem = names.part_problem(name)
    if problem:
        raise InputError(f"{name!r} is not a file name: {problem}")


def put_path(
    root: Root,
    source: str,
    ref: Ref | None,
    fields: Record,
    name: str | None,
    *,
    follow_links: bool = False,
) -> Node:
    path = _storable_path(root, source)
    plan = following.plan_of(root, path) if follow_links else None
    file_name = name or os.path.basename(os.path.abspath(source))
    entry = NewEntry(ref, fields | {"source": path}, name=file_name)
    published = publishing.publish(root, path, entry, plan)
    _warn_if_note_is_lost(published, fields | {"name": name})
    return published.node


def _storable_path(root: Root, source: str) -> str:
    """The real path of `source`. It is checked before the store is made, so a typo creates none."""
    if stat.S_ISFIFO(os.stat(source).st_mode):
        raise ingest.not_a_regular_file(source)
    path = os.path.realpath(source)
    if root.is_internal(path):
        raise InputError(f"{source} is inside the store")
    return path


def put_data(
    root: Root, data: BinaryIO | disk.Bytes, ref: Ref | None, fields: Record, name: str | None
) -> Node:
    read: Callable[[Batch], Node]
    if isinstance(data, bytes | bytearray | memoryview):
        read = functools.partial(_read_bytes, memoryview(data))
    elif hasattr(data, "read") and not isinstance(data, io.TextIOBase):
        read = functools.partial(_read_stream, data, ref)
    else:
        raise InputError("put takes a path, bytes, or a binary stream such as io.BytesIO")
    entry = NewEntry(ref, fields, name=name or "")
    if ref and not name:
        entry.name = os.path.basename(ref.name)
    published = publishing.publish_built(root, read, entry)
    _warn_if_note_is_lost(published, fields | {"name": name})
    return published.node


def _read_bytes(data: memoryview, batch: Batch) -> Node:
    if not data.c_contiguous or not data.nbytes:  # Neither can be cast.
        data = memoryview(data.tobytes())
    flat = data.cast("B")
    starts = range(0, len(flat), disk.BLOCK_BYTES)
    # Each block is copied, so that what is hashed is what is written, whoever changes the buffer.
    return batch.add_stream(bytes(flat[start : start + disk.BLOCK_BYTES]) for start in starts)


def _read_stream(stream: BinaryIO, ref: Ref | None, batch: Batch) -> Node:
    start = streams.position(stream)
    node = batch.add_stream(streams.blocks(stream))
    # This comes before the ref moves, so that a filter which makes it an error prevents the move.
    _warn_if_incomplete(start, node.size, ref)
    return node


def _warn_if_incomplete(start: int, size_bytes: int, ref: Ref | None) -> None:
    result = f"{ref.name} gets" if ref else "the result is"
    if start and size_bytes:
        text = f"the stream was at byte {start:,}, so {result} only the rest; rewind it first"
    elif start:
        text = f"the stream was at its end, so {result} an empty file; rewind it first"
    elif not size_bytes:
        text = f"the stream was empty, so {result} an empty file"
    else:
        return
    warnings.warn(text, stacklevel=6)  # the caller of `Store.put`


def _warn_if_note_is_lost(published: Published, given: Record) -> None:
    """Warn if no entry was added, and the head says something other than the user just did."""
    if published.is_new:
        return
    ref = published.ref
    head = next(ref.moves(), None)
    keys = [key for key in ("message", "meta", "from", "name") if given.get(key)]
    if head and any(given[key] != head.record.get(key) for key in keys):
        holder = "the store" if ref.is_pin else ref.name
        warnings.warn(
            f"{holder} already holds these bytes, so no entry was added;"
            " its name, message, meta and lineage stay as they were",
            stacklevel=3,
        )

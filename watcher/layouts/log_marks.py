"""Judging a log from where the last look stopped, so that a look costs what was appended.

The memo has a mark for each log: how far it was judged, and checksums of those bytes. A look that
finds the log longer, with the same bytes just before the mark, takes that for an append. A rewrite
in place could pass for one, so the checksum of all before the mark is *verified* before a repair
or a snapshot, before the log is stored, and at least once in `stall_after`.
"""

import os
from dataclasses import asdict, dataclass
from typing import NamedTuple, TypedDict

from zlib_ng import zlib_ng

from runstow.store.errors import FormatError
from runstow.store.producers import jsonl, pointers
from runstow.store.system.source import open_file
from runstow.store.system.versions import digest_of_versions
from runstow.watcher.layouts.log_repairs import Faults, Log
from runstow.watcher.layouts.view import RULES_VERSION, View

# Verifying a log of this size costs less than the rest of a look.
ALWAYS_VERIFIED_BYTES = 1 << 20
_ENDING_BYTES = 4096


@dataclass
class _Mark:
    """The whole lines at the start of a log that have been judged."""

    size_bytes: int = 0
    line_count: int = 0
    crc: int = 0
    ending_crc: int = 0  # of their last few kilobytes
    faults: Faults = Faults()  # noqa: RUF009 (it is immutable)
    # The file, as the last look had it listed.
    version: str = ""
    listed_bytes: int = 0
    is_verified: bool = True
    verified_at: float = 0  # seconds since 1970


class _Hashed(TypedDict):
    """The SHA-256 of a log's start, and the log as the last look found it."""

    sha256: str
    verified_at: float
    verified_version: str
    version: str
    size_bytes: int


class Reading(NamedTuple):
    """A log, and whether all of it is known to be as it was judged."""

    log: Log
    is_verified: bool


def read(view: View, path: str) -> Reading:
    """Judge as much of a log as was there when the view was listed."""
    status = view.files[path]
    key = f"mark:{path}"
    rules_and_inode = f"{RULES_VERSION}:{status.st_ino}"
    mark = _recalled(view, key, rules_and_inode)
    ending = _ending_if_it_holds(view, path, mark)
    if ending is None:
        mark = _Mark(verified_at=view.now)
        ending = b""

    log = Log.unread(path, status)
    log.whole_bytes = mark.size_bytes
    log.faults = mark.faults
    stretches = jsonl.scan(
        path, offset=mark.size_bytes, number=mark.line_count + 1, end=status.st_size, exact=False
    )
    for stretch in stretches:
        log.add(stretch)
        if log.whole_bytes > mark.size_bytes:
            mark.size_bytes = log.whole_bytes
            mark.line_count += stretch.line_count
            mark.crc = zlib_ng.crc32(stretch.raw, mark.crc)
            mark.faults = log.faults
            ending = (ending + stretch.raw[-_ENDING_BYTES:])[-_ENDING_BYTES:]

    mark.ending_crc = zlib_ng.crc32(ending)
    mark.version = view.version_of([path])
    mark.listed_bytes = status.st_size
    view.memo.remember(key, rules_and_inode, asdict(mark))
    if not mark.is_verified:
        view.postpone(until=mark.verified_at + view.watch.stall_after)
    return Reading(log, mark.is_verified)


def _recalled(view: View, key: str, version: str) -> _Mark:
    fields = view.memo.recall(key, version)
    if fields is None:
        return _Mark()
    mark = _Mark(**fields)
    problems, rewrite_count, first_to_rewrite = mark.faults  # JSON has made lists of the tuples.
    mark.faults = Faults(tuple(problems), rewrite_count, first_to_rewrite)
    return mark


def _ending_if_it_holds(view: View, path: str, mark: _Mark) -> bytes | None:
    """The bytes just before the mark, or None if the log must be judged from its start.

    This also verifies the mark where that is due, and notes in it whether it is verified.
    """
    if not 0 < mark.size_bytes <= view.files[path].st_size:
        return None
    ending_bytes = min(_ENDING_BYTES, mark.size_bytes)
    try:
        with open_file(path) as source:
            ending = source.read(mark.size_bytes - ending_bytes, ending_bytes)
            if zlib_ng.crc32(ending) != mark.ending_crc:
                return None
            is_unchanged = view.version_of([path]) == mark.version
            if is_unchanged and mark.is_verified:
                return ending
            has_grown = view.files[path].st_size > mark.listed_bytes
            if (is_unchanged or has_grown) and _may_postpone(
                view, mark.size_bytes, mark.verified_at
            ):
                mark.is_verified = False
                return ending
            crc = 0
            for block in source.passing_blocks(mark.size_bytes):
                crc = zlib_ng.crc32(block, crc)
    except FormatError:  # It has shrunk since it was listed.
        return None
    mark.is_verified = True
    mark.verified_at = view.now
    return ending if crc == mark.crc else None


def sha256_of_start(view: View, path: str, size_bytes: int) -> str:
    """The hash of the first bytes of a log in any format, which appends leave as they are."""
    if size_bytes <= ALWAYS_VERIFIED_BYTES:
        return pointers.sha256_file(path, size_bytes)
    status = os.lstat(path)
    key = f"sha256 of {size_bytes}:{path}"
    inode = str(status.st_ino)
    version = digest_of_versions([(path, status)])
    known: _Hashed | None = view.memo.recall(key, inode)
    if known and known["verified_version"] == version:
        return known["sha256"]
    if known and _may_postpone(view, size_bytes, known["verified_at"]):
        has_grown = status.st_size > known["size_bytes"]
        if has_grown or known["version"] == version:
            view.memo.remember(
                key, inode, known | {"version": version, "size_bytes": status.st_size}
            )
            view.postpone(until=known["verified_at"] + view.watch.stall_after)
            return known["sha256"]
    hashed = _Hashed(
        sha256=pointers.sha256_file(path, size_bytes),
        verified_at=view.now,
        verified_version=version,
        version=version,
        size_bytes=status.st_size,
    )
    view.memo.remember(key, inode, hashed)
    return hashed["sha256"]


def _may_postpone(view: View, size_bytes: int, verified_at: float) -> bool:
    """Whether the start of a log that seems only to have grown may stay unverified for now."""
    is_recent = 0 <= view.now - verified_at < view.watch.stall_after
    return view.may_postpone and is_recent and size_bytes > ALWAYS_VERIFIED_BYTES

"""Telling a store that was deleted from one whose disk is not mounted."""

import os
import re
from contextlib import suppress

# By path, each directory's device and inode numbers.
Folders = dict[str, list[int]]


def folders_above(path: str) -> Folders:
    """The directory `path` and its parents, as far up as its mount point."""
    mount_points = _mount_points()
    folders: Folders = {}
    while True:
        identity = _identity(path)
        if identity is None:
            break
        folders[path] = identity
        if os.path.ismount(path) or path in mount_points:
            break
        path = os.path.dirname(path)
    return folders


def is_still_mounted(path: str, folders: Folders) -> bool:
    """Whether `path`, or else its nearest parent that exists, is the very directory it was."""
    if path in folders and _identity(path) == folders[path]:
        return True
    parent = os.path.dirname(path)
    while not os.path.lexists(parent) and parent != "/":
        parent = os.path.dirname(parent)
    return parent in folders and _identity(parent) == folders[parent]


def _identity(path: str) -> list[int] | None:
    """A list rather than a tuple, so that it equals what comes back from JSON."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_dev, status.st_ino]


def _mount_points() -> set[str]:
    """All mount points. These include bind mounts, which `os.path.ismount` misses."""
    points = set()
    with suppress(OSError), open("/proc/self/mounts", "rb") as table:
        for line in table:
            _device, escaped, *_ = line.split(b" ")
            points.add(os.fsdecode(_unescaped(escaped)))
    return points


def _unescaped(field: bytes) -> bytes:
    """The kernel writes a space and its like as a backslash and three octal digits."""
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)

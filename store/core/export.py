"""Writable copies of stored content."""

import os
from contextlib import suppress

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import InputError
from runstow.store.system import disk
from runstow.store.system.paths import is_within


def export(root: Root, node: Node, destination: str, *, overwrite: bool) -> str:
    """Copy `node` to `destination`, or into it if that is a folder. Returns the copy's path."""
    if destination in ("", "-"):
        raise InputError("name a path to copy to; `runstow cat` writes to stdout")
    if node.kind == "file" and (os.path.isdir(destination) or destination.endswith("/")):
        destination = os.path.join(destination, node.name or node.hash)
    folder, name = os.path.split(os.path.abspath(destination))
    path = os.path.join(os.path.realpath(folder), name)
    if is_within(path, root.path):
        raise InputError(f"{destination} is inside the store")
    is_empty_folder = not os.path.islink(path) and os.path.isdir(path) and not os.listdir(path)
    if node.type == "tree" and os.path.lexists(path) and not is_empty_folder:
        raise InputError(f"{destination} exists and is not an empty directory")
    if node.kind == "file" and os.path.lexists(path) and not overwrite:
        raise InputError(f"{destination} exists; --force replaces it")
    if node.kind == "file" and os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{destination} is not a regular file; `runstow cat` writes to a stream")
    _copy_into_place(root, node, path, fill=is_empty_folder, overwrite=overwrite)
    return path


def _copy_into_place(root: Root, node: Node, path: str, *, fill: bool, overwrite: bool) -> None:
    """Build the copy under a temporary name and rename it, so that it is whole or absent.

    With `fill`, `path` is an empty folder. It may be a mount point or someone's working directory,
    so it stays, and the members are renamed into it.
    """
    parent = os.path.dirname(path)
    disk.make_dirs(parent)
    disk.require_space(path if fill else parent, node.size)
    temp = disk.temp_beside(f"{path}/." if fill else path)
    try:
        with disk.opened(os.path.dirname(temp)) as anchor:
            disk.sync_many(_write(root, node, temp), anchor)
        if fill:
            for member in os.listdir(temp):
                disk.rename_new(f"{temp}/{member}", f"{path}/{member}")
        elif overwrite:
            disk.rename(temp, path)
        else:
            disk.rename_new(temp, path)
        disk.sync_path(os.path.dirname(temp))
    finally:
        with suppress(OSError):
            disk.remove(temp)


def _write(root: Root, node: Node, top: str) -> list[str]:
    """Write `node` at `top`. Returns the files and folders that have yet to be synced."""
    written = []
    for relative, member in objects.with_members(root, node):
        path = f"{top}/{relative}".rstrip("/")
        if member.type == "link":
            os.symlink(member.target, path)
            continue
        if member.type == "tree":
            os.mkdir(path)
        else:
            mode = 0o777 if member.type == "exec" else 0o666
            with disk.new_file(path, mode, sync=False) as sink:
                sink.write_each(objects.read_blob(root, member.hash))
        written.append(path)
    return written

"""Writable copies of stored content."""

import os
from contextlib import suppress

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import InputError
from runstow.store.system import disk
from runstow.store.system.paths import is_within


def export(root: Root, node: Node, destination: str, overwrite: bool) -> str:
    """Build the copy beside its place and rename it, so that it is whole or absent."""
    if destination in ("", "-"):
        raise InputError("name a path to copy to; `runstow cat` writes to stdout")
    if node.kind == "file" and (os.path.isdir(destination) or destination.endswith("/")):
        destination = os.path.join(destination, node.name or node.hash)
    folder, name = os.path.split(os.path.abspath(destination))
    folder = os.path.realpath(folder)
    path = os.path.join(folder, name)
    if is_within(path, root.path):
        raise InputError(f"{destination} is inside the store")
    is_empty_folder = not os.path.islink(path) and os.path.isdir(path) and not os.listdir(path)
    if node.type == "tree" and os.path.lexists(path) and not is_empty_folder:
        raise InputError(f"{destination} exists and is not an empty directory")
    if node.kind == "file" and os.path.lexists(path) and not overwrite:
        raise InputError(f"{destination} exists; --force replaces it")
    if node.kind == "file" and os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{destination} is not a regular file; `runstow cat` writes to a stream")
    disk.make_dirs(folder)
    disk.require_space(path if is_empty_folder else folder, node.size)
    # An existing folder may be a mount point or someone's working directory: fill it in place.
    temp = disk.temp_beside(f"{path}/." if is_empty_folder else path)
    try:
        with disk.opened(os.path.dirname(temp)) as anchor:
            disk.sync_many(_write(root, node, temp), anchor)
        if is_empty_folder:
            for member in os.listdir(temp):
                disk.rename_new(f"{temp}/{member}", f"{path}/{member}")
        else:
            (disk.rename if overwrite else disk.rename_new)(temp, path)
        disk.sync_path(os.path.dirname(temp))
    finally:
        with suppress(OSError):
            disk.remove(temp)
    return path


def _write(root: Root, node: Node, top: str) -> list[str]:
    written = []
    members = objects.walk(root, node.hash) if node.type == "tree" else ()
    for relative, member in [("", node), *members]:
        path = f"{top}/{relative}".rstrip("/")
        if member.type == "link":
            os.symlink(member.target, path)
            continue
        if member.type == "tree":
            os.mkdir(path)
        else:
            with disk.new_file(path, 0o777 if member.type == "exec" else 0o666, sync=False) as sink:
                sink.write_each(objects.read_blob(root, member.hash))
        written.append(path)
    return written

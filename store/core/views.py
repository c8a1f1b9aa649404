"""The read-only paths that `resolve` hands out. A view's mtime is its lease against gc."""

import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from runstow.store.core import locking, objects, reflinks, reserve, scratch
from runstow.store.core.names import is_hash
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import RunstowError
from runstow.store.system import disk, locks
from runstow.store.system.source import hash_file

# A lease that is younger than this is not renewed, so gc adds it to the grace period.
_LEASE_SLACK_SECONDS = 1
_READ_ONLY_FOLDER = 0o500


def view(root: Root, node: Node, *, verify: bool = False) -> str:
    """The path of a view of `node`, built if need be. With `verify`, every byte is hashed."""
    folder = root.at(f"views/{node.hash}")
    path = f"{folder}/{node.name or node.hash}"
    if not verify and _has_fresh_lease(root, folder) and _is_ready(root, path, node):
        return path
    if not os.access(root.path, os.W_OK):
        return _without_writing(root, path, node, verify=verify)
    try:
        with locking.keeping(root):
            reserve.even_if_full(root, lambda: root.make_dirs(folder))
            os.utime(folder)
    except locks.UnsafeError:
        return _without_writing(root, path, node, verify=verify)
    # From here on the lease keeps gc away.
    if not verify and _is_ready(root, path, node):
        return path
    if reflinks.are_possible(root) and _is_intact(root, path, node, verify=False):
        reserve.even_if_full(root, lambda: _renew(root, path, node))
    if not _is_intact(root, path, node, verify=verify):
        reserve.even_if_full(root, lambda: _build(root, path, node, verify=verify))
    return path


def _has_fresh_lease(root: Root, folder: str) -> bool:
    status = disk.lstat(folder)
    return status is not None and 0 <= root.clock.now() - status.st_mtime < _LEASE_SLACK_SECONDS


def _without_writing(root: Root, path: str, node: Node, *, verify: bool) -> str:
    """The best path in a store that can't be changed: an existing view, or else the blob."""
    if _is_intact(root, path, node, verify=verify):
        return path
    blob = root.object_path("blobs", node.hash)
    if not os.path.exists(blob):
        raise PermissionError(errno.EROFS, "can't make a view here; use `runstow get`", root.path)
    _check_blob(root, node, verify=verify)
    return blob


def _check_blob(root: Root, node: Node, *, verify: bool) -> None:
    if verify:
        objects.check_blob(root, node.hash)
    else:
        objects.require_whole(root, node)


def _is_intact(root: Root, path: str, node: Node, *, verify: bool) -> bool:
    """Whether `path` holds all of `node` and nothing else."""

    def is_copy(file: str, member: Node) -> bool:
        thorough = verify or objects.is_suspect(root, member.hash)
        return objects.is_copy(file, member, thorough=thorough)

    return _has_all(root, path, node, is_copy)


def _is_ready(root: Root, path: str, node: Node) -> bool:
    """Whether a view can be handed out as it is, going by stats alone."""
    if not reflinks.are_possible(root):
        return _is_intact(root, path, node, verify=False)
    return _has_all(root, path, node, functools.partial(reflinks.is_current, root))


def _has_all(root: Root, path: str, node: Node, is_right: Callable[[str, Node], bool]) -> bool:
    """Whether `path` has the folders and symlinks of `node`, and files that pass `is_right`."""
    if node.type == "link":
        return os.path.islink(path) and os.readlink(path) == node.target
    if node.type != "tree":
        return is_right(path, node)
    if not os.path.isdir(path):
        return False
    members = objects.read_tree(root, node.hash)
    if len(os.listdir(path)) != len(members):
        return False
    return all(_has_all(root, f"{path}/{member.name}", member, is_right) for member in members)


def _build(root: Root, path: str, node: Node, *, verify: bool) -> None:
    """Make the view in a scratch folder, and rename it to `path`."""
    from runstow.store.core.batch import Batch

    with Batch(root) as batch:
        temp = batch.temp()
        copies = []
        folders = []
        for relative, member in objects.with_members(root, node):
            target = f"{temp}/{relative}".rstrip("/")
            if member.type == "tree":
                disk.make_dir(target, root.dir_mode)
                folders.append(target)
            elif member.type == "link":
                os.symlink(member.target, target)
            elif not _try_sharing(root, member, target, verify=verify):
                _copy(root, member, target)
                copies.append(target)
        # A sealed copy is trusted, so its bytes must not be lost to a power cut.
        batch.sync(copies)
        with locking.keeping(root), locking.lock(root, "views"):
            if _is_intact(root, path, node, verify=verify):
                return  # Another process was quicker.
            root.make_dirs(os.path.dirname(path))
            if os.path.isdir(path):
                disk.remove(path)
            disk.rename(temp, path)
            # In a shared store they stay writable, so that another user's gc can remove them.
            if not root.shared:
                for folder in folders:
                    os.chmod(path + folder.removeprefix(temp), _READ_ONLY_FOLDER)


def _renew(root: Root, path: str, node: Node) -> None:
    """Replace the files of a view that are not current reflinks. Its readers are not disturbed."""
    from runstow.store.core.batch import Batch

    with Batch(root) as batch, locking.keeping(root), locking.lock(root, "views"):
        for relative, member in objects.with_members(root, node):
            target = f"{path}/{relative}".rstrip("/")
            if member.kind != "file" or reflinks.is_current(root, target, member):
                continue
            temp = batch.temp()
            if not _try_sharing(root, member, temp, verify=False):
                _copy(root, member, temp)
                batch.sync([temp])
            is_read_only = bool(relative) and not root.shared
            folder = os.path.dirname(target)
            if is_read_only:
                os.chmod(folder, root.dir_mode)
            try:
                disk.rename(temp, target)
            finally:
                if is_read_only:
                    os.chmod(folder, _READ_ONLY_FOLDER)


def _try_sharing(root: Root, node: Node, target: str, *, verify: bool) -> bool:
    """Make `target` a reflink of the blob, or else a hard link. False where only a copy will do."""
    blob = root.object_path("blobs", node.hash)
    if not os.path.exists(blob):
        return False
    _check_blob(root, node, verify=verify)
    if reflinks.are_possible(root):
        return reflinks.try_making(root, node, target, _mode_of(root, node))
    if node.type == "exec":  # A hard link has the mode of the blob.
        return False
    try:
        os.link(blob, target)
    except OSError:  # It is another user's, has too many links, or has just been packed.
        return False
    return True


def _mode_of(root: Root, node: Node) -> int:
    mode = root.object_mode
    if node.type == "exec":
        mode |= mode >> 2  # Whoever may read it may run it.
    return mode


def _copy(root: Root, node: Node, target: str) -> None:
    with disk.new_file(target, sync=False) as sink:
        sink.write_each(objects.read_blob(root, node.hash))
        os.fchmod(sink.fd, _mode_of(root, node))
        objects.seal(sink.fd, sink.size)
        disk.hand_over(sink.fd, root.path)


def leased(root: Root, grace_seconds: float) -> set[str]:
    """The hashes that were resolved within the grace period, or are open in packed form."""
    since = root.clock.now() - grace_seconds
    if grace_seconds:
        since -= _LEASE_SLACK_SECONDS
    found = scratch.held(root)
    for digest in disk.list_names(root.at("views")):
        status = disk.lstat(root.at(f"views/{digest}"))
        if status and status.st_mtime > since:
            found.add(digest)
    return found


def reflinked_bytes(root: Root, digest: str) -> int:
    """The size of the reflinks among a hash's views. Removing them frees none of it."""
    if not is_hash(digest) or not reflinks.are_possible(root):
        return 0
    total = 0
    for name in disk.list_names(root.at(f"views/{digest}")):
        with suppress(OSError, RunstowError):
            for path, node in _files_in(root, root.at(f"views/{digest}/{name}"), digest):
                status = os.lstat(path)
                if status.st_nlink == 1 and root.has("blobs", node.hash):
                    total += status.st_size
    return total


def drop_damaged(root: Root) -> None:
    """Remove the views whose bytes are wrong. The next `resolve` builds them again."""
    for digest in filter(is_hash, disk.list_names(root.at("views"))):
        for name in disk.list_names(root.at(f"views/{digest}")):
            path = root.at(f"views/{digest}/{name}")
            with suppress(OSError, RunstowError):
                if _has_wrong_copy(root, path, digest):
                    disk.remove(path)


def _files_in(root: Root, top: str, digest: str) -> Iterator[tuple[str, Node]]:
    """The files that the view at `top` should have, with their paths."""
    members: Iterable[tuple[str, Node]] = [("", Node("", "file", digest))]
    if os.path.isdir(top):
        members = objects.walk(root, digest)
    for relative, node in members:
        if node.kind == "file":
            yield f"{top}/{relative}".rstrip("/"), node


def _has_wrong_copy(root: Root, top: str, digest: str) -> bool:
    for path, node in _files_in(root, top, digest):
        blob = disk.lstat(root.object_path("blobs", node.hash))
        if blob and os.path.samestat(blob, os.lstat(path)):
            continue  # It is the blob itself, which has its own check.
        if hash_file(path) != node.hash:
            return True
    return False

"""The read-only paths that `resolve` hands out. A view's mtime is its lease against gc."""

import errno
import os
import time
from contextlib import suppress

from runstow.store.core import locking, objects, reserve
from runstow.store.core.batch import Batch
from runstow.store.core.names import is_hash
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import RunstowError
from runstow.store.system import disk, locks
from runstow.store.system.source import hash_file

_LEASE_SLACK_SECONDS = 1


def view(root: Root, node: Node, verify: bool = False) -> str:
    folder = root.at(f"views/{node.hash}")
    path = f"{folder}/{node.name or node.hash}"
    lease = disk.lstat(folder)
    is_leased = lease and 0 <= time.time() - lease.st_mtime < _LEASE_SLACK_SECONDS
    if is_leased and not verify and _is_sound(root, path, node, False):
        return path
    if not os.access(root.path, os.W_OK):
        return _without_writing(root, path, node, verify)
    try:
        with locking.keeping(root):
            reserve.even_if_full(root, lambda: root.make_dirs(folder))
            os.utime(folder)
    except locks.UnsafeError:
        return _without_writing(root, path, node, verify)
    # From here on the lease keeps gc away.
    if not _is_sound(root, path, node, verify):
        reserve.even_if_full(root, lambda: _build(root, path, node, verify))
    return path


def _without_writing(root: Root, path: str, node: Node, verify: bool) -> str:
    if _is_sound(root, path, node, verify):
        return path
    blob = root.object_path("blobs", node.hash)
    if not os.path.exists(blob):
        raise PermissionError(errno.EROFS, "can't make a view here; use `runstow get`", root.path)
    _check(root, node, verify)
    return blob


def _check(root: Root, node: Node, verify: bool) -> None:
    if verify:
        objects.check_blob(root, node.hash)
    else:
        objects.require_whole(root, node)


def _is_sound(root: Root, path: str, node: Node, verify: bool) -> bool:
    if node.type == "link":
        return os.path.islink(path) and os.readlink(path) == node.target
    if node.type != "tree":
        return objects.is_copy(path, node, verify or objects.is_suspect(root, node.hash))
    if not os.path.isdir(path):
        return False
    members = objects.read_tree(root, node.hash)
    if len(os.listdir(path)) != len(members):
        return False
    return all(_is_sound(root, f"{path}/{member.name}", member, verify) for member in members)


def _build(root: Root, path: str, node: Node, verify: bool) -> None:
    with Batch(root) as batch:
        temp, copies, folders = batch.temp(), [], []
        members = objects.walk(root, node.hash) if node.type == "tree" else ()
        for relative, member in [("", node), *members]:
            target = f"{temp}/{relative}".rstrip("/")
            if member.type == "tree":
                disk.make_dir(target, root.dir_mode)
                folders.append(target)
            elif member.type == "link":
                os.symlink(member.target, target)
            elif not _link(root, member, target, verify):
                with disk.new_file(target, sync=False) as sink:
                    sink.write_each(objects.read_blob(root, member.hash))
                    mode = root.object_mode
                    os.fchmod(sink.fd, mode | mode >> 2 if member.type == "exec" else mode)
                    objects.seal(sink.fd, sink.size)
                    disk.hand_over(sink.fd, root.path)
                copies.append(target)
        # A sealed copy is trusted, so its bytes must not be lost to a power cut.
        batch.sync(copies)
        with locking.keeping(root), locking.lock(root, "views"):
            if _is_sound(root, path, node, verify):
                return
            root.make_dirs(os.path.dirname(path))
            if os.path.isdir(path):
                disk.remove(path)
            disk.rename(temp, path)
            # In a shared store, another user's gc must be able to remove them.
            for folder in () if root.shared else folders:
                os.chmod(path + folder.removeprefix(temp), 0o500)


def _link(root: Root, node: Node, target: str, verify: bool) -> bool:
    blob = root.object_path("blobs", node.hash)
    if node.type == "file" and os.path.exists(blob):
        _check(root, node, verify)
        with suppress(OSError):  # another user's file, too many links, or just packed
            os.link(blob, target)
            return True
    return False


def leased(root: Root, grace_seconds: float) -> set[str]:
    """The hashes that were resolved within the grace period."""
    since = time.time() - grace_seconds - _LEASE_SLACK_SECONDS * bool(grace_seconds)
    views = (
        (name, disk.lstat(root.at(f"views/{name}"))) for name in disk.list_names(root.at("views"))
    )
    return {name for name, status in views if status and status.st_mtime > since}


def drop_damaged(root: Root) -> None:
    """Remove the views whose bytes are wrong. The next `resolve` builds them again."""
    for digest in filter(is_hash, disk.list_names(root.at("views"))):
        for name in disk.list_names(root.at(f"views/{digest}")):
            top = root.at(f"views/{digest}/{name}")
            with suppress(OSError, RunstowError):
                is_tree = os.path.isdir(top)
                members = (
                    objects.walk(root, digest) if is_tree else [("", Node("", "file", digest))]
                )
                if any(
                    _is_wrong(root, f"{top}/{path}".rstrip("/"), node) for path, node in members
                ):
                    disk.remove(top)


def _is_wrong(root: Root, path: str, node: Node) -> bool:
    blob = disk.lstat(root.object_path("blobs", node.hash))
    if node.kind != "file" or (blob and os.path.samestat(blob, os.lstat(path))):
        return False  # the blob itself, which has its own check
    return hash_file(path) != node.hash

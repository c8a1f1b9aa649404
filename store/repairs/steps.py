"""Carrying out a repair's steps. No step acts on a version of a file that it did not check.

A file can't be checked and removed in one call. So it is first renamed beside its place, where no
job looks for it, and checked there. If it turns out to have changed, it is put back.
"""

import errno
import fcntl
import os
import stat
from contextlib import suppress

from runstow.store.errors import RunstowError
from runstow.store.history.journal import FileState, Step
from runstow.store.repairs import file_states
from runstow.store.repairs.content import Content
from runstow.store.repairs.file_states import REPAIR_TEMP, BusyFileError, Checked
from runstow.store.system import disk, locks, open_files
from runstow.store.system.source import open_file
from runstow.store.system.versions import FileVersion, is_unchanged


def carry_out(
    content: Content, due: list[Step], checked: Checked, *, despite_readers: bool
) -> None:
    """Each step is durable before the next, except that deletions are synced together.

    If a writer turns out to be back, it gets back the files that were already set aside.
    """
    for kept_in in {step["kept_in"] for step in due if step["op"] == "discard"}:
        disk.sync_path(kept_in)
        disk.sync_path(os.path.dirname(kept_in))
    for index, step in enumerate(due):
        try:
            _carry_out_one(content, step, checked[step["path"]], despite_readers=despite_readers)
        except (BusyFileError, FileExistsError):
            _bring_back(content, due[:index])
            raise
        if step["after"]:
            disk.sync_path(os.path.dirname(step["path"]))
    for folder in sorted({os.path.dirname(step["path"]) for step in due}):
        if os.path.isdir(folder):
            disk.sync_path(folder)


def _carry_out_one(
    content: Content, step: Step, checked: os.stat_result | None, *, despite_readers: bool
) -> None:
    path = step["path"]
    file_states.require_no_link(path)
    file_states.require_version(path, checked)
    if step["op"] == "recreate" and step["after"]:
        _recreate(path, step["after"])
    elif checked is None:
        if step["op"] == "write":
            disk.rename_new(step["temp"], path)
    elif step["op"] == "edit":
        _edit_in_place(content, step, checked, despite_readers=despite_readers)
    elif step["op"] == "write" and step["moved"]:
        _take_away(content, step, checked)
        disk.rename_new(step["temp"], path)
    elif step["op"] == "write":
        _replace(step, checked)
    elif stat.S_ISDIR(checked.st_mode):
        _remove_folder(path)
    else:
        _take_away(content, step, checked)


def _recreate(path: str, state: FileState) -> None:
    if state["type"] == "link":
        os.symlink(state["target"], path)
    else:
        os.mkdir(path)


def _remove_folder(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            raise BusyFileError(f"a file has appeared in {path}") from None
        raise


def _require_no_writer(path: str, checked: os.stat_result) -> None:
    if stat.S_ISREG(checked.st_mode) and open_files.is_open_on_this_host(path):
        raise BusyFileError(f"{path} is open for writing")


def _is_untouched(renamed: str, checked: os.stat_result) -> bool:
    # In this order, a writer is seen either while it has the file open or by what it wrote.
    if stat.S_ISREG(checked.st_mode) and open_files.is_open_on_this_host(renamed):
        return False
    return FileVersion.of(os.lstat(renamed)).equals_but_for_ctime(FileVersion.of(checked))


def _take_away(content: Content, step: Step, checked: os.stat_result) -> None:
    """Move a file into the store, or delete it if its bytes are kept already."""
    path = step["path"]
    held = step.get("held") or disk.temp_beside(path)  # older journals name no such place
    _require_no_writer(path, checked)
    content.even_if_full(lambda: disk.rename(path, held))
    try:
        if not _is_untouched(held, checked):
            raise BusyFileError(f"{path} changed meanwhile")
        if step.get("moved") and step["before"]:
            _move_into_store(content, held, step["before"]["hash"])
        else:
            os.unlink(held)
    except BaseException:
        with suppress(OSError):  # else the journal still says where it is
            disk.rename_new(held, path)
        raise


def _move_into_store(content: Content, path: str, digest: str) -> None:
    try:
        content.adopt(path, digest)
    except OSError as error:
        if error.errno != errno.EXDEV:  # as between two project quotas of one XFS
            raise
        _copy_into_store(content, path)
        os.unlink(path)


def _copy_into_store(content: Content, path: str) -> None:
    with content.batch() as batch, open_file(path) as source:
        batch.add_source(source, source.size)
        batch.commit()


def release_held(content: Content, step: Step) -> None:
    """Put back a file that a killed repair had taken from its place, but not yet into the store."""
    held = step.get("held")
    if not held or not os.path.lexists(held):
        return
    try:
        disk.rename_new(held, step["path"])
    except FileExistsError:  # the job has written a new one since
        if not os.path.islink(held):
            _copy_into_store(content, held)
        os.unlink(held)


def _replace(step: Step, checked: os.stat_result) -> None:
    path, temp = step["path"], step["temp"]
    _require_no_writer(path, checked)
    if not disk.exchange(temp, path):
        disk.rename(temp, path)
        return
    is_untouched = False
    try:
        is_untouched = _is_untouched(temp, checked)
    finally:
        if not is_untouched:
            disk.exchange(temp, path)
    if not is_untouched:
        raise BusyFileError(f"{path} changed meanwhile")
    os.unlink(temp)


def _edit_in_place(
    content: Content, step: Step, checked: os.stat_result, *, despite_readers: bool
) -> None:
    path = step["path"]
    added = content.read(step["added"])
    _require_no_writer(path, checked)
    fd, status = disk.open_regular(path, os.O_RDWR)
    try:
        # While the lease is held, a writer that wakes waits in open() and appends afterwards.
        is_leased = locks.take_lease(fd, fcntl.F_WRLCK)
        if is_leased is False and not despite_readers:
            raise BusyFileError(f"another process has {path} open")
        found = os.fstat(fd)
        if not (is_unchanged(found, checked) and file_states.may_change_in_place(found)):
            raise BusyFileError(f"{path} changed meanwhile")
        offset = step["offset"]
        os.ftruncate(fd, offset)
        for block in added:
            disk.write_all(fd, block, offset)
            offset += len(block)
        mtime_ns = step["after"]["mtime_ns"] if step["after"] else status.st_mtime_ns
        with suppress(PermissionError):
            os.utime(fd, ns=(status.st_atime_ns, mtime_ns))
        if is_leased:
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        disk.sync(fd)
    finally:
        os.close(fd)


def _bring_back(content: Content, done: list[Step]) -> None:
    """Return what was set aside to its place, where that is still free. `undo` can do the rest."""
    for step in reversed(done):
        if step["op"] != "remove" or not step["before"] or os.path.lexists(step["path"]):
            continue
        with suppress(OSError, RunstowError):
            if step["before"]["type"] == "file":
                _copy_back(content, step["path"], step["before"])
            else:
                _recreate(step["path"], step["before"])


def _copy_back(content: Content, path: str, state: FileState) -> None:
    folder = os.path.dirname(path)
    temp = f"{folder}/{REPAIR_TEMP}{disk.random_id()}"
    try:
        with disk.new_file(temp, 0o600) as sink:
            sink.write_each(content.read(state["hash"]))
            file_states.set_attributes(sink.fd, state)
        disk.rename_new(temp, path)
    finally:
        disk.remove(temp)
    disk.sync_path(folder)


def restore_folder_attributes(all_steps: list[Step]) -> None:
    """Last, because filling a folder moves its mtime, by which trainers rotate checkpoints."""
    for step in reversed(all_steps):
        if step["op"] == "recreate" and step["after"] and step["after"]["type"] == "dir":
            file_states.set_attributes(step["path"], step["after"])

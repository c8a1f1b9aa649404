"""Where a restore goes, and whether a job is writing there."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from runstow.store.core.root import Root
from runstow.store.errors import ConflictError, InputError
from runstow.store.repairs import file_states
from runstow.store.restoring import layers
from runstow.store.restoring.composing import Composition
from runstow.store.restoring.layers import Layer
from runstow.store.system import disk, holds, open_files, processes, progress
from runstow.store.system.paths import is_within, upwards
from runstow.store.system.text import shell_word


def choose(root: Root, composition: Composition, typed: str | None) -> str:
    """The path that the composition's own name is to have. Its folder is a real path."""
    if typed is None:
        path = _where_it_was(root, composition)
    elif typed in ("", "-"):
        raise InputError("name a path to restore to, or none to restore to where it was")
    elif composition.is_folder:
        path = os.path.realpath(typed)
    else:
        if os.path.isdir(typed) or typed.endswith("/"):
            typed = os.path.join(typed, os.path.basename(composition.name))
        folder, name = os.path.split(os.path.abspath(typed))
        path = os.path.join(os.path.realpath(folder), name)

    if is_within(path, root.path):
        raise InputError(f"{path} is inside the store")
    if is_within(root.path, path):
        store = layers.relative(root.path, path.rstrip("/")).lstrip("/")
        if store in composition.listing:
            raise InputError(f"{composition.name} would be restored over the store at {root.path}")
    folder = path if composition.is_folder else os.path.dirname(path)
    existing = next(filter(os.path.lexists, upwards(folder)))
    if not os.path.isdir(existing):
        raise InputError(f"{existing} is not a directory")
    return path


def _where_it_was(root: Root, composition: Composition) -> str:
    name = composition.name
    # What is inside another layer goes with that one, wherever its node had the run.
    found = {layer.name: layer for layer in reversed(composition.layers)}
    outermost = [
        layer for layer in found.values() if found.keys().isdisjoint(_names_above(layer.name))
    ]
    places = {_place_by(layer, name) for layer in outermost}
    command = f"runstow restore {shell_word(name)}"
    path = places.pop()
    if places or path is None:
        raise InputError(f"{name} was not in one known place; name one, as in `{command} DEST`")

    advice = f"name it if you mean it: `{command} {shell_word(path)}`"
    # A record from elsewhere must not send files to any path that it likes.
    is_foreign = any(layer.move.store != root.id for layer in outermost)
    if is_foreign and os.path.basename(path) != os.path.basename(name):
        raise InputError(f"another store says that {name} was at {path}; {advice}")
    folder = path if composition.is_folder else os.path.dirname(path)
    if os.path.realpath(folder) != folder:
        raise InputError(f"{name} was at {path}, which now leads through a symlink; {advice}")
    return path


def _names_above(name: str) -> Iterator[str]:
    while "/" in name:
        name = name.rpartition("/")[0]
        yield name


def _place_by(layer: Layer, name: str) -> str | None:
    """Where `name` was, going by where one layer was."""
    source = layers.source_of(layer.move)
    if not source.startswith("/") or "\0" in source or os.path.normpath(source) != source:
        return None
    if is_within(name, layer.name):
        return layers.joined(source, layers.relative(name, layer.name))
    ending = "/" + layers.relative(layer.name, name)
    return source.removesuffix(ending) or None if source.endswith(ending) else None


def require_no_job(path: str) -> None:
    """Refuse a path that a job holds, or in which a file is open for writing."""
    folders = []
    files = {}
    for found, status in _walk(path):
        if stat.S_ISDIR(status.st_mode):
            folders.append(found)
        elif stat.S_ISREG(status.st_mode) and open_files.is_open_on_this_host(found):
            files[processes.identity_of(status)] = found

    # The job that started this process may restore into its own directory.
    own_job = os.environ.get(holds.HELD_VARIABLE)
    for folder in [*upwards(os.path.dirname(path)), *folders]:
        if folder != own_job and holds.is_held(folder):
            raise _refusal(f"a job holds {folder}")
    for identity in files.keys() - processes.own_output(set(files)) if files else ():
        raise _refusal(f"{files[identity]} is open for writing")


def _refusal(why: str) -> ConflictError:
    return ConflictError(f"nothing was restored, because {why}; stop it, or name another DEST")


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    todo = [top]
    while todo:
        path = todo.pop()
        status = disk.lstat(path)
        if status is None:
            continue
        yield path, status
        if stat.S_ISDIR(status.st_mode):
            progress.advance()
            with suppress(PermissionError):
                names = disk.list_names(path)
                todo += [f"{path}/{name}" for name in names if not file_states.is_own(name)]

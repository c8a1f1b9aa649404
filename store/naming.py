"""Which ref a person means by `./runs/a`, by `runs/a/`, or by a path in a watch or a run.

A name that the store knows wins over a path, unless it is written as one, as `./a` is. A text
that has no other meaning is returned as it is, and so is one that starts with `ref:`.
"""

import json
import os
import warnings
from collections.abc import Callable, Iterator

from runstow.store.core import names
from runstow.store.core.root import Root
from runstow.store.errors import InputError
from runstow.store.history import refs
from runstow.store.history.refs import Ref
from runstow.store.system.paths import is_within
from runstow.store.system.text import shell_word

_LITERAL = ("ref:", "blake3:")


def to_read(root: Root, typed: str, fetch: Callable[[str], object] | None = None) -> str:
    """The name to look up. `fetch` copies a name's logs from the remote, whose refs win too."""
    text = os.fspath(typed)
    if not text or text.startswith(_LITERAL):
        return text
    if _is_written_as_path(text):
        return _only_meaning(root, text)
    plain = _without_dots(text)
    if plain and _is_known(root, plain):
        return _literally(plain)
    by_path = _name_of_path(root, text)
    if by_path is None:
        return _literally(plain) if plain else text
    if plain:
        if fetch:
            fetch(plain)
        if _is_known(root, plain) or not _is_known(root, by_path):
            return plain
    return _literally(by_path)


def to_change(root: Root, typed: str) -> str:
    """The name to move. Only `/…`, `./…` and `../…` are paths."""
    text = os.fspath(typed)
    # In `rm -r runs/$NAME/`, two slashes show that the variable is empty.
    if text.startswith(_LITERAL) or "//" in text:
        return text
    if _is_written_as_path(text):
        return _only_meaning(root, text)
    plain = _without_dots(text)
    return _literally(plain) if plain else text


def _only_meaning(root: Root, text: str) -> str:
    """The name for a text that is written as a path. `./a` is refused if it may be two refs."""
    plain = _without_dots(text)
    by_path = _name_of_path(root, text)
    name = by_path or plain
    if plain and by_path and by_path != plain and _is_known(root, plain):
        if os.path.lexists(text) or _is_known(root, by_path):
            raise InputError(
                f"{text} is ambiguous: write {shell_word(plain)} for the ref of that name,"
                f" or {shell_word(by_path)} for the path"
            )
        name = plain
    return _literally(name) if name else text


def to_remove(root: Root, typed: str) -> str:
    """Like `to_change`, but it warns if the name is only known as a path without its `./`."""
    name = to_change(root, typed)
    if not _is_name(name) or _is_written_as_path(os.fspath(typed)):
        return name
    as_read = to_read(root, typed)
    if as_read != name:
        warnings.warn(
            f"the path {typed} is stored as {as_read}; to remove or expire that,"
            f" write {shell_word(as_read)}",
            stacklevel=3,
        )
    return name


def to_prefix(root: Root, typed: str) -> str:
    """The text that the wanted names start with. A folder keeps its slash."""
    name = to_read(root, typed)
    if name == typed and "/" in name[1:]:
        require_named(name)
    if name in (typed, os.fspath(typed).rstrip("/")) or starts_any(root, typed):
        return os.fspath(typed)
    is_folder = os.path.basename(typed) in ("", ".", "..")
    return f"{name}/" if is_folder else name


def leaf_before_slash(root: Root, prefix: str) -> list[Ref]:
    """The ref `runs/a` for the prefix `runs/a/`, if there is one and it has no refs below it."""
    name = prefix.removesuffix("/")
    is_leaf = name != prefix and is_ref(root, name) and not _has_refs_below(root, name)
    return [Ref(root, name)] if is_leaf else []


def to_pull(root: Root, typed: str) -> str:
    """Like `to_prefix`, but what may be a name on the remote is never taken as a path."""
    return to_prefix(root, typed) if _is_written_as_path(os.fspath(typed)) else typed


def require_named(name: str) -> str:
    """Refuse a path for which a function above has found no name."""
    if _is_written_as_path(name):
        raise InputError(
            f"{name[:300]!r} is not a ref name, nor a path in a watch or in a stored run;"
            " `runstow status` lists those"
        )
    return name


def ref_to_read(root: Root, typed: str, fetch: Callable[[str], object] | None = None) -> Ref:
    return Ref.typed(root, require_named(to_read(root, typed, fetch)))


def ref_to_change(root: Root, typed: str) -> Ref:
    return Ref.typed(root, require_named(to_change(root, typed)))


def is_ref(root: Root, text: str) -> bool:
    return _is_name(text) and Ref(root, text).exists()


def _is_written_as_path(text: str) -> bool:
    return text.startswith(("/", "./", "../")) or text in (".", "..")


def _without_dots(text: str) -> str | None:
    """`text` without its `.` parts and the slashes at its end, if that is a ref name."""
    parts = [part for part in text.rstrip("/").split("/") if part != "."]
    name = "/".join(parts)
    return name if _is_name(name) else None


def _is_name(text: str) -> bool:
    try:
        names.escape(text)
    except InputError:
        return False
    return True


def _literally(name: str) -> str:
    return f"ref:{name}" if name.startswith(_LITERAL) else name


def _is_known(root: Root, name: str) -> bool:
    """Whether it is a ref, has refs below it, or lies in a run that has a snapshot."""
    if Ref(root, name).exists() or _has_refs_below(root, name):
        return True
    from runstow.store.history import runs

    return runs.newest_around(root, name) is not None


def _has_refs_below(root: Root, name: str) -> bool:
    if not _is_name(name):
        return False
    folders = (root.at(f"{area}/{names.escape(name)}") for area in ("refs", "peers"))
    return any(map(os.path.isdir, folders))


def starts_any(root: Root, text: str) -> bool:
    """Whether the name of any ref or pin starts with `text`."""
    try:
        return any(refs.each(root, os.fspath(text), pins=True))
    except InputError:
        return False


def _name_of_path(root: Root, text: str) -> str | None:
    """The name that a path has in a watch or a run. Of two, the one that the store knows."""
    if "\0" in text or not root.has_header():
        return None
    path = os.path.expanduser(text.rstrip("/") or "/")
    folder, last = os.path.split(path)
    try:
        # A symlink in a run keeps its own name; only one from outside is followed.
        unfollowed = os.path.normpath(os.path.join(os.path.realpath(folder), last))
        real_paths = dict.fromkeys([unfollowed, os.path.realpath(path)])
    except (OSError, ValueError):  # The current directory is gone, or no file can have this name.
        return None
    # Finding a run reads every ref's head, which a mistyped name should not have to wait for.
    in_runs_too = _is_written_as_path(path) or os.path.lexists(path)
    for real in real_paths:
        first = None
        for name in filter(_is_name, _names_of(root, real, in_runs_too=in_runs_too)):
            if _is_known(root, name):
                return name
            first = first or name
        if first:
            return first
    return None


def _names_of(root: Root, path: str, *, in_runs_too: bool) -> Iterator[str]:
    for name, folder in _watches(root):
        if is_within(path, folder):
            yield _joined(name, folder, path)
    if in_runs_too:
        from runstow.store.history import runs

        snapshot = runs.taken_around(root, path)
        if snapshot:
            yield _joined(snapshot.run, snapshot.source, path)


def _joined(name: str, folder: str, path: str) -> str:
    return name + path.removeprefix(folder.rstrip("/")).rstrip("/")


def _watches(root: Root) -> list[tuple[str, str]]:
    """The name and the directory of each watch. The watcher writes the file, and reports damage."""
    try:
        with open(root.at("watches.json"), "rb") as file:
            return [(str(row["name"]), str(row["path"])) for row in json.load(file)]
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return []

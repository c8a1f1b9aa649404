"""The store's record of which directory has which name, so that one file always gets one ref."""

import dataclasses
import json
import os
from typing import Any

from runstow.store.core import names
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.repository import Repository
from runstow.store.system import disk
from runstow.store.system.paths import is_within
from runstow.store.system.text import shell_word
from runstow.watcher.settings import Watch

_FILE = "watches.json"


def parse(text: str, name: str | None = None) -> Watch:
    """`NAME=DIR` or `DIR`. A directory whose own name has a `=` is taken as it is."""
    if (
        name is None
        and "=" in text
        and not os.path.isdir(text)
        and "/" not in text.partition("=")[0]
    ):
        name, _, text = text.partition("=")
    path = os.path.expanduser(text)
    name = os.path.basename(os.path.abspath(path)) if name is None else name
    names.escape(name)
    return Watch(name, os.path.realpath(path))


def require_folder(path: str) -> None:
    if not os.path.isdir(path):
        raise InputError(
            f"{path} is not a directory" if os.path.exists(path) else f"{path} does not exist"
        )


def _read(root: Repository) -> list[tuple[Watch, str]]:
    try:
        with open(root.at(_FILE), "rb") as file:
            return [(_watch(row), row.get("owner", "")) for row in json.load(file)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, TypeError, KeyError, AttributeError):
        raise DamageError(
            f"{root.at(_FILE)} is damaged; delete it, and restart the agent"
        ) from None


def _watch(row: dict[str, Any]) -> Watch:
    known = {field.name for field in dataclasses.fields(Watch)}
    globs: dict[str, Any] = {key: tuple(row.get(key, ())) for key in ("logs", "ignore")}
    return Watch(**{key: value for key, value in (row | globs).items() if key in known})


def _write(root: Repository, rows: list[tuple[Watch, str]]) -> None:
    text = json.dumps(
        [dataclasses.asdict(watch) | {"owner": owner} for watch, owner in rows], indent=1
    )
    with disk.replacing(root.at(_FILE), root.log_mode) as sink:
        sink.write(text.encode() + b"\n")


def recorded(root: Repository) -> list[Watch]:
    return [watch for watch, _ in _read(root)]


def require_apart(one: Watch, other: Watch, advice: str = "") -> None:
    if is_within(one.name, other.name) or is_within(other.name, one.name):
        raise InputError(
            f"{one.path} and {other.path} would share the name {min(one.name, other.name)!r};"
            f" give one another name{advice}"
        )
    if is_within(one.path, other.path) or is_within(other.path, one.path):
        raise InputError(f"the watches {one.path} and {other.path} overlap; keep one{advice}")


def record(root: Repository, watches: list[Watch], owner: str = "") -> None:
    """`owner` is a configuration file, which may rename or drop what it recorded before."""
    for index, watch in enumerate(watches):
        if is_within(watch.path, root.path):
            raise InputError(f"{watch.path} is inside the store")
        for other in watches[:index]:
            require_apart(watch, other)
    with root.create().lock("watches"):
        old, same = _read(root), {(watch.name, watch.path) for watch in watches}
        others = [
            (w, o) for w, o in old if (w.name, w.path) not in same and not (owner and o == owner)
        ]
        for other, _ in others:
            for watch in watches:
                require_apart(watch, other, f", or run `runstow unwatch {shell_word(other.name)}`")
        if (new := [*others, *((watch, owner) for watch in watches)]) != old:
            root.even_if_full(lambda: _write(root, new))


def forget(root: Repository, name: str) -> Watch:
    with root.open().lock("watches"):
        old = _read(root)
        found = [w for w, _ in old if name == w.name] or [
            w for w, _ in old if w.path == os.path.realpath(name)
        ]
        if not found:
            raise NotFoundError(f"no watch {name!r}; `runstow status` lists them")
        _write(root, [row for row in old if row[0] != found[0]])
    return found[0]


def around(root: Repository, folder: str, name: str | None = None) -> Watch:
    """The watch that `folder` is in; else a passing one, named `name` or after the folder."""
    require_folder(folder)
    own = parse(
        folder, os.path.basename(os.path.abspath(folder)) or "root" if name is None else name
    )
    if is_within(own.path, root.path):
        raise InputError(f"{folder} is inside the store")
    return next((watch for watch in recorded(root) if is_within(own.path, watch.path)), own)

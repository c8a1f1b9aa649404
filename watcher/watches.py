"""The store's record of which directory has which name, so that one file always gets one ref."""

import dataclasses
import json
import os
from typing import Any, NamedTuple

from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.repository import Repository, names
from runstow.store.system import variables
from runstow.store.system.paths import is_within
from runstow.store.system.text import shell_word
from runstow.watcher.settings import Watch

_FILE = "watches.json"


class _Recorded(NamedTuple):
    """A watch, and the configuration file that it came from, if any."""

    watch: Watch
    owner: str


def parse(text: str, name: str | None = None) -> Watch:
    """The watch `NAME=DIR` or `DIR`. A directory whose own name has a `=` is taken as it is."""
    before, equals, after = text.partition("=")
    if name is None and equals and "/" not in before and not os.path.isdir(text):
        name = before
        text = after
    path = variables.expand_path(text)
    if name is None:
        name = os.path.basename(os.path.abspath(path))
    names.escape(name)  # which refuses what is not a ref name
    return Watch(name, os.path.realpath(path))


def is_same(one: Watch, other: Watch) -> bool:
    """Whether two watches give one directory one name, whatever their settings."""
    return one.name == other.name and one.path == other.path


def require_folder(path: str) -> None:
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist")
    if not os.path.isdir(path):
        raise InputError(f"{path} is not a directory")


def require_apart(one: Watch, other: Watch, advice: str = "") -> None:
    """Refuse two watches whose names or directories lie within one another."""
    if is_within(one.name, other.name) or is_within(other.name, one.name):
        raise InputError(
            f"{one.path} and {other.path} would share the name {min(one.name, other.name)!r};"
            f" give one another name{advice}"
        )
    if is_within(one.path, other.path) or is_within(other.path, one.path):
        raise InputError(f"the watches {one.path} and {other.path} overlap; keep one{advice}")


def recorded(repository: Repository) -> list[Watch]:
    return [row.watch for row in _read(repository)]


def record(repository: Repository, watches: list[Watch], owner: str = "") -> None:
    """Record an agent's watches.

    `owner` is its configuration file, which may rename or drop what it recorded before.
    """
    for index, watch in enumerate(watches):
        if is_within(watch.path, repository.path):
            raise InputError(f"{watch.path} is inside the store")
        for earlier in watches[:index]:
            require_apart(watch, earlier)

    def is_replaced(row: _Recorded) -> bool:
        is_owners = bool(owner) and row.owner == owner
        return is_owners or any(is_same(row.watch, watch) for watch in watches)

    with repository.create().lock("watches"):
        old = _read(repository)
        others = [row for row in old if not is_replaced(row)]
        for other in others:
            advice = f", or run `runstow unwatch {shell_word(other.watch.name)}`"
            for watch in watches:
                require_apart(watch, other.watch, advice)
        new = others + [_Recorded(watch, owner) for watch in watches]
        if new != old:
            _write(repository, new)


def forget(repository: Repository, name: str) -> Watch:
    """Drop the watch that has this name, or else this directory."""
    with repository.open().lock("watches"):
        rows = _read(repository)
        by_name = [row.watch for row in rows if row.watch.name == name]
        by_path = [row.watch for row in rows if row.watch.path == os.path.realpath(name)]
        found = by_name or by_path
        if not found:
            raise NotFoundError(f"there is no watch {name!r}; `runstow status` lists them")
        _write(repository, [row for row in rows if row.watch != found[0]])
    return found[0]


def around(repository: Repository, folder: str, name: str | None = None) -> Watch:
    """The watch that `folder` is in; else a passing one, named `name` or after the folder."""
    require_folder(folder)
    if name is None:
        name = os.path.basename(os.path.abspath(folder)) or "root"
    own = parse(folder, name)
    if is_within(own.path, repository.path):
        raise InputError(f"{folder} is inside the store")
    for watch in recorded(repository):
        if is_within(own.path, watch.path):
            return watch
    return own


def _read(repository: Repository) -> list[_Recorded]:
    path = repository.setting_path(_FILE)
    try:
        with open(path, "rb") as file:
            return [_Recorded(_watch_of(row), row.get("owner", "")) for row in json.load(file)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, TypeError, KeyError, AttributeError):
        raise DamageError(f"{path} is damaged; delete it, and restart the agent") from None


def _watch_of(row: dict[str, Any]) -> Watch:
    """Settings of a later version are passed over."""
    known = {field.name for field in dataclasses.fields(Watch)}
    settings = {key: value for key, value in row.items() if key in known}
    for key in ("logs", "ignore"):
        settings[key] = tuple(row.get(key, ()))
    return Watch(**settings)


def _write(repository: Repository, rows: list[_Recorded]) -> None:
    objects = [dataclasses.asdict(row.watch) | {"owner": row.owner} for row in rows]
    repository.write_setting(_FILE, json.dumps(objects, indent=1).encode() + b"\n")

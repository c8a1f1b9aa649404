"""The agent's TOML file. Each error names the file and the key."""

import difflib
import os
import shlex
import tomllib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from runstow.store.errors import InputError
from runstow.store.system import variables
from runstow.store.system.text import parse_duration, parse_size
from runstow.watcher import watches
from runstow.watcher.settings import Config, Watch

MAX_BYTES = 1 << 20
_SHELL_OPERATORS = ("|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1")
# Turns a key's TOML value into its setting, or raises InputError.
_Parser = Callable[[Any], Any]


def _require(value: Any, kind: type, description: str) -> Any:
    if type(value) is not kind or value == "" or "\0" in str(value):
        raise InputError(f"it must be {description}, not {value!r:.60}")
    return value


def _text(value: Any) -> str:
    return str(_require(value, str, "a string"))


def _switch(value: Any) -> bool:
    return bool(_require(value, bool, "true or false"))


def _duration(value: Any) -> float:
    return parse_duration(_require(value, str, 'a duration such as "5m"'))


def _interval(value: Any) -> float:
    seconds = _duration(value)
    if not seconds:
        raise InputError("it must be more than 0s")
    return seconds


def _size(value: Any) -> int:
    if type(value) is int:
        return parse_size(str(value))
    return parse_size(_require(value, str, 'a size such as "20GB"'))


def _count(value: Any) -> int:
    if _require(value, int, "a whole number") < 1:
        raise InputError("it must be 1 or more")
    return int(value)


def _count_or_zero(value: Any) -> int:
    if _require(value, int, "a whole number") < 0:
        raise InputError("it must be 0 or more")
    return int(value)


def _globs(value: Any) -> tuple[str, ...]:
    globs = tuple(map(_text, _require(value, list, 'a list such as ["*.jsonl"]')))
    for glob in globs:
        if glob.startswith("!"):
            warnings.warn(f"{glob!r} makes no exception; its ! is a part of the name", stacklevel=1)
    return globs


def _command(value: Any) -> tuple[str, ...]:
    """A list of arguments, or a string that is split into one."""
    if isinstance(value, str) and value:
        words = _split(_text(value))
    else:
        words = _require(value, list, 'a list such as ["/usr/local/bin/notify", "--loud"]')
    if not words or words[0] == "":
        raise InputError("it must start with a program; leave the key out to run none")
    for word in words:
        if word != "":
            _require(word, str, "a list of strings")
    return tuple(words)


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise InputError(f"it can't be split into arguments: {str(error).lower()}") from None
    for word in words:
        if word in _SHELL_OPERATORS:
            raise InputError(f'no shell runs it, so {word} won\'t work; write ["sh", "-c", "..."]')
    return words


def _tables(value: Any) -> list[Any]:
    return list(_require(value, list, "written as [[watch]] tables"))


# These may stand at the top, as the default for all watches, or in a [[watch]].
_WATCH_KEYS: dict[str, _Parser] = {
    "stall_after": _duration,
    "abandon_after": _duration,
    "snapshot_every": _duration,
    "single_host": _switch,
    "keep_dtype": _switch,
    "logs": _globs,
    "ignore": _globs,
    "keep_last": _count,
    "keep_daily": _count_or_zero,
    "keep_rotated": _switch,
}
_TOP_KEYS: dict[str, _Parser] = {
    "store": _text,
    "remote": _text,
    "metrics_file": _text,
    "max_store_size": _size,
    "min_free": _size,
    "scan_every": _interval,
    "scrub_every": _duration,
    "pack": _switch,
    "on_event": _command,
    "on_event_timeout": _interval,
    "watch": _tables,
}


def load(path: str | None, folders: tuple[str, ...] = (), **overrides: Any) -> Config:
    """The file's settings, with the command line's watches and `overrides` on top."""
    values = {}
    if path:
        values = _parse_table(_read(path), _TOP_KEYS | _WATCH_KEYS, where=f"{path}: ")
    overrides = {key: value for key, value in overrides.items() if value is not None}
    watch_defaults = _take_watch_keys(values)
    watch_overrides = _take_watch_keys(overrides)
    base = os.path.dirname(os.path.abspath(path or ""))

    found = []
    for number, table in enumerate(values.pop("watch", []), 1):
        watch = _watch_of(table, base, watch_defaults, where=f"{path}: watch {number}: ")
        found.append(replace(watch, **watch_overrides))
    for folder in folders:
        watch = watches.parse(folder)
        watches.require_folder(watch.path)
        found.append(replace(watch, **(watch_defaults | watch_overrides)))

    for key in values.keys() & {"store", "metrics_file", "remote"}:
        values[key] = _from(base, values[key], is_remote=key == "remote", where=f"{path}: {key}: ")
    if "on_event" in values:
        program, *arguments = values["on_event"]
        if "/" in program:  # A bare name is looked up in $PATH.
            values["on_event"] = (_from(base, program, where=f"{path}: on_event: "), *arguments)
    return Config(found, **(values | overrides))


def _take_watch_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Move the settings of watches out of `values`."""
    return {key: values.pop(key) for key in _WATCH_KEYS.keys() & values.keys()}


def _from(base: str, path: str, *, is_remote: bool = False, where: str) -> str:
    """Replace variables. A relative path starts at the directory of the configuration file."""
    expand = variables.expand_remote if is_remote else variables.expand_path
    try:
        return expand(path, base)
    except InputError as error:
        raise InputError(f"{where}{error}") from None


def _watch_of(table: Any, base: str, defaults: dict[str, Any], *, where: str) -> Watch:
    own = _parse_table(table, _WATCH_KEYS | {"path": _text, "name": _text}, where=where)
    if "path" not in own:
        raise InputError(f"{where}path: it is missing")
    folder = _from(base, own.pop("path"), where=f"{where}path: ")
    name = own.pop("name", os.path.basename(os.path.abspath(folder)))
    try:
        watch = watches.parse(folder, name)
    except InputError as error:
        raise InputError(f"{where}name: {error}") from None
    return replace(watch, **(defaults | own))


def _parse_table(table: Any, parsers: dict[str, _Parser], *, where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{where}it must be a [[watch]] table with a path")
    values = {}
    for key, value in table.items():
        if key not in parsers:
            raise InputError(f"{where}{key}: no such key; {_advice_on(key, sorted(parsers))}")
        try:
            values[key] = parsers[key](value)
        except InputError as error:
            raise InputError(f"{where}{key}: {error}") from None
    return values


def _advice_on(unknown_key: str, keys: list[str]) -> str:
    if unknown_key in _TOP_KEYS:
        return "put it above the first [[watch]]"
    close = difflib.get_close_matches(unknown_key, keys, n=1)
    if close:
        return f"did you mean {close[0]}?"
    return f"the keys are {', '.join(keys)}"


def _read(path: str) -> dict[str, Any]:
    if not os.path.isfile(path) and os.path.exists(path):
        raise InputError(f"{path} is not a regular file")
    if os.path.getsize(path) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None

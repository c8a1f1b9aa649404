"""The agent's TOML file. Each error names the file and the key."""

import difflib
import os
import tomllib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from runstow.store.errors import InputError
from runstow.store.system.text import parse_duration, parse_size
from runstow.watcher import watches
from runstow.watcher.settings import Config, Watch

MAX_BYTES = 1 << 20


def _typed(kind: type, says: str) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if type(value) is not kind or value == "" or "\0" in str(value):
            raise InputError(f"it must be {says}, not {value!r:.60}")
        return value

    return check


_text, _switch = _typed(str, "a string"), _typed(bool, "true or false")


def _duration(value: Any) -> float:
    return parse_duration(_typed(str, 'a duration such as "5m"')(value))


def _interval(value: Any) -> float:
    if not (seconds := _duration(value)):
        raise InputError("it must be more than 0s")
    return seconds


def _size(value: Any) -> int:
    return parse_size(
        str(value) if type(value) is int else _typed(str, 'a size such as "20GB"')(value)
    )


def _count(value: Any) -> int:
    if _typed(int, "a whole number")(value) < 1:
        raise InputError("it must be 1 or more")
    return int(value)


def _globs(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, _typed(list, 'a list such as ["*.jsonl"]')(value)))


_PER_WATCH: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["stall_after", "abandon_after", "snapshot_every"], _duration),
    **dict.fromkeys(["single_host", "keep_dtype"], _switch),
    **dict.fromkeys(["logs", "ignore"], _globs),
    "keep_last": _count,
}
_TOP: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["store", "remote", "metrics_file"], _text),
    **dict.fromkeys(["max_store_size", "min_free"], _size),
    "scan_every": _interval,
    "scrub_every": _duration,
    "pack": _switch,
    "watch": _typed(list, "written as [[watch]] tables"),
}


def _checked(table: Any, keys: dict[str, Callable[[Any], Any]], where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{where}it must be a [[watch]] table with a path")
    values = {}
    for key, value in table.items():
        if key not in keys:
            close = difflib.get_close_matches(key, keys, 1)
            hint = (
                f"did you mean {close[0]}?" if close else f"the keys are {', '.join(sorted(keys))}"
            )
            hint = "put it above the first [[watch]]" if key in _TOP else hint
            raise InputError(f"{where}{key}: no such key; {hint}")
        try:
            values[key] = keys[key](value)
        except InputError as error:
            raise InputError(f"{where}{key}: {error}") from None
    return values


def load(path: str | None, folders: tuple[str, ...] = (), **overrides: Any) -> Config:
    """The file's settings, with the command line's watches and `overrides` on top."""
    values = _checked(_parse(path), _TOP | _PER_WATCH, f"{path}: ") if path else {}
    overrides = {key: value for key, value in overrides.items() if value is not None}
    defaults = {key: values.pop(key) for key in _PER_WATCH.keys() & values.keys()}
    forced = {key: overrides.pop(key) for key in _PER_WATCH.keys() & overrides.keys()}

    def located(text: str) -> str:
        return os.path.join(os.path.dirname(os.path.abspath(path or "")), os.path.expanduser(text))

    found: list[Watch] = []
    for number, table in enumerate(values.pop("watch", []), 1):
        where = f"{path}: watch {number}: "
        own = _checked(table, _PER_WATCH | {"path": _text, "name": _text}, where)
        if "path" not in own:
            raise InputError(f"{where}path: it is missing")
        folder = located(own.pop("path"))
        try:
            watch = watches.parse(
                folder, own.pop("name", os.path.basename(os.path.abspath(folder)))
            )
        except InputError as error:
            raise InputError(f"{where}name: {error}") from None
        found.append(replace(watch, **(defaults | own | forced)))
    for folder in folders:
        found.append(replace(watches.parse(folder), **(defaults | forced)))
        watches.require_folder(found[-1].path)
    values |= {key: located(values[key]) for key in {"store", "metrics_file"} & values.keys()}
    if "remote" in values and "://" not in values["remote"]:
        values["remote"] = located(values["remote"])
    return Config(found, **(values | overrides))


def _parse(path: str) -> dict[str, Any]:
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

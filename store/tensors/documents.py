"""Reading a JSON, YAML or TOML file as plain JSON values. Nothing in it is run."""

import json
import os
import tomllib
from collections.abc import Callable
from datetime import date, time
from typing import Any, NamedTuple

import yaml

from runstow.store.errors import FormatError, InputError, UnsupportedError
from runstow.store.history import meta
from runstow.store.system.source import Source

# YAML's aliases let a small file stand for any number of values.
_MAX_YAML_VALUES = 1_000_000
_YAML_TAG = "tag:yaml.org,2002:"
_YAML_SCALARS = {_YAML_TAG + name for name in ("null", "bool", "int", "float")}
_YAML_PLAIN = {_YAML_TAG + name for name in ("str", "timestamp", "value", "seq", "map")}


class _YamlValues:
    """Turns YAML's nodes into values. A tag, such as `!!python/tuple`, is kept as text."""

    def __init__(self) -> None:
        self._scalars = yaml.constructor.SafeConstructor()
        self._count = 0

    def of(self, node: yaml.Node, depth: int = 0) -> Any:
        self._count += 1
        if self._count > _MAX_YAML_VALUES:
            raise UnsupportedError(f"it is over the limit of {_MAX_YAML_VALUES:,} values")
        if depth > meta.MAX_DEPTH:
            raise _too_deep()
        if isinstance(node, yaml.MappingNode):
            mapping = {_yaml_key(key): self.of(item, depth + 1) for key, item in node.value}
            return _tagged(node, mapping)
        if isinstance(node, yaml.SequenceNode):
            return _tagged(node, [self.of(item, depth + 1) for item in node.value])
        if node.tag in _YAML_SCALARS:
            return self._scalars.construct_object(node)
        return _tagged(node, node.value)


def _tagged(node: yaml.Node, value: Any) -> Any:
    if node.tag in _YAML_PLAIN:
        return value
    tag = node.tag.replace(_YAML_TAG, "!!")
    if isinstance(value, dict):
        return {"!": tag} | value
    if isinstance(value, list):
        return [tag, *value]
    return f"{tag} {value}".strip()


def _yaml_key(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UnsupportedError("it has a list or a mapping as a key")
    return str(node.value)


def _parse_yaml(data: bytes) -> Any:
    values = _YamlValues()
    found = [values.of(node) for node in yaml.compose_all(data, yaml.SafeLoader)]
    if not found:
        return {}
    return found[0] if len(found) == 1 else found


def _parse_toml(data: bytes) -> Any:
    return _with_times_as_text(tomllib.loads(data.decode("utf-8-sig")))


def _with_times_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_times_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_times_as_text(item) for item in value]
    return value.isoformat() if isinstance(value, date | time) else value


class _Format(NamedTuple):
    name: str
    parse: Callable[[bytes], Any]
    limit_bytes: int


_YAML = _Format("YAML", _parse_yaml, 1 << 20)
_FORMATS = {
    ".json": _Format("JSON", json.loads, 32 << 20),
    ".yaml": _YAML,
    ".yml": _YAML,
    ".toml": _Format("TOML", _parse_toml, 1 << 20),
}


def _format_of(name: str) -> _Format | None:
    return _FORMATS.get(os.path.splitext(name)[1].lower())


def is_document_name(name: str) -> bool:
    return _format_of(name) is not None


def read(source: Source, name: str) -> Any:
    """A file's values. FormatError means that it doesn't parse; UnsupportedError, a limit."""
    form = _format_of(name)
    if form is None:
        raise UnsupportedError("its name is not that of a JSON, YAML or TOML file")
    if source.size > form.limit_bytes:
        raise UnsupportedError(f"it is over the limit of {form.limit_bytes >> 20} MiB")
    data = source.read(0, source.size)
    try:
        value = form.parse(data)
    except UnsupportedError:
        raise
    except RecursionError:
        raise _too_deep() from None
    except (ValueError, LookupError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise FormatError(f"it is not valid {form.name}: {reason[:200]}") from None
    try:
        return meta.to_json(value)
    except InputError as error:
        raise UnsupportedError(str(error).replace("meta", "it", 1)) from None


def _too_deep() -> UnsupportedError:
    return UnsupportedError(f"it is nested deeper than the limit of {meta.MAX_DEPTH} levels")

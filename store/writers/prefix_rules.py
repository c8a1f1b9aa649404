"""The sampler's prefix_config.yaml: how to sample the tasks whose names have a given prefix."""

import os
import re
import warnings
from typing import NamedTuple

import yaml

from runstow.store.errors import InputError
from runstow.store.system.source import read_small

_MAX_FILE_BYTES = 1 << 20
_WHOLE_NUMBER = re.compile(r"[0-9][0-9_]{0,24}(\.0*)?")


class Rule(NamedTuple):
    """One item of the file. The defaults apply to a task that no item matches."""

    prefix: str = ""
    max_per_file: int | None = None  # the most rows that a task gives an epoch, before `repeat`
    long_context: str = "truncate"  # or "drop": what becomes of a row that is over the context
    repeat: int = 1


def rule_for(task_name: str, rules: list[Rule]) -> Rule:
    """The first rule that matches the task."""
    matching = [rule for rule in rules if task_name.startswith(rule.prefix)]
    if not matching:
        return Rule()
    first = matching[0]
    if len(matching) > 1:
        warnings.warn(f"several prefixes match {task_name}; {first.prefix!r} applies", stacklevel=2)
    return first


def read_rules(path: str) -> list[Rule]:
    try:
        items = yaml.safe_load(read_small(os.path.realpath(path), _MAX_FILE_BYTES)) or []
    except (yaml.YAMLError, RecursionError) as error:
        one_line = " ".join(str(error).split())
        raise InputError(f"{path} is not valid YAML: {one_line[:200]}") from None
    if not isinstance(items, list):
        raise InputError(f"{path} must be a list of items, each with a prefix")
    return [_parse_rule(item, f"{path}: item {number}") for number, item in enumerate(items, 1)]


def _parse_rule(item: object, where: str) -> Rule:
    """A key whose value is null counts as absent. `where` begins each message."""
    if not isinstance(item, dict) or not isinstance(item.get("prefix"), str):
        raise InputError(f"{where}: prefix must be given, and must be text")
    for key in item.keys() - Rule._fields:
        warnings.warn(f"{where}: {key} is not a known key, and is ignored", stacklevel=2)
    values = {key: item[key] for key in Rule._fields if item.get(key) is not None}
    for key in ("max_per_file", "repeat"):
        if key in values:
            values[key] = _whole_number(values[key], f"{where}: {key}")
    rule = Rule(**values)
    if rule.long_context not in ("drop", "truncate"):
        raise InputError(f"{where}: long_context must be drop or truncate")
    return rule


def _whole_number(value: object, what: str) -> int:
    """Takes 1000, 1000.0 and "1_000" alike."""
    if not isinstance(value, int | float | str) or not _WHOLE_NUMBER.fullmatch(str(value)):
        raise InputError(f"{what} must be a whole number, 0 or more")
    digits, _, _ = str(value).partition(".")
    return int(digits.replace("_", ""))

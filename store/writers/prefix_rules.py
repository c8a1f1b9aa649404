"""The sampler's prefix_config.yaml: how to sample the tasks whose names have a given prefix."""

import os
import re
import warnings
from typing import Any, NamedTuple

import yaml

from runstow.store.errors import InputError
from runstow.store.system.source import read_small
from runstow.store.system.text import some_of

_MAX_FILE_BYTES = 1 << 20
_NUMBER_KEYS = ("max_per_file", "repeat")
_WHOLE_NUMBER = re.compile(r"[0-9][0-9_]{0,24}(\.0*)?")


class Rule(NamedTuple):
    """One item of the file. The defaults apply to a task that no item matches."""

    prefix: str = ""
    max_per_file: int | None = None  # the most rows that a task gives an epoch, before `repeat`
    long_context: str = "truncate"  # or "drop": what becomes of a row that is over the context
    repeat: int = 1


class _Loader(yaml.SafeLoader):
    """Refuses what YAML would silently read as something else than it seems to be."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            problem = _surprise_in(key.value, value)
            if key.value in seen and key.value != "<<":
                problem = f"{key.value} is given twice in one item; is a '-' missing?"
            if problem:
                raise InputError(f"line {key.start_mark.line + 1}: {problem}")
            seen.add(key.value)
        return mapping


def _surprise_in(key: str, node: yaml.Node) -> str | None:
    """Why a key's value is not what it seems, if it isn't."""
    if not isinstance(node, yaml.ScalarNode):
        return None
    text = node.value
    kind = node.tag.rpartition(":")[2]
    if key.isdigit() and kind == "null":
        return f"a comma ends a number, and leaves {key} over; write numbers like 50000"
    if key == "prefix" and kind != "str" and text:
        return f"prefix must be text, but YAML reads {text} as {kind}; write '{text}'"
    if key not in _NUMBER_KEYS:
        return None
    if kind in ("int", "float") and ":" in text:
        return f"{key}: YAML reads {text} in base 60; write a whole number"
    digits = text.replace("_", "").lstrip("+")
    if kind == "int" and re.fullmatch("0+[1-7][0-7]+", digits):
        return f"{key}: YAML reads {text} as octal; write {digits.lstrip('0')}"
    if re.fullmatch(r"[1-9][0-9]{0,2}\.000", text):
        return f"{key}: {text} could mean {text[:-4]} or {text.replace('.', '')}; write one of them"
    return None


def rule_for(task_name: str, rules: list[Rule]) -> Rule:
    """The first rule that matches the task."""
    matching = [rule for rule in rules if task_name.startswith(rule.prefix)]
    if not matching:
        return Rule()
    first = matching[0]
    if len(matching) > 1:
        warnings.warn(f"several prefixes match {task_name}; {first.prefix!r} applies", stacklevel=2)
    return first


def warn_of_unmatched(rules: list[Rule], task_names: list[str]) -> None:
    for rule in rules:
        if any(name.startswith(rule.prefix) for name in task_names):
            continue
        hint = f"the tasks are {some_of(task_names)}"
        start = rule.prefix.lower()
        in_other_case = [name for name in task_names if name.lower().startswith(start)]
        if in_other_case:
            hint = f"upper and lower case count, as in {in_other_case[0]}"
        elif re.search(r"[*?^\[]", rule.prefix):
            hint = "it is the start of a name, and not a pattern"
        warnings.warn(f"the prefix {rule.prefix!r} matches no task; {hint}", stacklevel=2)


def read_rules(path: str) -> list[Rule]:
    data = read_small(os.path.realpath(path), _MAX_FILE_BYTES)
    try:
        items = yaml.load(data, _Loader)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # ValueError: a date, 2026-13-01
        one_line = " ".join(str(error).split())
        raise InputError(f"{path} is not valid YAML: {one_line[:200]}") from None
    if items is None or items == {}:
        return []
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
    for key in _NUMBER_KEYS:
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

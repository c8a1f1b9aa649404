"""An entry's meta: plain JSON, whatever it was given as."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from runstow.store.errors import InputError

MAX_DEPTH = 32
_MAX_INTEGER_BITS = 8192
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def to_json(value: Any, depth: int = 0) -> Any:
    """A value as plain JSON. NaN and the infinities, which JSON lacks, become their names."""
    if depth > MAX_DEPTH:
        raise InputError(f"meta is nested deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise InputError(f"meta has an integer over the limit of {_MAX_INTEGER_BITS:,} bits")
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return to_json(value.tolist(), depth + 1)
    raise InputError(f"meta must be JSON, and a {type(value).__name__} is not")


def from_json(value: Any) -> Any:
    """The inverse of `to_json`: the names of NaN and the infinities become floats again."""
    if isinstance(value, dict):
        return {key: from_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [from_json(item) for item in value]
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def parse_value(text: str) -> Any:
    """What `--meta K=text` and `@{K=text}` mean: JSON where it is JSON, else the text."""
    spelled = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(text, text)
    try:
        value = json.loads(spelled)
    except (ValueError, RecursionError):
        return text
    # A git hash such as 1234e567 is a number to JSON, but not one that a float can hold.
    if isinstance(value, float) and math.isinf(value) and spelled not in _NOT_FINITE:
        return text
    return to_json(value)

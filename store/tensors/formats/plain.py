"""Turning a parsed pickle's values into JSON-like data, where that is all they are."""

from typing import Any

from runstow.store.tensors.formats.pickles import Call, Name

# This is not None, because None is itself plain data.
NOT_PLAIN = object()

_MAX_DEPTH = 16
_CHARS_PER_UNIT = 100
_TORCH_VERSION = "torch.torch_version.TorchVersion"


class Budget:
    """How much may still be converted. Each value costs one unit, and a long string more.

    A small pickle can refer to the same list any number of times, so its size bounds nothing.
    """

    __slots__ = ("remaining",)

    def __init__(self, units: int) -> None:
        self.remaining = units


def convert(value: Any, budget: Budget, depth: int = 0) -> Any:
    """`value` as JSON-like data, or NOT_PLAIN if it holds anything else or is over the budget."""
    budget.remaining -= 1
    if isinstance(value, str):
        budget.remaining -= len(value) // _CHARS_PER_UNIT
    if budget.remaining < 0 or depth > _MAX_DEPTH or isinstance(value, Name):
        return NOT_PLAIN
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Call) and value.name == _TORCH_VERSION and value.args:
        return convert(value.args[0], budget, depth + 1)
    if not isinstance(value, dict | list | tuple):
        return NOT_PLAIN
    parts = value.values() if isinstance(value, dict) else value
    converted = []
    for part in parts:
        data = convert(part, budget, depth + 1)
        if data is NOT_PLAIN:
            return NOT_PLAIN
        converted.append(data)
    if not isinstance(value, dict):
        return converted
    if not all(isinstance(key, str | int) for key in value):
        return NOT_PLAIN
    return dict(zip(value, converted, strict=True))

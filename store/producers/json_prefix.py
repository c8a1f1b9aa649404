"""How far a torn JSON object is valid, which the standard `json` can't say of a torn token."""

import json
import re
from typing import Literal, NamedTuple

_SPACE = re.compile(r"[ \t\r\n]*")
_STRING_BODY = r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_STRING = re.compile(_STRING_BODY + '"')
_SCALAR = re.compile(
    r"(?:-?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|Infinity)|true|false|null|NaN)(?![\w.])"
)
_TORN_TOKEN = re.compile(_STRING_BODY + r"(?:\\(?:u[0-9a-fA-F]{0,3})?)?|[-+.0-9a-zA-Z]*")

_Expecting = Literal["value", "value or end", "key", "key or end", "colon", "comma or end"]
_TAKES_VALUE = {"value", "value or end"}
_TAKES_KEY = {"key", "key or end"}
_TAKES_END = {"value or end", "key or end", "comma or end"}


class Prefix(NamedTuple):
    """The part of an object that is valid JSON so far."""

    end: int
    keys: list[str]  # the object's own, in order, without those of inner objects
    # If the last thing before `end` is an inner object or array, where that began.
    nested_start: int | None = None


def skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def scan(text: str, start: int) -> Prefix:
    """The valid prefix of the object that begins at `start`. It may end within a token."""
    expecting: _Expecting = "value"
    open_brackets: list[int] = []
    keys: list[str] = []
    nested_start = None
    at = skip_space(text, start)
    while at < len(text):
        char = text[at]
        inside = text[open_brackets[-1]] if open_brackets else ""
        closed_start = None
        length = 1
        if char in "{[" and expecting in _TAKES_VALUE:
            open_brackets.append(at)
            expecting = "key or end" if char == "{" else "value or end"
        elif inside + char in ("{}", "[]") and expecting in _TAKES_END:
            closed_start = open_brackets.pop()
            if not open_brackets:
                return Prefix(at, keys)
            expecting = "comma or end"
        elif char == "," and expecting == "comma or end":
            expecting = "key" if inside == "{" else "value"
        elif char == ":" and expecting == "colon":
            expecting = "value"
        elif expecting in _TAKES_VALUE or (expecting in _TAKES_KEY and char == '"'):
            token = _STRING.match(text, at) or _SCALAR.match(text, at)
            if token is None:
                return Prefix(_end_of_torn_token(text, at), keys)
            if expecting in _TAKES_KEY and len(open_brackets) == 1:
                keys.append(json.loads(token.group()))
            length = len(token.group())
            expecting = "colon" if expecting in _TAKES_KEY else "comma or end"
        else:
            break
        nested_start = closed_start
        at = skip_space(text, at + length)
    return Prefix(at, keys, nested_start)


def _end_of_torn_token(text: str, at: int) -> int:
    match = _TORN_TOKEN.match(text, at)
    return match.end() if match else at

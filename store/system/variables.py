"""`~` and `$HOME` in a path that no shell has read, such as one in a configuration file."""

import os
import re
import warnings

from runstow.store.errors import InputError

_VARIABLE = re.compile(r"\$(?:[A-Za-z_][A-Za-z0-9_]*|\{[^}]*\}?|\([^)]*\)?)")


def _expand(text: str) -> str:
    """Replace each `$NAME` and `${NAME}`. One without a value is refused."""

    def value_of(variable: re.Match[str]) -> str:
        value = os.environ.get(_name_of(variable))
        if not value:
            raise InputError(
                f"{variable[0][:80]} has no value here; set that variable, or write its value"
            )
        return value

    return _VARIABLE.sub(value_of, text)


def _name_of(variable: re.Match[str]) -> str:
    name = variable[0].removeprefix("$")
    return name[1:-1] if name.startswith("{") and name.endswith("}") else name


def _stands_for_url(text: str) -> bool:
    first = _VARIABLE.match(text)
    return first is not None and "://" in os.environ.get(_name_of(first), "")


def expand_path(path: str, base: str = "") -> str:
    """A path with its `~` and variables replaced. A relative one is joined to `base`.

    A folder that exists under a name such as `$HOME` is meant as it is: it may hold a store.
    """
    if _stands_for_url(path):
        raise InputError(f"{path} stands for a URL, which is not replaced here; write its value")
    path = os.path.expanduser(path)
    variables = list(_VARIABLE.finditer(path))
    if variables:
        rest_of_name = path[variables[-1].end() :].partition("/")[0]
        as_written = os.path.join(base, path[: variables[-1].end()] + rest_of_name)
        if not os.path.lexists(as_written):
            path = _expand(path)
        elif all(os.environ.get(_name_of(variable)) for variable in variables):
            warnings.warn(
                f"{os.path.abspath(as_written)} exists under that very name, so it is used;"
                f" move it away to have {variables[-1][0]} replaced",
                stacklevel=2,
            )
    # Also after the variables, whose value may start with one.
    path = os.path.expanduser(path)
    first = path.partition("/")[0]
    if first.startswith("~") and not os.path.lexists(os.path.join(base, first)):
        raise InputError(f"{first} is no user's home; write ~/ for your own, or ./ before it")
    return os.path.join(base, path)


def expand_remote(url: str, base: str = "") -> str:
    """Like `expand_path`, for what may also be a URL."""
    if _stands_for_url(url):
        return _expand(url)
    if "://" not in url:
        return expand_path(url, base)
    if url.startswith("file:///"):
        return "file://" + expand_path(url.removeprefix("file://"))
    return _expand(url)

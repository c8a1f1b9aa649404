"""Options and argument types that several commands share."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from runstow.store import Store
from runstow.store.errors import InputError, RunstowError
from runstow.store.system.text import parse_duration, parse_size

# `resolve` loads this module, and its start-up time has no room for the inner interface.
if TYPE_CHECKING:
    from runstow.store.repository import Repository


def _note_store(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value == "":
        raise click.BadParameter("it is empty")
    if value:
        context.meta["store"] = value


store_option = click.option(
    "--store",
    metavar="DIR",
    type=click.Path(readable=False),
    expose_value=False,
    callback=_note_store,
    help="The store [$RUNSTOW_STORE, or ~/.local/share/runstow].",
)
json_option = click.option("--json", "as_json", is_flag=True, help="One JSON object a line.")
PATH = click.Path(readable=False, allow_dash=True)


def store_path() -> str | None:
    path: str | None = click.get_current_context().meta.get("store")
    return path


def store() -> Store:
    return Store(store_path())


def repository() -> "Repository":
    from runstow.store.repository import Repository

    return Repository(store_path())


def command(*examples: str, **settings: Any) -> Callable[[Callable[..., Any]], click.Command]:
    """A command that takes --store, and whose help ends with examples."""
    epilog = "\b\nExamples:\n" + "\n".join(f"  runstow {example}" for example in examples)

    def decorate(function: Callable[..., Any]) -> click.Command:
        made: click.Command = click.command(epilog=epilog, **settings)(function)
        return store_option(made)

    return decorate


class _Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in newer releases
    """An option's type that one of runstow's own parsers reads."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except InputError as error:
            self.fail(str(error), param, ctx)


def _pair(text: str) -> tuple[str, Any]:
    from runstow.store.repository import meta

    key, equals, value = text.partition("=")
    if not (key and equals):
        raise InputError(f"{text!r} is not KEY=VALUE")
    return key, meta.parse_value(value)


DURATION = _Parsed("time", parse_duration)
SIZE = _Parsed("size", parse_size)
message_option = click.option("-m", "--message", default="", help="A note for the log.")
meta_option = click.option(
    "--meta", type=_Parsed("K=V", _pair), multiple=True, help="A value to find the entry by."
)


def complete_ref(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    """Complete a ref's name, a folder at a time."""
    from runstow.store.repository import Repository

    try:
        repository = Repository(context.meta.get("store")).open()
        names = [ref.name for ref in repository.refs(start) if ref.name.isprintable()]
    except (RunstowError, OSError):
        return []
    common = len(os.path.commonprefix(names))
    choices = set()
    for name in names:
        slash = name.find("/", common)
        choices.add(name if slash < 0 else name[: slash + 1])
    return sorted(choices)


def ref_argument(name: str, **settings: Any) -> Callable[[Any], Any]:
    return click.argument(name, shell_complete=complete_ref, **settings)

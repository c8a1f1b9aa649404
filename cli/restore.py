"""The `restore` command."""

import dataclasses
import os

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option, ref_argument
from runstow.store.system.text import count, shell_word, show_size, show_time


@command(
    "restore runs/gpt",
    "restore runs/gpt/final model",
    "restore 'runs/gpt@{step=1200}' --force",
    "restore runs/gpt old --at yesterday",
)
@ref_argument("name")
@click.argument("destination", metavar="[DEST]", type=options.PATH, required=False)
@click.option("--at", metavar="WHEN", help="As it was then: '3h ago', or '2026-01-05 14:00'.")
@click.option("-f", "--force", is_flag=True, help="Replace files that differ; undo takes it back.")
@json_option
def restore(name: str, destination: str | None, at: str | None, force: bool, as_json: bool) -> None:
    """Bring back a run, by default to where it was.

    NAME is a run, a prefix of many runs, a folder or a file in one, or a tag of a snapshot; or
    the path that it had. What the store lacks is fetched from its remote. Other files in DEST are
    left alone.
    """
    with output.progress_bar("restoring"):
        result = options.store().restore(name, destination, at=at, force=force)
    if as_json:
        output.json_lines([dataclasses.asdict(result) | {"path": str(result.path)}])
    else:
        as_of = f"{result.name} as of {show_time(result.time)}"
        size = f"{count(result.files, 'file')}, {show_size(result.bytes)}"
        if not result.written and result.files:
            output.line(f"{result.path} already has {as_of} ({size})")
        elif result.written < result.files:
            output.line(f"restored {as_of} to {result.path} ({size}; {result.written:,} written)")
        else:
            output.line(f"restored {as_of} to {result.path} ({size})")
    if result.repair:
        folder = result.path if os.path.isdir(result.path) else result.path.parent
        undo = f"runstow undo {shell_word(str(folder))}"
        output.say(f"replaced {count(result.replaced, 'file')}; `{undo}` takes the restore back")
    for note in result.notes:
        output.say(f"note: {note}")

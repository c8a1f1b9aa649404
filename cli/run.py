"""The `run` command."""

import dataclasses
import os
import sys
from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import DURATION, SIZE, command
from runstow.store.errors import describe
from runstow.watcher import watches
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.settings import Config, Watch

# The usual statuses, 1 and 2, could be the job's own.
_OWN_FAILURE = 125


class _RunCommand(click.Command):
    """A command whose usage errors exit as runstow's own failures do."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            output.say(f"runstow: {error.format_message().rstrip('.')}; see `runstow run --help`")
            sys.exit(_OWN_FAILURE)


@command("run runs/gpt -- python train.py --resume", cls=_RunCommand)
@click.argument("folder", metavar="DIR", type=options.PATH)
@click.argument("job", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--name", help="What its refs start with, outside a watch [DIR's name].")
@click.option(
    "--restore", is_flag=True, help="First bring DIR up to its newest snapshot, here or remote."
)
@click.option("--force", is_flag=True, help="Start the job even if its resume point is unsafe.")
@click.option(
    "--keep-last",
    type=click.IntRange(1),
    metavar="N",
    help="Entries to keep for each ref [the watch's, or 3].",
)
@click.option(
    "--keep-daily",
    type=click.IntRange(0),
    metavar="N",
    help="Also keep the last snapshot of each of N days.",
)
@click.option(
    "--keep-rotated", is_flag=True, default=None, help="Keep the checkpoints that the job rotates."
)
@click.option("--snapshot-every", type=DURATION, help="Time between snapshots of logs [10m].")
@click.option("--ignore", metavar="GLOB", multiple=True, help="Leave these out; can be repeated.")
@click.option(
    "--min-free", type=SIZE, help="Store nothing that would leave less disk [1GB or more]."
)
def run(
    folder: str,
    job: tuple[str, ...],
    name: str | None,
    restore: bool,
    force: bool,
    ignore: tuple[str, ...],
    min_free: int | None,
    **settings: Any,
) -> None:
    """Recover DIR, run a job while storing, and recover again.

    Signals and the exit status pass through. runstow's own failures exit 125; a command that can't
    be started exits 126, or 127 if it is not found. With a remote, it pushes as well.
    """
    # `runstow --help` loads this module, and need not wait for these.
    from runstow.cli import logs
    from runstow.watcher.agent.job import Job, StartError

    logs.send_to_stderr("runstow: ")
    try:
        if not os.path.lexists(folder):
            os.makedirs(folder, exist_ok=True)
        watch = _watch_around(folder, name, ignore, settings)
        config = Config(min_free=min_free)
        supervised = Job(options.repository(), watch, os.path.realpath(folder), config, _say)
        status = supervised.run(list(job), force=force, restore=restore)
    except Exception as error:
        output.say(f"runstow: {describe(error)}")
        sys.exit(error.status if isinstance(error, StartError) else _OWN_FAILURE)
    if status < 0:
        output.die_of(-status)
    if supervised.was_cut_short:
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def _watch_around(
    folder: str, name: str | None, ignore: tuple[str, ...], settings: dict[str, Any]
) -> Watch:
    """The watch around `folder`, with those of the settings that were given as flags."""
    watch = watches.around(options.repository(), folder, name)
    given = {key: value for key, value in settings.items() if value is not None}
    globs = tuple(watch.glob_in(os.path.realpath(folder), glob) for glob in ignore)
    return dataclasses.replace(watch, ignore=watch.ignore + globs, **given)


def _say(outcome: Outcome) -> None:
    """Tell of an outcome on stderr, because stdout is the job's."""
    if outcome.is_context:
        return
    for line in outcome.for_terminal(os.getcwd()):
        output.say(f"runstow: {line}")

"""The command `agent`."""

import os
import sys
from typing import Any

import click

from runstow.cli import logs, options
from runstow.cli.options import DURATION, SIZE, command
from runstow.store.errors import RunstowError, describe
from runstow.watcher.agent import config
from runstow.watcher.settings import Config


@command(
    "agent /data/runs",
    "agent llama=/data/a gpt=/scratch/b --stall-after 2m",
    "agent --config agent.toml",
)
@click.argument("folders", metavar="[[NAME=]DIR]...", nargs=-1, type=options.PATH)
@click.option(
    "--config", "path", metavar="FILE", type=options.PATH, help="A TOML file; see docs/agent.md."
)
@click.option("--stall-after", type=DURATION, help="Quiet time before a harmless repair [5m].")
@click.option("--abandon-after", type=DURATION, help="Quiet time before any other repair [6h].")
@click.option(
    "--keep-last", type=click.IntRange(1), metavar="N", help="Own entries to keep for each ref [3]."
)
@click.option(
    "--keep-daily", type=click.IntRange(0), metavar="N", help="Days that keep a last snapshot [0]."
)
@click.option(
    "--keep-rotated", is_flag=True, default=None, help="Keep the checkpoints that jobs rotate out."
)
@click.option(
    "--min-free", type=SIZE, help="Store nothing that would leave less disk [1GB or more]."
)
def agent(folders: tuple[str, ...], path: str | None, **settings: Any) -> None:
    """Watch directories: repair dead runs, store artifacts.

    SIGTERM stops it cleanly, and SIGHUP makes it read its configuration again.
    """
    # `runstow --help` loads this module, and need not wait for the agent.
    from runstow.watcher.agent.daemon import Agent

    store = options.store_path()

    def load() -> Config:
        return config.load(path, folders, store=store, **settings)

    # systemd's journal dates each line itself.
    logs.send_to_stderr("" if logs.is_journal() else "%(asctime)s ")
    logs.take_over_warnings()
    owner = os.path.realpath(path) if path else ""
    try:
        Agent(load, owner).serve()
    except (OSError, RunstowError) as error:
        if not logs.is_journal():
            raise
        logs.log.error("%s", describe(error))
        sys.exit(1)
